"""A layer kind: the layers of a model whose attention has the same heads, widths and mask."""

from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import model_validator

from tilescope.spec.errors import InputError
from tilescope.spec.limits import MAX_HEADS, MAX_LENGTH, MAX_WIDTH
from tilescope.spec.value import Value, knob

if TYPE_CHECKING:
    from tilescope.spec.attention import Attention

CACHE_VALUE_BYTES = 2  # a model's cache sizes are quoted for a 16-bit cache
ATTENTION_FIELDS = (  # of an attention Problem, that a model decides
    *("heads", "kv_heads", "head_dim", "v_dim", "latent_dim", "window", "chunk", "top_k"),
    *("scale", "softcap", "sinks", "alibi", "logn"),
)


class Rope(Value):
    """Rotary position embedding."""

    dim: int = knob(..., "Columns of a head that are rotated", ge=1, le=MAX_WIDTH)
    theta: float = knob(10000.0, "Base of the wavelengths", gt=0)
    scaling: str = knob("default", "How the context was extended: linear, yarn, llama3, longrope...")
    factor: float = knob(1.0, "By how much the context was extended", gt=0)
    parameters: tuple[tuple[str, float], ...] = knob((), "The method's other numbers, by their config key")


class Latent(Value):
    """The widths of multi-head latent attention (MLA), before the up-projections are absorbed."""

    q_lora_rank: int | None = knob(None, "Width of the compressed query; None if it is not compressed", ge=1)
    kv_lora_rank: int = knob(..., "Width of the cached latent", ge=1, le=MAX_WIDTH)
    nope_dim: int = knob(..., "Columns of a head's query and key that carry no position", ge=1, le=MAX_WIDTH)
    rope_dim: int = knob(..., "Columns of the rotary key, which all heads share", ge=0, le=MAX_WIDTH)
    v_dim: int = knob(..., "Width of a head's value", ge=1, le=MAX_WIDTH)
    interleaved: bool = knob(True, "The checkpoint stores rope partners side by side, not half a width apart")


class LayerKind(Value):
    """Heads and widths are those that the kernel meets: for MLA, one KV head of latent plus rope."""

    name: str = knob("full", "Short name, unique within its model")
    layers: tuple[int, ...] = knob((), "Indices of the layers of this kind")
    shared_layers: tuple[int, ...] = knob((), "Those that read another layer's cache and keep none")

    heads: int = knob(..., "Query heads", ge=1, le=MAX_HEADS)
    kv_heads: int = knob(..., "Heads in the cache", ge=1, le=MAX_HEADS)
    head_dim: int = knob(..., "Width of a query and a key", ge=1, le=MAX_WIDTH)
    v_dim: int = knob(..., "Width of a value", ge=1, le=MAX_WIDTH)
    mla: Latent | None = knob(None, "The widths of MLA")

    window: int | None = knob(None, "Keys that a query sees, its own included", ge=1)
    chunk: int | None = knob(None, "A query sees only its own chunk of this size", ge=1)
    top_k: int | None = knob(None, "A query sees only this many keys, picked for it", ge=1, le=MAX_LENGTH)
    index_dim: int = knob(0, "Width of the keys that the picking indexer caches", ge=0, le=MAX_WIDTH)

    scale: float = knob(..., "Softmax scale", gt=0)
    softcap: float | None = knob(None, "Scores become softcap * tanh(score / softcap)", gt=0)
    sinks: bool = knob(False, "Each head has one more logit, with no value")
    alibi: Literal["linear"] | None = knob(None, "The form of the ALiBi bias")
    logn: int | None = knob(None, "Scores grow with the logarithm of positions past this one", ge=2)
    rope: Rope | None = knob(None, "Rotary embedding; None where positions enter otherwise, or not at all")
    matmuls: tuple[tuple[str, int, int], ...] = knob((), "Name, n and k of each projection around attention")

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.heads % self.kv_heads:
            raise InputError(f"{self.heads} query heads cannot share {self.kv_heads} KV heads evenly")
        return self

    @property
    def latent_dim(self) -> int | None:
        return self.mla.kv_lora_rank if self.mla else None

    @property
    def sharing(self) -> str:
        """How query heads share the cache: mla, mha, mqa or gqa."""
        if self.mla:
            return "mla"
        if self.kv_heads == self.heads:
            return "mha"
        return "mqa" if self.kv_heads == 1 else "gqa"

    @property
    def mask(self) -> str:
        """What a query sees, in words."""
        limits = {"window": self.window, "chunk": self.chunk, "top": self.top_k}
        return ", ".join(f"{word} {keys}" for word, keys in limits.items() if keys) or "causal"

    @property
    def caching_layers(self) -> int:
        return len(self.layers) - len(self.shared_layers)

    @property
    def layer_bytes_per_token(self) -> int:
        """In one layer's 16-bit cache, the indexer's keys included."""
        row = self.head_dim if self.mla else self.head_dim + self.v_dim
        return (self.kv_heads * row + self.index_dim) * CACHE_VALUE_BYTES

    @property
    def kv_bytes_per_token(self) -> int:
        return self.caching_layers * self.layer_bytes_per_token

    def kv_bytes(self, context: int) -> int:
        """The most that these layers hold while one sequence grows to `context` tokens."""
        return self.kv_bytes_per_token * min(context, self.window or context, self.chunk or context)

    def attention(self, **overrides: Any) -> "Attention":
        """One such layer as a Problem. MLA is in absorbed form. Any field of Attention may be given."""
        from tilescope.spec.attention import Attention  # late, since its number formats are slow to load

        fields = {name: given for name in ATTENTION_FIELDS if (given := getattr(self, name))}
        if self.mla or self.v_dim == self.head_dim:
            del fields["v_dim"]
        return Attention(**fields | overrides)
