"""A lesson as sections. Each is drawn from its own controls alone, so all visitors can share its drawings."""

import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from itertools import product
from typing import Any

from tilescope.app.blocks import Block, Tone, box, card, choice, group, text
from tilescope.app.learn.lesson import Goal, Knob, Lesson, Prediction, Score, Write
from tilescope.app.learn.sources import code, quoted
from tilescope.spec.errors import InputError

Labels = tuple[str, ...]  # the chosen label of each knob; "" before a prediction is made
_DRAWINGS_KEPT = 2048


@dataclass(frozen=True, eq=False)
class Section:
    key: str
    body: Callable[..., Iterable[Block | None]]  # takes the knobs' values by name
    knobs: Mapping[str, Knob] = field(default_factory=dict)
    title: str = ""  # of its card; without one it has no card
    lead: str = ""  # stands above the controls
    score: Callable[..., Score] | None = None
    unanswered: bool = False  # no value is chosen at first

    @property
    def first(self) -> Labels:
        return tuple("" if self.unanswered else knob.first_label for knob in self.knobs.values())

    def settings(self) -> Iterator[Labels]:
        yield from [self.first] * self.unanswered
        yield from product(*(knob.by_label for knob in self.knobs.values()))

    def values(self, labels: Labels) -> dict[str, Any]:
        return {
            name: knob.by_label.get(label)
            for (name, knob), label in zip(self.knobs.items(), labels, strict=True)
        }

    def draw(self, labels: Labels, choose: Callable[[Labels], Any] = lambda labels: None) -> Block:
        def move(place: int, label: str) -> None:
            choose((*labels[:place], label, *labels[place + 1 :]))

        controls = [
            box("knob", text(knob.label), choice(
                f"{self.key}.{name}", knob.label, {label: label for label in knob.by_label}, labels[place],
                partial(move, place), style="segments",
            ))
            for place, (name, knob) in enumerate(self.knobs.items())
        ]  # fmt: skip
        parts = [prose(self.lead), box("knobs", *controls) if controls else None, *_body(self, labels)]
        return box("reading", *([card(self.title, "", *parts)] if self.title else parts), key=self.key)


class Answers:
    """What one visitor has chosen."""

    def __init__(self) -> None:
        self.chosen: dict[Section, Labels] = {}

    def draw(self, section: Section) -> Block:
        return section.draw(self.labels(section), partial(self.chosen.__setitem__, section))

    def labels(self, section: Section) -> Labels:
        return self.chosen.get(section, section.first)

    def score(self, section: Section) -> Score | None:
        """None for a section that is not scored, or not yet touched."""
        if section.score is None or section not in self.chosen:
            return None
        return _scored(section.score, section.values(self.chosen[section]))


@lru_cache(_DRAWINGS_KEPT)
def _body(section: Section, labels: Labels) -> list[Block | None]:
    try:
        return list(section.body(**section.values(labels)))
    except InputError as error:  # such as a tile that does not fit
        return [prose(str(error), "bad")]


def _scored(score: Callable[..., Score], values: Mapping[str, Any]) -> Score:
    try:
        return score(**values)
    except InputError as error:
        return Score(False, str(error))


def prose(words: str, tone: Tone = "", key: str = "") -> Block | None:
    paragraphs = [" ".join(part.split()) for part in textwrap.dedent(words).split("\n\n") if part.strip()]
    return box("paragraphs", *(text(part, tone) for part in paragraphs), key=key) if paragraphs else None


def heading(words: str) -> Block:
    return Block("heading", words, {"text": words})


def verdict(score: Score, key: str = "") -> Block | None:
    sign = "✓ Solved." if score.passed else "✗ Not yet."
    return prose(f"{sign} {score.words}", "good" if score.passed else "bad", key)


@cache
def sections(lesson: Lesson, own_copy: bool = False) -> list[Section]:
    """In the learner's own copy, the exercises that need code have cells of their own."""

    def explain() -> Iterator[Block | None]:
        yield card("3. The maths", "", prose(lesson.maths), code(lesson.formulas))
        quotes = (part for quote in lesson.quotes for part in (prose(quote.words), quoted(quote.source)))
        yield card("4. The code that does it", "", *quotes)

    found = [
        Section(
            "story", lambda: [heading(lesson.title), box("claim", text(lesson.claim)), prose(lesson.story)]
        ),
        _prediction(lesson.prediction),
        Section("test", lesson.picture, lesson.knobs, "2. Test it"),
        Section("explain", explain),
    ]
    for number, exercise in enumerate(lesson.exercises, 1):
        key, title = f"exercise{number}", f"Exercise {number}"
        if isinstance(exercise, Goal):
            body, score = partial(_goal, key, exercise), exercise.score
            found.append(Section(key, body, exercise.knobs, title, exercise.task, score))
        elif not own_copy:
            found.append(Section(key, partial(_to_write, exercise), title=title, lead=exercise.task))
    return found


def _prediction(asked: Prediction) -> Section:
    def score(guess: str) -> Score:
        return Score(guess == asked.right, f"The answer is: {asked.right}.")

    def body(guess: str | None) -> Iterator[Block | None]:
        if guess is not None:
            right, answer = score(guess)
            told = prose(f"{'✓ Right.' if right else '✗ Not quite.'} {answer}", "good" if right else "bad")
            yield prose(f"Now test it below. {asked.test}", "muted")
            yield group("Then see the answer", told, prose(asked.because), folded=True)

    return Section(
        "predict", body, {"guess": Knob("", asked.options)}, "1. Predict", asked.question, score, True
    )


def _goal(key: str, goal: Goal, /, **values: Any) -> Iterator[Block | None]:
    yield verdict(_scored(goal.score, values), f"{key}.verdict")
    setting = ", ".join(
        f"{knob.label}: {knob.label_of(goal.solution[name])}" for name, knob in goal.knobs.items()
    )
    yield from _help(goal, prose(f"{setting}."))


def _to_write(exercise: Write) -> Iterator[Block | None]:
    yield quoted(exercise.attempt)
    yield prose("To write it and have it checked, open your own copy: tilescope lessons edit FOLDER", "muted")
    yield from _help(exercise, quoted(exercise.solution))


def attempt_card(exercise: Write) -> Block:
    """For the learner's own copy. Whatever their function raises is shown as the result."""
    try:
        score = exercise.score(exercise.attempt)
    except Exception as error:
        score = Score(False, f"It raised {type(error).__name__}: {error}")
    parts = prose(exercise.task), verdict(score, "written"), *_help(exercise, quoted(exercise.solution))
    return box("reading", card("Write it yourself, in the next cell", "", *parts))


def _help(exercise: Goal | Write, solution: Block | None) -> Iterator[Block]:
    for number, hint in enumerate(exercise.hints, 1):
        yield group(f"Hint {number}", prose(hint), folded=True)
    yield group("Worked solution", solution, prose(exercise.worked), folded=True)
