"""The plan of a matmul, a row operation or a transfer: a grid of equal tiles with ragged edges."""

from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from tilescope.plan.defaults import cpu_schedule
from tilescope.plan.tiling import Ints, ceil_div, check_count
from tilescope.spec.errors import InputError
from tilescope.spec.limits import MAX_TASKS
from tilescope.spec.problem import Matmul, RowOp, Transfer
from tilescope.spec.schedule import MatmulOrder, Schedule

# Mirrors ts_grid_task of kernels_c/api.h, field for field.
TASK = np.dtype(
    [(name, np.int32) for name in ("batch", "row", "rows", "column", "columns", "k_begin", "k_end", "split")]
)


def grid_runs(extents: Any, tiles: Any) -> tuple[Ints, Ints]:
    """Tiles of equal shape, for [..., axes] extents and tile sizes.

    Returns counts [..., 2 ** axes] and shapes [..., 2 ** axes, axes]: each axis is whole or the ragged edge.
    """
    whole, rest = np.divmod(np.asarray(extents, np.int64)[..., None, :], np.asarray(tiles)[..., None, :])
    axes = whole.shape[-1]
    at_edge = np.indices((2,) * axes).reshape(axes, -1).T == 1
    counts = np.where(at_edge, rest > 0, whole).prod(axis=-1)
    return counts, np.where(at_edge, rest, np.asarray(tiles)[..., None, :])


@dataclass(frozen=True, eq=False)
class GridPlan:
    """A task is one tile of the output over one split of K, which it walks in steps of tile_k.

    Row operations and transfers have a K of 1.
    """

    problem: Matmul | RowOp | Transfer
    schedule: Schedule  # with its defaults filled in
    batch: int
    extents: tuple[int, int, int]  # rows, columns, K
    tile: tuple[int, int, int]  # rows, columns and the split of K, none past its extent
    tile_k: int

    @property
    def grid(self) -> tuple[int, int, int]:
        rows, columns, splits = map(ceil_div, self.extents, self.tile)
        return rows, columns, splits

    @property
    def task_count(self) -> int:
        rows, columns, splits = self.grid
        return self.batch * rows * columns * splits

    def runs(self) -> tuple[Ints, Ints]:
        """Counts [run] and shapes [run, (rows, columns, K)] of the identical tasks: at most eight runs."""
        counts, shapes = grid_runs(self.extents, self.tile)
        return counts[counts > 0] * self.batch, shapes[counts > 0]

    def tasks(self, begin: int = 0, end: int | None = None) -> NDArray[Any]:
        """A range of the TASKs, in the order in which cores take them."""
        end = self.task_count if end is None else min(end, self.task_count)
        check_count(end - begin, MAX_TASKS, "tasks", "use larger tiles")
        rows, columns, splits = self.grid
        place, split = np.divmod(np.arange(begin, end), splits)
        batch, place = np.divmod(place, rows * columns)
        by_columns = self.schedule.order == "columns"
        outers, inners = (columns, rows) if by_columns else (rows, columns)
        swizzle = self.schedule.swizzle or 1
        band, place = np.divmod(place, swizzle * inners)
        inner, outer = np.divmod(place, np.minimum(swizzle, outers - band * swizzle))
        outer += band * swizzle
        first = np.array([inner, outer, split] if by_columns else [outer, inner, split]).T * self.tile
        size = np.minimum(self.tile, self.extents - first)
        (row, column, k), (height, width, depth) = first.T, size.T
        table = np.array([batch, row, height, column, width, k, k + depth, split], np.int32).T
        return np.ascontiguousarray(table).view(TASK)[:, 0]


def plan_grid(
    problem: Matmul | RowOp | Transfer, schedule: Schedule | None = None, threads: int | None = None
) -> GridPlan:
    """Open fields of `schedule` take the C kernels' defaults."""
    defaults = cpu_schedule(problem, threads)
    schedule = schedule.over(defaults) if schedule else defaults
    if isinstance(problem, Matmul):
        if schedule.order not in get_args(MatmulOrder):
            raise InputError(f"order {schedule.order!r} is attention's; a matmul takes rows or columns")
        batch, m, n, k = problem.batch, problem.m, problem.n, problem.k
    else:
        batch, m, n, k = 1, problem.rows, problem.width, 1
    assert schedule.tile_m and schedule.tile_n
    tile = min(schedule.tile_m, m), min(schedule.tile_n, n), min(schedule.split_k or k, k)
    return GridPlan(problem, schedule, batch, (m, n, k), tile, min(schedule.tile_k or k, tile[2]))
