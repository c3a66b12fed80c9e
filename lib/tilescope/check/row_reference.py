"""What the row operations must compute, in float64. Nothing here is shared with the kernels."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tilescope.check.reference import Floats
from tilescope.spec.formats import FORMATS


def wide(x: ArrayLike) -> Floats:
    return np.asarray(x, np.float64)


def rounded(x: Floats, dtype: str) -> Floats:
    with np.errstate(over="ignore"):
        return wide(x.astype(FORMATS[dtype].storage))


def rms_norm(x: ArrayLike, eps: float) -> Floats:
    x = wide(x)
    return wide(x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps))


def layer_norm(x: ArrayLike, eps: float) -> Floats:
    return rms_norm(wide(x) - wide(x).mean(axis=-1, keepdims=True), eps)


def rope(x: ArrayLike, cos: ArrayLike, sin: ArrayLike, pairing: str) -> Floats:
    """Each pair is a complex number, which is turned. cos and sin are [..., pairs], and broadcast."""
    x, turn = wide(x), wide(cos) + 1j * wide(sin)
    pairs = turn.shape[-1]
    pair = np.arange(pairs)
    halves, neighbours = (pair, pair + pairs), (2 * pair, 2 * pair + 1)
    in_quarters = pair + pairs // 2 * (pair >= pairs // 2)
    quarters = in_quarters, in_quarters + pairs // 2
    source, target = {
        "half": (halves, halves),
        "quarter": (quarters, quarters),
        "interleaved": (neighbours, neighbours),
        "deinterleave": (neighbours, halves),
    }[pairing]
    turned, out = (x[..., source[0]] + 1j * x[..., source[1]]) * turn, x.copy()
    out[..., target[0]], out[..., target[1]] = turned.real, turned.imag
    return out


def activation(x: ArrayLike, function: str) -> Floats:
    x = wide(x)
    if function == "relu":
        return np.maximum(x, 0)
    if function == "gelu":
        return wide(x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2)
    if function == "gelu_tanh":
        return wide(x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2)
    sigmoid = np.exp(-np.logaddexp(0, -x * (1.702 if function == "gelu_fast" else 1)))
    return wide(sigmoid if function == "sigmoid" else x * sigmoid)


def by_group(terms: Any, group: int | None, width: int) -> Floats:
    """Scales or zero points, so that they broadcast to [..., width]."""
    return wide(terms) if group is None else wide(terms)[..., np.arange(width) // group]


def quantisation(x: Floats, bits: int, per: str, group: int | None, symmetric: bool) -> tuple[Floats, Floats]:
    """The scale and zero point that just cover x [rows, width], and 0, as `by_group` takes them."""
    if per == "group":
        starts = np.arange(0, x.shape[1], group)
        lowest, highest = np.minimum.reduceat(x, starts, axis=1), np.maximum.reduceat(x, starts, axis=1)
    else:
        axis = {"row": 1, "channel": 0, "tensor": None}[per]
        lowest, highest = x.min(axis, keepdims=True), x.max(axis, keepdims=True)
    lowest, highest, top = np.minimum(lowest, 0), np.maximum(highest, 0), 2 ** (bits - 1) - 1
    scale = np.maximum(-lowest, highest) / top if symmetric else (highest - lowest) / (2 * top + 1)
    scale = np.maximum(scale, 1e-37)
    return scale, 0 * scale if symmetric else -top - 1 - np.rint(lowest / scale)
