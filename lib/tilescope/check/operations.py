"""What one operation of a list must return, given the tensors that it really read."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tilescope.check import reference, row_reference
from tilescope.check.diff import Expected
from tilescope.check.expect import row_groups
from tilescope.check.reference import Floats
from tilescope.check.row_reference import by_group, quantisation, rounded, wide
from tilescope.check.storage import cache_excess
from tilescope.check.tolerance import UNIT, matmul_tolerance
from tilescope.kernels.arrays import Array
from tilescope.kernels.cache import KVCache
from tilescope.kernels.codes import Codes
from tilescope.plan.tiling import Ints
from tilescope.spec.problem import Matmul, RowOp, Transfer

Inputs = Mapping[str, Any]  # by role

_ROW_ERROR = 16 * UNIT  # a few roundings on the way, and a blocked sum or an exponential
_TINY = 2.0**-120  # float32 may flush what is smaller


def values_of(result: Any, inputs: Inputs) -> Array:
    """An operation's result as numbers: codes are decoded, and rows that went to a cache are read back."""
    if isinstance(result, KVCache):
        return result.read(inputs["slots"])[0][:, 0]
    if not isinstance(result, Codes):
        return np.asarray(result if result.dtype == np.int32 else result.astype(np.float32, copy=False))
    group, width = result.group, result.codes.shape[-1]
    zero = 0 if result.zero_point is None else by_group(result.zero_point, group, width)
    return np.asarray((result.codes - np.float32(1) * zero) * by_group(result.scale, group, width))


def expect_product(problem: Matmul, inputs: Inputs, rows: Ints) -> Expected:
    """`w` is a plain array. int8 sums must be exact; a float result is rounded to `out_dtype`."""
    x = inputs["x"].reshape(problem.batch, problem.m, problem.k)[:, rows]
    w = inputs["w"].reshape(problem.matrices, problem.n, problem.k)
    pairs = [(x[at, own], w[matrix]) for at, own, matrix in row_groups(problem, rows)]
    checked = (np.arange(problem.batch)[:, None] * problem.m + rows).ravel()
    coded = problem.activation_bits == 8 and x.dtype != np.int8  # by the matmul itself
    as_multiplied = reference.int8_rows if coded else wide
    exact = np.vstack([reference.in_blocks(as_multiplied(some), weights) for some, weights in pairs])
    if x.dtype == np.int8:
        return Expected(checked, exact, exact, np.zeros(exact.shape, np.float32))

    def bound(sizes: Array, weights: Array) -> Array:
        weights = np.abs(weights.astype(np.float32))
        if not coded:
            return matmul_tolerance(sizes, weights)
        step = reference.int8_step(sizes)
        at_tie = np.abs(sizes / np.maximum(step, _TINY) % 1 - 0.5) < 1e-4  # either code is right
        return np.asarray(matmul_tolerance(sizes + step, weights) + (at_tie * step) @ weights.T)

    slack = np.vstack([reference.in_blocks(np.abs(some), weights, bound) for some, weights in pairs])
    return _once_rounded(checked, exact, slack, lambda values: rounded(values, problem.out_dtype))


def expect_transfer(problem: Transfer, inputs: Inputs, rows: Ints) -> Expected:
    moved = rows
    if problem.kind == "transpose" and "cache" not in inputs:  # a cache is read back in the source's order
        moved = np.arange(problem.rows).reshape(-1, problem.inner_rows).T.ravel()[rows]
    exact = wide(source_rows(problem.rows, inputs)[moved])
    if (cache := inputs.get("cache")) is None:
        return Expected(rows, exact, rounded(exact, problem.dtype), np.zeros(exact.shape, np.float32))
    given, held = saturated(cache, exact[:, None]), cache.read(inputs["slots"][rows])
    excess = cache_excess(cache, (given, given[..., : cache.spec.value_dim]), held, np.ones(len(rows), bool))
    return Expected(rows, exact, wide(held[0][:, 0]), np.zeros(exact.shape, np.float32), excess)


def source_rows(rows: int, inputs: Inputs) -> Array:
    return np.concatenate([inputs[role].reshape(rows, -1) for role in ("x", "right") if role in inputs], 1)


def saturated(cache: KVCache, keys: Array) -> Array:
    """float32 [token, head, width], limited to what the cache's fixed per-channel scales can stand for."""
    keys, plane = keys.astype(np.float32), next(iter(cache.planes.values()))
    if plane.channel_scale is not None:
        codes, offset = plane.layout.format, 0 if plane.channel_offset is None else plane.channel_offset
        part = keys[..., : plane.layout.width]
        part.clip(*(end * plane.channel_scale + offset for end in (codes.lowest, codes.highest)), out=part)
    return keys


def expect_rows(problem: RowOp, inputs: Inputs, rows: Ints) -> Expected:
    if problem.quantises and not problem.static and problem.per in ("channel", "tensor"):
        rows = np.arange(problem.rows)  # the scales depend on all of them
    some = {role: _take_rows(problem, role, given, rows) for role, given in inputs.items()}
    exact, slack = _row_result(problem, some)
    if not problem.quantises:
        return _once_rounded(rows, exact, slack, lambda values: rounded(values, problem.dtype))

    exact, slack = exact * some.get("smoothing", 1), slack * np.abs(some.get("smoothing", 1))
    if problem.static:
        terms = some["scale"], some.get("zero_point", 0 * some["scale"])
    else:
        terms = quantisation(exact, problem.bits, problem.per, problem.group, problem.symmetric)
    scale, zero = (by_group(term, problem.group, problem.width) for term in terms)
    ends = -(2 ** (problem.bits - 1)) - zero, 2 ** (problem.bits - 1) - 1 - zero
    # A computed scale is as uncertain as the largest value, and every value that it decodes follows it.
    drift = 0 * slack if problem.static else slack.max(axis=-1, keepdims=True)
    drift = np.minimum(drift, scale / 8) + 4 * UNIT * np.abs(exact)

    def quantised(values: Floats) -> Floats:
        steps = np.rint(values / scale)
        return wide((steps.clip(*ends) if problem.static else steps) * scale)

    return _once_rounded(rows, exact, slack + drift, quantised, 2 * drift)


def _take_rows(problem: RowOp, role: str, given: Array, rows: Ints) -> Floats:
    """[row, entries]. An operand with fewer rows is shared: by all of them, or by a token's heads."""
    table = given.reshape(-1, given.shape[-1] if role != "x" else problem.width)
    return wide(table[rows // (problem.rows // len(table))])


def _row_result(problem: RowOp, some: Inputs) -> tuple[Floats, Floats]:
    """Before it is rounded or quantised; and how far float32 arithmetic may move each element."""
    x, kind = some["x"], problem.kind
    if kind == "rope":
        exact = row_reference.rope(x, some["cos"], some["sin"], problem.pairing)
        ones = np.ones(some["cos"].shape)
        pairs = [row_reference.rope(np.abs(x), ones, sign * ones, problem.pairing) for sign in (1, -1)]
        sizes = np.maximum(*pairs) * np.hypot(some["cos"], some["sin"]).max()
    elif kind == "softmax":
        exact = reference.softmax(x)[0]
        sizes = exact * (1 + np.abs(x - x.max(axis=-1, keepdims=True)).clip(max=100) / 8)
    elif kind == "activation":
        exact = row_reference.activation(x, problem.function) * some.get("up", 1)
        sizes = (np.abs(x) if problem.function != "sigmoid" else 1) * np.abs(some.get("up", 1)) + 0 * x
    elif kind == "dequantize":
        zero, scale = some.get("zero_point", 0 * some["scale"]), some["scale"]
        zero, scale = (by_group(term, problem.group, problem.width) for term in (zero, scale))
        exact = (x - zero) * scale * some.get("channel_scale", 1)
        sizes = np.abs(exact)
    elif kind == "quantize":
        exact, sizes = x, np.abs(x) / 8
    else:
        return _normalized(problem, some)
    return exact, _ROW_ERROR * sizes + _TINY


def _normalized(problem: RowOp, some: Inputs) -> tuple[Floats, Floats]:
    x, gain = some["x"] + some.get("residual", 0), some["gamma"] + problem.gemma
    shifts = [some[role] for role in ("beta", "add") if role in some]
    if problem.kind == "rms_norm":
        unit = row_reference.rms_norm(x, problem.eps)
        sizes = np.abs(unit)
    else:  # the mean is off by a share of the values' own size, however little they differ
        unit = row_reference.layer_norm(x, problem.eps)
        spread = np.sqrt(x.var(axis=-1, keepdims=True) + problem.eps + _TINY)
        sizes = (1 + np.abs(unit)) * (1 + np.abs(x).mean(axis=-1, keepdims=True) / spread)
    return unit * gain + sum(shifts), _ROW_ERROR * (sizes * np.abs(gain) + sum(map(np.abs, shifts))) + _TINY


def _once_rounded(
    rows: Ints, exact: Floats, slack: Floats, rounder: Callable[[Floats], Floats], more: Any = 0.0
) -> Expected:
    """A result must round as the exact one does, unless arithmetic could carry it across a tie."""
    stored = rounder(exact)
    with np.errstate(invalid="ignore"):
        tolerance = np.maximum(rounder(exact + slack) - stored, stored - rounder(exact - slack)) + more
    return Expected(rows, exact, stored, tolerance)
