"""For a device that is out of reach: a shortlist to time there, and those timings read back."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from tilescope.sim.timings import Timings, row_fields
from tilescope.spec.errors import InputError
from tilescope.spec.field_text import to_text
from tilescope.spec.problem import Problem
from tilescope.spec.schedule import Schedule
from tilescope.tune.cases import Case
from tilescope.tune.outcome import Outcome, Record
from tilescope.tune.surrogate import Surrogate

DEVICE = "device"  # the phase of timings that were read from a file
SHORTLIST = 8


def shortlist(outcome: Outcome, count: int) -> list[Schedule]:
    """The current config, the simulator's first, and the likeliest to win if the simulator is wrong."""
    picks, _ = Surrogate(outcome.ranking).pick({}, set(), count)
    current = [outcome.current] if outcome.current and outcome.predicted_us(outcome.current) else []
    return list(dict.fromkeys([*current, *map(outcome.ranking.schedule, picks)]))


def shortlist_rows(outcome: Outcome, count: int) -> Iterator[dict[str, Any]]:
    """As `tilescope predict` and `calibrate` read them, with `measured_us` left to fill in."""
    problem = row_fields(outcome.problem)
    for schedule in shortlist(outcome, count):
        fields = problem | schedule.model_dump(exclude_none=True)
        cells = {
            name: f"[{to_text(each)}]" if isinstance(each, tuple) else to_text(each)
            for name, each in fields.items()
        }
        parameters = " ".join(
            f"{name}={to_text(each)}" for name, each in outcome.target.parameters(schedule).items()
        )
        yield cells | {
            "parameters": parameters,
            "predicted_us": outcome.predicted_us(schedule),
            "measured_us": None,
        }


def timings_of(case: Case, timings: Timings) -> dict[Schedule, list[float]]:
    """Rows of one schedule are its repeats. A row without a time is passed over."""
    wanted, found = _rounded(case.experiment.problem), dict[Schedule, list[float]]()
    matches = {
        id(each): _rounded(each) == wanted for each in {id(one): one for one in timings.problems}.values()
    }
    for problem, schedule, time in zip(
        timings.problems, timings.schedules, timings.measured_us.tolist(), strict=True
    ):
        if matches[id(problem)] and np.isfinite(time):
            found.setdefault(schedule, []).append(time)
    if not found:
        raise InputError(
            f"the timings have no measured_us for {case.label}; fill that column in, "
            "and give the same problem as for the shortlist"
        )
    return found


def take_timings(outcome: Outcome, times: dict[Schedule, list[float]], current: Schedule) -> None:
    for schedule, repeats in times.items():
        record = outcome.records.setdefault(schedule.over(outcome.ranking.space.base), Record({DEVICE: []}))
        record.times[DEVICE] += repeats
    if current in outcome.records:
        outcome.current = current
    outcome.settle(DEVICE, [each for each in outcome.records if outcome.may_win(each)], paired=False)


def _rounded(problem: Problem | Any) -> Any:
    """A spreadsheet keeps only so many digits of a softmax scale."""
    return json.loads(problem.model_dump_json(), parse_float=lambda text: f"{float(text):.5g}")
