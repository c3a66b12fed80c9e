"""The stage costs of attention."""

from typing import Any

import numpy as np

from tilescope.plan.capacity import (
    KIB,
    THREAD_REGISTERS,
    cube_bytes,
    loads_in_flight,
    operand_bytes,
    thread_registers,
)
from tilescope.plan.columns import Columns
from tilescope.sim.cpu_prices import cpu_attention
from tilescope.sim.work import Cost, Prices, Rates, Work

_SOFTMAX_OPERATIONS = 5  # for each score: scale, maximum, subtract, sum, round
_UPDATE_OPERATIONS = 3  # for each output: rescale the old, rescale the new, add
_DECODE_OPERATIONS = 2  # for each quantised element: convert, scale
_Stages = dict[str, Cost]


def attention_prices(work: Work, rates: Rates) -> Prices:
    machine, kernel, problems, kinds = rates.machine, rates.kernel, work.problems, work.kinds
    own = problems.take(kinds.problem)
    keys, rows = kinds.keys * own.heads, kinds.rows * own.heads
    walked = np.bincount(kinds.problem, keys * kinds.all_steps * (own.k_bytes + own.v_bytes))
    # Query tiles of one sequence and head read the same keys. They find them in the shared cache if the
    # keys of all the sequences and heads that are in flight fit there.
    in_flight = np.minimum(
        machine.cores * problems.residents * problems.heads, problems.tasks * problems.heads
    )
    streams = np.maximum(in_flight * problems.streams / (problems.tasks * problems.heads), 1)
    together = np.maximum(in_flight / streams, 1)  # tasks that walk the same keys side by side
    again = np.maximum(walked / together - problems.kv_bytes, 0)
    again *= rates.missed(streams * problems.kv_bytes / problems.streams)
    memory = problems.least_bytes * rates.cold(problems.least_bytes) + again
    # Queries and results are charged to the load of Q, which is a task's first.
    row_memory = problems.row_bytes * rates.cold(problems.least_bytes)
    kv_share = ((memory - row_memory) / np.maximum(walked, 1))[kinds.problem]
    row_share = (row_memory / np.maximum(problems.row_bytes, 1))[kinds.problem] * own.query_bytes

    def load_pages(row_bytes: Any, times: Any = 1, more: Any = 0, missed: Any = 1) -> Cost:
        """`times` loads of a KV tile's rows, and `more` bytes that come from the shared cache."""
        pieces = np.maximum(kinds.keys / own.page_size, 1) * own.heads * (row_bytes > 0)
        size = (keys * row_bytes + pieces * machine.copy_bytes) * times + more
        # An ND page is converted row by row on its way into Ascend's L1. Elsewhere it is one stretch.
        by_rows = ~own.nz & (machine.kind == "ascend")
        stretch = np.where(by_rows, 1, np.minimum(own.page_size, own.tile_kv)) * np.maximum(row_bytes, 1)
        if machine.kind == "cpu":  # a task's heads lie side by side in a page
            stretch = stretch * np.ceil(own.heads)
        on_chip, in_memory = rates.waste(stretch)
        on_chip = on_chip * keys * row_bytes * times / np.maximum(size, 1)
        return rates.load(
            size,
            keys * row_bytes * kv_share * missed,
            rates.cold(own.least_bytes) * missed,
            (on_chip, in_memory),
        )

    queries = rows * own.head_dim * own.query_bytes
    stages = {
        "setup": Cost(kernel.task_us),
        "sync": Cost(kernel.step_us * own.heads),
        "load_q": rates.load(queries, rows * (own.head_dim + own.value_dim) * row_share),
        "store": rates.store(rows * own.value_dim * np.where(own.merge_bytes > 0, 4, own.query_bytes)),
    }
    if machine.kind == "ascend":
        depths = _ascend(stages, own, kinds, rates, load_pages, work.variant)
    else:
        stages["load_k"] = load_pages(own.k_bytes, more=rows * kinds.keys * own.bias * own.query_bytes)
        stages["load_v"] = load_pages(own.v_bytes)
        stages["load_v"] = stages["load_v"]._replace(latency=stages["load_v"].latency * ~own.mla)
        depths = (_gpu if machine.kind == "gpu" else cpu_attention)(stages, own, kinds, rates)
    return Prices(stages, depths, walked + problems.row_bytes, memory)


def _softmax_us(own: Columns, scores: Any, rates: Rates, more: Any = 0.0, instructions: Any = 0.0) -> Any:
    operations = scores * (_SOFTMAX_OPERATIONS + own.score_operations) + more
    return rates.vector_us(operations, scores * own.score_exponentials, instructions)


def _gpu(stages: _Stages, own: Columns, kinds: Columns, rates: Rates) -> dict[str, Any]:
    machine, kernel, warps = rates.machine, rates.kernel, own.warps
    rows = np.ceil(kinds.rows / kernel.row_granule) * kernel.row_granule
    keys = np.minimum(np.ceil(kinds.keys / kernel.tile_k) * kernel.tile_k, own.tile_kv) * own.heads
    # Every warp, or warp group, that has rows of its own reads the whole KV tile from shared memory.
    readers = (
        np.ceil(rows / machine.warp_group_rows) if machine.warp_group_rows else np.minimum(rows / 16, warps)
    )
    bits = 8 * operand_bytes(own)
    spilled = np.maximum(thread_registers("attention", own) - THREAD_REGISTERS, 0) * warps * 32 * 8
    for feed, product, width in (("feed_k", "qk", own.head_dim), ("feed_v", "pv", own.value_dim)):
        time = rates.feed_us(spilled / 2, keys * width * own.cache_bits / 8 * (1 + readers))
        time = time + rates.vector_us(keys * width * _DECODE_OPERATIONS * (own.cache_bits < bits))
        stages[feed] = rates.on_core(time, warps, kernel.operand_overlap)
        stages[product] = rates.on_core(rates.matrix_us(rows * keys * width, bits), warps)
    softmax = _softmax_us(own, rows * keys, rates, rows * own.heads * own.value_dim)
    # Groups of four warps drift apart, so one's softmax partly overlaps another's matmul even unasked.
    stages["softmax"] = rates.on_core(softmax, warps, np.maximum(1 - 4 / warps, 0))
    issue = rates.issue_us(keys * (own.k_bytes + own.v_bytes) / 16, own.producer)
    stages["sync"] = Cost(stages["sync"].alone + rates.on_core(issue, warps).alone, issue)
    depth = loads_in_flight(own, kernel)
    return {"K stages": depth, "V stages": depth}


def _ascend(
    stages: _Stages, own: Columns, kinds: Columns, rates: Rates, load_pages: Any, dispatched: bool
) -> dict[str, Any]:
    machine, kernel = rates.machine, rates.kernel
    size, rows, keys = operand_bytes(own), np.maximum(kinds.rows, 1), np.maximum(kinds.keys, 1)
    scores, outputs = rows * keys * own.heads, rows * own.value_dim * own.heads
    through_memory = machine.handover
    depths: dict[str, Any] = {}
    for name, tile, n, k in (("k", own.c1.T, keys, own.head_dim), ("v", own.c2.T, own.value_dim, keys)):
        feed, multiply, _ = rates.cube(rows, n, k, tile[[0, 4, 2]], size)
        stages[f"feed_{name}"] = feed._replace(alone=feed.alone * own.heads)
        stages["qk" if name == "k" else "pv"] = multiply._replace(alone=multiply.alone * own.heads)
        down, across, deep = np.ceil(rows / tile[1]), np.ceil(n / tile[5]), np.ceil(k / tile[3])
        left, right, _ = cube_bytes(tile[1], tile[5], tile[3], size)
        doubled = (2 * (left + right) <= machine.l1_kib * KIB) & (own.stages > 1)
        if dispatched:
            merged = kinds.c1_merged if name == "k" else kinds.c2_merged
            pieces, left_loads = merged * deep, across / np.minimum(np.minimum(own.l1_reuse, merged), across)
        else:  # Q stays in L1, and P for as long as it is needed
            pieces, left_loads = down * across * deep, float(name == "v")
        left_bytes = rows * k * size * own.heads * left_loads * (through_memory or name == "k")
        if name == "k":
            load = load_pages(own.k_bytes, down, left_bytes)
        else:  # MLA's V is the latent that C1 has just brought into the shared cache
            row_bytes = np.where(own.mla, own.value_dim * own.cache_bits / 8, own.v_bytes)
            load = load_pages(row_bytes, down, left_bytes, ~own.mla)
        stages[f"load_{name}"] = load._replace(stream=doubled * (1 - 1 / pieces))
        depths[f"{name.upper()} stages"] = np.where(doubled, own.stages, 1)

    # The vector cores also widen a quantised cache and, in the original, join each page's latent and rope.
    elements = keys * own.heads * np.where(own.mla, own.head_dim, own.head_dim + own.value_dim)
    widened = elements * (own.cache_bits < 8 * size)
    copied = np.where(own.rope_apart & dispatched, elements + rows * own.head_dim, widened) * size
    broadcast = own.combine_axis == 0
    v1_tiles = np.ceil(rows / own.v1[:, 0]) * np.ceil(keys / own.v1[:, 1]) * own.heads
    v2_tiles = np.ceil(rows / own.v2[:, 0]) * np.ceil(own.value_dim / own.v2[:, 1]) * own.heads
    reread = 1 + (own.v1[:, 1] < keys)  # a cut row is read once for its maximum and once for its sum
    more = scores * broadcast + widened * _DECODE_OPERATIONS
    softmax = _softmax_us(own, scores, rates, more, v1_tiles * (_SOFTMAX_OPERATIONS + 1))
    update = rates.vector_us(outputs * (_UPDATE_OPERATIONS + 2 * broadcast), 0, v2_tiles * _UPDATE_OPERATIONS)
    inward = machine.vector_cores * machine.vector_load_rate
    outward = machine.vector_cores * machine.vector_store_rate
    stages["softmax"] = Cost(softmax, stream=1 - 1 / v1_tiles)
    stages["update"] = Cost(update)
    stages["scores_out"], stages["partial_out"] = rates.store(scores * 4), rates.store(outputs * 4)
    stages["p_out"] = rates.store(scores * size + copied, outward)
    if through_memory:
        read = rates.load(scores * (4 * reread + 2 * own.bias) + copied, 0, rate=inward)
        stages["scores_in"] = read._replace(stream=1 - 1 / v1_tiles)
        read = rates.load(outputs * 4 * (1 + dispatched), 0, rate=inward)
        stages["partial_in"] = read._replace(stream=1 - 1 / v2_tiles)
    else:
        stages |= {name: stages[name]._replace(l2=0.0) for name in ("scores_out", "partial_out", "p_out")}
    if dispatched:
        _dispatch(stages, own, kinds, rates, np.ceil(rows / own.v1[:, 0]), v2_tiles, outputs * 4 / outward)
    elif not kernel.overlap:
        depths = dict.fromkeys(depths, 1)
    return depths


def _dispatch(
    stages: _Stages, own: Columns, kinds: Columns, rates: Rates, v1_tasks: Any, v2_tasks: Any, cycles: Any
) -> None:
    """Adds the dispatch of every task, and shares each stage among the parts of its KV tile."""
    machine, each = rates.machine, rates.machine.dispatch_us
    stages["store"] = Cost(cycles / machine.clock_mhz)  # the running output returns to memory after each page
    stages["dispatch_c1"], stages["dispatch_c2"] = Cost(kinds.c1_tasks * each), Cost(kinds.c2_tasks * each)
    stages["dispatch_v1"] = Cost(np.maximum(v1_tasks / machine.vector_cores, 1) * each)
    dispatch = np.maximum(v2_tasks / machine.vector_cores, 1) * each
    # One sequence's V2 tasks form a chain, so cores that work on the same sequence take turns.
    turn = dispatch + sum(stages[name].alone for name in ("partial_in", "update", "store") if name in stages)
    tiles = np.bincount(kinds.problem, kinds.all_steps)[kinds.problem]
    sharing = np.minimum(machine.cores / kinds.parts, tiles) / own.tasks
    stages["dispatch_v2"] = Cost(dispatch + np.maximum(sharing - 1, 0) * turn)
    for name, cost in stages.items():
        alone, core, l2, memory = (amount / kinds.parts for amount in cost[:4])
        stages[name] = Cost(alone, core, l2, memory, cost.latency, cost.stream)
