"""What is known about one case: its ranking, its measurements, and who won."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import median
from typing import Literal

import numpy as np

from tilescope.sim import estimate
from tilescope.sim.explain import WORTH_SAYING
from tilescope.spec.machine import Machine
from tilescope.spec.problem import Problem
from tilescope.spec.schedule import Schedule
from tilescope.tune.cases import Case
from tilescope.tune.profile import Operation
from tilescope.tune.ranking import Ranking
from tilescope.tune.space import Row
from tilescope.tune.ties import LIKELY, MARGIN, tied_for_first

MOST_SIMULATED_TIES = 64
Status = Literal["best", "tie", "slower", "timed", "rejected", "simulated", "illegal"]


@dataclass(eq=False)
class Record:
    """The measurements of one schedule."""

    times: dict[str, list[float]] = field(default_factory=dict)  # microseconds, by phase
    reason: str = ""  # why it was rejected
    storage_error: float | None = None
    batch: int = 0  # of the screening; the first is the same in every run


@dataclass(frozen=True)
class Candidate:
    schedule: Schedule
    status: Status  # "timed" until there is a winner; "simulated" if it was never measured
    is_current: bool
    predicted_us: float | None
    measured_us: float | None  # a median: of the final, if it got there
    samples: int
    reason: str


@dataclass(frozen=True)
class Rewrite:
    """A gain that the target kernel cannot have without a change to its source. It is simulated."""

    change: str
    schedule: Schedule
    predicted_us: float
    saving: float  # share of the best simulated time inside the profile


@dataclass(eq=False)
class Outcome:
    """It fills up while the search runs, and may be read from another thread meanwhile."""

    case: Case
    problem: Problem  # that is ranked and timed: the case's, or a sample of it
    sample: str  # how they differ
    machine: Machine
    target: Operation
    ranking: Ranking
    current: Schedule | None  # the user's config; None if candidates were listed and it was not given
    is_listed: bool
    is_measured: bool
    records: dict[Schedule, Record] = field(default_factory=dict)
    final: str = ""  # the phase that decided
    ties: list[Schedule] = field(default_factory=list)  # the winner first
    rewrites: list[Rewrite] = field(default_factory=list)
    check: Record | None = None  # of a simulated winner, on this CPU
    new_samples: int = 0
    reused_samples: int = 0

    @property
    def best(self) -> Schedule | None:
        return self.ties[0] if self.ties else None

    @property
    def may_have_more_ties(self) -> bool:
        """A simulation lists only so many."""
        return not self.is_measured and sum(map(self.entries, self.ties)) == MOST_SIMULATED_TIES

    @property
    def best_us(self) -> float | None:
        return self.time_us(self.best)

    @property
    def default_us(self) -> float | None:
        return self.time_us(self.current)

    @property
    def measured(self) -> int:
        """Candidates that have a measured time."""
        return sum(bool(record.times) and not record.reason for record in list(self.records.values()))

    @property
    def storage_error(self) -> float | None:
        record = self.check or (self.best and self.records.get(self.best))
        return record.storage_error if record else None

    def time_us(self, schedule: Schedule | None) -> float | None:
        if schedule is None or not self.is_measured:
            return self.predicted_us(schedule) if schedule else None
        return median(times) if (times := self.samples(schedule)) else None

    def samples(self, schedule: Schedule) -> list[float]:
        """Those of the final, if it got there; or else its first ones."""
        record = self.records.get(schedule)
        if record is None or record.reason:
            return []
        return record.times.get(self.final) or next(iter(list(record.times.values())), [])

    def predicted_us(self, schedule: Schedule) -> float | None:
        if (place := self._place(schedule)) is not None:
            time = self.ranking.predicted_us[place]
        else:
            time = self._current_us if schedule == self.current else self._price(schedule)
        return float(time) if np.isfinite(time) else None

    def is_ranked(self, schedule: Schedule) -> bool:
        return self._place(schedule) is not None

    def may_win(self, schedule: Schedule) -> bool:
        """The current config may, unless the user has ruled out one of its values."""
        keeps_to = all(getattr(schedule, name) in values for name, values in self.case.allowed.items())
        return self.is_ranked(schedule) or (schedule == self.current and keeps_to)

    def preference(self, schedule: Schedule) -> tuple[int, int]:
        """Among equals, the current config stays; after it, the simulator decides. So noise does not."""
        batch = self.records[schedule].batch if schedule in self.records else 0
        return batch, -1 if schedule == self.current else self._place(schedule) or 0

    def choose(self, phase: str, contenders: Sequence[Schedule], paired: bool) -> Schedule:
        """The winner by one phase's samples: the preferred one of those level with the fastest."""
        timings = [self.records[each].times[phase] for each in contenders]
        level = [contenders[at] for at in tied_for_first(timings, paired, MARGIN / 4, LIKELY)]
        winner, current = min(level, key=self.preference), self.current
        is_tied = any(contenders[at] == current for at in tied_for_first(timings, paired))
        if current and is_tied and self._median(current, phase) <= self._median(winner, phase):
            return current
        return winner

    def settle(self, phase: str, contenders: Sequence[Schedule], paired: bool) -> None:
        """Names the winner and its ties from one phase's samples."""
        timings = [self.records[each].times[phase] for each in contenders]
        tied = [contenders[at] for at in tied_for_first(timings, paired)]
        winner = self.choose(phase, contenders, paired)
        self.final, self.ties = phase, sorted(tied, key=lambda each: each != winner)

    def _median(self, schedule: Schedule, phase: str) -> float:
        return median(self.records[schedule].times[phase])

    def settle_by_simulation(self) -> None:
        times = self.ranking.predicted_us[: min(self.ranking.legal, MOST_SIMULATED_TIES)].tolist()
        entries = {self.ranking.schedule(place): time for place, time in enumerate(times)}
        if self.current and self.may_win(self.current) and (time := self.predicted_us(self.current)):
            entries[self.current] = time
        limit = (1 + WORTH_SAYING) * min(entries.values(), default=0)
        tied = [each for each, time in entries.items() if time <= limit]
        self.ties = sorted(tied, key=self.preference)[:MOST_SIMULATED_TIES]

    def entries(self, schedule: Schedule) -> int:
        """How often the user listed it."""
        return max(1, self.ranking.rows.count(self.ranking.space.row(schedule))) if self.is_listed else 1

    def candidates(self) -> Iterator[Candidate]:
        """The winner and its ties, the rest of those measured, and then all others in simulated order."""
        records = sorted(self.records.copy(), key=lambda each: self.time_us(each) or np.inf)
        first = dict.fromkeys([*self.ties, *records, *([self.current] if self.current else [])])
        for schedule in first:
            yield from [self.candidate(schedule)] * self.entries(schedule)
        shown = {self._place(schedule) for schedule in first}
        for place, row in enumerate(self.ranking.rows):
            if self._places[row] not in shown:
                time, reason = float(self.ranking.predicted_us[place]), self.ranking.reasons[place]
                status: Status = "illegal" if reason else "simulated"
                yield Candidate(
                    self.ranking.schedule(place), status, False, None if reason else time, None, 0, reason
                )

    def candidate(self, schedule: Schedule) -> Candidate:
        record, times = self.records.get(schedule) or Record(), self.samples(schedule)
        predicted, reason = self.predicted_us(schedule), record.reason
        status: Status
        if schedule in self.ties:
            status = "best" if schedule == self.best else "tie"
        elif reason:
            status = "rejected"
        elif times:
            status = "slower" if self.ties and self.may_win(schedule) else "timed"
        else:
            status, reason = ("simulated", "") if predicted else ("illegal", "It does not fit this machine")
        measured = median(times) if times else None
        return Candidate(schedule, status, schedule == self.current, predicted, measured, len(times), reason)

    @cached_property
    def _places(self) -> dict[Row, int]:
        return {row: place for place, row in reversed(list(enumerate(self.ranking.rows)))}

    def _place(self, schedule: Schedule) -> int | None:
        place = self._places.get(self.ranking.space.row(schedule))
        return place if place is not None and self.ranking.schedule(place) == schedule else None

    @cached_property
    def _current_us(self) -> float:
        return self._price(self.current)

    def _price(self, schedule: Schedule | None) -> float:
        return float(estimate(self.problem, schedule, self.machine).predicted_us[0])
