"""Ways to store the cache, each with its own tuned schedule: time against memory and error."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilescope.run.pages import page_map
from tilescope.sim.explain import WORTH_SAYING
from tilescope.tune.outcome import Outcome
from tilescope.tune.ties import MARGIN, is_slower

_SAME_ERROR = 1.01  # the same format loses the same, up to the rows that were checked


@dataclass(frozen=True, eq=False)
class Point:
    outcome: Outcome
    time_us: float
    memory_bytes: int  # of the pages in use, with their empty slots
    error: float | None  # what the format lost; None if nothing was run on it

    def matches(self, other: "Point") -> bool:
        """Whether it loses no more accuracy."""
        if self.error is None or other.error is None:
            formats = [each.outcome.case.storage | {"page_size": 0, "layout": ""} for each in (self, other)]
            return formats[0] == formats[1]
        return self.error <= _SAME_ERROR * other.error

    def beats(self, other: "Point") -> bool:
        no_worse = (
            self.matches(other) and self.time_us <= other.time_us and self.memory_bytes <= other.memory_bytes
        )
        better = (
            self.time_us < other.time_us or self.memory_bytes < other.memory_bytes or not other.matches(self)
        )
        return no_worse and better


def points(outcomes: Sequence[Outcome]) -> list[Point]:
    found = []
    for outcome in outcomes:
        if time := outcome.best_us:
            pages = page_map(outcome.case.experiment)
            memory = pages.used_pages * pages.problem.page_size * pages.problem.bytes_per_token
            found.append(Point(outcome, time, memory, outcome.storage_error))
    return found


def on_front(point: Point, everyone: Sequence[Point]) -> bool:
    return not any(other.beats(point) for other in everyone)


def choose(everyone: Sequence[Point]) -> Point:
    """The first is the user's own. Another wins if it is clearly faster and loses no more accuracy."""
    own = everyone[0]
    rivals = [each for each in everyone if each.matches(own) and each.outcome.sample == own.outcome.sample]
    fastest = min(rivals, key=lambda point: point.time_us)
    if not own.outcome.is_measured:
        return fastest if fastest.time_us * (1 + WORTH_SAYING) < own.time_us else own
    timings = [each.outcome.samples(each.outcome.ties[0]) for each in (own, fastest)]
    return fastest if is_slower(timings[0], timings[1], paired=False, margin=2 * MARGIN) else own
