"""The candidates of one case, laid out over two knobs."""

from dataclasses import dataclass
from typing import Any

from tilescope.spec.errors import InputError, suggest
from tilescope.spec.schedule import Schedule
from tilescope.tune.outcome import Outcome
from tilescope.tune.ranking import Pricer
from tilescope.tune.space import Row

MOST_VALUES = 12  # along an axis: those that rank best


@dataclass(frozen=True)
class Cell:
    schedule: Schedule
    predicted_us: float | None
    measured_us: float | None
    reason: str  # why it cannot run, or was rejected


@dataclass(frozen=True)
class Heatmap:
    x: list[Any]
    y: list[Any]
    cells: list[list[Cell]]  # [y][x]
    centre: Schedule  # the winner, or the simulator's first while there is none


def varied_knobs(outcome: Outcome) -> list[str]:
    return [name for name, values in outcome.ranking.space.values.items() if len(values) > 1]


def heatmap(outcome: Outcome, x: str, y: str, best_of_others: bool = False) -> Heatmap:
    """The other knobs are the winner's. With `best_of_others`, each cell has its own fastest candidate."""
    ranking, space = outcome.ranking, outcome.ranking.space
    for name in (x, y):
        if name not in space.values or x == y:
            raise InputError(f"a heatmap needs two different knobs: {suggest(name, space.values)}")
    centre, at = outcome.best or ranking.schedule(0), [list(space.values).index(name) for name in (x, y)]
    xs, ys = (
        _axis(outcome, name, place, getattr(centre, name)) for name, place in zip((x, y), at, strict=True)
    )
    chosen = {(across, up): centre.model_copy(update={x: across, y: up}) for across in xs for up in ys}
    if best_of_others:
        measured = sorted(
            filter(outcome.time_us, list(outcome.records)), key=lambda each: outcome.time_us(each) or 0
        )
        firsts: dict[Any, Row] = {}
        for row in ranking.rows[: ranking.legal]:
            firsts.setdefault((row[at[0]], row[at[1]]), row)
        chosen |= {cell: space.schedule(row) for cell, row in firsts.items() if cell in chosen}
        chosen |= {(getattr(each, x), getattr(each, y)): each for each in reversed(measured)}
    pricer = Pricer(outcome.problem, space, outcome.machine)
    pricer.times([space.row(each) for each in chosen.values()])

    def cell(schedule: Schedule) -> Cell:
        predicted, reason = pricer.known[space.row(schedule)]
        record = outcome.records.get(schedule)
        measured_us = outcome.time_us(schedule) if record else None
        return Cell(schedule, None if reason else predicted, measured_us, record.reason if record else reason)

    return Heatmap(xs, ys, [[cell(chosen[across, up]) for across in xs] for up in ys], centre)


def _axis(outcome: Outcome, name: str, place: int, own: Any) -> list[Any]:
    offered = outcome.ranking.space.values[name]
    ranked = dict.fromkeys([own, *(row[place] for row in outcome.ranking.rows), *offered])
    return sorted(list(ranked)[:MOST_VALUES], key=lambda value: (value is not None, value))
