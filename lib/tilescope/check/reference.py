"""What the kernels must compute: float64, untiled, and short enough to trust.

Nothing here is shared with the plans or the kernels, so that one mistake cannot appear on both sides.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilescope.spec.masks import BlockSparse

Floats = NDArray[np.float64]

_BLOCK = 1 << 20  # weights widened at once; many small BLAS calls crawl on a busy machine


def attention(
    q: ArrayLike, k: ArrayLike, v: ArrayLike, *, sinks: ArrayLike | None = None, **options: Any
) -> tuple[Floats, Floats]:
    """One sequence: q [q_len, heads, d], k [kv_len, kv_heads, d], v [kv_len, kv_heads, dv].

    Returns out [q_len, heads, dv] and lse [q_len, heads]. `options` are those of `scores`; with `tokens`,
    only those rows are returned. A query that sees no key gives 0, with an LSE of -inf.
    """
    weights, lse = softmax(scores(q, k, **options), sinks)
    return weighted_sum(weights, v), lse


def scores(
    q: ArrayLike,
    k: ArrayLike,
    *,
    tokens: ArrayLike | None = None,
    scale: float | None = None,
    q_scale: ArrayLike | None = None,
    q_dtype: str = "f32",
    logn: ArrayLike | None = None,
    clamp: tuple[float, float] | None = None,
    softcap: float | None = None,
    alibi: str | None = None,
    alibi_slopes: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    causal: bool = True,
    window: int | None = None,
    chunk: int | None = None,
    mask: ArrayLike | None = None,
    indices: ArrayLike | None = None,
    sparse: BlockSparse | None = None,
    active: bool = True,
) -> Floats:
    """[token, head, key], with -inf where a key is hidden. `tokens` picks rows of q; the default is all.

    Options mean what they do in `paged_attention`. Those that are arrays have this sequence's q_len rows.
    """
    q, k = np.asarray(q), np.asarray(k, np.float64)
    (q_len, heads, width), (kv_len, kv_heads, _) = q.shape, k.shape
    rows = np.arange(q_len) if tokens is None else np.asarray(tokens, np.int64)
    i, j = (kv_len - q_len + rows)[:, None, None], np.arange(kv_len)  # positions of queries and of keys

    def per_key(given: ArrayLike) -> NDArray[Any]:
        array = np.asarray(given)
        array = array[:, None] if array.ndim == 2 else array
        return np.broadcast_to(array[..., :kv_len], (q_len, array.shape[1], kv_len))[rows]

    query = q[rows].astype(np.float64)
    if q_scale is not None:
        query *= np.broadcast_to(q_scale, (q_len, heads))[rows, :, None]
    if q_dtype == "int8":
        query = int8_rows(query)
    score = _by_head(_by_kv_head(query, kv_heads) @ k.transpose(1, 2, 0), len(rows), heads)
    if logn is not None:
        score *= np.asarray(logn, np.float64)[rows, None, None]
    score *= width**-0.5 if scale is None else scale
    if clamp is not None:
        score = score.clip(*clamp)
    if softcap is not None:
        score = softcap * np.tanh(score / softcap)
    if alibi is not None:
        slopes = _paper_slopes(heads) if alibi_slopes is None else np.asarray(alibi_slopes, np.float64)
        distance = {"linear": j - i, "sqrt": np.sign(j - i) * np.sqrt(np.abs(j - i)), "left": j}[alibi]
        score += slopes[:, None] * distance
    if bias is not None:
        score += per_key(bias)

    seen = np.full((len(rows), 1, kv_len), active)
    if causal:
        seen &= j <= i
    if window is not None:
        seen &= j > i - window
    if chunk is not None:
        seen &= j // chunk == i // chunk
    if indices is not None:
        for row, listed in enumerate(np.asarray(indices)[rows]):
            seen[row] &= np.isin(j, listed)
    if sparse is not None:
        seen &= _image_and_text(sparse, rows[:, None, None], j)
    if mask is not None:
        seen = seen & per_key(mask)
    np.copyto(score, -np.inf, where=~seen)
    return score


def softmax(score: Floats, sinks: ArrayLike | None = None) -> tuple[Floats, Floats]:
    """Weights [token, head, key] and lse [token, head]. A sink takes its share of the sum."""
    sink = np.asarray(-np.inf if sinks is None else sinks, np.float64)
    top = np.maximum(score.max(axis=-1, initial=-np.inf), sink)
    top = np.where(top == -np.inf, 0.0, top)
    weights = score - top[..., None]
    np.exp(weights, out=weights)
    total = weights.sum(axis=-1) + np.exp(sink - top)
    weights /= np.where(total == 0, 1.0, total)[..., None]
    with np.errstate(divide="ignore"):
        return weights, top + np.log(total)


def weighted_sum(weights: NDArray[Any], v: ArrayLike) -> NDArray[Any]:
    """[token, head, key] times [key, kv_heads, dv], in the type of `weights`."""
    values = np.asarray(v, weights.dtype)
    return _by_head(_by_kv_head(weights, values.shape[1]) @ values.transpose(1, 0, 2), *weights.shape[:2])


def int8_rows(x: ArrayLike, symmetric: bool = True) -> Floats:
    """What is left of x once each row is quantised to int8 with a scale of its own."""
    x = np.asarray(x, np.float64)
    step = int8_step(x, symmetric)
    return np.asarray(step * np.rint(x / np.where(step == 0, 1.0, step)))


def int8_step(x: NDArray[Any], symmetric: bool = True) -> NDArray[Any]:
    """[..., 1]. An asymmetric range is widened to hold 0, so that its zero point is a whole code."""
    lowest, highest = x.min(axis=-1, keepdims=True, initial=0), x.max(axis=-1, keepdims=True, initial=0)
    return np.asarray(np.maximum(-lowest, highest) / 127 if symmetric else (highest - lowest) / 255)


def matmul(
    x: ArrayLike, w: ArrayLike, bias: ArrayLike | None = None, accumulate: ArrayLike | None = None
) -> Floats:
    """x [..., M, K] times w [..., N, K] transposed, plus bias [N] and what y already held."""
    y = np.asarray(x, np.float64) @ np.asarray(w, np.float64).swapaxes(-1, -2)
    for term in (bias, accumulate):
        if term is not None:
            y += np.asarray(term, np.float64)
    return y


def in_blocks(x: NDArray[Any], w: NDArray[Any], multiply: Callable[[Any, Any], Any] = matmul) -> Floats:
    """`multiply` of x [M, K] and w [N, K], a block of w's rows at a time: w is never widened whole."""
    step = max(16, _BLOCK // w.shape[1])
    return np.hstack([multiply(x, w[first : first + step]) for first in range(0, len(w), step)])


def _by_kv_head(x: NDArray[Any], kv_heads: int) -> NDArray[Any]:
    """[token, head, n] -> [kv_head, token * head in its group, n], so that BLAS gets whole matrices."""
    tokens, heads, n = x.shape
    grouped = x.reshape(tokens, kv_heads, heads // kv_heads, n).swapaxes(0, 1)
    return grouped.reshape(kv_heads, tokens * heads // kv_heads, n)


def _by_head(x: NDArray[Any], tokens: int, heads: int) -> NDArray[Any]:
    """The inverse of `_by_kv_head`."""
    kv_heads, _, n = x.shape
    return x.reshape(kv_heads, tokens, heads // kv_heads, n).swapaxes(0, 1).reshape(tokens, heads, n)


def _paper_slopes(heads: int) -> Floats:
    power = 2 ** int(np.log2(heads))
    first = [2 ** (-8 * n / power) for n in range(1, power + 1)]
    further = [2 ** (-4 * n / power) for n in range(1, 2 * power, 2)]
    return np.array((first + further)[:heads])


def _image_and_text(pattern: BlockSparse, query: NDArray[Any], key: NDArray[Any]) -> NDArray[np.bool_]:
    size, block = pattern.image_tokens, pattern.block
    text = (query >= pattern.q_images * size) | (key >= pattern.kv_images * size)
    ahead = key % size // block - query % size // block
    return np.asarray(text | ((-pattern.before / block < ahead) & (ahead < pattern.after / block)))
