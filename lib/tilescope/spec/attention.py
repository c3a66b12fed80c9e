"""The attention Problem: shapes, lengths, cache, mask and changes to the score."""

from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from tilescope.spec.errors import InputError
from tilescope.spec.layouts import CacheSpec
from tilescope.spec.limits import MAX_BATCH, MAX_HEADS, MAX_LENGTH, MAX_SCALE
from tilescope.spec.masks import BlockSparse
from tilescope.spec.value import knob

Length = Annotated[int, Field(ge=0, le=MAX_LENGTH)]
Lengths = Length | tuple[Length, ...]  # one for all sequences, or one each
AlibiForm = Literal["linear", "sqrt", "left"]

# Options that cannot be served together, and why.
_CONFLICTS = [
    ("shared_prefix", "window", "each sequence would see a different part of the prefix"),
    ("shared_prefix", "chunk", "each sequence would see a different part of the prefix"),
    ("shared_prefix", "top_k", "each query has its own list of keys"),
    ("shared_prefix", "sparse", "the pattern has no cached prefix"),
    ("shared_prefix", "head_keep", "compression drops the prefix"),
    ("chunk", "head_keep", "compression moves the chunks' borders"),
    ("sparse", "top_k", "both choose the keys"),
    ("sparse", "tree", "both are the mask"),
    ("sparse", "bias", "the pattern is the mask"),
    ("sparse", "head_keep", "compression moves the images"),
]


class Attention(CacheSpec):
    """softmax(score) . V over a paged cache. Queries are the last positions of their sequence.

    score = q . k, times the LogN factor and `scale`; then `clamp`, `softcap`, ALiBi, bias and mask.
    """

    op: Literal["attention"] = "attention"
    batch: int = knob(1, "Sequences", ge=1, le=MAX_BATCH)
    kv_len: Lengths = knob(256, "Keys in each sequence, the new tokens included", unit="tokens")
    q_len: Lengths = knob(1, "New tokens in each sequence", unit="tokens")
    heads: int = knob(8, "Query heads", ge=1, le=MAX_HEADS)
    cache: Literal["paged", "contiguous", "ring"] = knob(
        "paged", "paged; contiguous (BNSD, one page per sequence); or a ring that reuses a window's pages"
    )
    head_keep: tuple[Annotated[int, Field(ge=1, le=MAX_LENGTH)], ...] | None = knob(
        None, "Per-head compression: the latest tokens that each KV head keeps", unit="tokens"
    )

    causal: bool = knob(True, "A query sees no later key")
    window: int | None = knob(None, "A query sees this many keys, its own included", unit="tokens", ge=1)
    chunk: int | None = knob(None, "A query sees only its own chunk of this size", unit="tokens", ge=1)
    top_k: int | None = knob(None, "A query sees only a given list of this many keys", ge=1, le=MAX_LENGTH)
    tree: tuple[int, ...] | None = knob(None, "Draft tree: each new token's parent among them, or -1")
    sparse: BlockSparse | None = knob(None, "The block-sparse image-and-text pattern")
    inactive: tuple[Annotated[int, Field(ge=0)], ...] = knob((), "Sequences switched off; their output is 0")
    shared_prefix: Lengths = knob(0, "Leading keys that sequences share, read once", unit="tokens")

    scale: float | None = knob(
        None, "Softmax scale; head_dim ** -0.5 if not given", ge=-MAX_SCALE, le=MAX_SCALE
    )
    softcap: float | None = knob(None, "Scores become softcap * tanh(score / softcap)", ge=1e-6, le=1e30)
    clamp: tuple[float, float] | None = knob(None, "Lowest and highest score")
    alibi: AlibiForm | None = knob(None, "Adds slope times: j - i, its signed square root, or j")
    bias: bool = knob(False, "An explicit [query, key] bias is added to the scores")
    sinks: bool = knob(False, "Each head has one more logit, with no value")
    logn: int | None = knob(None, "Scores past this position grow as log(position) / log(logn)", ge=2)
    q_dtype: Literal["f32", "int8"] = knob("f32", "int8 quantises each query, per token and head")

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        if self.heads % self.kv_heads:
            raise InputError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})")
        for name in ("kv_len", "q_len", "shared_prefix"):
            given = getattr(self, name)
            if isinstance(given, tuple) and len(given) != self.batch:
                raise InputError(f"{name} has {len(given)} lengths, but batch is {self.batch}; give one each")
        if self.inactive and max(self.inactive) >= self.batch:
            raise InputError(f"inactive names sequence {max(self.inactive)}, but batch is {self.batch}")
        if self.head_keep is not None and len(self.head_keep) != self.kv_heads:
            raise InputError(f"head_keep has {len(self.head_keep)} lengths, but kv_heads is {self.kv_heads}")
        if self.causal and self.q_len != 1:
            # An empty sequence is allowed, since batches are padded with them. Its output is 0.
            q_lens, kv_lens = self.q_lens, self.kv_lens
            if (short := np.flatnonzero((q_lens > kv_lens) & (kv_lens > 0))).size:
                raise InputError(
                    f"sequence {short[0]} has q_len {q_lens[short[0]]} but kv_len {kv_lens[short[0]]}; "
                    "kv_len must include the new tokens"
                )
        return self

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        for name in ("window", "chunk", "tree"):
            if getattr(self, name) is not None and not self.causal:
                raise InputError(f"{name} needs causal=True; other patterns are given as a mask")
        for first, second, reason in _CONFLICTS:
            if getattr(self, first) and getattr(self, second):
                raise InputError(f"{first} cannot be combined with {second}: {reason}")
        if self.cache == "ring" and self.window is None:
            raise InputError("cache='ring' needs a window")
        if self.clamp and self.clamp[0] > self.clamp[1]:
            raise InputError(f"clamp is {self.clamp}; give the lowest score first")
        if self.tree is not None:
            if (self.q_lens != len(self.tree)).any():
                raise InputError(f"tree has {len(self.tree)} tokens, so q_len must be {len(self.tree)}")
            if not all(-1 <= parent < token for token, parent in enumerate(self.tree)):
                raise InputError("tree: each token's parent must be an earlier token, or -1")
        if self.sparse:
            self.sparse.check(self.causal, self.q_lens, self.kv_lens)
        if self.shared_prefix:
            if self.cache != "paged":
                raise InputError(f"shared_prefix needs a paged cache, not a {self.cache} one")
            if (self.prefix_lens > np.maximum(self.kv_lens - self.q_lens, 0)).any():
                raise InputError("shared_prefix reaches into the new tokens; keep it within kv_len - q_len")
        if self.head_keep and min(self.head_keep) < self.q_lens.max():
            raise InputError(f"head_keep must keep at least the {self.q_lens.max()} new tokens")
        return self

    @property
    def group(self) -> int:
        """Query heads that share a KV head."""
        return self.heads // self.kv_heads

    @property
    def softmax_scale(self) -> float:
        return float(self.head_dim**-0.5) if self.scale is None else self.scale

    @property
    def kv_lens(self) -> NDArray[np.int64]:
        return np.full(self.batch, self.kv_len, np.int64)

    @property
    def q_lens(self) -> NDArray[np.int64]:
        return np.full(self.batch, self.q_len, np.int64)

    @property
    def prefix_lens(self) -> NDArray[np.int64]:
        return np.full(self.batch, self.shared_prefix, np.int64)

    def as_stored(self) -> "Attention":
        """The same work as the kernel meets it.

        Per-head compression makes each (sequence, KV head) a sequence, in that order, of the kept tokens.
        A contiguous cache has one page per sequence, as long as the longest.
        """
        stored = self
        if self.head_keep is not None:
            heads = self.kv_heads
            stored = self.replace(
                head_keep=None,
                batch=self.batch * heads,
                heads=self.group,
                kv_heads=1,
                kv_len=np.minimum(self.kv_lens[:, None], self.head_keep).ravel(),
                q_len=self.q_lens.repeat(heads),
                inactive=[sequence * heads + head for sequence in self.inactive for head in range(heads)],
            )
        if self.cache == "contiguous":
            stored = stored.replace(page_size=max(1, int(stored.kv_lens.max())))
        return stored
