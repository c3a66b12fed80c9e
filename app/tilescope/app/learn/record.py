"""What one learner has done. The server keeps it, so it outlasts a reload or a visit to another page."""

import csv
import io
from collections.abc import Iterator
from functools import lru_cache

from tilescope.app.learn.homework import homework_score
from tilescope.app.learn.sections import Answers, Section

_MOST_LEARNERS = 2000  # past this, the one who was away longest is forgotten


class Record:
    def __init__(self) -> None:
        self.answers = Answers()
        self.lessons: dict[str, list[Section]] = {}  # those that were opened, by name
        self.guesses: dict[str, list[str]] = {}  # by a homework's code

    def clear(self) -> None:
        self.answers.chosen.clear()
        self.guesses.clear()

    def has_solved(self, lesson: str) -> bool:
        goals = [each for each in self.lessons.get(lesson, ()) if each.score and not each.unanswered]
        return bool(goals) and all((score := self.answers.score(goal)) and score.passed for goal in goals)

    def to_csv(self) -> str:
        """With a byte-order mark, by which a spreadsheet knows that it is UTF-8."""
        csv.writer(table := io.StringIO()).writerows(
            [("page", "part", "chosen", "passed", "result"), *self._rows()]
        )
        return "\ufeff" + table.getvalue()

    def _rows(self) -> Iterator[tuple[object, ...]]:
        for name, parts in sorted(self.lessons.items()):
            for section in parts:
                if score := self.answers.score(section):
                    labels = zip(section.knobs, self.answers.labels(section), strict=True)
                    yield name, section.key, "; ".join(f"{knob}: {label}" for knob, label in labels), *score
        for code, guesses in list(self.guesses.items()):
            if score := homework_score(code, guesses):
                yield "homework", code, "", *score


def record_of(browser: str) -> Record:
    """A browser that keeps no cookies has no name, and starts afresh each time."""
    return _kept(browser) if browser else Record()


@lru_cache(_MOST_LEARNERS)
def _kept(browser: str) -> Record:
    return Record()
