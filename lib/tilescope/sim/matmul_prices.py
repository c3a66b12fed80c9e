"""The stage costs of a matmul."""

from typing import Any

import numpy as np

from tilescope.plan.capacity import KIB, THREAD_REGISTERS, loads_in_flight, thread_registers
from tilescope.plan.columns import CHOICES, Columns
from tilescope.sim.cpu_prices import cpu_matmul
from tilescope.sim.work import Cost, Prices, Rates, Work

_CONVERT_OPERATIONS = 3  # to turn a quantised weight into a float: unpack, convert, scale


def _matmul_traffic(problems: Columns, rates: Rates) -> tuple[Any, Any, Any]:
    """Bytes read from main memory, bytes written to it, and the share of w that starts there.

    The tasks that run at one time form a block of the output, and fetch its panels of x and w once. The
    next wave finds the outer loop's panels in the shared cache if a wave's worth fits there; the next band
    finds the other operand if all of it fits.
    """
    by_columns = problems.order == CHOICES["order"].index("columns")
    x = problems.k * problems.x_bytes * problems.mean_m
    w = problems.k * problems.w_bytes * problems.n
    rows, (columns, splits) = problems.row_tiles, problems.grid.T[1:]
    outer, inner = np.where(by_columns, w, x), np.where(by_columns, x, w)
    outers, inners = np.where(by_columns, columns, rows), np.where(by_columns, rows, columns)
    wave = np.maximum(rates.machine.cores * problems.residents / splits, 1)
    band = np.minimum(np.minimum(problems.swizzle, outers), wave)
    inner_share = np.minimum(wave / band / inners, 1)
    outer_share = np.minimum(wave / (inner_share * inners) / outers, 1)
    band_share = np.maximum(outer_share, np.minimum(problems.swizzle / outers, 1))
    again = outer * (1 / inner_share - 1) * rates.missed(outer * band_share + inner * inner_share)
    again += inner * (1 / band_share - 1) * rates.missed(inner + outer * band_share)
    # Over a long K, the tasks of a wave drift apart, until one no longer finds what another has loaded.
    apart = rates.kernel.drift * (outer * outer_share + inner * inner_share) / (rates.machine.l2_mib * 2**20)
    again += (outer * inners + inner * outers - x - w) * apart / (1 + apart)
    # x has just been written by the operation before, while other layers' weights have passed through since.
    other_weights = problems.batch * w * (rates.kernel.weight_sets - 1)
    cold = rates.cold(problems.least_bytes + other_weights)
    read = problems.batch * (x * rates.cold(problems.least_bytes) + w * cold + again)
    return read, problems.result_bytes * rates.missed(problems.least_bytes + other_weights), cold


def matmul_prices(work: Work, rates: Rates) -> Prices:
    machine, kernel, problems, kinds = rates.machine, rates.kernel, work.problems, work.kinds
    own = problems.take(kinds.problem)
    # Merged tasks that lie side by side load the operand that they share once.
    reuse = np.minimum(np.minimum(own.l1_reuse, own.bundle), own.grid[:, 1]).clip(1)
    x_size = kinds.rows * kinds.depth * own.x_bytes / reuse
    w_size = kinds.columns * kinds.depth * own.w_bytes
    step_size = x_size + w_size
    loaded = np.bincount(kinds.problem, step_size * work.runs.count * work.runs.steps)
    read, written, cold = _matmul_traffic(problems, rates)
    memory = np.minimum(read, loaded) + written

    depth = np.minimum(own.tile_k, own.k)
    x_row = np.where(own.transpose_x, np.minimum(own.tile_m, own.m), depth) * own.x_bytes
    w_row = np.where(own.transpose_w, np.minimum(own.tile_n, own.n), depth) * own.w_bits / 8
    if machine.kind == "cpu":  # quantised weights are packed 16 columns at a time
        w_row = np.where(own.w_bits <= 8, 16 * depth * own.w_bits / 8, w_row)
    in_order = own.nz & (machine.kind == "ascend")
    x_waste, w_waste = np.array(rates.waste(x_row)), np.array(rates.waste(w_row)) * (1 - in_order)
    # On the chip each operand counts by its share of a tile, and in main memory by its share of the problem.
    x_whole, w_whole = own.mean_m * own.x_bytes, own.n * own.w_bytes
    x_share = np.array([x_size / step_size, x_whole / (x_whole + w_whole)])
    waste = x_share * x_waste + (1 - x_share) * w_waste
    result = kinds.rows * kinds.columns * np.where(own.grid[:, 2] > 1, 4, own.y_bytes * (1 + own.accumulate))
    dispatched = (own.pipeline == 1) & (machine.kind == "ascend")
    stages = {
        "setup": Cost(np.where(dispatched, machine.dispatch_us, kernel.task_us) / own.bundle),
        "load": rates.load(
            step_size, step_size * (memory / loaded)[kinds.problem], cold[kinds.problem], waste
        ),
        "sync": Cost(kernel.step_us),
        "store": rates.store(result),
    }
    arithmetic = {"cpu": cpu_matmul, "gpu": _gpu_matmul, "ascend": _ascend_matmul}[machine.kind]
    return Prices(stages, arithmetic(stages, own, kinds, rates), loaded, memory)


def _gpu_matmul(stages: dict[str, Cost], own: Columns, kinds: Columns, rates: Rates) -> dict[str, Any]:
    machine, kernel = rates.machine, rates.kernel
    m, n, k, warps = np.maximum(own.tile_m, 16), own.tile_n, own.tile_k, own.warps
    # Warps tile the block as squarely as they can. Each reads its own rows of x and of w from shared memory.
    down = (2 ** np.floor(np.log2(warps * m / n) / 2 + 0.5)).clip(1, np.minimum(warps, m / 16))
    across = warps / down
    speed, converts = np.ones(len(own)), own.w_bits < own.x_bits
    depth, converters, w_fed = loads_in_flight(own, kernel), down, own.w_bits / 8
    if machine.warp_group_rows:
        grouped = (m >= machine.warp_group_rows) & (warps >= 4)
        down = np.where(grouped, m / machine.warp_group_rows, down)
        across = np.where(grouped, np.maximum(warps / 4 / down, 1), across)
        speed = np.where(grouped, 1, machine.small_tile_speed)
        # A warp group reads w from shared memory, so a block converts it once on the way there. Only
        # producer warps can do that ahead of time.
        converters, w_fed = np.where(grouped, 1, down), np.where(grouped, own.x_bytes, w_fed)
        depth = np.where(grouped & converts & (own.producer != 1), 1, depth)
    spilled = np.maximum(thread_registers("matmul", own) - THREAD_REGISTERS, 0) * warps * 32 * 8
    written = own.producer != 1  # a producer's bulk copies do not hold up the reads
    feed = rates.feed_us(m * k * own.x_bytes * (written + across) + spilled, n * k * w_fed * (written + down))
    convert = rates.vector_us(n * k * converters * converts * _CONVERT_OPERATIONS)
    stages["feed"] = rates.on_core(feed, warps, kernel.operand_overlap)
    stages["convert"] = rates.on_core(convert, warps, kernel.operand_overlap)
    stages["matmul"] = rates.on_core(rates.matrix_us(m * n * k, own.x_bits) / speed, warps)
    width = np.gcd(own.k * own.x_bits // 8, 16)  # bytes in a thread's load: 16, if the rows are aligned
    issue = (
        rates.issue_us((m * own.x_bytes + n * own.w_bytes) * k / width, own.producer) + kernel.warp_us * warps
    )
    stages["sync"] = Cost(kernel.step_us + rates.on_core(issue, warps).alone, issue)
    spare = m * n * 8 <= machine.registers_kib * KIB / 2
    return {"stages": np.where(width < 4, 1, depth), "accumulators": 1 + spare}


def _ascend_matmul(stages: dict[str, Cost], own: Columns, kinds: Columns, rates: Rates) -> dict[str, Any]:
    l0 = own.l0.T
    stages["feed"], stages["matmul"], doubled = rates.cube(
        kinds.rows, kinds.columns, kinds.depth, l0, own.x_bytes
    )
    converted = kinds.columns * kinds.depth * (own.w_bits < own.x_bits)
    stages["convert"] = Cost(rates.vector_us(converted * _CONVERT_OPERATIONS), stream=stages["feed"].stream)
    spare = l0[0] * l0[1] * 8 <= rates.machine.l0c_kib * KIB
    return {"stages": own.stages, "operands": 1 + doubled, "accumulators": 1 + spare}
