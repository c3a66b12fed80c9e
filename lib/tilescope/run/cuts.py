"""The ways to make a problem smaller, so that a sample of it can be run."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from tilescope.plan.tiling import UNBOUNDED, Ints, ceil_div
from tilescope.spec.devices import ShardedLayer
from tilescope.spec.errors import InputError
from tilescope.spec.experts import ExpertsLayer
from tilescope.spec.layers import Layer
from tilescope.spec.mla import MlaLayer
from tilescope.spec.problem import Attention, Matmul, Problem, RowOp, Transfer

_PREFILL_TOKENS = 128  # keys are cut before the new tokens go below this, so that a prefill stays one
_SHARDED_SIZES = {
    "inner": "inner columns",
    "hidden": "hidden columns",
    "tokens": "tokens",
    "shared_inner": "shared columns",
    "head_dim": "head columns",
}


class Cut(NamedTuple):
    problem: Any  # of the same kind, with one size halved
    kept: Ints | slice = slice(None)  # which of the sequences, or products, it keeps


def cuts(problem: Problem | Layer) -> Iterator[Cut]:
    """Those that change the nature of the work least come first."""
    if isinstance(problem, Attention):
        return _attention_cuts(problem)
    if isinstance(problem, Matmul):
        return _matmul_cuts(problem)
    if isinstance(problem, RowOp | Transfer):
        return _row_cuts(problem)
    return _mla_cuts(problem) if isinstance(problem, MlaLayer) else _sharded_cuts(problem)


def describe_cut(full: Problem | Layer, part: Problem | Layer) -> str:
    """Such as "2 of 64 sequences"; empty if they are the same size."""
    whole = _sizes(full)
    return ", ".join(
        f"{size:,} of {whole[name]:,} {name}" for name, size in _sizes(part).items() if size != whole[name]
    )


def spread(total: int, count: int) -> Ints:
    """Up to `count` evenly spaced indices under `total`, the last always among them."""
    return np.unique(np.linspace(total - 1, 0, min(count, total)).round().astype(np.int64))


def spread_by_length(lengths: Ints, count: int) -> Ints:
    """Up to `count` sequences, from short to long, the longest always among them."""
    return np.sort(np.argsort(lengths, kind="stable")[spread(len(lengths), count)])


def _sizes(problem: Problem | Layer) -> dict[str, int]:
    if isinstance(problem, Attention):
        return {
            "sequences": problem.batch,
            "heads": problem.heads,
            "new tokens": int(problem.q_lens.max()),
            "keys": int(problem.kv_lens.max()),
            "slots in a page": problem.page_size,
            "listed keys": problem.top_k or 0,
        }
    if isinstance(problem, Matmul):
        return {"products": problem.matrices, "rows": problem.m, "outputs": problem.n, "inputs": problem.k}
    if isinstance(problem, RowOp | Transfer):
        return {"rows": problem.rows, "columns": problem.width}
    if isinstance(problem, MlaLayer):
        return _sizes(problem.attention) | {"inputs": problem.hidden, "query ranks": problem.q_lora_rank}
    return {words: getattr(problem, name, 0) for name, words in _SHARDED_SIZES.items()}


def _attention_cuts(problem: Attention) -> Iterator[Cut]:
    everyone = np.arange(problem.batch)
    if problem.batch > 1:
        active = ~np.isin(everyone, problem.inactive)
        chosen = spread_by_length(problem.kv_lens * active, ceil_div(problem.batch, 2))
        yield Cut(_resized(problem, chosen), chosen)
    longest, most_new = int(problem.kv_lens.max()), int(problem.q_lens.max())
    for name, size, smaller in (
        ("kv_heads", problem.kv_heads, problem.kv_heads // 2),
        ("q_len", most_new, max(most_new // 2, _PREFILL_TOKENS)),
        ("kv_len", longest, max(longest // 2, most_new)),
        ("q_len", min(most_new, _PREFILL_TOKENS), most_new // 2),
        ("group", problem.group, problem.group // 2),
        ("page_size", problem.page_size, max(longest, 16)),
        ("top_k", problem.top_k or 0, longest + 1),
    ):
        if 0 < smaller < size:
            yield Cut(_resized(problem, everyone, **{name: smaller}))


def _resized(problem: Attention, chosen: Ints, **limits: int) -> Attention:
    """Some of the sequences, with every field that depends on a cut size kept consistent."""
    q_lens = np.minimum(problem.q_lens[chosen], limits.get("q_len", UNBOUNDED))
    kv_lens = np.minimum(problem.kv_lens[chosen], limits.get("kv_len", UNBOUNDED))
    kv_heads = limits.get("kv_heads", problem.kv_heads)
    prefixes = np.minimum(problem.prefix_lens[chosen], np.maximum(kv_lens - q_lens, 0))
    sparse = problem.sparse
    if sparse:
        size = max(1, min(sparse.image_tokens, q_lens.min(), kv_lens.min()))
        q_images = min(sparse.q_images, q_lens.min() // size)
        kv_images = min(sparse.kv_images, kv_lens.min() // size)
        sparse = sparse.replace(image_tokens=size, q_images=q_images, kv_images=kv_images)
    return problem.replace(
        batch=len(chosen),
        q_len=q_lens,
        kv_len=kv_lens,
        kv_heads=kv_heads,
        heads=kv_heads * limits.get("group", problem.group),
        page_size=limits.get("page_size", problem.page_size),
        top_k=limits.get("top_k", problem.top_k),
        head_keep=problem.head_keep and problem.head_keep[:kv_heads],
        tree=problem.tree and problem.tree[: q_lens.max()],
        inactive=np.flatnonzero(np.isin(chosen, problem.inactive)),
        shared_prefix=prefixes if prefixes.any() else 0,
        sparse=sparse,
    )


def _matmul_cuts(problem: Matmul) -> Iterator[Cut]:
    longer_side_first = ("m", "n") if problem.m >= problem.n else ("n", "m")
    for name in ("batch", *longer_side_first, "k"):
        if (size := getattr(problem, name)) == 1:
            continue
        fields: dict[str, Any] = {name: ceil_div(size, 2)}
        if name == "m" and problem.expert_rows:  # the busier half of the experts; of the last, half the rows
            busier = sorted(problem.expert_rows)[problem.matrices // 2 :]
            expert_rows = busier if problem.matrices > 1 else [fields["m"]]
            fields = {"m": sum(expert_rows), "expert_rows": expert_rows}
        smaller = problem.replace(**fields)
        yield Cut(smaller, slice(smaller.batch))


def _row_cuts(problem: RowOp | Transfer) -> Iterator[Cut]:
    """Only a collective, of which each device holds a copy, can be too large with a single row."""
    if isinstance(problem, Transfer):
        problem = problem.replace(inner=None, shares=None)  # they must agree with the rows
    name = "rows" if problem.rows > 1 else "width"
    if (size := getattr(problem, name)) > 1:
        yield Cut(problem.replace(**{name: size // 2}))


def _mla_cuts(layer: MlaLayer) -> Iterator[Cut]:
    for attention, kept in _attention_cuts(layer.attention):
        fields = attention.model_dump(include={"batch", "q_len", "kv_len", "heads", "page_size", "top_k"})
        with suppress(InputError):  # the chosen sequences have no new token
            yield Cut(layer.replace(**fields), kept)
    for name in ("hidden", "q_lora_rank"):
        if (size := getattr(layer, name)) > 1:
            yield Cut(layer.replace(**{name: size // 2}))


def _sharded_cuts(layer: ExpertsLayer | ShardedLayer) -> Iterator[Cut]:
    """The largest size first. Experts, heads, devices and chunks are never cut."""
    extents = {name: getattr(layer, name, 0) for name in _SHARDED_SIZES}
    extents["head_dim"] *= getattr(layer, "heads", 0)  # the columns of all heads
    for name in sorted(extents, key=lambda name: -extents[name]):
        unit = 1 if name == "head_dim" else layer.devices
        size = getattr(layer, name, 0) // (2 * unit) * unit
        # Random tokens need a column for each expert's logit.
        too_few = layer.experts if name == "hidden" and isinstance(layer, ExpertsLayer) else 0
        if size > too_few:
            with suppress(InputError):  # too few tokens for the devices
                yield Cut(layer.replace(**{name: size}))
