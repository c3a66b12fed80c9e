"""Keeps a run inside its budgets of memory and time, by running or checking a stated part of the problem.

Seconds here are rough costs on two cores. They only choose a size, and are never shown.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilescope.layers.mla_model import int8_projections, weight_shapes
from tilescope.plan.tiling import UNBOUNDED, Ints, ceil_div
from tilescope.run.pages import PageMap
from tilescope.run.shard_sample import smaller_layer
from tilescope.spec.devices import ShardedLayer
from tilescope.spec.errors import InputError
from tilescope.spec.experts import ExpertsLayer
from tilescope.spec.formats import FORMATS
from tilescope.spec.layers import Layer
from tilescope.spec.mla import MlaLayer
from tilescope.spec.problem import Attention, Matmul, Problem, RowOp, Transfer

MEMORY_BYTES = 2.7e9
RUN_SECONDS = 10.0  # to make the data, and to run the kernel three times
CHECK_SECONDS = 6.0
_SAMPLE_SHARE = 0.25  # of the time: what is only a sample anyway should be quick
_KERNEL_FLOPS = 1e11
_STAGE_SHARE = 1 / 3  # of both budgets, for a layer's attention and for the rest of it
_ROW_VALUES = 1 << 25  # in a row operation or a transfer


@dataclass(frozen=True, eq=False)
class Sample:
    problem: Any  # what is run
    members: Ints  # for each of its sequences, or products, which one of the full problem it is
    note: str  # how it differs from the full problem; empty if it does not


def sample_to_run(full: Problem | Layer) -> Sample:
    if isinstance(full, RowOp | Transfer):
        return _some_rows(full)
    if isinstance(full, ExpertsLayer | ShardedLayer):
        part, note = smaller_layer(full)
        return Sample(part, np.arange(1), note)
    loads: dict[str, Callable[..., float]] = {
        "attention": _attention_load,
        "matmul": _matmul_load,
        "mla": _layer_load,
    }
    load = loads[full.op]
    sample = Sample(full, np.arange(full.batch), "")
    if load(full, 1.0) <= 1:
        return sample
    while (now := load(sample.problem, _SAMPLE_SHARE)) > 1:
        # The first cut that really helps: they come in order of how little they change the work.
        cuts = [(load(cut.problem, _SAMPLE_SHARE), cut) for cut in _cuts(sample)]
        helpful = [cut for after, cut in cuts if after < 0.8 * now]
        if not cuts:
            raise InputError("even the smallest sample of this problem is too large to run here")
        sample = helpful[0] if helpful else min(cuts, key=lambda pair: pair[0])[1]
    return Sample(sample.problem, sample.members, _differences(full, sample.problem))


def tokens_to_check(problem: Attention, kv_lens: Ints, time_share: float = 1.0) -> Ints:
    """Rows of q: all, or the first, the last and some between, of a few sequences.

    `problem` is as stored, and `kv_lens` are its lengths before any compression.
    """
    q_lens, seconds = problem.q_lens, CHECK_SECONDS * time_share
    reading = 1e-3 + 1.2e-8 * kv_lens * problem.kv_heads * _key_width(problem)
    each_key = 4e-8 + 1.1e-10 * (problem.head_dim + problem.value_dim)
    each_token = problem.heads * (kv_lens * each_key + 6e-7 * problem.value_dim)
    if (reading + q_lens * each_token).sum() <= seconds:
        return np.arange(q_lens.sum())
    budget = seconds * _SAMPLE_SHARE
    least = (reading + np.minimum(q_lens, 8) * each_token).mean()
    chosen = _spread_by_length(kv_lens * (q_lens > 0), max(2, int(budget / least)))
    starts, picked = q_lens.cumsum() - q_lens, []
    for sequence in chosen:
        count = max(2, int((budget / len(chosen) - reading[sequence]) / each_token[sequence]))
        picked.append(starts[sequence] + _spread(q_lens[sequence], count))
    return np.concatenate(picked)


def rows_to_check(problem: Matmul | RowOp | Transfer, time_share: float = 1.0) -> Ints:
    """Rows of x; in a matmul, the same in each product."""
    seconds = CHECK_SECONDS * time_share
    if isinstance(problem, Matmul):
        rows, each_row = problem.m, problem.batch * problem.n * (1.1e-10 * problem.k + 6e-7)
    else:
        rows, each_row = problem.rows, 2e-7 * problem.width
    if rows * each_row <= seconds:
        return np.arange(rows)
    return _spread(rows, max(2, int(seconds * _SAMPLE_SHARE / each_row)))


def _some_rows(full: RowOp | Transfer) -> Sample:
    copies = full.devices if isinstance(full, Transfer) and full.collective else 1
    rows = max(1, _ROW_VALUES // full.width // copies)
    if full.rows <= rows:
        return Sample(full, np.arange(1), "")
    part = (
        full.replace(rows=rows, inner=None, shares=None)
        if isinstance(full, Transfer)
        else full.replace(rows=rows)
    )
    return Sample(part, np.arange(1), f"{rows:,} of {full.rows:,} rows")


def _key_width(problem: Attention) -> int:
    return problem.head_dim + (0 if problem.latent_dim else problem.value_dim)


def _attention_load(problem: Attention, time_share: float) -> float:
    """The share of the tighter budget that running it would take."""
    stored = problem.as_stored()
    q_lens, kv_lens = stored.q_lens.astype(float), stored.kv_lens.astype(float)
    pages, width, longest = PageMap(stored), _key_width(problem), float(problem.kv_lens.max())
    queries = q_lens.sum() * stored.heads * (problem.head_dim + 3 * problem.value_dim)
    cells = q_lens.sum() * ((problem.bias or bool(problem.tree)) * kv_lens.max() + (problem.top_k or 0))
    memory = (
        pages.pool_pages * stored.page_size * stored.bytes_per_token
        + longest
        * width
        * (
            9 * problem.kv_heads + 14 + 8 * problem.has_offset
        )  # one sequence, and one of its heads in float64
        + longest * problem.group * 44  # one token's scores
        + 4 * queries
        + 12 * cells
        + 64.0 * stored.batch * int(pages.logical_pages.max())
    )
    seen = kv_lens - problem.causal * np.minimum(q_lens, kv_lens) / 2
    reach = min(problem.window or UNBOUNDED, problem.chunk or UNBOUNDED, problem.top_k or UNBOUNDED)
    scores = (q_lens * np.minimum(seen, reach)).sum() * stored.heads
    kernel = scores * (2 * (problem.head_dim + problem.value_dim) + 100) / _KERNEL_FLOPS
    elements = float(problem.kv_lens.sum()) * problem.kv_heads * width
    making = 1e-8 * (elements + queries + cells) + 1e-3 * stored.batch
    making += 5e-5 * q_lens.sum() * bool(problem.top_k)
    return float(max(memory / MEMORY_BYTES, (making + 3 * kernel) / (RUN_SECONDS * time_share)))


def _matmul_load(problem: Matmul, time_share: float) -> float:
    weights, inputs, outputs = (
        problem.batch * float(first) * second
        for first, second in ((problem.n, problem.k), (problem.m, problem.k), (problem.m, problem.n))
    )
    weights *= problem.matrices / problem.batch
    kernel = 2 * outputs * problem.k / _KERNEL_FLOPS
    making = 3e-8 * (weights + inputs) + 1e-8 * outputs + 1e-3 * problem.matrices
    memory = 18 * weights + 24 * inputs + 16 * outputs
    return max(memory / MEMORY_BYTES, (making + 3 * kernel) / (RUN_SECONDS * time_share))


def _layer_load(layer: MlaLayer, time_share: float) -> float:
    sizes = {name: math.prod(shape) for name, shape in weight_shapes(layer).items()}
    weights, coded = sum(sizes.values()), sum(sizes[f"{name}.weight"] for name in int8_projections(layer))
    widths = 2 * layer.kv_lora_rank + layer.nope_dim + layer.rope_dim + layer.v_head_dim
    activations = layer.tokens * (layer.heads * widths + layer.hidden + layer.q_lora_rank)
    stored = FORMATS[layer.dtype].bits // 8 * (weights - coded + sizes["kv_b_proj.weight"]) + 2 * coded
    kernel = 2 * layer.tokens * weights / _KERNEL_FLOPS + 2e-8 * activations
    return max(
        _attention_load(layer.attention, time_share) / _STAGE_SHARE,
        (stored + 64 * activations) / (MEMORY_BYTES * (1 - _STAGE_SHARE)),
        3 * kernel / (RUN_SECONDS * time_share * _STAGE_SHARE),
    )


def _layer_cuts(sample: Sample) -> Iterator[Sample]:
    layer = sample.problem
    for cut in _cuts(Sample(layer.attention, sample.members, "")):
        fields = cut.problem.model_dump(include={"batch", "q_len", "kv_len", "heads", "page_size", "top_k"})
        with suppress(InputError):  # the chosen sequences have no new token
            yield Sample(layer.replace(**fields), cut.members, "")
    for name in ("hidden", "q_lora_rank"):
        if (size := getattr(layer, name)) > 1:
            yield Sample(layer.replace(**{name: size // 2}), sample.members, "")


def _cuts(sample: Sample) -> Iterator[Sample]:
    problem = sample.problem
    if isinstance(problem, MlaLayer):
        yield from _layer_cuts(sample)
        return
    if isinstance(problem, Matmul):
        for name in ("batch", *sorted(("m", "n"), key=lambda name: -getattr(problem, name)), "k"):
            if (size := getattr(problem, name)) > 1:
                fields: dict[str, Any] = {name: ceil_div(size, 2)}
                if name == "m" and problem.expert_rows:  # the busier half of the experts; or half the rows
                    kept = sorted(problem.expert_rows)[problem.matrices // 2 :]
                    kept = kept if problem.matrices > 1 else [fields["m"]]
                    fields = {"m": sum(kept), "expert_rows": kept}
                smaller = problem.replace(**fields)
                yield Sample(smaller, sample.members[: smaller.batch], "")
        return
    if problem.batch > 1:
        active = ~np.isin(np.arange(problem.batch), problem.inactive)
        chosen = _spread_by_length(problem.kv_lens * active, ceil_div(problem.batch, 2))
        yield Sample(_resized(problem, chosen), sample.members[chosen], "")
    everyone = np.arange(problem.batch)
    longest, most_new = int(problem.kv_lens.max()), int(problem.q_lens.max())
    changes: list[tuple[bool, dict[str, int]]] = [
        (problem.kv_heads > 1, {"kv_heads": problem.kv_heads // 2}),
        (most_new > 1, {"q_len": most_new // 2}),
        (longest > most_new, {"kv_len": max(longest // 2, most_new)}),
        (problem.group > 1, {"group": problem.group // 2}),
        (problem.page_size > max(longest, 16), {"page_size": max(longest, 16)}),
        ((problem.top_k or 0) > longest + 1, {"top_k": longest + 1}),
    ]
    for possible, limits in changes:
        if possible:
            yield Sample(_resized(problem, everyone, **limits), sample.members, "")


def _resized(problem: Attention, chosen: Ints, **limits: int) -> Attention:
    """Some of the sequences, with every field that depends on a cut size kept consistent."""
    q_lens = np.minimum(problem.q_lens[chosen], limits.get("q_len", UNBOUNDED))
    kv_lens = np.minimum(problem.kv_lens[chosen], limits.get("kv_len", UNBOUNDED))
    kv_heads = limits.get("kv_heads", problem.kv_heads)
    prefixes = np.minimum(problem.prefix_lens[chosen], np.maximum(kv_lens - q_lens, 0))
    sparse = problem.sparse
    if sparse:
        size = max(1, min(sparse.image_tokens, q_lens.min(), kv_lens.min()))
        q_images, kv_images = (
            min(sparse.q_images, q_lens.min() // size),
            min(sparse.kv_images, kv_lens.min() // size),
        )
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


def _differences(full: Problem | Layer, part: Any) -> str:
    def sizes(problem: Any) -> dict[str, int]:
        if isinstance(problem, MlaLayer):
            return sizes(problem.attention) | {"inputs": problem.hidden, "query ranks": problem.q_lora_rank}
        if isinstance(problem, Matmul):
            return {
                "products": problem.matrices,
                "rows": problem.m,
                "outputs": problem.n,
                "inputs": problem.k,
            }
        return {
            "sequences": problem.batch,
            "heads": problem.heads,
            "new tokens": int(problem.q_lens.max()),
            "keys": int(problem.kv_lens.max()),
            "slots in a page": problem.page_size,
            "listed keys": problem.top_k or 0,
        }

    whole = sizes(full)
    return ", ".join(
        f"{size:,} of {whole[name]:,} {name}" for name, size in sizes(part).items() if size != whole[name]
    )


def _spread(total: int, count: int) -> Ints:
    """Up to `count` evenly spaced indices under `total`, the last always among them."""
    return np.unique(np.linspace(total - 1, 0, min(count, total)).round().astype(np.int64))


def _spread_by_length(lengths: Ints, count: int) -> Ints:
    return np.sort(np.argsort(lengths, kind="stable")[_spread(len(lengths), count)])
