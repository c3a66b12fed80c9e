"""The plan of a matmul, a row operation or a transfer: a grid of equal tiles with ragged edges."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from tilescope.plan.defaults import cpu_schedule
from tilescope.plan.tiling import Ints, ceil_div, check_count, unroll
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

    Row operations and transfers have a K of 1. In a grouped matmul the row tiles start afresh at each
    expert, and a task's `batch` is its expert.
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
        return rows if self.expert_tiles is None else self.expert_tiles.shape[1], columns, splits

    @cached_property
    def expert_tiles(self) -> Ints | None:
        """Of a grouped matmul, [3, row tile]: its expert, its first row and its rows."""
        if not isinstance(self.problem, Matmul) or not self.problem.expert_rows:
            return None
        counts, size = np.array(self.problem.expert_rows), self.tile[0]
        expert, place = unroll(ceil_div(counts, size))
        rows = np.minimum(counts[expert] - place * size, size)
        return np.array([expert, rows.cumsum() - rows, rows])

    def row_tile(self, index: Any) -> tuple[Any, Any]:
        """The first row and the rows of one row tile, or of an array of them."""
        if self.expert_tiles is not None:
            return self.expert_tiles[1, index], self.expert_tiles[2, index]
        return index * self.tile[0], np.minimum(self.tile[0], self.extents[0] - index * self.tile[0])

    def row_tile_of(self, row: Any) -> Any:
        if self.expert_tiles is None:
            return row // self.tile[0]
        return np.searchsorted(self.expert_tiles[1], row, "right") - 1

    @property
    def task_count(self) -> int:
        rows, columns, splits = self.grid
        return self.batch * rows * columns * splits

    def runs(self) -> tuple[Ints, Ints]:
        """Counts [run] and shapes [run, (rows, columns, K)] of the identical tasks."""
        if self.expert_tiles is None:
            counts, shapes = grid_runs(self.extents, self.tile)
        else:
            heights, copies = np.unique(self.expert_tiles[2], return_counts=True)
            counts, shapes = grid_runs([(rows, *self.extents[1:]) for rows in heights], self.tile)
            counts = counts * copies[:, None]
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
        down, across = (inner, outer) if by_columns else (outer, inner)
        (row, height), column, k = self.row_tile(down), across * self.tile[1], split * self.tile[2]
        width = np.minimum(self.tile[1], self.extents[1] - column)
        depth = np.minimum(self.tile[2], self.extents[2] - k)
        if self.expert_tiles is not None:
            batch = self.expert_tiles[0, down]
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
