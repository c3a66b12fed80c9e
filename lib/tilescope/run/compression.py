"""Per-head KV compression: each KV head of a sequence keeps fewer tokens, and becomes a sequence itself."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilescope.kernels.arrays import Array
from tilescope.spec.errors import InputError


@dataclass(frozen=True, eq=False)
class CompressedHeads:
    """The heads of one sequence, end to end, ready for a cache with `kv_heads=1`."""

    k: Array  # [kept tokens of all heads, 1, width]
    v: Array
    kv_lens: NDArray[np.int64]  # [kv_head]
    bias: Array  # [kv_head, longest]: ln(count) on a token that stands for several, and 0 elsewhere


def keep_last_tokens(k: ArrayLike, v: ArrayLike, keep: ArrayLike) -> CompressedHeads:
    """k and v are [tokens, kv_heads, width]. Head h keeps its last `keep[h]` tokens."""
    keys, values = _keys_and_values(k, v)
    tokens, heads = keys.shape[:2]
    counts = _per_head("keep", keep, heads, lowest=0)
    firsts = np.maximum(tokens - counts, 0)
    return _join([(keys[first:, head], values[first:, head], {}) for head, first in enumerate(firsts)])


def collapse_tokens(k: ArrayLike, v: ArrayLike, offset: ArrayLike, count: ArrayLike) -> CompressedHeads:
    """In head h, the `count[h]` tokens from `offset[h]` on become one: their mean.

    An offset of -1 leaves the head whole. With `bias`, the mean weighs as much as the tokens it replaces.
    """
    keys, values = _keys_and_values(k, v)
    tokens, heads = keys.shape[:2]
    offsets, counts = (
        _per_head("offset", offset, heads, lowest=-1),
        _per_head("count", count, heads, lowest=0),
    )
    kept: list[tuple[Array, Array, dict[int, int]]] = []
    for head, (begin, merged) in enumerate(zip(offsets.tolist(), counts.tolist(), strict=True)):
        if begin < 0 or merged == 0:
            kept.append((keys[:, head], values[:, head], {}))
            continue
        if begin + merged > tokens:
            raise InputError(f"offset + count is {begin + merged} for head {head}, past its {tokens} tokens")
        head_keys, head_values = (_collapse(rows[:, head], begin, begin + merged) for rows in (keys, values))
        kept.append((head_keys, head_values, {begin: merged}))
    return _join(kept)


def _collapse(rows: Array, begin: int, end: int) -> Array:
    return np.concatenate([rows[:begin], rows[begin:end].mean(axis=0, keepdims=True), rows[end:]])


def _join(heads: list[tuple[Array, Array, dict[int, int]]]) -> CompressedHeads:
    """Each head comes as its keys, its values, and how many tokens stand behind each merged position."""
    keys, values, merged = zip(*heads, strict=True)
    kv_lens = np.array([len(rows) for rows in keys], np.int64)
    bias = np.zeros((len(heads), kv_lens.max()), np.float32)
    for head, counts in enumerate(merged):
        bias[head, list(counts)] = np.log(list(counts.values()))
    return CompressedHeads(np.concatenate(keys)[:, None], np.concatenate(values)[:, None], kv_lens, bias)


def _keys_and_values(k: ArrayLike, v: ArrayLike) -> tuple[Array, Array]:
    keys, values = np.asarray(k, np.float32), np.asarray(v, np.float32)
    if keys.ndim != 3 or values.ndim != 3 or keys.shape[:2] != values.shape[:2] or not keys.shape[1]:
        raise InputError(
            f"k has shape {keys.shape} and v {values.shape}; both must be [tokens, kv_heads, width]"
        )
    return keys, values


def _per_head(name: str, given: ArrayLike, heads: int, lowest: int) -> NDArray[np.int64]:
    counts = np.asarray(given)
    if counts.dtype.kind not in "iu" or counts.shape not in ((), (heads,)) or (counts < lowest).any():
        raise InputError(f"{name} must be an integer of at least {lowest}, or one for each of {heads} heads")
    return np.full(heads, counts, np.int64)
