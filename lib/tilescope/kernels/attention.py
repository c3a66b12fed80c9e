"""Paged attention: the public call."""

from functools import lru_cache
from typing import Any

import numpy as np

from tilescope.kernels import native
from tilescope.kernels.arrays import (
    F32,
    Array,
    as_array,
    broadcast,
    contiguous,
    integers,
    is_float,
    numbers,
)
from tilescope.kernels.attention_launch import AttentionLaunch
from tilescope.kernels.cache import KVCache
from tilescope.kernels.merge import merge_states
from tilescope.kernels.native import FLOATS, INT32S, ffi
from tilescope.kernels.planes import Plane
from tilescope.kernels.score_options import additive_mask, key_lists, score_options
from tilescope.plan.attention import plan_attention
from tilescope.spec.attention import Attention
from tilescope.spec.dispatch import DispatchTable, dispatched
from tilescope.spec.errors import InputError
from tilescope.spec.limits import MAX_LENGTH
from tilescope.spec.masks import BlockSparse
from tilescope.spec.schedule import Schedule

_OPTIONS = ("scale", "causal", "window", "softcap", "chunk", "sparse", "clamp", "alibi")
_MAX_ROWS = 1 << 30  # query tokens times heads; C counts them, and their shared-prefix copies, in int32


def paged_attention(
    q: Any,
    cache: KVCache,
    block_table: Any,
    kv_lens: Any,
    q_lens: Any = None,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    schedule: Schedule | DispatchTable | None = None,
    threads: int | None = None,
    return_lse: bool = False,
    *,
    chunk: int | None = None,
    mask: Any = None,
    indices: Any = None,
    sparse: BlockSparse | None = None,
    active: Any = None,
    shared_prefix: Any = None,
    q_scale: Any = None,
    q_dtype: str = "f32",
    logn: Any = None,
    clamp: tuple[float, float] | None = None,
    alibi: str | None = None,
    alibi_slopes: Any = None,
    bias: Any = None,
    sinks: Any = None,
) -> Any:
    """Attention of q [query tokens of all sequences, heads, head_dim] over the pages in `block_table`.

    Returns float32 [tokens, heads, V width], and with `return_lse` also the natural log of each softmax's
    sum, [tokens, heads]. `kv_lens` include the new tokens, and queries are the last positions.
    docs/api.md describes the options.
    """
    if not isinstance(cache, KVCache):
        raise InputError(f"cache is a {type(cache).__name__}; give a KVCache, or wrap it with from_arrays")
    if scale is None and cache.spec.latent_dim:
        raise InputError("scale must be given for an MLA cache: it follows the model's head, not the latent")
    q = _queries(q, cache, q_scale, q_dtype, logn)
    table, kv_lens = integers("block_table", block_table, 2), integers("kv_lens", kv_lens, 1)
    q_lens = None if q_lens is None else integers("q_lens", q_lens, 1)
    if schedule is not None and not isinstance(schedule, Schedule):
        schedule = dispatched(schedule, "attention", len(kv_lens), int(kv_lens.max(initial=0)))
    threads = native.thread_count(threads)
    shapes = cache._shape, q.shape[:2], table.shape
    if alibi is None and alibi_slopes is not None:
        alibi = "linear"
    options = scale, causal, window, softcap, chunk, sparse, clamp, alibi  # as _OPTIONS names them

    lists = None
    if mask is None and bias is None and indices is None and active is None and shared_prefix is None:
        lengths = tuple(kv_lens.tolist()), None if q_lens is None else tuple(q_lens.tolist())
        try:
            launch = _remembered_launch(shapes, lengths, options, schedule, threads)
        except TypeError:  # a list or an array among the options cannot be a key
            launch = _remembered_launch.__wrapped__(shapes, lengths, options, schedule, threads)
    else:
        problem = _problem(shapes, kv_lens, q_lens, options)
        if active is not None:
            problem = problem.replace(inactive=_inactive(active, len(table)))
        if shared_prefix is not None:
            problem = problem.replace(shared_prefix=as_array("shared_prefix", shared_prefix))
        if indices is not None:
            lists = key_lists(indices, problem.q_lens, problem.kv_lens)
            problem = problem.replace(top_k=lists.shape[1])
        bias = additive_mask(mask, bias, len(q), problem.heads, int(problem.kv_lens.max()))
        seen, groups = _seen_keys(bias, len(q)), _prefix_groups(problem, table)
        plan = plan_attention(problem, schedule, threads, seen=seen, prefix_groups=groups)
        launch = AttentionLaunch(plan, table.shape[1], threads)

    table = launch.checked_table(table, cache.pages)
    out, lse = _run(launch, q, cache, table, bias, lists, alibi_slopes, sinks)
    return (out, lse) if return_lse else out


def _queries(given: Any, cache: KVCache, q_scale: Any, q_dtype: str, logn: Any) -> Array:
    q = numbers("q", given)
    if q.ndim != 3 or q.shape[2] != cache.spec.head_dim:
        raise InputError(
            f"q has shape {q.shape}, but must be [tokens, heads, head_dim = {cache.spec.head_dim}]"
        )
    if q_scale is None and not is_float(q):
        raise InputError(f"q has dtype {q.dtype}; give floats, or int8 codes with their q_scale")
    if q.shape[0] * q.shape[1] > _MAX_ROWS:
        raise InputError(f"q has shape {q.shape}, and the limit is {_MAX_ROWS:,} tokens times heads")
    q = contiguous(q)
    if q_scale is not None:
        q = q * broadcast("q_scale", q_scale, q.shape[:2], "tokens, heads")[..., None]
    if q_dtype == "int8":
        gain = np.float32(127) / np.maximum(np.abs(q).max(axis=-1, keepdims=True), np.float32(1e-35))
        q = np.rint(q * gain) / gain
    elif q_dtype != "f32":
        raise InputError(f"q_dtype is {q_dtype!r}; use 'f32' or 'int8'")
    if logn is not None:
        q = q * broadcast("logn", logn, q.shape[:1], "tokens")[:, None, None]
    return q


def _problem(shapes: Any, kv_lens: Any, q_lens: Any, options: tuple[Any, ...]) -> Attention:
    (kv_heads, head_dim, v_dim, page_size), (tokens, heads), (batch, _) = shapes
    for name, lens in (("kv_lens", kv_lens), ("q_lens", q_lens)):
        if lens is not None and len(lens) != batch:
            raise InputError(f"{name} has {len(lens)} lengths, but block_table has {batch} rows")
        if lens is not None and batch and not (min(lens) >= 0 and max(lens) <= MAX_LENGTH):
            raise InputError(
                f"{name} runs from {min(lens)} to {max(lens)}, but must lie in 0 to {MAX_LENGTH:,}"
            )
    asked = batch if q_lens is None else sum(map(int, q_lens))
    if tokens != asked:
        raise InputError(
            f"q has {tokens} tokens, but q_lens (1 for each sequence if not given) add up to {asked}"
        )
    if heads % kv_heads or not heads:
        raise InputError(f"q has {heads} heads, which must be a multiple of the cache's {kv_heads} kv_heads")
    return Attention(
        batch=batch, kv_len=kv_lens, q_len=1 if q_lens is None else q_lens, heads=heads,
        kv_heads=kv_heads, head_dim=head_dim, v_dim=v_dim, page_size=page_size,
        **dict(zip(_OPTIONS, options, strict=True)),
    )  # fmt: skip


@lru_cache(maxsize=32)
def _remembered_launch(
    shapes: Any, lengths: Any, options: tuple[Any, ...], schedule: Schedule | None, threads: int
) -> AttentionLaunch:
    """Every layer of a model meets the same shapes and lengths in one step, so they are planned once."""
    plan = plan_attention(_problem(shapes, lengths[0], lengths[1], options), schedule, threads)
    return AttentionLaunch(plan, shapes[2][1], threads)


def _inactive(active: Any, batch: int) -> Array:
    flags = as_array("active", active)
    if flags.shape != (batch,) or flags.dtype.kind not in "biu":
        raise InputError(f"active must be {batch} booleans, one for each sequence")
    return np.flatnonzero(flags == 0)


def _seen_keys(bias: Array | None, tokens: int) -> Array | None:
    """[token, key]: whether any head sees the key."""
    if bias is None:
        return None
    return np.broadcast_to((bias != -np.inf).any(axis=1), (tokens, bias.shape[2]))


def _prefix_groups(problem: Attention, table: Array) -> Array | None:
    """Sequences share a prefix when it has the same length and lies on the same pages."""
    if not problem.shared_prefix:
        return None
    lengths = problem.prefix_lens[:, None]
    pages = np.where(np.arange(table.shape[1]) * problem.page_size < lengths, table.astype(np.int64), -1)
    return np.unique(np.hstack([lengths, pages]), axis=0, return_inverse=True)[1].ravel()


def _run(
    launch: AttentionLaunch,
    q: Array,
    cache: KVCache,
    table: Array,
    bias: Any,
    lists: Any,
    slopes: Any,
    sinks: Any,
) -> tuple[Array, Array]:
    problem = launch.plan.problem
    keys = cache._planes[0]
    values = keys if cache.spec.latent_dim else cache._planes[1]
    shift = options = None
    if keys.channel_scale is not None:
        q, shift = _fold_key_channels(q, keys, problem)
    if launch.has_options or bias is not None or sinks is not None or shift is not None:
        options = score_options(launch.plan, bias, lists, slopes, sinks, shift)

    out, lse = native.output(launch.out_shape, F32), native.output(launch.out_shape[:2], F32)
    native.run_waves(
        native.build().attention, launch.waves(), cache._native, options.native if options else ffi.NULL,
        ffi.from_buffer(FLOATS, q), launch.scale, ffi.from_buffer(INT32S, table), table.shape[1],
        ffi.from_buffer(FLOATS, out), ffi.from_buffer(FLOATS, lse),
    )  # fmt: skip

    if (own := launch.own_tokens) < len(out):
        sharing = launch.plan.tokens["source"][own:]
        out[sharing], lse[sharing] = merge_states([out[own:], out[sharing]], [lse[own:], lse[sharing]])
        out, lse = out[:own], lse[:own]
    if values.channel_scale is not None:
        _unfold_value_channels(out, lse, values, problem, options.held["sinks"] if options else None)
    if options and options.lse_shift is not None:
        lse += options.lse_shift
    return out, lse


def _fold_key_channels(q: Array, keys: Plane, problem: Attention) -> tuple[Array, Array | None]:
    """q . (code * scale + offset) = (q * scale) . code + q . offset. Returns that q, and the last term."""
    assert keys.channel_scale is not None
    q, shift = q.copy(), None
    quantised = q[..., : keys.layout.width]
    if keys.channel_offset is not None:
        offsets = keys.channel_offset.repeat(problem.group, axis=0)
        shift = contiguous(
            np.einsum("thd,hd->th", quantised, offsets, dtype=np.float64) * problem.softmax_scale
        )
    quantised *= keys.channel_scale.repeat(problem.group, axis=0)
    return q, shift


def _unfold_value_channels(
    out: Array, lse: Array, values: Plane, problem: Attention, sinks: Array | None
) -> None:
    """C weighted the codes. The offset is weighted by all that went to keys, which a sink takes from."""
    assert values.channel_scale is not None
    out *= values.channel_scale[:, : problem.value_dim].repeat(problem.group, axis=0)
    if values.channel_offset is not None:
        has_weight = lse != -np.inf
        on_keys = (
            has_weight if sinks is None else has_weight * -np.expm1(sinks - np.where(has_weight, lse, 0))
        )
        out += on_keys[..., None] * values.channel_offset[:, : problem.value_dim].repeat(
            problem.group, axis=0
        )
