"""Many problems of one operation, with their schedules, as one array for each field."""

from collections.abc import Callable, Sequence
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from tilescope.plan.links import plan_links
from tilescope.plan.tiling import UNBOUNDED, Ints, ceil_div, least_limit, unroll
from tilescope.spec.errors import InputError
from tilescope.spec.formats import FORMATS
from tilescope.spec.problem import Attention, Matmul, Problem, RowOp, Transfer
from tilescope.spec.schedule import AttentionOrder, MatmulOrder, Schedule

OPEN = -1  # a schedule field that was left as None
CHOICES: dict[str, tuple[str, ...]] = {  # a column holds the place of the choice
    "order": (*get_args(AttentionOrder), *get_args(MatmulOrder)),
    "pipeline": ("skewed", "dispatched"),
    "kernel": ("library", "custom"),
}
TUPLE_WIDTHS = {"c1": 6, "c2": 6, "v1": 2, "v2": 2, "l0": 3}
# Vector instructions and exponentials for each element, counted from each operation's formula.
_ROW_WORK = {
    "rms_norm": (6, 0), "layer_norm": (9, 0), "rope": (6, 0), "softmax": (6, 1),
    "activation": (5, 1), "quantize": (6, 0), "dequantize": (4, 0),
}  # fmt: skip
# Vector instructions that turn one stored value into a float, its load included.
_DECODE_OPERATIONS = {"f32": 1, "f16": 1.5, "bf16": 2, "fp8": 5, "int8": 2, "int4": 4}


class Columns:
    """Named arrays whose first axes are equally long."""

    def __init__(self, **arrays: Any) -> None:
        vars(self).update(arrays)

    def __getattr__(self, name: str) -> NDArray[Any]:
        raise AttributeError(name)

    def __setattr__(self, name: str, array: Any) -> None:
        vars(self)[name] = array

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def take(self, index: Any) -> "Columns":
        return Columns(**{name: array[index] for name, array in vars(self).items()})

    def fill(self, name: str, default: Any) -> None:
        """Gives the open places of a schedule field their default."""
        given = getattr(self, name)
        setattr(self, name, np.where(given == OPEN, default, given).astype(np.int64))


def gather(problems: Sequence[Problem], schedules: Sequence[Schedule]) -> tuple[Columns, Columns | None]:
    """The columns of problems of one operation, and for attention the table of their sequences."""
    distinct, index = _distinct(problems)
    sequences = None
    if isinstance(distinct[0], Attention):
        stored = [problem.as_stored() for problem in distinct]
        shapes = _tabulate(stored, _attention_fields)
        lists = [_sequences(problem) for problem in stored]
        sequences = sequence_table(*np.concatenate(lists, axis=1))
        describe_sequences(shapes, sequences, np.array([table.shape[1] for table in lists]))
    else:
        shapes = _tabulate(distinct, _matmul_fields if isinstance(distinct[0], Matmul) else _row_fields)
    distinct, place = _distinct(schedules)
    columns = Columns(**vars(shapes.take(index)), **vars(_schedule_columns(distinct).take(place)))
    _check_orders(problems[0].op, columns.order)
    return columns, sequences


def schedule_at(columns: Columns, row: int) -> Schedule:
    """The schedule in one row, with the fields that are still open left as None."""
    fields: dict[str, Any] = {}
    for name in Schedule.model_fields:
        found = getattr(columns, name)[row].tolist()
        if (found[0] if name in TUPLE_WIDTHS else found) != OPEN:
            fields[name] = CHOICES[name][found] if name in CHOICES else found
    return Schedule(**fields)


def _distinct(values: Sequence[Any]) -> tuple[list[Any], Ints]:
    """By identity, since a tuner passes one problem a thousand times."""
    by_identity = {id(value): value for value in values}
    places = {identity: place for place, identity in enumerate(by_identity)}
    return list(by_identity.values()), np.array([places[id(value)] for value in values])


def _tabulate(values: Sequence[Any], fields_of: Callable[[Any], dict[str, Any]]) -> Columns:
    rows = [fields_of(value) for value in values]
    return Columns(**{name: np.array([row[name] for row in rows]) for name in rows[0]})


def _schedule_columns(schedules: Sequence[Schedule]) -> Columns:
    columns = Columns()
    for name in Schedule.model_fields:
        given = [getattr(schedule, name) for schedule in schedules]
        if name in CHOICES:
            given = [choice and CHOICES[name].index(choice) for choice in given]
        blank = (OPEN,) * TUPLE_WIDTHS[name] if name in TUPLE_WIDTHS else OPEN
        found = [blank if value is None else value for value in given]
        if name not in TUPLE_WIDTHS:
            found = [min(value, UNBOUNDED) for value in found]
        setattr(columns, name, np.array(found, np.int64))
    return columns


def _check_orders(op: str, orders: Ints) -> None:
    allowed = {"attention": get_args(AttentionOrder), "matmul": get_args(MatmulOrder)}.get(op)
    for order in (CHOICES["order"][place] for place in set(orders.tolist()) - {OPEN}):
        if allowed and order not in allowed:
            raise InputError(f"order {order!r} does not apply to {op}; use one of {', '.join(allowed)}")


def _matmul_fields(problem: Matmul) -> dict[str, Any]:
    quantised = problem.weight_bits <= 8
    scale_bytes = 2 * (2 - problem.symmetric) / min(problem.group or problem.k, problem.k) * quantised
    groups = problem.expert_rows or (problem.m,)
    busy = len(groups) - groups.count(0)  # each expert that has rows counts as a product
    return {
        "m": max(groups),
        "mean_m": problem.m / busy,
        "n": problem.n,
        "k": problem.k,
        "batch": problem.batch * busy,
        "grouped": problem if problem.expert_rows else None,
        "decode_operations": _DECODE_OPERATIONS.get(problem.dtype)
        or _DECODE_OPERATIONS[f"int{problem.weight_bits}"],
        "x_bits": problem.activation_bits,
        "w_bits": problem.weight_bits,
        "w_bytes": problem.weight_bits / 8 * problem.weight_fraction + scale_bytes,  # as loaded
        "y_bytes": FORMATS[problem.out_dtype].bits / 8,
        "scale_group": min(problem.group or problem.k, problem.k),
        "nz": problem.layout == "nz",
        "transpose_x": problem.transpose_x,
        "transpose_w": problem.transpose_w,
        "bias": problem.bias,
        "accumulate": problem.accumulate,
    }


def _row_fields(problem: RowOp | Transfer) -> dict[str, Any]:
    size = FORMATS[problem.dtype].bits / 8
    if isinstance(problem, RowOp):
        operations, exponentials = _ROW_WORK[problem.kind]
        read = 4.0 if problem.kind == "dequantize" else size
        written = problem.bits / 8 if problem.quantises else size
        if problem.kind == "dequantize" and problem.codes == "int8":
            read = 1.0
        second_input = bool(problem.residual or problem.gated)
        read *= 1 + second_input
        operations += second_input + problem.int8_output * _ROW_WORK["quantize"][0]
    else:
        operations, exponentials, read, written = 2 * (size < 2), 0, max(size, 2.0), size
    rows, rounds = problem.rows, np.zeros(0, np.int64)
    if isinstance(problem, Transfer) and problem.collective:
        rounds = plan_links(problem).round_bytes
        if problem.collective in ("all_to_all", "send"):  # a device handles only its own share
            rows = ceil_div(rows, problem.devices)
    return {
        "m": rows,
        "link_rounds": len(rounds),
        "link_bytes": float(rounds.sum(dtype=float)),
        "n": problem.width,
        "k": 1,
        "batch": 1,
        "x_bytes": read,
        "y_bytes": written,
        "operations": operations,
        "exponentials": exponentials,
        "reduces": problem.kind in ("rms_norm", "layer_norm", "softmax", "quantize"),
        "scatter": problem.kind == "scatter",
        "staged": isinstance(problem, Transfer) and problem.staged,
        "nz": isinstance(problem, Transfer) and problem.layout == "nz",
    }


def _attention_fields(problem: Attention) -> dict[str, Any]:
    planes = problem.planes
    v_bytes = 0 if problem.latent_dim else planes[1].row_bytes
    changes = (problem.clamp, problem.clamp, problem.alibi, problem.alibi, problem.bias, problem.tree)
    return {
        "kv_heads": problem.kv_heads,
        "group": problem.group,
        "head_dim": problem.head_dim,
        "value_dim": problem.value_dim,
        "mla": problem.latent_dim is not None,
        "rope_apart": problem.rope_dtype is not None,
        "k_bytes": sum(plane.row_bytes for plane in planes) - v_bytes,  # of one token and head
        "v_bytes": v_bytes,
        "decode_operations": _DECODE_OPERATIONS[problem.dtype],
        "cache_bits": planes[0].format.bits,
        "q_bits": 8 if problem.q_dtype == "int8" and problem.dtype == "int8" else 16,
        "page_size": 1 if problem.top_k else problem.page_size,  # keys that lie side by side
        "nz": problem.layout == "nz",
        "causal": problem.causal,
        "window": least_limit(problem.window),
        "chunk": least_limit(problem.chunk),
        "bias": problem.bias,
        "score_operations": sum(map(bool, changes)) + 3 * bool(problem.softcap),
        "score_exponentials": 1 + bool(problem.softcap),
        "sparse": problem.sparse is not None,
    }


def sequence_table(q_len: Ints, kv_len: Ints, prefix: Any = 0, copies: Any = 1, ranged: Any = 1) -> Columns:
    """`copies` equal sequences are one row. Without `ranged`, every query sees all the keys past `prefix`."""
    zeros = np.zeros_like(q_len)
    return Columns(
        q_len=q_len, kv_len=kv_len, prefix=prefix + zeros, copies=copies + zeros, ranged=ranged + zeros > 0
    )


def _sequences(problem: Attention) -> Ints:
    """The arguments of `sequence_table`, [5, row], for the sequences as `plan_attention` cuts them."""
    lengths = (problem.q_len, problem.kv_len, problem.shared_prefix)
    if problem.inactive or any(isinstance(length, tuple) for length in lengths):
        ones = np.ones(problem.batch, np.int64)
        table = np.array([problem.q_lens, problem.kv_lens, problem.prefix_lens, ones, ones])
        table[1:3, list(problem.inactive)] = 0
    else:
        table = np.array([*lengths, problem.batch, 1], np.int64)[:, None]
    q_len, kv_len, prefix, copies, ranged = table
    if problem.top_k:  # each token is cut like a sequence of its own
        return np.array(
            [q_len > 0, problem.top_k * (kv_len > 0), prefix, np.maximum(copies * q_len, 1), 0 * ranged]
        )
    if problem.shared_prefix and prefix.any():
        shared, which = np.unique(prefix, return_inverse=True)
        tokens = np.bincount(which, q_len * copies).astype(np.int64)
        readers = np.array([tokens, shared, 0 * shared, 0 * shared + 1, 0 * shared])
        table = np.concatenate([table, readers[:, shared > 0]], axis=1)
    return table


def describe_sequences(columns: Columns, sequences: Columns, counts: Ints) -> None:
    """Gives each problem the next `counts` rows of `sequences`, and the figures that choose its kernel."""
    columns.first_sequence = starts = counts.cumsum() - counts
    columns.sequence_count = counts
    columns.longest_q = np.maximum.reduceat(sequences.q_len, starts)
    columns.longest_kv = np.maximum.reduceat(sequences.kv_len, starts)


def sequences_of(columns: Columns, sequences: Columns) -> tuple[Ints, Columns]:
    """The row of `columns` that owns each sequence, and those sequences, one problem after another."""
    owner, place = unroll(columns.sequence_count)
    return owner, sequences.take(columns.first_sequence[owner] + place)
