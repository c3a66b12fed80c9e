"""Prices the candidates of a Space with the simulator, as arrays, and says why an illegal one cannot run."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from tilescope.plan.capacity import demands, rules
from tilescope.plan.columns import gather
from tilescope.run.progress import Progress, quiet
from tilescope.sim.cost import price
from tilescope.sim.lowering import Group, lower, on_cpu, resolve_columns
from tilescope.sim.pipeline import Floats
from tilescope.spec.machine import Machine
from tilescope.spec.problem import Problem
from tilescope.spec.schedule import Schedule
from tilescope.tune.search import MAX_CANDIDATES
from tilescope.tune.space import Row, Space

_AT_ONCE = 4096  # candidates between two chances to stop
_MOST_PASSES = 6


@dataclass(frozen=True, eq=False)
class Ranking:
    """Candidates from the fastest in simulation to the slowest, and then those that cannot run."""

    space: Space
    rows: list[Row]
    predicted_us: Floats  # NaN where it cannot run
    reasons: list[str]  # why not
    complete: bool  # whether `rows` are all that were asked for

    @property
    def legal(self) -> int:
        return int(np.isfinite(self.predicted_us).sum())

    def schedule(self, place: int) -> Schedule:
        return self.space.schedule(self.rows[place])


class Pricer:
    """Remembers each row that it has priced."""

    def __init__(self, problem: Problem, space: Space, machine: Machine, progress: Progress = quiet) -> None:
        self._problem, self._space, self._machine, self._progress = problem, space, machine, progress
        self.known: dict[Row, tuple[float, str]] = {}  # the time, or inf and the reason

    def times(self, rows: Sequence[Row]) -> list[float]:
        new = [row for row in dict.fromkeys(rows) if row not in self.known]
        for begin in range(0, len(new), _AT_ONCE):
            self._progress("Ranking the candidates", begin / len(new))
            self._price(new[begin : begin + _AT_ONCE])
        return [self.known[row][0] for row in rows]

    def descend(self, start: Row) -> Row:
        """Tries every value of one knob after another, until no single change helps."""
        for _ in range(_MOST_PASSES):
            before = start
            for place, values in enumerate(self._space.values.values()):
                rows = [(*start[:place], value, *start[place + 1 :]) for value in values]
                rows = [start] * (start[place] in values) + rows  # first, so that it keeps a draw
                times = np.array(self.times(rows), np.float32)
                start = rows[int(times.argmin())] if np.isfinite(times).any() else start
            if start == before:
                break
        return start

    def _price(self, rows: list[Row]) -> None:
        problem, machine, space = self._problem, self._machine, self._space

        def filled(schedule: Schedule) -> Schedule:
            return on_cpu(problem, schedule, machine) if machine.kind == "cpu" else schedule

        base, sequences = gather([problem], [filled(space.base)])
        columns = base.take(np.zeros(len(rows), np.int64))
        for name, values in zip(space.values, zip(*rows, strict=True), strict=True):
            places = {value: place for place, value in enumerate(dict.fromkeys(values))}
            distinct = [filled(space.base.model_copy(update={name: value})) for value in places]
            coded = getattr(gather([problem] * len(places), distinct)[0], name)
            setattr(columns, name, coded[[places[value] for value in values]])

        times, reasons = np.full(len(rows), np.inf), np.full(len(rows), "", object)
        op = "row" if problem.op == "transfer" else problem.op
        for group in resolve_columns(op, np.arange(len(rows)), columns, sequences, machine):
            for priced, work in lower(group, [problem] * len(rows), machine):
                times[priced] = price(work, machine).total
            for broken, reason in _faults(group, machine):
                reasons[group.rows[broken]] = reason
        self.known.update(zip(rows, zip(times.tolist(), reasons.tolist(), strict=True), strict=True))


def rank(
    problem: Problem,
    space: Space,
    machine: Machine,
    current: Row,
    listed: Sequence[Row] = (),
    progress: Progress = quiet,
) -> Ranking:
    """Ranks the `listed` rows, or else the space. One too large to list is searched a knob at a time."""
    pricer, values = Pricer(problem, space, machine, progress), list(space.values.values())
    complete = bool(listed) or space.size <= MAX_CANDIDATES
    if complete:
        rows = list(listed or product(*values))
    else:
        for start in (current, *_spread(space, pricer)):
            pricer.descend(start)
        allowed = [set(each) for each in values]
        rows = [row for row in pricer.known if all(map(set.__contains__, allowed, row))]
    times = np.array(pricer.times(rows))
    # Among equals, the one nearest to the current config comes first.
    changes = [sum(mine != theirs for mine, theirs in zip(row, current, strict=True)) for row in rows]
    order = np.lexsort((np.array(changes), times.astype(np.float32)))
    rows = [rows[place] for place in order]
    predicted = np.where(np.isfinite(times), times, np.nan)[order]
    return Ranking(space, rows, predicted, [pricer.known[row][1] for row in rows], complete)


def _spread(space: Space, pricer: Pricer, drawn: int = 2000, kept: int = 3) -> list[Row]:
    """The best few of a fixed random draw: starts that lie apart."""
    rng = np.random.default_rng(0)
    columns = [[each[at] for at in rng.integers(len(each), size=drawn)] for each in space.values.values()]
    rows = list(zip(*columns, strict=True))
    return [rows[place] for place in np.argsort(pricer.times(rows), kind="stable")[:kept]]


def _faults(group: Group, machine: Machine) -> Iterable[tuple[np.ndarray, str]]:
    if group.legal.all():
        return
    for rule in rules(group.op, group.columns, machine):
        if rule.hard:
            yield rule.broken, f"{rule.field}: {rule.text}"
    for demand in demands(group.op, group.columns, machine, machine.kernel(group.family)):
        if demand.hard:
            yield demand.used > demand.capacity, f"{demand.buffer} cannot hold {demand.holds}"
