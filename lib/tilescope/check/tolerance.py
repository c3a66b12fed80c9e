"""How far rounding alone can move a result. docs/correctness.md derives these bounds."""

from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np

from tilescope.check.reference import Floats, weighted_sum
from tilescope.kernels.arrays import Array
from tilescope.spec.formats import FORMATS, FloatName, Format

UNIT = FORMATS["f32"].roundoff  # the kernels compute in float32
_LEAST_WEIGHT = 2.0**-60  # a weight below this may be lost to underflow
_DRIFT = 4  # times the difference between a layer's two references, which a run may be off by
_LOG_RANGE = 50.0  # a key that scores this far under the LSE has no say in the result


@dataclass(frozen=True)
class Rounding:
    """Formats that a kernel rounds to on the way. The C kernels keep all three in float32."""

    scores: FloatName = "f32"
    weights: FloatName | Literal["int8"] = "f32"  # P, before it meets V
    output: FloatName = "f32"


def attention_tolerance(
    score: Floats,
    weights: Floats,
    lse: Floats,
    dot_error: Array,
    value_sizes: Array,
    value_offsets: Array | None,
    rounding: Rounding,
) -> tuple[Array, Array]:
    """Bounds for out [token, head, column] and lse [token, head], from the reference's own softmax.

    `dot_error` [token, head, key] is what each score may be off by before it is rounded. `value_sizes` and
    `value_offsets` [key, kv_head, column] are the magnitudes of the values, and of their offsets if any.
    """
    lse_size = np.where(np.isfinite(lse), np.abs(lse), 0.0).astype(np.float32)[..., None]
    p = np.maximum(weights, _LEAST_WEIGHT).astype(np.float32)
    score_size = np.minimum(np.abs(score), lse_size + _LOG_RANGE).astype(np.float32)
    score_error = dot_error + np.float32(3 * UNIT + FORMATS[rounding.scores].roundoff) * score_size
    mean_error = (p * score_error).sum(axis=-1, keepdims=True)

    # Sums drift as the root of their length, and may swallow whole any term under their last bit.
    terms = (weights > 0).sum(axis=-1, keepdims=True)
    swallowed = p.sum(axis=-1, keepdims=True, where=p < UNIT)
    sum_error = (UNIT * (16 + np.sqrt(terms) + 2 * lse_size) + swallowed).astype(np.float32)

    # An error shared by all scores cancels, so a key that holds all the weight cannot lose any.
    weight_error = p * (np.maximum((1 - 2 * p) * score_error + mean_error, 0) + sum_error) + _LEAST_WEIGHT
    if rounding.weights != "f32":
        weight_error += _weight_rounding(p, FORMATS[rounding.weights])
    if rounding.output != "f32":
        weight_error += 2 * FORMATS[rounding.output].roundoff * p  # once for each split, once at the end
    out_bound = weighted_sum(weight_error, value_sizes) + _smallest_step(FORMATS[rounding.output])
    if value_offsets is not None:
        # Offsets may be summed apart from their codes, and weighted by 1 minus the share of a sink.
        sink_share = np.isfinite(lse)[..., None] * np.maximum(1 - p.sum(axis=-1, keepdims=True), 0)
        out_bound += sum_error * weighted_sum(p + sink_share / max(1, p.shape[-1]), value_offsets)
    return out_bound, (mean_error + sum_error + 2 * UNIT * lse_size)[..., 0]


def dot_tolerance(query_norms: Array, key_norms: Array, width: int) -> Array:
    """Of a float32 dot product: its partial sums stay under the product of the norms."""
    return np.asarray(np.float32(UNIT * (np.sqrt(width) / 2 + 4)) * query_norms * key_norms)


def matmul_tolerance(x_sizes: Array, w_sizes: Array, added: Any = 0.0) -> Array:
    """[M, N], from the magnitudes [M, K] and [N, K] of what is multiplied, and of what is then added."""
    return np.asarray(UNIT * (np.sqrt(x_sizes.shape[-1]) + 8) * (x_sizes @ w_sizes.T + added))


def layer_tolerance(expected: Floats, other: Floats, dtype: FloatName, parts: int = 1) -> Array:
    """For a layer's output [token, column], from two references of which only one rounds on the way.

    Two right runs drift apart once a tie rounds differently, until they differ about as much as these two.
    `parts` devices each round their own part of a sum.
    """
    with np.errstate(invalid="ignore"):
        drift = np.abs(expected - other).max(axis=1, keepdims=True)
    drift = _DRIFT * np.sqrt(parts) * np.maximum(drift, drift.mean())
    # float32 sums, and the last rounding, differ even if nothing before them does.
    floor = (256 * UNIT + 2 * FORMATS[dtype].roundoff) * np.abs(expected).max(axis=1, keepdims=True)
    return np.broadcast_to(drift + floor, expected.shape)


def storage_bound(original: Array, stored_as: Format, step: Any = 1.0) -> Array:
    """The most that storing may change each float32 value. `step` is the scale of a quantised format."""
    size = np.abs(original)
    if stored_as.name in ("int8", "int4"):
        # Decoding adds an offset of up to the row's own size, in float32.
        slack = 8 * UNIT * size.max(axis=-1, keepdims=True, initial=0)
        return np.asarray(np.float32(stored_as.roundoff * 1.001) * step + slack, np.float32)
    size *= np.float32(stored_as.roundoff * 1.001)
    return np.asarray(np.maximum(size, np.float32(_smallest_step(stored_as)) * step, out=size))


def storage_excess(original: Array, stored: Array, bound: Array) -> float:
    """The largest change as a multiple of its bound, so at most 1 when all is well. NaN counts as inf."""
    with np.errstate(over="ignore", invalid="ignore"):
        ratio = np.abs(stored - original)
        ratio /= np.maximum(bound, np.finfo(np.float32).tiny)
    worst = float(ratio.max(initial=0))
    return np.inf if np.isnan(worst) else worst


def _smallest_step(floating: Format) -> float:
    return float(ml_dtypes.finfo(floating.storage).smallest_subnormal)  # type: ignore[no-untyped-call]


def _weight_rounding(p: Array, rounded_to: Format) -> Array:
    largest = p.max(axis=-1, keepdims=True, initial=0)
    if rounded_to.name == "int8":
        return np.asarray(np.minimum(p, largest / 254))
    # Twice, since some kernels also take the row's sum from the rounded weights.
    return np.asarray(2 * rounded_to.roundoff * p + np.minimum(p, _smallest_step(rounded_to)))
