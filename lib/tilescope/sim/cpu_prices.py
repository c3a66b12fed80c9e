"""What the C kernels do in one step. It all runs on the core's one stream of instructions."""

from typing import Any

import numpy as np

from tilescope.plan.capacity import KIB
from tilescope.plan.columns import Columns
from tilescope.plan.defaults import FEW_ROWS
from tilescope.sim.work import Cost, Rates

_NARROW_PANEL = 4
_BLOCK_ROWS, _NARROW_BLOCK_ROWS = 48, 8  # as in kernels_c/float_matmul.c
_INTEGER_BLOCK = 6  # rows that share each decoded integer weight
_SOFTMAX_OPERATIONS = 5  # for each score: maximum, subtract, sum, and its load and store
_PAGE_ROWS = 8  # finding a page costs as much as this many rows
_SUM_OPERATIONS = 6  # to scale a run's sum and add it to the total in memory
_TRANSPOSE_OPERATIONS = 6  # for each element that enters or leaves a panel


def _panels(rows: Any, rates: Rates) -> tuple[Any, Any, Any]:
    """Whether the body for many rows runs, how many panels there are, and the rows with their padding."""
    panel = rates.machine.panel_rows
    wide = rows > FEW_ROWS
    narrow = np.where(rows % _NARROW_PANEL == 3, rows + 1, rows)
    padded = np.where(wide, np.ceil(rows * 2 / panel) * panel / 2, narrow)
    return wide, np.ceil(rows / np.where(wide, panel, _NARROW_PANEL)), padded


def _multiply_us(macs: Any, wide: Any, rates: Rates) -> Any:
    kernel = rates.kernel
    return rates.matrix_us(macs, 32) * np.where(wide, 1, kernel.matrix_efficiency / kernel.narrow_efficiency)


def _decode_us(operations: Any, rates: Rates) -> Any:
    return rates.vector_us(operations) * rates.kernel.vector_efficiency / rates.kernel.decode_efficiency


def _refetch_us(kept: Any, passing: Any, inner: Any, outer: Any, rates: Rates) -> Any:
    """Of the bytes that the inner loops read, `kept` are meant to stay in L1 and `passing` in L2.

    They come from farther off as the footprints `inner` and `outer` outgrow those caches.
    """
    machine = rates.machine

    def missed(footprint: Any, capacity_kib: float) -> Any:
        fill = (footprint / (capacity_kib * KIB)) ** 3
        return fill / (1 + fill)

    from_afar = passing * missed(outer, machine.private_l2_kib) + kept * missed(inner, machine.private_l2_kib)
    from_afar *= machine.feed_rate / machine.load_rate
    return rates.feed_us((kept + passing) * missed(inner, machine.l1_kib) + from_afar, 0)


def cpu_attention(stages: dict[str, Cost], own: Columns, kinds: Columns, rates: Rates) -> dict[str, Any]:
    kernel, heads = rates.kernel, own.heads
    wide, panels, rows = _panels(kinds.rows, rates)
    # A panel skips the keys that none of its rows sees.
    keys = kinds.keys * np.where(panels > 1, np.minimum(own.unmasked, 1), 1)
    scores = rows * keys * heads
    stored = own.head_dim + np.where(own.mla, 0, own.value_dim)
    both = own.head_dim + own.value_dim
    tile_bytes = kinds.keys * np.where(wide, stored * 4, own.k_bytes + own.v_bytes)
    panel_bytes = rows / np.maximum(panels, 1) * (both + kinds.keys) * 4
    # Each page costs a look-up and a prefetch list, and each token's scale a load.
    lookups = _PAGE_ROWS * np.maximum(kinds.keys / own.page_size, 1) + kinds.keys * (own.cache_bits <= 8)
    all_rows = rows * both * 4 * heads
    footprints = tile_bytes + panel_bytes, tile_bytes + all_rows
    refetch = _refetch_us(
        (panels + wide) * heads * tile_bytes, panels * heads * panel_bytes, *footprints, rates
    )
    for feed, product, width in (("feed_k", "qk", own.head_dim), ("feed_v", "pv", own.value_dim)):
        decodes = np.where(wide, ~own.mla | (feed == "feed_k"), panels)
        decode = _decode_us(kinds.keys * heads * width * decodes * own.decode_operations, rates)
        walk = kernel.row_us * heads * (kinds.keys * np.where(wide, 1, panels) + lookups) / 2
        stages[feed] = Cost(decode + walk + refetch * width / both)
        stages[product] = Cost(_multiply_us(scores * width, wide, rates))
    operations = scores * (_SOFTMAX_OPERATIONS + own.score_operations + 2 * (own.cache_bits <= 8))
    rescale = rows * heads * own.value_dim * 3
    stages["softmax"] = Cost(rates.vector_us(operations + rescale, scores * own.score_exponentials))
    stages["sync"] = Cost((kernel.step_us + kernel.warp_us * panels) * heads)
    transposes = rates.vector_us(rows * heads * both * _TRANSPOSE_OPERATIONS)
    stages["setup"] = Cost(kernel.task_us + transposes)
    return {"K stages": 2, "V stages": 2, "accumulators": 2}


def cpu_matmul(stages: dict[str, Cost], own: Columns, kinds: Columns, rates: Rates) -> dict[str, Any]:
    kernel, panel, depth = rates.kernel, rates.machine.panel_rows, kinds.depth
    wide, panels, rows = _panels(kinds.rows, rates)
    packed, integer = own.w_bits <= 8, own.x_bits == 8
    # Packed weights lie in panels of columns, and the rows of x are not padded. Plain ones are the reverse.
    columns = np.where(packed, np.ceil(kinds.columns / panel) * panel, kinds.columns)
    rows = np.where(packed, kinds.rows, rows)
    passes = np.where(wide, 1, panels)
    passes = np.where(
        integer, np.ceil(rows / np.where(own.w_bits == 8, _INTEGER_BLOCK, _NARROW_PANEL)), passes
    )
    macs = rows * columns * depth
    integer_us = rates.matrix_us(macs, 8) / np.where(own.w_bits == 4, kernel.nibble_speedup, 1)
    runs = np.where(packed & (integer | ~wide), np.maximum(depth / own.scale_group, 1), 1)
    sums = rates.vector_us(rows * columns * runs * _SUM_OPERATIONS)
    stages["matmul"] = Cost(np.where(integer, integer_us, _multiply_us(macs, wide, rates)) + sums)
    decode = _decode_us(columns * depth * passes * np.where(integer, 1, own.decode_operations), rates)
    stages["convert"] = Cost(decode + kernel.row_us * columns * passes * np.where(packed, runs / panel, 1))

    block = np.where(packed, panel, np.where(wide, _BLOCK_ROWS, _NARROW_BLOCK_ROWS))  # of w, taken at a time
    x_bytes = rows * depth * np.where(integer, own.w_bits / 4, 4)
    w_bytes = depth * block * np.where(wide & ~integer, 4, own.w_bits / 8)
    blocks = columns / block
    together = np.minimum(np.where(packed, _INTEGER_BLOCK, panel), rows)  # rows of x in the inner loop
    # Packed panels are read in order, so the hardware fetches them from L2 ahead of their use.
    footprints = ~packed * (w_bytes + x_bytes * together / rows), x_bytes + w_bytes + rows * columns * 4
    refetch = _refetch_us(blocks * w_bytes * rows / together, blocks * x_bytes, *footprints, rates)
    stages["feed"] = Cost(refetch + ~packed * rates.vector_us(rows * depth * _TRANSPOSE_OPERATIONS))
    stages["sync"] = Cost(kernel.step_us + kernel.warp_us * blocks)
    return {"stages": 2, "accumulators": 2}
