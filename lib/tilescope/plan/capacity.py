"""What a tile asks of each on-chip buffer, and the rules that it must keep, for whole `Columns` at once."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilescope.plan.columns import Columns
from tilescope.plan.tiling import Ints, ceil_div, round_up
from tilescope.spec.machine import Kernel, Machine

KIB = 1024
THREAD_REGISTERS = 255
_WARP = 32
_BOOKKEEPING_REGISTERS = 40  # a thread's addresses, counters and operand fragments
_BLOCK_BYTES = 32  # Ascend moves and computes in blocks of this size


@dataclass(frozen=True)
class Demand:
    buffer: str
    holds: str
    field: str  # the Schedule field that sizes it
    used: Any  # bytes, for each row
    capacity: float
    hard: bool = True  # a cache that overflows is only slow
    doubles: bool = False  # loads overlap arithmetic only if it fits twice


@dataclass(frozen=True)
class Rule:
    field: str
    text: str
    broken: Any  # for each row
    hard: bool = True


def demands(op: str, columns: Columns, machine: Machine, kernel: Kernel) -> list[Demand]:
    if machine.kind == "cpu":
        return _cpu_demands(op, columns, machine)
    if machine.kind == "gpu":
        return _gpu_demands(op, columns, machine, kernel)
    return _ascend_demands(op, columns, machine)


def legal(op: str, columns: Columns, machine: Machine, kernel: Kernel) -> NDArray[np.bool_]:
    fits = np.ones(len(columns), bool)
    for demand in demands(op, columns, machine, kernel):
        if demand.hard:
            fits &= demand.used <= demand.capacity
    for rule in rules(op, columns, machine):
        if rule.hard:
            fits &= ~rule.broken
    return fits


def _cpu_demands(op: str, columns: Columns, machine: Machine) -> list[Demand]:
    if op == "attention":
        rows = np.minimum(columns.tile_q, columns.longest_q * columns.group)
        keys = np.minimum(columns.tile_kv, columns.longest_kv)
        width = columns.head_dim + columns.value_dim
        inner = (
            "the scores of 16 rows, and those rows of Q",
            "tile_kv",
            np.minimum(rows, 16) * (keys + columns.head_dim) * 4,
        )
        held = rows * width * columns.task_heads.clip(max=columns.kv_heads) + keys * width
        outer = "Q, the output and a decoded KV tile", "tile_q", held * 4
    elif op == "matmul":
        m, n, k = (np.minimum(getattr(columns, f"tile_{axis}"), getattr(columns, axis)) for axis in "mnk")
        size = np.where(columns.x_bits == 8, 2, 4)
        inner = "a panel of 16 decoded weight rows", "tile_k", 16 * k * size
        outer = "a tile of x and of y", "tile_m", m * (k * size + n * 4)
    else:
        m, n = np.minimum(columns.tile_m, columns.m), np.minimum(columns.tile_n, columns.n)
        inner, outer = ("a row", "tile_n", n * 4), ("a tile, in and out", "tile_m", m * n * 8)
    return [
        Demand("L1", *inner, machine.l1_kib * KIB, hard=False),
        Demand("L2", *outer, machine.private_l2_kib * KIB, hard=False),
    ]


def operand_bytes(columns: Columns) -> Ints:
    """Of attention's matmuls. A quantised cache is widened to 16 bits, unless Q is int8 too."""
    return np.where(columns.cache_bits == 32, 4, columns.q_bits // 8)


def loads_in_flight(columns: Columns, kernel: Kernel) -> Ints:
    return np.asarray(np.maximum(columns.stages - kernel.spare_stages, 1))


def shared_bytes(op: str, columns: Columns, kernel: Kernel) -> Any:
    if op == "matmul":
        step = (columns.tile_m * columns.x_bits + columns.tile_n * columns.w_bits) * columns.tile_k // 8
        return step * loads_in_flight(columns, kernel)
    if op == "attention":
        queries = round_up(columns.tile_q, 16) * columns.head_dim * operand_bytes(columns)
        step = columns.tile_kv * (columns.k_bytes + columns.v_bytes)
        return queries + step * loads_in_flight(columns, kernel)
    return 0 * columns.tile_m


def accumulator_bytes(op: str, columns: Columns) -> Any:
    if op == "attention":
        return round_up(columns.tile_q, 16) * (columns.value_dim + columns.tile_kv) * 4
    if op == "matmul":
        return columns.tile_m * columns.tile_n * 4
    return np.minimum(columns.tile_n, 4096) * 4  # a row at a time


def thread_registers(op: str, columns: Columns) -> Any:
    """Wanted by each thread. Those past THREAD_REGISTERS spill to memory."""
    return accumulator_bytes(op, columns) / (4 * _WARP * columns.warps) + _BOOKKEEPING_REGISTERS


def residents(op: str, columns: Columns, machine: Machine, kernel: Kernel) -> Ints:
    """Tasks that share a core at one time."""
    if machine.kind != "gpu":
        return np.full(len(columns), 1 if op in ("matmul", "attention") else machine.vector_cores)
    registers = np.minimum(thread_registers(op, columns), THREAD_REGISTERS) * 4 * _WARP * columns.warps
    by_registers = machine.registers_kib * KIB // registers
    by_memory = machine.l1_kib * KIB // (shared_bytes(op, columns, kernel) + KIB)  # each reserves 1 KiB
    fitting = np.minimum(np.minimum(by_registers, by_memory), machine.max_warps // columns.warps)
    return np.asarray(fitting.clip(1, kernel.residents), np.int64)


def _gpu_demands(op: str, columns: Columns, machine: Machine, kernel: Kernel) -> list[Demand]:
    staged, held = ("tile_kv", "tile_q") if op == "attention" else ("tile_k", "tile_m")
    shared, accumulators = shared_bytes(op, columns, kernel), accumulator_bytes(op, columns)
    return [
        Demand("shared memory", "the stages of loaded tiles", staged, shared, machine.l1_kib * KIB),
        Demand("registers", "the accumulators", held, accumulators, machine.registers_kib * KIB),
    ]


def cube_bytes(m: Ints, n: Ints, k: Ints, size: Any) -> tuple[Any, Any, Any]:
    """Of a tile's left operand, right operand and accumulators, padded as the cube pads them."""
    multiple = np.where(size == 1, 32, 16)
    m, n, k = (round_up(extent, multiple) for extent in (m, n, k))
    return m * k * size, n * k * size, m * n * 4


def cube_tiles(op: str, columns: Columns) -> dict[str, tuple[Ints, Ints, Any]]:
    """By field: the L0 tile [3, row] and the L1 tile [3, row] as m, n, k, and the bytes of an element."""
    if op == "matmul":
        l1 = np.array([columns.tile_m, columns.tile_n, columns.tile_k])
        return {"l0": (columns.l0.T, l1, columns.x_bits // 8)}
    if op == "attention":
        tiles = {"c1": columns.c1.T, "c2": columns.c2.T}
        size = operand_bytes(columns)
        return {name: (tile[[0, 4, 2]], tile[[1, 5, 3]], size) for name, tile in tiles.items()}
    return {}


def _ascend_demands(op: str, columns: Columns, machine: Machine) -> list[Demand]:
    found = []
    for field, (l0, l1, size) in cube_tiles(op, columns).items():
        a, b, c = cube_bytes(l0[0], l0[1], l0[2], size)
        left, right, _ = cube_bytes(l1[0], l1[1], l1[2], size)
        owner = "the " if op == "matmul" else f"{field}'s "
        if op == "matmul":
            staged = Demand(
                "L1", "the stages of x and w", "tile_k", (left + right) * columns.stages, machine.l1_kib * KIB
            )
        else:
            if field == "c1":  # a skewed loop keeps all of its Q in L1
                whole_q = cube_bytes(columns.tile_q, l1[1], columns.head_dim, size)[0]
                left = np.where(columns.pipeline == 0, np.maximum(left, whole_q), left)
            staged = Demand("L1", f"{owner}operands", field, left + right, machine.l1_kib * KIB, doubles=True)
        found += [
            staged,
            Demand("L0A", f"{owner}left operand", field, a, machine.l0a_kib * KIB, doubles=True),
            Demand("L0B", f"{owner}right operand", field, b, machine.l0b_kib * KIB, doubles=True),
            Demand("L0C", f"{owner}accumulators", field, c, machine.l0c_kib * KIB),
        ]
    unified = machine.ub_kib * KIB
    if op == "attention":
        found.append(Demand("UB", "v1's scores, in and out", "v1", columns.v1.prod(axis=1) * 8, unified))
        found.append(
            Demand("UB", "v2's old, new and summed output", "v2", columns.v2.prod(axis=1) * 12, unified)
        )
    elif op == "matmul":
        width = columns.l0[:, 1]
        for table, entry, size, capacity in (
            ("bias table", "a bias", 4 * columns.bias, machine.bias_kib),
            ("fixpipe table", "a scale", 8 * (columns.x_bits == 8), machine.fixpipe_kib),
        ):
            if size.any():
                found.append(Demand(table, f"{entry} for each column", "l0", width * size, capacity * KIB))
    else:
        # An operation's input and output must fit together. Arithmetic is in float32.
        size = np.where(columns.operations > 0, 8, columns.x_bytes + columns.y_bytes)
        elements = np.minimum(columns.tile_m, columns.m) * np.minimum(columns.tile_n, round_up(columns.n, 8))
        found.append(Demand("UB", "a tile, in and out", "tile_m", elements * size, unified))
    return found


def rules(op: str, columns: Columns, machine: Machine) -> list[Rule]:
    if machine.kind == "cpu":
        return []
    if machine.kind == "gpu":
        spills = thread_registers(op, columns) > THREAD_REGISTERS
        return [
            Rule("warps", f"a thread needs over {THREAD_REGISTERS} registers, so some spill", spills, False)
        ]
    found = []
    for field, (l0, l1, size) in cube_tiles(op, columns).items():
        multiple = np.maximum(16, _BLOCK_BYTES // size)
        for axis, inner, outer in zip("mnk", l0, l1, strict=True):
            found.append(Rule(field, f"L1's {axis} must be a whole multiple of L0's", outer % inner != 0))
            if axis == "m":
                found.append(
                    Rule(field, "m is not a multiple of 16, so the cube pads it", inner % 16 != 0, False)
                )
            else:
                aligned = f"L0's {axis} must be a multiple of 16 elements and of 32 bytes"
                found.append(Rule(field, aligned, inner % multiple != 0))
        if op == "matmul":
            misaligned = columns.transpose_x & (l0[0] * size % _BLOCK_BYTES != 0)
            found.append(Rule(field, "with x transposed, L0's m must be a multiple of 32 bytes", misaligned))
    last_axis = "a vector tile's columns must be a multiple of 32 bytes"
    if op == "attention":
        found += [
            Rule(name, last_axis, getattr(columns, name)[:, 1] * 4 % _BLOCK_BYTES != 0)
            for name in ("v1", "v2")
        ]
        cut = columns.v1[:, 1] < np.minimum(columns.tile_kv, columns.longest_kv)
        found.append(Rule("v1", "it cuts the softmax's rows, which costs a round trip to memory", cut, False))
    elif op != "matmul":
        cut = ceil_div(columns.n, columns.tile_n) > 1
        found += [
            Rule("tile_n", last_axis, cut & (columns.tile_n * columns.x_bytes % _BLOCK_BYTES != 0)),
            Rule("tile_n", "a scatter may not cut its rows", cut & columns.scatter),
            Rule(
                "tile_n",
                "it cuts a reduction, which costs a round trip to memory",
                cut & columns.reduces,
                False,
            ),
        ]
    return found
