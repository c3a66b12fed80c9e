"""Which family of kernels serves a problem, and the default schedules of Ascend chips and GPUs.

Everything works on `Columns`, and fills their open fields in place.
"""

from typing import Any

import numpy as np

from tilescope.plan.capacity import KIB, cube_bytes, operand_bytes, residents, shared_bytes
from tilescope.plan.columns import CHOICES, OPEN, Columns, sequences_of
from tilescope.plan.tiling import UNBOUNDED, Ints, ceil_div, round_up
from tilescope.spec.machine import KERNEL_NAMES, Kernel, KernelName, Machine

_DECODE_TOKENS = 8  # up to this many new tokens over a cache, a decode kernel is used
_MERGE_OPTIONS = ("l1_reuse", "n_buffer", "copy_in_bound", "parallel_floor", "unroll")
_TILE_FIELDS = {"matmul": ("tile_m", "tile_n", "tile_k"), "attention": ("tile_q", "tile_kv")}
_ACCUMULATOR_FLOATS = 1 << 15  # half of a GPU core's registers
_VECTOR_TILE = 1 << 13  # elements: 32 KiB of float32, the middle of the advised range


def choose_kernels(op: str, columns: Columns, machine: Machine) -> Ints:
    """For each row, its kernel's place in KERNEL_NAMES. Also settles the fields that choose the pipeline."""
    if machine.kind == "ascend":
        merges = np.any([getattr(columns, name) != OPEN for name in _MERGE_OPTIONS], axis=0)
        columns.fill("pipeline", merges)
    if op not in _TILE_FIELDS:
        return np.full(len(columns), KERNEL_NAMES.index("row"))
    custom = np.zeros(len(columns), bool)
    if machine.kind != "cpu":
        tiled = np.any([getattr(columns, name) != OPEN for name in _TILE_FIELDS[op]], axis=0)
        if machine.kind == "ascend":
            inner = [columns.l0] if op == "matmul" else [columns.c1, columns.c2, columns.v1, columns.v2]
            tiled |= (columns.pipeline == 1) | np.any([tile[:, 0] != OPEN for tile in inner], axis=0)
        columns.fill("kernel", tiled)
        custom = columns.kernel == CHOICES["kernel"].index("custom")
    rules: list[tuple[Any, KernelName]]
    if op == "matmul":
        converts = (columns.w_bits < columns.x_bits) & (columns.x_bits > 8)
        rules = [(custom & converts, "custom_weights"), (custom, "custom_matmul")]
        rules += [(converts, "matmul_weights"), (columns.x_bits == 8, "matmul_int8"), (True, "matmul")]
    else:
        prefill = (columns.longest_q > _DECODE_TOKENS) | (columns.longest_q >= columns.longest_kv)
        single = (columns.group == 1) | (columns.group > machine.kernel("decode").max_group)
        rules = [(custom & ("custom_attention" in machine.kernels), "custom_attention")]
        rules += [(columns.mla, "mla"), (prefill, "prefill")]
        rules += [(single & ("decode_single" in machine.kernels), "decode_single"), (True, "decode")]
    chosen = np.zeros(len(columns), np.int64)
    for applies, name in reversed(rules):
        chosen = np.where(applies, KERNEL_NAMES.index(name), chosen)
    return chosen


def fill_defaults(
    op: str, columns: Columns, sequences: Columns | None, machine: Machine, kernel: Kernel
) -> None:
    columns.fill("fused", 0)
    if machine.kind == "ascend":
        for name, default in zip(_MERGE_OPTIONS, (1, 1, 1 << 20, 20, 1), strict=True):
            if name != "unroll" or op == "attention":
                columns.fill(name, np.where(columns.pipeline == 1, default, OPEN))
        columns.fill("combine_axis", 1)
    elif op in _TILE_FIELDS:
        columns.fill("producer", kernel.producer)
    if sequences is not None:
        _attention(columns, sequences, machine, kernel)
    elif op == "matmul":
        _matmul(columns, machine, kernel)
    else:
        _rows(columns, machine, kernel)


def matmul_candidates(columns: Columns, machine: Machine, kernel: Kernel) -> tuple[Ints, Columns]:
    """What a library would try for each matmul that has no tile: the row it stands in for, and its fields."""
    tiles = np.array(kernel.tiles)
    parts = np.array([1, 2, 3, 4, 6, 8, 16] if kernel.min_split else [1])
    m, n, k, batch = (getattr(columns, name)[:, None, None] for name in ("m", "n", "k", "batch"))
    tile_m, tile_n = tiles[:, :1], tiles[:, 1:]
    useful = (tile_m < 2 * np.maximum(m, tile_m.min())) & (tile_n < 2 * np.maximum(n, 128))
    useful[:, 0] |= ~useful.any(axis=1)
    tasks = batch * ceil_div(m, tile_m) * ceil_div(n, tile_n) * parts
    may_split = (columns.split_k == OPEN)[:, None, None] & (k >= parts * kernel.min_split)
    wanted = useful & ((parts == 1) | (may_split & (tasks <= 2 * machine.cores)))
    given = (columns.tile_m != OPEN) & (columns.tile_n != OPEN)
    wanted[given] = False
    wanted[given, 0, 0] = True
    row, tile, part = np.nonzero(wanted)
    candidates = columns.take(row)
    whole_blocks = candidates.transpose_x & (candidates.x_bits == 8)  # rows of 32 bytes
    candidates.fill("tile_m", round_up(tiles[tile, 0], np.where(whole_blocks, 32, 1)))
    candidates.fill("tile_n", tiles[tile, 1])
    candidates.fill("split_k", round_up(ceil_div(candidates.k, parts[part]), kernel.tile_k) * (part > 0))
    return row, candidates


def _power_of_two(at_most: Any) -> Ints:
    return np.asarray(1 << np.log2(np.maximum(at_most, 1)).astype(np.int64))


def _matmul(columns: Columns, machine: Machine, kernel: Kernel) -> None:
    columns.fill("tile_m", np.minimum(128, round_up(columns.m, np.where(columns.transpose_x, 32, 16))))
    columns.fill("tile_n", np.minimum(128, round_up(columns.n, 32)))
    columns.fill("split_k", 0)
    # Hand-written Ascend kernels band the longer side, as CATLASS advises.
    banded = (columns.m < columns.n) & (columns.pipeline == 0) & kernel.in_turn
    columns.fill("order", np.where(banded, *map(CHOICES["order"].index, ("columns", "rows"))))
    columns.fill("swizzle", 8 if machine.kind == "gpu" else 4)
    step_bytes = columns.tile_m * columns.x_bits / 8 + columns.tile_n * columns.w_bits / 8
    if machine.kind == "gpu":
        columns.fill("tile_k", kernel.tile_k * 16 // np.minimum(columns.x_bits, 32))
        fitting = machine.l1_kib * KIB // (step_bytes * columns.tile_k)
        columns.fill("stages", fitting.clip(1, kernel.stages))
        needed = _power_of_two(columns.tile_m * columns.tile_n // 4096)
        columns.fill("warps", needed.clip(kernel.warps, 32))
        return
    depth = _power_of_two(machine.l1_kib * KIB / 2 / step_bytes).clip(32, kernel.tile_k)
    columns.fill("tile_k", np.minimum(depth, round_up(columns.k, 32)))
    l0 = np.stack([columns.tile_m, columns.tile_n, columns.tile_k], axis=1)
    size = columns.x_bits / 8
    for _ in range(4):  # halving keeps L1's tile a whole multiple of L0's
        too_large = l0[:, 0] * l0[:, 1] * 4 > machine.l0c_kib * KIB
        longer = (l0[:, 1] > l0[:, 0]).astype(np.int64)
        rows = np.flatnonzero(too_large & (l0[np.arange(len(l0)), longer] % 32 == 0))
        l0[rows, longer[rows]] //= 2
    for _ in range(6):
        too_deep = 2 * l0[:, :2].max(axis=1) * l0[:, 2] * size > machine.l0a_kib * KIB
        l0[too_deep & (l0[:, 2] % np.where(size == 1, 64, 32) == 0), 2] //= 2
    columns.fill("l0", l0)
    l1 = cube_bytes(columns.tile_m, columns.tile_n, columns.tile_k, size)
    columns.fill("stages", np.where(2 * (l1[0] + l1[1]) <= machine.l1_kib * KIB, 2, 1))


def _rows(columns: Columns, machine: Machine, kernel: Kernel) -> None:
    whole_row = round_up(columns.n, 32)
    columns.fill(
        "tile_n", np.where((whole_row <= 2 * _VECTOR_TILE) | columns.scatter, whole_row, _VECTOR_TILE)
    )
    per_core = ceil_div(columns.m, machine.cores * machine.vector_cores)
    columns.fill("tile_m", np.maximum(np.minimum(_VECTOR_TILE // columns.tile_n, per_core), 1))
    columns.fill("stages", 2)
    if machine.kind == "gpu":
        columns.fill("warps", kernel.warps)


def _attention(columns: Columns, sequences: Columns, machine: Machine, kernel: Kernel) -> None:
    most_rows, most_keys = np.full(len(columns.group), kernel.tiles[0][0]), kernel.tiles[0][1]
    packed = np.where(columns.group > kernel.max_group, 1, columns.group)
    if machine.kind == "gpu":
        most_rows = np.minimum(most_rows, _power_of_two(_ACCUMULATOR_FLOATS // columns.value_dim))
    # Q may take a little over half of L1, or of shared memory.
    query_bytes = columns.head_dim * operand_bytes(columns)
    most_rows = np.minimum(most_rows, np.maximum(_power_of_two(0.6 * machine.l1_kib * KIB / query_bytes), 16))
    columns.fill("tile_q", np.minimum(most_rows, np.maximum(columns.longest_q * packed, 1)))
    columns.fill("task_heads", 1)
    columns.fill("order", CHOICES["order"].index("longest"))
    columns.fill("stages", kernel.stages)
    if machine.kind == "gpu":
        columns.fill("overlap", kernel.overlap)
        needed = _power_of_two(columns.tile_q * columns.value_dim // 4096)
        columns.fill("warps", needed.clip(kernel.warps, 32))
        open_keys = columns.tile_kv == OPEN
        columns.fill("tile_kv", most_keys)
        for _ in range(5):
            too_large = shared_bytes("attention", columns, kernel) > machine.l1_kib * KIB
            columns.tile_kv = np.where(open_keys & too_large, ceil_div(columns.tile_kv, 2), columns.tile_kv)
    else:
        dispatched = columns.pipeline == 1  # as the original: the KV tile is the page, and nothing is split
        columns.fill("tile_kv", np.where(dispatched & (columns.page_size > 1), columns.page_size, most_keys))
        columns.tile_kv = np.minimum(columns.tile_kv, 1 << 16)
        columns.fill("split_kv", np.where(dispatched, 0, OPEN))
        _cube_and_vector_tiles(columns)
    columns.fill("split_kv", _balanced_split(columns, sequences, machine, kernel) if kernel.min_split else 0)


def _cube_and_vector_tiles(columns: Columns) -> None:
    rows, keys = np.minimum(round_up(columns.tile_q, 16), 128), round_up(columns.tile_kv, 32)
    deepest = 256 // operand_bytes(columns).clip(2)

    def cube_tile(k: Ints, n: Ints) -> Ints:
        depth, width = np.minimum(round_up(k, 32), deepest), np.minimum(round_up(n, 32), 128)
        return np.stack([rows, rows, depth, np.where(k > depth, 2 * depth, depth), width, width], axis=1)

    def vector_tile(width: Ints) -> Ints:
        half = ceil_div(columns.tile_q, 2)  # each of the two vector cores takes half of the rows
        return np.stack([np.minimum(_power_of_two(_VECTOR_TILE // width), half), width], axis=1)

    columns.fill("c1", cube_tile(columns.head_dim, keys))
    columns.fill("c2", cube_tile(keys, columns.value_dim))
    columns.fill("v1", vector_tile(keys))
    columns.fill("v2", vector_tile(round_up(columns.value_dim, 8)))


def _balanced_split(columns: Columns, sequences: Columns, machine: Machine, kernel: Kernel) -> Ints:
    """Cuts a sequence that has more than one slot's share of the keys into equal parts."""
    owner, own = sequences_of(columns, sequences)
    reach = np.minimum(columns.window, columns.chunk)
    keys = np.minimum(own.kv_len - own.prefix, np.where(own.ranged, reach[owner], UNBOUNDED))
    tiles = ceil_div(own.q_len * columns.group[owner], columns.tile_q[owner]) * own.copies
    total = np.bincount(owner, tiles * keys, len(columns)) * columns.kv_heads
    longest = np.maximum.reduceat(keys, columns.sequence_count.cumsum() - columns.sequence_count)
    slots = machine.cores * residents("attention", columns, machine, kernel)
    parts = np.minimum(longest * slots // np.maximum(total, 1), longest // kernel.min_split).astype(np.int64)
    return np.where(parts > 1, round_up(ceil_div(longest, np.maximum(parts, 1)), columns.tile_kv), 0)
