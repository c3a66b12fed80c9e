"""From a kernel's arguments, under our names or vLLM's or FlashInfer's, to a call that we can check."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tilescope.check.call import AttentionCall
from tilescope.check.faults.rotary import turned
from tilescope.kernels.arrays import Array, as_array, integers, numbers
from tilescope.kernels.cache import KVCache
from tilescope.plan.tiling import unroll
from tilescope.run.array_files import by_known_names, check_not_bits
from tilescope.spec.attention import Attention
from tilescope.spec.errors import InputError, misspelling_of, suggest
from tilescope.spec.formats import FORMATS
from tilescope.spec.reading import plain_name

_NAMES = {  # ours, and what other libraries call the same thing
    "q": "query", "k_cache": "key_cache k_pages paged_k_cache k",
    "v_cache": "value_cache v_pages paged_v_cache v",
    "kv_cache": "paged_kv_cache kv_data", "block_table": "block_tables page_table",
    "kv_lens": "seq_lens context_lens cache_seqlens seqused_k", "q_lens": "query_lens",
    "qo_indptr": "query_start_loc cu_seqlens_q", "kv_indptr": "paged_kv_indptr indptr",
    "kv_indices": "paged_kv_indices indices", "kv_last_page_len": "paged_kv_last_page_len last_page_len",
    "scale": "sm_scale softmax_scale", "window": "sliding_window", "window_left": "",
    "softcap": "logits_soft_cap soft_cap", "causal": "is_causal", "chunk": "", "latent_dim": "kv_lora_rank",
    "k_scale": "k_descale", "v_scale": "v_descale", "sinks": "s_aux", "bias": "", "cos": "", "sin": "",
    "interleaved": "", "k_new": "", "v_new": "", "slot_mapping": "", "out": "output o attn_output",
    "lse": "softmax_lse", "tile_q": "block_m", "tile_kv": "block_n", "split_kv": "partition_size",
}  # fmt: skip
_ALIASES = {alias: name for name, others in _NAMES.items() for alias in (name, *others.split())}
_NOT_READ = {  # they change the right answer, so a dump cannot be judged without them
    "window_size": "give its left side as window_left",
    **dict.fromkeys(("mask", "attn_mask", "custom_mask", "alibi_slopes"), "give it as an additive bias"),
}
MAX_DUMP_SCORES = 1 << 31
MAX_DUMP_TABLE = 1 << 26  # entries of its block table


def by_our_names(given: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The arguments that we know, and the names of the others."""
    return by_known_names(given, _ALIASES)


def refuse_unused(names: list[str], arguments: Mapping[str, Any]) -> None:
    """Refuses an unknown array that was meant as an argument: the verdict would be about another call."""
    for name in names:
        if fix := _NOT_READ.get(plain_name(name)):
            raise InputError(f"{name} changes the right answer, but is not read; {fix}")
        meant = misspelling_of(plain_name(name), _ALIASES)
        if meant and _ALIASES[meant] not in arguments:
            raise InputError(f"unknown array {name[:60]!r}: did you mean {meant!r}? Rename it, or remove it")


def check_name(name: str) -> str:
    """Our name for a setting."""
    if name not in _ALIASES:
        raise InputError(f"unknown setting {name!r}: {suggest(name, _NAMES)}")
    return _ALIASES[name]


def number(arguments: Mapping[str, Any], name: str, default: Any = None) -> Any:
    """An argument that is a single number, as Python's."""
    if name not in arguments:
        return default
    array = as_array(name, arguments[name])
    if array.size != 1:
        raise InputError(f"{name} has shape {array.shape}, but must be one number")
    if np.isnan(array).any():
        raise InputError(f"{name} is NaN; give a number, or leave it out")
    return array.item()


def readings(arguments: Mapping[str, Any], order: str | None) -> dict[str, AttentionCall]:
    """The call, for each order of the cache's axes that its shapes allow."""
    pages = _required(arguments, "kv_cache" if "kv_cache" in arguments else "k_cache")
    if order:
        orders = [order]
    elif pages.ndim != 5:
        orders = ["NHD", "HND"]
    else:
        orders = ["vllm"] if "v_cache" in arguments else ["flashinfer", "flashinfer-HND", "vllm"]
        orders.sort(key=lambda name: (name == "vllm") != (len(pages) == 2))
    calls, refusals = {}, []
    for name in orders:
        try:
            calls[name] = _call(arguments, _cache(arguments, pages, name))
        except InputError as error:
            refusals.append(error)
    if not calls:
        raise refusals[0]
    return calls


def _required(arguments: Mapping[str, Any], name: str) -> Array:
    if name not in arguments:
        others = " or ".join(_NAMES[name].split()[:2])
        raise InputError(f"{name} is missing; add it, under that name or as {others}")
    array = numbers(name, arguments[name])
    if name in ("q", "k_cache", "kv_cache"):
        check_not_bits(name, array, ("int16", "uint16"))
    return array


def _cache(arguments: Mapping[str, Any], keys: Array, order: str) -> KVCache:
    """The cache as attention reads it: with the new tokens, if the kernel writes them."""
    parts = [keys, *([numbers("v_cache", arguments["v_cache"])] if "v_cache" in arguments else [])]
    scales = {name: numbers(name, arguments[name]) for name in ("k_scale", "v_scale") if name in arguments}
    scales = {name: scale.reshape(-1, 1) if scale.ndim < 2 else scale for name, scale in scales.items()}
    if keys.dtype == np.float64:
        parts = [part.astype(np.float32) for part in parts]
    if keys.itemsize > 1:  # vLLM passes scales of 1 with every cache
        if any((scale != 1).any() for scale in scales.values()):
            raise InputError(f"k_scale and v_scale need an fp8 or int8 cache, but it is {keys.dtype}")
        scales = {}
    if "slot_mapping" in arguments:
        parts = [part.copy() for part in parts]
    cache = KVCache.from_arrays(
        parts[0], parts[1] if len(parts) > 1 else None, order, latent_dim=number(arguments, "latent_dim"),
        dtype="fp8" if keys.dtype == np.uint8 else None, **scales,
    )  # fmt: skip
    if "k_new" in arguments:
        new = []
        for part in "kv"[: len(cache.planes)]:
            codes = _required(arguments, f"{part}_new")
            codes = codes.view(FORMATS["fp8"].storage) if codes.dtype == np.uint8 else codes
            new.append(
                codes.astype(np.float32) * (scales.get(f"{part}_scale", 1) if codes.itemsize == 1 else 1)
            )
        cache.write(_required(arguments, "slot_mapping"), *new)
    return cache


def _table(arguments: Mapping[str, Any], page_size: int) -> tuple[Array, Array]:
    """The block table and the lengths, from either way of listing pages."""
    if "kv_indptr" not in arguments or "block_table" in arguments:
        table = integers("block_table", _required(arguments, "block_table"), 2)
        return table.astype(np.int64), integers("kv_lens", _required(arguments, "kv_lens").ravel(), 1)
    starts, pages, last = (
        integers(name, _required(arguments, name), 1).astype(np.int64)
        for name in ("kv_indptr", "kv_indices", "kv_last_page_len")
    )
    counts = np.diff(starts)
    one_each = len(last) == len(counts) > 0
    if not one_each or counts.min() < 0 or starts[0] < 0 or starts[-1] > len(pages):
        raise InputError("kv_indptr must rise within kv_indices, with one entry more than kv_last_page_len")
    if len(counts) * int(counts.max()) > MAX_DUMP_TABLE:
        raise InputError(f"the block table would pass {MAX_DUMP_TABLE:,} entries; dump fewer sequences")
    table = np.full((len(counts), max(1, counts.max())), -1)
    table[unroll(counts)] = pages[starts[0] : starts[-1]]
    return table, np.where(counts > 0, (counts - 1) * page_size + last, 0)


def _turned_queries(arguments: Mapping[str, Any], q: Array) -> Array:
    cos, sin = _required(arguments, "cos"), numbers("sin", arguments.get("sin", []))
    if cos.shape != sin.shape or cos.ndim != 2 or len(cos) != len(q) or 2 * cos.shape[1] > q.shape[2]:
        raise InputError(f"cos and sin must both be [{len(q)} tokens, half the columns that are turned]")
    return turned(q, (cos, sin), "interleaved" if number(arguments, "interleaved") else "half")


def _call(arguments: Mapping[str, Any], cache: KVCache) -> AttentionCall:
    q, spec = _required(arguments, "q").astype(np.float32), cache.spec
    table, kv_lens = _table(arguments, spec.page_size)
    if q.ndim not in (3, 4) or not q.size or not len(kv_lens):
        raise InputError(
            f"q has shape {q.shape}, but must be [tokens, heads, width], for at least one sequence"
        )
    q = q.reshape(-1, *q.shape[-2:])
    if "qo_indptr" in arguments:
        q_lens = np.diff(integers("qo_indptr", arguments["qo_indptr"], 1).astype(np.int64))
    else:
        q_lens = integers("q_lens", arguments.get("q_lens", [len(q) // len(kv_lens)] * len(kv_lens)), 1)
    # Both libraries write "none" as 0 or -1.
    window = number(arguments, "window", number(arguments, "window_left", -1) + 1)
    shape = spec.model_dump(include={"kv_heads", "head_dim", "v_dim", "latent_dim", "page_size", "dtype"})
    problem = Attention(
        **shape, batch=len(kv_lens), kv_len=kv_lens, q_len=q_lens, heads=q.shape[1],
        causal=bool(number(arguments, "causal", True)), window=window if window > 0 else None,
        chunk=number(arguments, "chunk"), scale=number(arguments, "scale"),
        softcap=number(arguments, "softcap") or None, sinks="sinks" in arguments, bias="bias" in arguments,
    )  # fmt: skip
    if (scores := int((problem.q_lens * problem.kv_lens).sum()) * problem.heads) > MAX_DUMP_SCORES:
        raise InputError(
            f"it has {scores:,} scores, and the limit is {MAX_DUMP_SCORES:,}; dump fewer sequences"
        )
    if "cos" in arguments:
        q = _turned_queries(arguments, q)
    extras = {
        name: numbers(name, arguments[name]).astype(np.float32)
        for name in ("sinks", "bias")
        if name in arguments
    }
    if "bias" in extras and extras["bias"].shape != (len(q), max(1, kv_lens.max())):
        raise InputError(f"bias has shape {extras['bias'].shape}, but must be [tokens, longest kv_len]")
    call = AttentionCall(problem, q, cache, np.where(table < cache.pages, table, -1), **extras)
    call.run()  # for its checks of the shapes and the table
    return call
