"""From problems and schedules to Work: open fields are filled, and like problems are put together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilescope.plan.accelerators import choose_kernels, fill_defaults, matmul_candidates
from tilescope.plan.capacity import legal
from tilescope.plan.columns import OPEN, Columns, gather, sequences_of
from tilescope.plan.defaults import cpu_schedule
from tilescope.plan.tiling import Ints
from tilescope.sim.attention import attention_work
from tilescope.sim.cost import price
from tilescope.sim.grid import grid_work
from tilescope.sim.work import Work
from tilescope.spec.machine import KERNEL_NAMES, KernelName, Machine
from tilescope.spec.problem import Attention, Problem
from tilescope.spec.schedule import Schedule

NO_SCHEDULE = Schedule()
_CHUNK_TILES = 1 << 19  # query tiles cut at once, which bounds the memory of a large table
_CHUNK_CANDIDATES = 1 << 13  # priced at once, so that the arrays stay in the CPU's cache


@dataclass(frozen=True)
class Group:
    """Problems of one operation and one family of kernels, with no field of their schedules open."""

    op: str
    family: KernelName
    rows: Ints  # their places in the caller's list
    columns: Columns
    sequences: Columns | None
    legal: NDArray[np.bool_]

    def take(self, chosen: Any) -> "Group":
        return replace(
            self, rows=self.rows[chosen], columns=self.columns.take(chosen), legal=self.legal[chosen]
        )


def on_cpu(problem: Problem, schedule: Schedule, machine: Machine) -> Schedule:
    stored = problem.as_stored() if isinstance(problem, Attention) else problem
    return schedule.over(cpu_schedule(stored, machine.cores))


def resolve_all(
    problems: Sequence[Problem], schedules: Sequence[Schedule], machine: Machine
) -> Iterator[Group]:
    by_op: dict[str, list[int]] = {}
    for row, problem in enumerate(problems):
        by_op.setdefault("row" if problem.op == "transfer" else problem.op, []).append(row)
    for op, rows in by_op.items():
        given = [schedules[row] for row in rows]
        if machine.kind == "cpu":
            given = [on_cpu(problems[row], schedules[row], machine) for row in rows]
        columns, sequences = gather([problems[row] for row in rows], given)
        yield from resolve_columns(op, np.array(rows), columns, sequences, machine)


def resolve_columns(
    op: str, rows: Ints, columns: Columns, sequences: Columns | None, machine: Machine
) -> Iterator[Group]:
    families = choose_kernels(op, columns, machine)
    for place in np.unique(families):
        family, chosen = KERNEL_NAMES[place], families == place
        kernel = machine.kernel(family)
        own = columns if chosen.all() else columns.take(chosen)
        if machine.kind != "cpu":
            if op == "matmul" and ((own.tile_m == OPEN) | (own.tile_n == OPEN)).any():
                own = _as_a_library_would(own, family, machine)
            fill_defaults(op, own, sequences, machine, kernel)
        yield Group(op, family, rows[chosen], own, sequences, legal(op, own, machine, kernel))


def _as_a_library_would(columns: Columns, family: KernelName, machine: Machine) -> Columns:
    """A tuned library has a list of tiles, and uses the fastest."""
    kernel = machine.kernel(family)
    row, candidates = matmul_candidates(columns, machine, kernel)
    fill_defaults("matmul", candidates, None, machine, kernel)
    times = np.where(legal("matmul", candidates, machine, kernel), 0, np.inf)
    for begin in range(0, len(row), _CHUNK_CANDIDATES):
        some = slice(begin, begin + _CHUNK_CANDIDATES)
        times[some] += price(grid_work("matmul", family, candidates.take(some), machine), machine).total
    ranked = np.lexsort((times.astype(np.float32), row))  # rounded, so that a tie always goes to the first
    return candidates.take(ranked[np.searchsorted(row, np.arange(len(columns)))])


def lower(group: Group, problems: Sequence[Problem], machine: Machine) -> Iterator[tuple[Ints, Work]]:
    """The Work of a group's legal rows, with their places in `problems`."""
    group = group if group.legal.all() else group.take(group.legal)
    if not len(group.rows):
        return
    if group.sequences is None:
        yield group.rows, grid_work(group.op, group.family, group.columns, machine)
        return
    columns = group.columns
    owner, own = sequences_of(columns, group.sequences)
    tiles = np.bincount(owner, own.q_len * columns.group[owner] // columns.tile_q[owner] + 1)
    variants = {"cpu": 0 * columns.overlap, "gpu": columns.overlap, "ascend": columns.pipeline}[machine.kind]
    parts = (tiles.cumsum() - tiles) // _CHUNK_TILES * 2 + variants
    for part in np.unique(parts):
        some = group if (parts == part).all() else group.take(parts == part)
        patterned: dict[int, Any] = {
            row: problems[some.rows[row]] for row in np.flatnonzero(some.columns.sparse).tolist()
        }
        work = attention_work(group.family, bool(part % 2), some.columns, group.sequences, machine, patterned)
        yield some.rows, work
