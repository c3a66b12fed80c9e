"""The MLA layer as a list of problems, in the order of the original operator."""

from collections.abc import Iterator
from typing import Any

from tilescope.layers.step import Source, Step
from tilescope.plan.tiling import UNBOUNDED, ceil_div
from tilescope.spec.formats import FloatName
from tilescope.spec.mla import MlaLayer
from tilescope.spec.problem import MAX_ROWS_MOVED, Matmul, Problem, RowOp, Transfer

ORIGINAL_HEAD_TILE = 128  # the original's presets take all their heads, and have at most this many

_Operation = tuple[str, str, Problem, dict[str, Any]]  # name, summary, problem, and a Source or name by role


def mla_steps(layer: MlaLayer) -> dict[str, Step]:
    """With open schedules. The last one's result is the layer's."""
    stages = {
        "prolog": [*_query(layer), *_key(layer)],
        "attention": _attention(layer),
        "post": _post(layer),
    }
    steps = {}
    for stage, operations in stages.items():
        for name, summary, problem, given in operations:
            inputs = {role: Source(one) if isinstance(one, str) else one for role, one in given.items()}
            steps[name] = Step(name, stage, summary, problem, inputs, accelerator_only=name == "k_join")
    return steps


def _matmul(layer: MlaLayer, dtype: FloatName, n: int, k: int, batch: int = 1, int8: bool = False) -> Matmul:
    return Matmul(
        m=layer.tokens, n=n, k=k, batch=batch, dtype="w8a8" if int8 else dtype,
        out_dtype="f32" if int8 else dtype, layout="nz" if layer.nz_weights else "nd",
    )  # fmt: skip


def _projection(
    layer: MlaLayer, name: str, summary: str, x: str, n: int, k: int, dtype: FloatName
) -> Iterator[_Operation]:
    """q_up or o. In int8 it is three operations."""
    is_query = name == "q_up"
    if not (layer.int8_query if is_query else layer.int8_output):
        yield name, summary, _matmul(layer, dtype, n, k), {"x": x, "w": f"w_{name}"}
        return
    before, after = f"{name[0]}_quant", f"{name[0]}_dequant"
    smoothing = {"smoothing": "smoothing"} if is_query and layer.smoothing else {}
    quantize = RowOp(kind="quantize", rows=layer.tokens, width=k, dtype=dtype, smoothing=bool(smoothing))
    yield before, "Quantise each token to int8", quantize, {"x": x} | smoothing
    yield name, summary, _matmul(layer, dtype, n, k, int8=True), {"x": before, "w": f"w_{name}"}
    scales = {"scale": f"{before}.scale", "channel_scale": f"w_{name}_scale"}
    dequantize = RowOp(kind="dequantize", rows=layer.tokens, width=n, dtype=dtype)
    yield after, "Multiply by token and channel scales", dequantize, {"x": name} | scales


def _per_head(
    layer: MlaLayer, names: tuple[str, str, str], summary: str, x: Source, n: int, k: int, dtype: FloatName
) -> Iterator[_Operation]:
    """One small matmul for each head, between two transposes."""
    (before, name, after), heads, rows = names, layer.heads, layer.tokens * layer.heads
    inward = Transfer(kind="transpose", rows=rows, width=k, dtype=dtype, inner=heads)
    yield before, "Transpose to [head, token]", inward, {"x": x}
    yield name, summary, _matmul(layer, dtype, n, k, heads), {"x": before, "w": f"w_{name}"}
    outward = Transfer(kind="transpose", rows=rows, width=n, dtype=dtype, inner=layer.tokens)
    yield after, "Transpose to [token, head]", outward, {"x": name}


def _norm(layer: MlaLayer, width: int) -> RowOp:
    return RowOp(kind="rms_norm", rows=layer.tokens, width=width, dtype=layer.dtype, eps=layer.eps)


def _rope(layer: MlaLayer, rows: int) -> RowOp:
    return RowOp(kind="rope", rows=rows, width=layer.rope_dim, dtype=layer.dtype, pairing=layer.pairing)


def _query(layer: MlaLayer) -> Iterator[_Operation]:
    heads, nope, rank, dtype = layer.heads, layer.nope_dim, layer.q_lora_rank, layer.dtype
    head = nope + layer.rope_dim
    if rank:
        down = _matmul(layer, dtype, rank, layer.hidden)
        yield "q_down", "Query down-projection", down, {"x": "x", "w": "w_q_down"}
        yield (
            "q_norm",
            "RMS norm of the compressed query",
            _norm(layer, rank),
            {"x": "q_down", "gamma": "q_gamma"},
        )
    x, inputs = ("q_norm", rank) if rank else ("x", layer.hidden)
    yield from _projection(layer, "q_up", "Query up-projection", x, heads * head, inputs, dtype)
    q = "q_dequant" if layer.int8_query else "q_up"
    yield from _per_head(
        layer, ("absorb_in", "absorb", "absorb_out"), "Absorb the key up-projection",
        Source(q, heads, (0, nope)), layer.kv_lora_rank, nope, dtype,
    )  # fmt: skip
    if layer.rope_dim:
        sources = {"x": Source(q, heads, (nope, head)), "cos": "cos", "sin": "sin"}
        yield "q_rope", "RoPE on the query", _rope(layer, layer.tokens * heads), sources


def _key(layer: MlaLayer) -> Iterator[_Operation]:
    latent, width = layer.kv_lora_rank, layer.kv_lora_rank + layer.rope_dim
    down = _matmul(layer, layer.dtype, width, layer.hidden)
    yield "kv_down", "KV down-projection", down, {"x": "x", "w": "w_kv_down"}
    sources = {"x": Source("kv_down", 1, (0, latent)), "gamma": "kv_gamma"}
    yield "kv_norm", "RMS norm of the latent", _norm(layer, latent), sources
    parts = {"x": "kv_norm"}
    if layer.rope_dim:
        sources = {"x": Source("kv_down", 1, (latent, width)), "cos": "cos", "sin": "sin"}
        yield "k_rope", "RoPE on the key", _rope(layer, layer.tokens), sources
        parts["right"] = "k_rope"
    scatter = Transfer(
        kind="scatter",
        rows=layer.tokens,
        width=width,
        dtype=layer.cache_dtype or layer.dtype,
        layout=layer.layout,
    )
    yield "scatter", "Write the new rows to the cache", scatter, parts | {"cache": "cache", "slots": "slots"}


def _attention(layer: MlaLayer) -> Iterator[_Operation]:
    problem, q = layer.attention, "absorb_out"
    sources = {"cache": "scatter", "block_table": "block_table", "kv_lens": "kv_lens", "q_lens": "q_lens"}
    if layer.top_k:
        sources["indices"] = "indices"
    if layer.rope_dim:
        width, q = problem.head_dim, "q_join"
        join = Transfer(kind="join", rows=layer.tokens * layer.heads, width=width, dtype=layer.dtype)
        yield q, "Join the query's latent and rope parts", join, {"x": "absorb_out", "right": "q_rope"}
    if layer.rope_dim and layer.original_tiles:
        rows, cache = problem.q_lens * layer.heads, {"x": "scatter", "right": q}
        keys = problem.kv_lens.clip(max=min(layer.window or UNBOUNDED, layer.top_k or UNBOUNDED, UNBOUNDED))
        # Each tile of heads joins every page of K, and its own rows of Q again for every page but the first.
        moved = ceil_div(rows, min(layer.heads, ORIGINAL_HEAD_TILE)) * keys
        moved += rows * (ceil_div(keys, problem.as_stored().page_size) - 1).clip(0)
        # A joined page is used at once, so it leaves main memory only once, and attention pays for that.
        again = join.replace(rows=min(int(moved.sum()), MAX_ROWS_MOVED), staged=True)
        yield "k_join", "Join K, and Q again, for every page", again, cache
        sources["joined"] = "k_join"
    yield "attention", "Paged attention: C1, V1, C2 and V2", problem, {"q": q} | sources


def _post(layer: MlaLayer) -> Iterator[_Operation]:
    dtype, width = layer.post_dtype, layer.heads * layer.v_head_dim
    yield from _per_head(
        layer, ("v_in", "v_up", "v_out"), "Value up-projection",
        Source("attention"), layer.v_head_dim, layer.kv_lora_rank, dtype,
    )  # fmt: skip
    yield from _projection(layer, "o", "Output projection", "v_out", layer.hidden, width, dtype)
