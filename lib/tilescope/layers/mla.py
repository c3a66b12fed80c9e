"""The MLA layer as a list of problems, in the order of the original operator."""

from dataclasses import replace
from typing import Any

from tilescope.layers.step import Source, Step, StepList
from tilescope.plan.tiling import ceil_div, least_limit
from tilescope.spec.mla import MlaLayer
from tilescope.spec.problem import MAX_ROWS_MOVED, Matmul, RowOp, Transfer

ORIGINAL_HEAD_TILE = 128  # the original's presets take all their heads, and have at most this many


def mla_steps(layer: MlaLayer) -> dict[str, Step]:
    """The layer's steps, with open schedules. The last one's result is the layer's."""
    steps = _MlaSteps(layer)
    steps.stage = "prolog"
    q_latent, q_rope = steps.query()
    cache = steps.key()
    steps.stage = "attention"
    attended = steps.attention(q_latent, q_rope, cache)
    steps.stage = "post"
    steps.post(attended)
    return steps.steps


class _MlaSteps(StepList):
    def __init__(self, layer: MlaLayer) -> None:
        super().__init__(layer.dtype)
        self._layer = layer

    def query(self) -> tuple[str, str | None]:
        """Returns its latent part, and its rope part if it has one."""
        layer = self._layer
        heads, nope, head_dim = layer.heads, layer.nope_dim, layer.nope_dim + layer.rope_dim
        x, width = "x", layer.q_lora_rank or layer.hidden
        if layer.q_lora_rank:
            x = self._matmul("q_down", "Query down-projection", x, width, layer.hidden)
            x = self._norm("q_norm", "RMS norm of the compressed query", x, width, "q_gamma")
        if layer.int8_query:
            smoothing = "smoothing" if layer.smoothing else None
            q = self._int8_matmul("q_up", "Query up-projection", x, heads * head_dim, width, smoothing)
        else:
            q = self._matmul("q_up", "Query up-projection", x, heads * head_dim, width)
        latent = self._per_head(
            ("absorb_in", "absorb", "absorb_out"), "Absorb the key up-projection",
            Source(q, heads, (0, nope)), layer.kv_lora_rank, nope,
        )  # fmt: skip
        return latent, self._rope("q_rope", "RoPE on the query", Source(q, heads, (nope, head_dim)), heads)

    def key(self) -> str:
        """Returns the cache, with the new tokens in it."""
        layer, rank = self._layer, self._layer.kv_lora_rank
        width = rank + layer.rope_dim
        both = self._matmul("kv_down", "KV down-projection", "x", width, layer.hidden)
        latent = self._norm("kv_norm", "RMS norm of the latent", Source(both, 1, (0, rank)), rank, "kv_gamma")
        rope = self._rope("k_rope", "RoPE on the key", Source(both, 1, (rank, width)), 1)
        stored_as = layer.cache_dtype or layer.dtype
        scatter = Transfer(
            kind="scatter", rows=layer.tokens, width=width, dtype=stored_as, layout=layer.layout
        )
        summary = "Write the new rows to the cache"
        return self.add("scatter", summary, scatter, x=latent, right=rope, cache="cache", slots="slots")

    def attention(self, q: str, q_rope: str | None, cache: str) -> str:
        layer, problem, joined = self._layer, self._layer.attention, None
        if q_rope:
            join = Transfer(
                kind="join", rows=layer.tokens * layer.heads, width=problem.head_dim, dtype=layer.dtype
            )
            q = self.add("q_join", "Join the query's latent and rope parts", join, x=q, right=q_rope)
            if layer.original_tiles:
                # A joined page is used at once, so it leaves main memory only once. Attention pays for that.
                again = join.replace(rows=_rows_joined(layer), staged=True)
                joined = self.add("k_join", "Join K, and Q again, for every page", again, x=cache, right=q)
                self.steps[joined] = replace(self.steps[joined], accelerator_only=True)
        return self.add(
            "attention", "Paged attention: C1, V1, C2 and V2", problem,
            q=q, cache=cache, block_table="block_table", kv_lens="kv_lens", q_lens="q_lens",
            indices="indices" if layer.top_k else None, joined=joined,
        )  # fmt: skip

    def post(self, attended: str) -> str:
        layer = self._layer
        self.working = layer.post_dtype
        names = "v_in", "v_up", "v_out"
        values = self._per_head(names, "Value up-projection", attended, layer.v_head_dim, layer.kv_lora_rank)
        project = self._int8_matmul if layer.int8_output else self._matmul
        return project("o", "Output projection", values, layer.hidden, layer.heads * layer.v_head_dim)

    def _matmul(self, name: str, summary: str, x: str, n: int, k: int, **fields: Any) -> str:
        layer = self._layer
        fields = {"dtype": self.working, "out_dtype": self.working} | fields
        problem = Matmul(m=layer.tokens, n=n, k=k, layout="nz" if layer.nz_weights else "nd", **fields)
        return self.add(name, summary, problem, x=x, w=f"w_{name}")

    def _int8_matmul(
        self, name: str, summary: str, x: str, n: int, k: int, smoothing: str | None = None
    ) -> str:
        """Three steps: for q_up they are q_quant, q_up and q_dequant."""
        prefix, rows = name.partition("_")[0], self._layer.tokens
        quantize = RowOp(kind="quantize", rows=rows, width=k, dtype=self.working, smoothing=bool(smoothing))
        codes = self.add(f"{prefix}_quant", "Quantise each token to int8", quantize, x=x, smoothing=smoothing)
        sums = self._matmul(name, summary, codes, n, k, dtype="w8a8", out_dtype="f32")
        dequantize = RowOp(kind="dequantize", rows=rows, width=n, dtype=self.working)
        return self.add(
            f"{prefix}_dequant", "Multiply by token and channel scales", dequantize,
            x=sums, scale=f"{codes}.scale", channel_scale=f"w_{name}_scale",
        )  # fmt: skip

    def _per_head(self, names: tuple[str, str, str], summary: str, x: Source | str, n: int, k: int) -> str:
        """Three steps: one small matmul for each head, between two transposes."""
        heads, tokens = self._layer.heads, self._layer.tokens
        inward = Transfer(kind="transpose", rows=tokens * heads, width=k, dtype=self.working, inner=heads)
        by_head = self.add(names[0], "Transpose to [head, token]", inward, x=x)
        product = self._matmul(names[1], summary, by_head, n, k, batch=heads)
        outward = inward.replace(width=n, inner=tokens)
        return self.add(names[2], "Transpose to [token, head]", outward, x=product)

    def _norm(self, name: str, summary: str, x: Source | str, width: int, gamma: str) -> str:
        problem = RowOp(rows=self._layer.tokens, width=width, dtype=self.working, eps=self._layer.eps)
        return self.add(name, summary, problem, x=x, gamma=gamma)

    def _rope(self, name: str, summary: str, x: Source, heads: int) -> str | None:
        """None if the layer has no rope columns."""
        layer = self._layer
        if not layer.rope_dim:
            return None
        rows = layer.tokens * heads
        problem = RowOp(
            kind="rope", rows=rows, width=layer.rope_dim, dtype=self.working, pairing=layer.pairing
        )
        return self.add(name, summary, problem, x=x, cos="cos", sin="sin")


def _rows_joined(layer: MlaLayer) -> int:
    """In the original, each tile of heads joins every page of K, and its Q again for all but the first."""
    problem = layer.attention.as_stored()
    rows = problem.q_lens * layer.heads
    keys = problem.kv_lens.clip(max=least_limit(layer.window, layer.top_k))
    of_keys = ceil_div(rows, min(layer.heads, ORIGINAL_HEAD_TILE)) * keys
    of_queries = rows * (ceil_div(keys, problem.page_size) - 1).clip(0)
    return min(int((of_keys + of_queries).sum()), MAX_ROWS_MOVED)
