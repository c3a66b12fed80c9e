"""The multi-head latent attention (MLA) layer as a value. layers/mla.py turns it into a list of problems."""

from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import model_validator

from tilescope.spec.attention import Attention, Lengths
from tilescope.spec.errors import InputError
from tilescope.spec.formats import FloatName, FormatName
from tilescope.spec.limits import MAX_BATCH, MAX_DIMENSION, MAX_HEADS, MAX_LENGTH, MAX_SCALE, MAX_WIDTH
from tilescope.spec.problem import Pairing, check_rotated
from tilescope.spec.value import Value, knob


class MlaLayer(Value):
    """x [tokens, hidden] -> [tokens, hidden]: prolog, paged attention and post stage."""

    # Every operation that the layer may have, in order, with the `op` of its problem.
    OPERATIONS: ClassVar[dict[str, str]] = {
        "q_down": "matmul", "q_norm": "row", "q_quant": "row", "q_up": "matmul", "q_dequant": "row",
        "absorb_in": "transfer", "absorb": "matmul", "absorb_out": "transfer", "q_rope": "row",
        "kv_down": "matmul", "kv_norm": "row", "k_rope": "row", "scatter": "transfer",
        "q_join": "transfer", "k_join": "transfer", "attention": "attention",
        "v_in": "transfer", "v_up": "matmul", "v_out": "transfer",
        "o_quant": "row", "o": "matmul", "o_dequant": "row",
    }  # fmt: skip
    MAIN: ClassVar[tuple[str, ...]] = ("attention",)  # these take the experiment's own schedule

    op: Literal["mla"] = "mla"
    batch: int = knob(1, "Sequences", ge=1, le=MAX_BATCH)
    kv_len: Lengths = knob(200, "Keys in each sequence, the new tokens included", unit="tokens")
    q_len: Lengths = knob(1, "New tokens in each sequence", unit="tokens")
    heads: int = knob(8, "Query heads", ge=1, le=MAX_HEADS)
    hidden: int = knob(512, "Width of the layer's input and output", ge=1, le=MAX_DIMENSION)
    q_lora_rank: int = knob(
        192, "Width of the compressed query; 0 has no down-projection", ge=0, le=MAX_DIMENSION
    )
    kv_lora_rank: int = knob(128, "Width of the cached latent", ge=1, le=MAX_WIDTH)
    nope_dim: int = knob(32, "Columns of a head's query that carry no position", ge=1, le=MAX_WIDTH)
    rope_dim: int = knob(16, "Columns of the rotary key, which all heads share", ge=0, le=MAX_WIDTH)
    v_head_dim: int = knob(32, "Width of a head's value", ge=1, le=MAX_WIDTH)

    dtype: FloatName = knob("f16", "Working format: of the weights, and of each operation's result")
    int8_query: bool = knob(False, "The query up-projection runs in int8")
    smoothing: bool = knob(False, "Each column is multiplied by a factor before it is quantised")
    int8_output: bool = knob(False, "The output projection runs in int8")
    nz_weights: bool = knob(False, "Weights are stored in NZ layout", kinds=("ascend",))
    eps: float = knob(1e-5, "Added to the variance in a norm", ge=0, le=1e30)
    pairing: Pairing = knob("deinterleave", "Which columns RoPE turns together")
    scale: float | None = knob(
        None, "Softmax scale; (nope_dim + rope_dim) ** -0.5 if not given", ge=-MAX_SCALE, le=MAX_SCALE
    )
    window: int | None = knob(None, "A query sees this many keys, its own included", unit="tokens", ge=1)
    top_k: int | None = knob(None, "A query sees only a given list of this many keys", ge=1, le=MAX_LENGTH)

    cache: Literal["paged", "contiguous", "ring"] = knob(
        "paged", "paged; contiguous (BNSD, one page per sequence); or a ring that reuses a window's pages"
    )
    page_size: int = knob(64, "Tokens in a page", unit="tokens", ge=1, le=MAX_LENGTH)
    cache_dtype: FormatName | None = knob(None, "Number format of the cache; the working one if not given")
    layout: Literal["nd", "nz"] = knob("nd", "nd keeps a row together; nz cuts it into 32-byte chunks")
    rope_apart: bool = knob(False, "The rope columns have a cache of their own, in the working format")
    scaling: Literal["token", "channel"] = knob("token", "A quantised cache has a scale per token or channel")
    offset: bool = knob(False, "int8 has an offset beside each scale; int4 always has")

    original_tiles: bool = knob(
        False,
        "Open tiles are the original operator's, and it joins Q and K for each page",
        kinds=("cpu", "ascend"),
    )
    as_original: bool = knob(
        False, "Compute as the original operator: no mask, its own scale, and f16 in the post stage"
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.smoothing and not self.int8_query:
            raise InputError("smoothing needs int8_query: it prepares the query for quantisation")
        if self.rope_dim:
            check_rotated(self.rope_dim, self.rope_dim, self.pairing)
        if self.as_original and self.window:
            raise InputError("window cannot be combined with as_original: the original has no mask")
        attention = self.attention
        if (short := np.flatnonzero(attention.q_lens > attention.kv_lens)).size:
            raise InputError(f"sequence {short[0]} has fewer keys than new tokens; kv_len must include them")
        widest = max(self.nope_dim + self.rope_dim, self.v_head_dim)
        if not 0 < self.tokens * self.heads <= MAX_DIMENSION or self.heads * widest > MAX_DIMENSION:
            raise InputError(
                f"a layer needs a new token, and heads times tokens, or times a head's width, "
                f"may be at most {MAX_DIMENSION:,}"
            )
        return self

    @property
    def tokens(self) -> int:
        return sum(self.q_len) if isinstance(self.q_len, tuple) else self.batch * self.q_len

    @property
    def softmax_scale(self) -> float:
        """A model's follows the width of its heads. The original takes the width of the cache."""
        if self.as_original:
            return float((self.kv_lora_rank + self.rope_dim) ** -0.5)
        return float((self.nope_dim + self.rope_dim) ** -0.5) if self.scale is None else self.scale

    @property
    def post_dtype(self) -> FloatName:
        return "f16" if self.as_original else self.dtype

    @property
    def attention(self) -> Attention:
        """The attention stage, with the key up-projection absorbed into its queries."""
        return Attention(
            batch=self.batch, kv_len=self.kv_len, q_len=self.q_len, heads=self.heads, kv_heads=1,
            head_dim=self.kv_lora_rank + self.rope_dim, latent_dim=self.kv_lora_rank,
            cache=self.cache, page_size=self.page_size, dtype=self.cache_dtype or self.dtype,
            layout=self.layout, rope_dtype=self.dtype if self.rope_apart and self.rope_dim else None,
            scaling=self.scaling, offset=self.offset,
            scale=self.softmax_scale, causal=not self.as_original, window=self.window, top_k=self.top_k,
        )  # fmt: skip

    @property
    def bytes_per_token(self) -> int:
        return self.attention.bytes_per_token
