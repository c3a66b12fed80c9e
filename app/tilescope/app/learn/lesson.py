"""What a lesson is made of. A lesson is a notebook whose function `lesson` returns a Lesson."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilescope.app.blocks import Block
from tilescope.spec.experiment import Experiment


@dataclass(frozen=True, eq=False)
class Knob:
    """A control with a few values, so that every setting can be cached, tested and exported."""

    label: str
    options: Sequence[Any] | Mapping[str, Any]  # the values, or each value by its label
    start: Any = None  # the first if not given

    @property
    def by_label(self) -> dict[str, Any]:
        if isinstance(self.options, Mapping):
            return dict(self.options)
        return {f"{value:,}" if isinstance(value, int) else str(value): value for value in self.options}

    def label_of(self, value: Any) -> str:
        return next(label for label, option in self.by_label.items() if option == value)

    @property
    def first_label(self) -> str:
        return next(iter(self.by_label)) if self.start is None else self.label_of(self.start)


class Score(NamedTuple):
    passed: bool
    words: str  # what was counted or simulated


@dataclass(frozen=True, eq=False)
class Prediction:
    question: str
    options: Sequence[str]
    right: str  # worked out from a run, as by `nearest`
    test: str  # which controls to move
    because: str


@dataclass(frozen=True, eq=False)
class Goal:
    """An exercise that is solved with controls. `score` takes their values by name."""

    task: str
    knobs: Mapping[str, Knob]
    score: Callable[..., Score]
    hints: Sequence[str]
    solution: Mapping[str, Any]
    worked: str


@dataclass(frozen=True, eq=False)
class Write:
    """An exercise that is solved by finishing a function, in the learner's own copy."""

    task: str
    attempt: Callable[..., Any]  # as the notebook has it; unfinished at first
    score: Callable[[Callable[..., Any]], Score]
    hints: Sequence[str]
    solution: Callable[..., Any]
    worked: str


class Quote(NamedTuple):
    """`source` is a Python function, or a C one as "file.c:name"."""

    source: Any
    words: str


@dataclass(frozen=True, eq=False)
class Lesson:
    """A blank line in any prose starts a new paragraph."""

    title: str
    claim: str
    story: str
    prediction: Prediction
    knobs: Mapping[str, Knob]
    picture: Callable[..., Sequence[Block | None]]  # takes the knobs' values by name, and nothing else
    maths: str
    formulas: str
    quotes: Sequence[Quote]
    exercises: Sequence[Goal | Write]
    experiment: Experiment | None = None  # that a learner may go on with in the Workbench


def nearest(value: float, options: Mapping[str, float]) -> dict[str, Any]:
    """A Prediction's options, and as the right one that which is nearest to a computed value."""
    return {"options": list(options), "right": min(options, key=lambda label: abs(options[label] - value))}
