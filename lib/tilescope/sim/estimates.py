"""Quick estimates: many problems or many schedules, priced in one call."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilescope.plan.columns import describe_sequences, gather, schedule_at, sequence_table
from tilescope.sim.cost import price
from tilescope.sim.lowering import NO_SCHEDULE, Group, lower, on_cpu, resolve_all, resolve_columns
from tilescope.sim.machines import MachineLike, get_machine
from tilescope.sim.pipeline import Floats
from tilescope.spec.errors import InputError
from tilescope.spec.limits import MAX_LENGTH
from tilescope.spec.machine import Machine
from tilescope.spec.problem import Attention, Problem
from tilescope.spec.schedule import Schedule


@dataclass(frozen=True)
class Estimates:
    """Simulated figures, in the order of the call's problems. They are NaN where a tile cannot run."""

    predicted_us: Floats
    flops: Floats  # that the problem needs, without padding
    memory_bytes: Floats  # to and from main memory
    legal: NDArray[np.bool_]
    family: NDArray[np.str_]  # of kernels; `machine.accuracy` has each family's error

    def __len__(self) -> int:
        return len(self.predicted_us)


def resolve(problem: Problem, schedule: Schedule | None = None, machine: MachineLike = "cpu") -> Schedule:
    """The schedule with its open fields filled as this machine's kernels would fill them.

    On the CPU, split_kv may stay open: each sequence then gets the split that suits its own length.
    """
    machine = get_machine(machine, measure=False)
    if machine.kind == "cpu":
        return on_cpu(problem, schedule or NO_SCHEDULE, machine)
    (group,) = resolve_all([problem], [schedule or NO_SCHEDULE], machine)
    return schedule_at(group.columns, 0)


def estimate(
    problems: Problem | Sequence[Problem],
    schedules: Schedule | Sequence[Schedule | None] | None = None,
    machine: MachineLike = "cpu",
) -> Estimates:
    """Prices each problem with its schedule. A single problem, or a single schedule, serves for all."""
    machine = get_machine(machine)
    shapes = list(problems) if isinstance(problems, Sequence) else [problems]
    given = list(schedules) if isinstance(schedules, Sequence) else [schedules] * len(shapes)
    if not isinstance(problems, Sequence):
        shapes *= len(given)
    if len(shapes) != len(given):
        raise InputError(f"there are {len(shapes)} problems but {len(given)} schedules; give one for each")
    groups = resolve_all(shapes, [schedule or NO_SCHEDULE for schedule in given], machine)
    return _price_groups(groups, shapes, machine)


def estimate_batches(
    problem: Attention,
    batch_sizes: ArrayLike,
    q_lens: ArrayLike,
    kv_lens: ArrayLike,
    schedule: Schedule | None = None,
    machine: MachineLike = "cpu",
    copies: ArrayLike = 1,
) -> Estimates:
    """Prices many batches of one attention layer, with no Problem built for each: a replay's steps.

    `q_lens` and `kv_lens` list the sequences of one batch after another, `batch_sizes[i]` of them for
    batch i. An entry stands for `copies` equal sequences. The lengths in `problem` are not used.
    """
    machine = get_machine(machine)
    sizes, keys = np.asarray(batch_sizes, np.int64), np.asarray(kv_lens, np.int64)
    queries, times = (np.asarray(given, np.int64) for given in (q_lens, copies))
    if sizes.ndim != 1 or keys.shape != (sizes.sum(),) or sizes.min(initial=1) < 1:
        raise InputError("batch_sizes must be positive, and add up to the number of kv_lens")
    if {queries.shape, times.shape} - {(), keys.shape}:
        raise InputError(f"q_lens and copies must each be one number, or {len(keys)} as kv_lens is")
    queries, times = queries + 0 * keys, times + 0 * keys
    if ((queries < 0) | (keys < 0) | (keys > MAX_LENGTH) | (queries > MAX_LENGTH) | (times < 1)).any():
        raise InputError(f"lengths must lie between 0 and {MAX_LENGTH:,}, and copies must be positive")
    for name in ("sparse", "head_keep", "inactive", "shared_prefix"):
        if getattr(problem, name):
            raise InputError(f"{name} belongs to one batch; price such problems with estimate")
    if not len(sizes):
        return _price_groups([], [], machine)
    schedule = schedule or NO_SCHEDULE
    if machine.kind == "cpu":  # its defaults look at each batch's lengths
        ends = np.add.reduceat(times, sizes.cumsum() - sizes).cumsum()[:-1]
        batches = zip(np.split(queries.repeat(times), ends), np.split(keys.repeat(times), ends), strict=True)
        shapes = [problem.replace(batch=len(kv), q_len=q, kv_len=kv) for q, kv in batches]
        return estimate(shapes, schedule, machine)
    columns = gather([problem], [schedule])[0].take(0 * sizes)
    sequences = sequence_table(queries, keys, 0, times)
    if problem.top_k:
        sequences = sequence_table(
            queries.clip(0, 1), problem.top_k * (keys > 0), 0, (times * queries).clip(1), 0
        )
    describe_sequences(columns, sequences, sizes)
    groups = resolve_columns("attention", np.arange(len(sizes)), columns, sequences, machine)
    return _price_groups(groups, [problem] * len(sizes), machine)


def _price_groups(groups: Iterable[Group], problems: Sequence[Problem], machine: Machine) -> Estimates:
    figures = np.full((3, len(problems)), np.nan)
    legal, family = np.zeros(len(problems), bool), np.full(len(problems), "", "U20")
    for group in groups:
        legal[group.rows], family[group.rows] = group.legal, group.family
        for rows, work in lower(group, problems, machine):
            priced = price(work, machine)
            figures[:, rows] = priced.total, work.problems.flops, priced.prices.memory_bytes
    return Estimates(figures[0], figures[1], figures[2], legal, family)
