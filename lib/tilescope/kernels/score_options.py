"""Validates attention's optional arrays, and puts them in the form that C takes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tilescope.kernels.arrays import Array, as_array, broadcast, check_size, contiguous, integers, numbers
from tilescope.kernels.native import ffi, lib, pointer
from tilescope.plan.attention import AttentionPlan
from tilescope.plan.tiling import unroll
from tilescope.spec.errors import InputError
from tilescope.spec.masks import alibi_slopes

_ALIBI = {
    None: lib.TS_NO_ALIBI,
    "linear": lib.TS_ALIBI_LINEAR,
    "left": lib.TS_ALIBI_LINEAR,
    "sqrt": lib.TS_ALIBI_SQRT,
}
_SEEN, _HIDDEN = np.float32(0), np.float32(-np.inf)


def additive_mask(mask: Any, bias: Any, tokens: int, heads: int, keys: int) -> Array | None:
    """`mask` and `bias` as one float32 [tokens or 1, heads or 1, keys], with -inf where a key is hidden."""
    total = None
    if bias is not None:
        total = _over_keys("bias", numbers("bias", bias), tokens, heads, keys)
    if mask is not None:
        seen = as_array("mask", mask)
        if seen.dtype != bool:
            raise InputError(f"mask has dtype {seen.dtype}; give booleans, or pass an additive mask as bias")
        seen = _over_keys("mask", seen, tokens, heads, keys)
        total = np.where(seen, _SEEN if total is None else total, _HIDDEN)
    return None if total is None else contiguous(total)


def _over_keys(name: str, given: Array, tokens: int, heads: int, keys: int) -> Array:
    array = given[:, None] if given.ndim == 2 else given
    if not (
        array.ndim == 3
        and array.shape[0] in (1, tokens)
        and array.shape[1] in (1, heads)
        and (array.shape[2] >= keys or array.shape[2] == 1)
    ):
        raise InputError(
            f"{name} has shape {given.shape}, but must be [tokens, keys] or [tokens, heads, keys] "
            f"with {tokens} tokens, {heads} heads and at least {keys} keys"
        )
    check_size(name, array.shape[0] * array.shape[1] * keys * 4)
    if keys == 0:
        return np.zeros((1, 1, 1), array.dtype)
    return np.broadcast_to(array[..., :keys], (*array.shape[:2], keys))


def key_lists(indices: Any, q_lens: Array, kv_lens: Array) -> Array:
    """A private int32 [tokens, k] copy."""
    lists = integers("indices", indices, 2).copy()
    if len(lists) != q_lens.sum() or lists.shape[1] == 0:
        raise InputError(
            f"indices has shape {lists.shape}, but must be [tokens, k] with {q_lens.sum()} tokens"
        )
    lengths = kv_lens.repeat(q_lens)[:, None]
    if (bad := np.argwhere((lists < -1) | (lists >= lengths))).size:
        token, place = bad[0]
        raise InputError(
            f"indices[{token}, {place}] is {lists[token, place]}, but that token's sequence has "
            f"{lengths[token, 0]} keys; pad with -1"
        )
    ordered = np.sort(lists, axis=1)
    if (bad := np.argwhere((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0))).size:
        raise InputError(f"indices[{bad[0, 0]}] lists key {ordered[*bad[0]]} twice; pad with -1")
    return lists.astype(np.int32, copy=False)


@dataclass(frozen=True, eq=False)
class ScoreOptions:
    native: Any  # ts_score_options
    held: dict[str, Array | None]  # what it points to
    # [tokens, heads]. Left-aligned ALiBi is the linear form plus a constant for each row. C leaves that
    # constant out, since at large positions it would round the score's own bits away.
    lse_shift: Array | None


def score_options(
    plan: AttentionPlan,
    bias: Array | None = None,
    indices: Array | None = None,
    slopes: Any = None,
    sinks: Any = None,
    shift: Array | None = None,
) -> ScoreOptions:
    problem = plan.problem
    q_lens, heads = problem.q_lens, problem.heads
    shape = int(q_lens.sum()), heads
    rows = columns = lse_shift = None
    if sparse := problem.sparse:
        if bias is not None:
            raise InputError("sparse cannot be combined with mask or bias: the pattern is the mask")
        bias = np.where(sparse.table(), _SEEN, _HIDDEN)[:, None]
        rows = sparse.classes(unroll(q_lens)[1], sparse.q_images)
        columns = sparse.classes(np.arange(problem.kv_lens.max()), sparse.kv_images)
    if problem.alibi:
        slopes = alibi_slopes(heads) if slopes is None else slopes
        slopes = broadcast("alibi_slopes", slopes, (problem.batch, heads), "batch, heads").repeat(
            q_lens, axis=0
        )
    if problem.alibi == "left":
        lse_shift = slopes * plan.tokens["position"][: shape[0], None].astype(np.float64)
    if sinks is not None:
        sinks = broadcast("sinks", sinks, shape, "tokens, heads", finite=False)
        if not (sinks < np.inf).all():
            raise InputError("sinks must be finite, or -inf for a head that has none")
        if lse_shift is not None:
            sinks -= lse_shift

    held = {
        "slopes": slopes, "sinks": sinks, "shift": shift, "indices": indices,
        "bias": bias, "bias_rows": rows, "bias_columns": columns,
    }  # fmt: skip
    options = ffi.new("ts_score_options *", {name: pointer(array) for name, array in held.items()})
    options.softcap = problem.softcap or 0
    options.lowest, options.highest = problem.clamp or (-np.inf, np.inf)
    options.alibi = _ALIBI[problem.alibi]
    options.index_count = problem.top_k or 0
    if bias is not None:
        options.bias_token_stride = bias[0].size if len(bias) > 1 else 0
        options.bias_head_stride = bias.shape[2] if bias.shape[1] > 1 else 0
    return ScoreOptions(options, held, lse_shift)
