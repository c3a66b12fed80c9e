"""The work of matmuls, row operations and transfers: their grids of tiles, as runs of tasks."""

from typing import Any

import numpy as np

from tilescope.plan.capacity import residents
from tilescope.plan.columns import CHOICES, Columns
from tilescope.plan.grid import grid_runs
from tilescope.plan.tiling import Ints, ceil_div, check_count, unroll
from tilescope.sim.work import PERSISTENT, Work, merged_tasks
from tilescope.spec.machine import KernelName, Machine

_MOST_TURNS = 16
_EDGE_BITS = np.array([4, 2, 1])  # how `grid_runs` numbers the tiles at the edges of rows, columns and K
_MOST_TASKS = 1 << 52  # that a float counts exactly


def grid_work(op: str, family: KernelName, problems: Columns, machine: Machine) -> Work:
    kernel = machine.kernel(family)
    extents = np.stack([problems.m, problems.n, problems.k], axis=1).astype(np.int64)
    split = np.where(problems.split_k > 0, problems.split_k, problems.k)
    tiles = np.minimum(np.stack([problems.tile_m, problems.tile_n, split], axis=1), extents)
    problems.grid = grid = ceil_div(extents, tiles)
    problems.row_tiles = grid[:, 0].astype(float)  # in each product; the mean, if they differ
    grouped = np.flatnonzero(problems.grouped) if op == "matmul" else np.zeros(0, np.int64)
    for row in grouped.tolist():
        expert_rows = np.array(problems.grouped[row].expert_rows)
        problems.row_tiles[row] = ceil_div(expert_rows, tiles[row, 0]).sum() / problems.batch[row]
    problems.tasks = np.rint(problems.row_tiles * problems.batch) * grid[:, 1] * grid[:, 2]
    check_count(int(problems.tasks.max()), _MOST_TASKS, "tasks", "use larger tiles")
    dispatched = (problems.pipeline == 1) & (machine.kind == "ascend")
    counts: Any
    shapes: Any
    if machine.kind == "gpu":  # a block at the edge does all the arithmetic of a whole one
        counts, shapes = grid.prod(axis=1, keepdims=True, dtype=float), (extents / grid)[:, None]
    else:
        counts, shapes = grid_runs(extents, tiles)
        if op == "matmul" and (mixed := dispatched & (problems.l1_reuse * problems.n_buffer > 1)).any():
            # A merged task holds whole tiles and edges alike, so all are priced at the mean.
            counts[mixed], shapes = 0, shapes.astype(float)
            counts[mixed, 0], shapes[mixed, 0] = grid[mixed].prod(axis=1), (extents / grid)[mixed]
    counts = counts * problems.batch[:, None].astype(float)
    if len(grouped):  # the experts' tasks have any number of rows, and are priced at the mean
        counts[grouped], shapes = 0, shapes.astype(float)
        counts[grouped, 0], shapes[grouped, 0] = problems.tasks[grouped], (extents / grid)[grouped]
        shapes[grouped, 0, 0] = (problems.mean_m / problems.row_tiles)[grouped]
    problem, place = np.nonzero(counts[:, ::-1])  # edges first, since the last task is most likely whole
    place = counts.shape[1] - 1 - place
    rows, columns, depth = shapes[problem, place].T
    walked = tiles[problem, 2] if machine.kind == "gpu" else depth
    steps = np.ceil(walked / np.maximum(problems.tile_k[problem], 1))
    kinds = Columns(problem=problem, key=-place, rows=rows, columns=columns, depth=depth / steps)
    count = counts[problem, place]

    problems.residents = residents(op, problems, machine, kernel)
    problems.bundle = np.ones(len(problems))
    if op == "matmul":
        _matmul_totals(problems, machine)
        if dispatched.any():
            task_bytes = problems.k * (tiles[:, 0] * problems.x_bytes + tiles[:, 1] * problems.w_bytes)
            merged = merged_tasks(problems, problems.tasks, task_bytes, problems.tasks)
            problems.bundle = np.where(dispatched, merged, 1.0)
    else:
        elements = problems.m * problems.n.astype(float)
        problems.flops = elements * (problems.operations + problems.exponentials)
        problems.least_bytes = elements * (problems.x_bytes + problems.y_bytes)
        problems.prepare_bytes = problems.merge_bytes = 0 * elements
    problems.chain = np.where(~dispatched & kernel.persistent, PERSISTENT, problems.bundle)
    runs, turns = Columns(kind=np.arange(len(kinds)), count=count, steps=steps), None
    if machine.kind == "cpu":  # its few threads take the tasks in the plan's order, which ends at the edges
        runs = runs.take(np.lexsort((place, problem)))
    elif op == "matmul" and kernel.in_turn:
        # With one shape of task, or very many tasks, taking turns comes to the same as taking the next.
        uneven = (np.bincount(problem) > 1) & (problems.tasks <= _MOST_TURNS * machine.cores) & ~dispatched
        if uneven.any():
            turns = _turns(problems, np.flatnonzero(uneven), extents % tiles > 0, kinds, machine.cores)
    return Work(op, family, False, problems, kinds, runs, turns)


def _turns(problems: Columns, rows: Ints, ragged: Any, kinds: Columns, cores: int) -> Columns:
    """Core c runs tasks c, c + cores and so on, and every other band is walked backwards, as in CATLASS."""
    which, turn = unroll(problems.tasks[rows].astype(np.int64))
    problem = rows[which]
    grid, swizzle = problems.grid[problem].T, problems.swizzle[problem]
    by_columns = problems.order[problem] == CHOICES["order"].index("columns")
    outers, inners = np.where(by_columns, grid[[1, 0]], grid[:2])
    place, split = np.divmod(turn, grid[2])
    band, place = np.divmod(place % (outers * inners), swizzle * inners)
    width = np.minimum(swizzle, outers - band * swizzle)
    forward, outer = np.divmod(place, width)
    inner, outer = np.where(band % 2, inners - 1 - forward, forward), outer + band * swizzle
    cell = np.array([*np.where(by_columns, [inner, outer], [outer, inner]), split])
    key = -_EDGE_BITS @ ((cell == grid - 1) & ragged[problem].T)
    run = np.searchsorted(kinds.problem * 8 + kinds.key, problem * 8 + key)
    return Columns(
        problem=problem, run=run, core=turn % cores, task=turn + (inner - forward) * width * grid[2]
    )


def grid_kind_keys(work: Work, tasks: Any) -> Ints:
    """The `key` of the kind of each of one problem's plan tasks."""
    sizes = np.array([tasks["rows"], tasks["columns"], tasks["k_end"] - tasks["k_begin"]])
    return np.asarray(-_EDGE_BITS @ (sizes < sizes[:, :1]) * (len(work.kinds) > 1))


def _matmul_totals(problems: Columns, machine: Machine) -> None:
    m, n, k = (problems.batch * problems.mean_m, problems.n * 1.0, problems.k * 1.0)
    problems.x_bytes = problems.x_bits / 8
    if machine.kind == "cpu":  # the C kernels take float32 or int8, and give float32
        problems.x_bytes = np.where(problems.x_bits == 8, 1.0, 4.0)
        problems.y_bytes = 0 * m + 4
    problems.flops = 2 * m * n * k
    problems.result_bytes = m * n * problems.y_bytes * (1 + problems.accumulate)
    inputs = m * k * problems.x_bytes + problems.batch * n * k * problems.w_bytes
    problems.least_bytes = inputs + problems.result_bytes
    problems.prepare_bytes = m * k * 2
    splits = problems.grid[:, 2]
    problems.merge_bytes = np.where(splits > 1, m * n * (4 * splits + problems.y_bytes), 0)
