"""Builds a dispatch table: a few schedules that serve every bucket nearly as well as its own best."""

from collections.abc import Sequence

import numpy as np

from tilescope.sim import estimate
from tilescope.sim.pipeline import Floats
from tilescope.spec.dispatch import Bucket, DispatchTable
from tilescope.spec.errors import InputError
from tilescope.spec.schedule import Schedule
from tilescope.tune.outcome import Outcome
from tilescope.tune.ties import MARGIN

MOST_SHARED = 8  # winners that are measured in every bucket
_CANNOT_RUN = 1e3  # counts as this many times the bucket's best


def winners(outcomes: Sequence[Outcome]) -> list[Schedule]:
    return list(dict.fromkeys(outcome.best for outcome in outcomes if outcome.best))


def simulated_times(outcomes: Sequence[Outcome], schedules: Sequence[Schedule]) -> Floats:
    """[bucket, schedule], NaN where it cannot run."""
    return np.array([estimate(each.problem, schedules, each.machine).predicted_us for each in outcomes])


def cover(times: Floats, most: int | None, enough: float = MARGIN) -> list[int]:
    """Adds the column that lowers the mean loss most, until no bucket loses over `enough`."""
    losses = np.nan_to_num(times / np.nanmin(times, axis=1, keepdims=True), nan=_CANNOT_RUN) - 1
    chosen: list[int] = []
    present = np.full(len(times), np.inf)
    while len(chosen) < (most or times.shape[1]) and present.max() > enough:
        chosen.append(int(np.minimum(losses, present[:, None]).mean(axis=0).argmin()))
        present = np.minimum(present, losses[:, chosen[-1]])
    return chosen


def build_table(
    outcomes: Sequence[Outcome], schedules: Sequence[Schedule], times: Floats, most: int | None, label: str
) -> DispatchTable:
    """`times` is [bucket, schedule], with NaN where there is none. Each bucket's own best is among them."""
    chosen, buckets = cover(times, most), []
    for outcome, row in zip(outcomes, times, strict=True):
        if np.isnan(row[chosen]).all():
            raise InputError(f"none of {most} configs serves {outcome.case.label}; allow more configs")
        column = chosen[int(np.nanargmin(row[chosen]))]
        batch, length = outcome.case.bucket or (1, 0)
        schedule, loss = schedules[column], float(row[column] / np.nanmin(row) - 1)
        buckets.append(
            Bucket(
                batch=batch, length=length, schedule=schedule, parameters=outcome.target.parameters(schedule),
                time_us=None if outcome.sample else float(row[column]), loss=loss,
            )
        )  # fmt: skip
    return DispatchTable(op=outcomes[0].problem.op, times=label, buckets=buckets)
