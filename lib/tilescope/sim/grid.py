"""The work and the stage costs of matmuls, row operations and transfers."""

from typing import Any

import numpy as np

from tilescope.plan.capacity import KIB, THREAD_REGISTERS, loads_in_flight, residents, thread_registers
from tilescope.plan.columns import CHOICES, Columns
from tilescope.plan.grid import grid_runs
from tilescope.plan.tiling import Ints, ceil_div
from tilescope.sim.work import PERSISTENT, Cost, Prices, Rates, Work, merged_tasks
from tilescope.spec.machine import KernelName, Machine

_CONVERT_OPERATIONS = 3  # to turn a quantised weight into a float: unpack, convert, scale


def grid_work(op: str, family: KernelName, problems: Columns, machine: Machine) -> Work:
    kernel = machine.kernel(family)
    extents = np.stack([problems.m, problems.n, problems.k], axis=1).astype(np.int64)
    split = np.where(problems.split_k > 0, problems.split_k, problems.k)
    tiles = np.minimum(np.stack([problems.tile_m, problems.tile_n, split], axis=1), extents)
    problems.grid = grid = ceil_div(extents, tiles)
    if machine.kind == "gpu":  # a block at the edge does all the arithmetic of a whole one
        counts, shapes = grid.prod(axis=1, keepdims=True, dtype=float), (extents / grid)[:, None]
    else:
        counts, shapes = grid_runs(extents, tiles)
    problem, place = np.nonzero(counts[:, ::-1])  # edges first, since the last task is most likely whole
    place = counts.shape[1] - 1 - place
    rows, columns, depth = shapes[problem, place].T
    walked = tiles[problem, 2] if machine.kind == "gpu" else depth
    steps = np.ceil(walked / np.maximum(problems.tile_k[problem], 1))
    kinds = Columns(problem=problem, key=-place, rows=rows, columns=columns, depth=depth / steps)
    count = counts[problem, place] * problems.batch[problem].astype(float)

    problems.tasks = grid.prod(axis=1, dtype=float) * problems.batch
    problems.residents = residents(op, problems, machine, kernel)
    problems.bundle = np.ones(len(problems))
    dispatched = (problems.pipeline == 1) & (machine.kind == "ascend")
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
    return Work(
        op, family, False, problems, kinds, Columns(kind=np.arange(len(kinds)), count=count, steps=steps)
    )


def grid_kind_keys(work: Work, tasks: Any) -> Ints:
    """The `key` of the kind of each of one problem's plan tasks."""
    sizes = np.array([tasks["rows"], tasks["columns"], tasks["k_end"] - tasks["k_begin"]])
    return np.asarray(-np.array([4, 2, 1]) @ (sizes < sizes[:, :1]) * (len(work.kinds) > 1))


def _matmul_totals(problems: Columns, machine: Machine) -> None:
    m, n, k = (problems.batch * 1.0 * problems.m, problems.n * 1.0, problems.k * 1.0)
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


def _matmul_traffic(problems: Columns, rates: Rates) -> tuple[Any, Any]:
    """Bytes read from main memory, and written to it.

    The tasks that run at one time form a block of the output, and fetch its panels of x and w once. The
    next wave finds the outer loop's panels in the shared cache if a wave's worth fits there; the next band
    finds the other operand if all of it fits.
    """
    by_columns = problems.order == CHOICES["order"].index("columns")
    x = problems.k * problems.x_bytes * problems.m
    w = problems.k * problems.w_bytes * problems.n
    rows, columns, splits = problems.grid.T
    outer, inner = np.where(by_columns, w, x), np.where(by_columns, x, w)
    outers, inners = np.where(by_columns, columns, rows), np.where(by_columns, rows, columns)
    wave = np.maximum(rates.machine.cores * problems.residents / splits, 1)
    band = np.minimum(np.minimum(problems.swizzle, outers), wave)
    inner_share = np.minimum(wave / band / inners, 1)
    outer_share = np.minimum(wave / (inner_share * inners) / outers, 1)
    band_share = np.maximum(outer_share, np.minimum(problems.swizzle / outers, 1))
    again = outer * (1 / inner_share - 1) * rates.missed(outer * band_share + inner * inner_share)
    again += inner * (1 / band_share - 1) * rates.missed(inner + outer * band_share)
    read = problems.batch * ((x + w) * rates.cold(problems.least_bytes) + again)
    return read, problems.result_bytes * rates.missed(problems.least_bytes)


def matmul_prices(work: Work, rates: Rates) -> Prices:
    machine, kernel, problems, kinds = rates.machine, rates.kernel, work.problems, work.kinds
    own = problems.take(kinds.problem)
    # Merged tasks that lie side by side load the operand that they share once.
    reuse = np.minimum(np.minimum(own.l1_reuse, own.bundle), own.grid[:, 1]).clip(1)
    x_size = kinds.rows * kinds.depth * own.x_bytes / reuse
    w_size = kinds.columns * kinds.depth * own.w_bytes
    step_size = x_size + w_size
    loaded = np.bincount(kinds.problem, step_size * work.runs.count * work.runs.steps)
    read, written = _matmul_traffic(problems, rates)
    memory = np.minimum(read, loaded) + written

    depth = np.minimum(own.tile_k, own.k)
    x_row = np.where(own.transpose_x, np.minimum(own.tile_m, own.m), depth) * own.x_bytes
    w_row = np.where(own.transpose_w, np.minimum(own.tile_n, own.n), depth) * own.w_bits / 8
    in_order = own.nz if machine.kind == "ascend" else machine.kind == "cpu"
    unused = (x_size * rates.unused(x_row) + w_size * rates.unused(w_row) * (1 - in_order)) / step_size
    result = kinds.rows * kinds.columns * np.where(own.grid[:, 2] > 1, 4, own.y_bytes * (1 + own.accumulate))
    dispatched = (own.pipeline == 1) & (machine.kind == "ascend")
    stages = {
        "setup": Cost(np.where(dispatched, machine.dispatch_us, kernel.task_us) / own.bundle),
        "load": rates.load(step_size, step_size * (memory / loaded)[kinds.problem], unused),
        "sync": Cost(kernel.step_us),
        "store": rates.store(result),
    }
    arithmetic = {"cpu": _cpu_matmul, "gpu": _gpu_matmul, "ascend": _ascend_matmul}[machine.kind]
    return Prices(stages, arithmetic(stages, own, kinds, rates), loaded, memory)


def _cpu_matmul(stages: dict[str, Cost], own: Columns, kinds: Columns, rates: Rates) -> dict[str, Any]:
    rows = np.ceil(kinds.rows / rates.kernel.row_granule) * rates.kernel.row_granule
    stages["convert"] = Cost(rates.vector_us(kinds.columns * kinds.depth * _CONVERT_OPERATIONS))
    stages["matmul"] = Cost(
        rates.matrix_us(rows * kinds.columns * kinds.depth, np.where(own.x_bits == 8, 8, 32))
    )
    stages["feed"] = Cost(rates.feed_us(kinds.rows * kinds.columns * 8, 0))
    return {"stages": 2, "accumulators": 2}


def _gpu_matmul(stages: dict[str, Cost], own: Columns, kinds: Columns, rates: Rates) -> dict[str, Any]:
    machine, kernel = rates.machine, rates.kernel
    m, n, k, warps = np.maximum(own.tile_m, 16), own.tile_n, own.tile_k, own.warps
    # Warps tile the block as squarely as they can. Each reads its own rows of x and of w from shared memory.
    down = (2 ** np.floor(np.log2(warps * m / n) / 2 + 0.5)).clip(1, np.minimum(warps, m / 16))
    across = warps / down
    speed = 1.0
    if machine.warp_group_rows:
        grouped = (m >= machine.warp_group_rows) & (warps >= 4)
        down = np.where(grouped, m / machine.warp_group_rows, down)
        across = np.where(grouped, np.maximum(warps / 4 / down, 1), across)
        speed = np.where(grouped, 1, machine.small_tile_speed)
    spilled = np.maximum(thread_registers("matmul", own) - THREAD_REGISTERS, 0) * warps * 32 * 8
    feed = rates.feed_us(m * k * own.x_bytes * (1 + across) + spilled, n * k * own.w_bits / 8 * (1 + down))
    converted = n * k * down * (own.w_bits < own.x_bits)
    stages["feed"] = rates.on_core(feed, warps, kernel.operand_overlap)
    stages["convert"] = rates.on_core(
        rates.vector_us(converted * _CONVERT_OPERATIONS), warps, kernel.operand_overlap
    )
    stages["matmul"] = rates.on_core(rates.matrix_us(m * n * k, own.x_bits) / speed, warps)
    # Without producer warps, the same warps issue the loads, 16 bytes a thread.
    issue = np.where(own.producer == 1, 0, rates.vector_us((m * own.x_bytes + n * own.w_bytes) * k / 16))
    stages["sync"] = Cost(kernel.step_us + rates.on_core(issue, warps).alone, issue)
    return {
        "stages": loads_in_flight(own, kernel),
        "accumulators": 1 + (m * n * 8 <= machine.registers_kib * KIB / 2),
    }


def _ascend_matmul(stages: dict[str, Cost], own: Columns, kinds: Columns, rates: Rates) -> dict[str, Any]:
    l0 = own.l0.T
    stages["feed"], stages["matmul"], doubled = rates.cube(
        kinds.rows, kinds.columns, kinds.depth, l0, own.x_bytes
    )
    converted = kinds.columns * kinds.depth * (own.w_bits < own.x_bits)
    stages["convert"] = Cost(rates.vector_us(converted * _CONVERT_OPERATIONS), stream=stages["feed"].stream)
    spare = l0[0] * l0[1] * 8 <= rates.machine.l0c_kib * KIB
    return {"stages": own.stages, "operands": 1 + doubled, "accumulators": 1 + spare}


def row_prices(work: Work, rates: Rates) -> Prices:
    machine, kernel, problems, kinds = rates.machine, rates.kernel, work.problems, work.kinds
    own = problems.take(kinds.problem)
    elements = kinds.rows * kinds.columns
    passes = 1 + (own.reduces & (own.grid[:, 1] > 1))  # a cut reduction reads its rows a second time
    read = elements * own.x_bytes * passes
    # An NZ cache takes a row as separate pieces of 32 bytes.
    written = elements * own.y_bytes * (1 + kernel.line_waste * rates.unused(32) * (own.nz & own.scatter))
    memory = problems.least_bytes * rates.cold(problems.least_bytes)
    from_memory = (memory / (problems.m * problems.n))[kinds.problem] * elements
    widened = own.reduces & (own.combine_axis == 0)
    operations = own.operations + widened
    compute = rates.vector_us(
        elements * operations, elements * own.exponentials, operations + own.exponentials
    )
    cores, ascend = machine.vector_cores, machine.kind == "ascend"
    unused = rates.unused(kinds.columns * own.x_bytes) * (own.grid[:, 1] > 1)
    stages = {
        "load": rates.load(read, from_memory, unused, cores * machine.vector_load_rate if ascend else None),
        "compute": Cost(compute, compute),
        "store": rates.store(written, cores * machine.vector_store_rate if ascend else None),
    }
    # The rates are of all the vector cores beside a cube core, and a task has one of them.
    stages = {name: cost._replace(alone=cost.alone * cores) for name, cost in stages.items()}
    stages["setup"] = Cost(np.where(ascend & (own.pipeline == 1), machine.dispatch_us, kernel.task_us))
    loaded = np.bincount(kinds.problem, read * work.runs.count)
    return Prices(stages, {"stages": own.stages.clip(1)}, loaded, memory)
