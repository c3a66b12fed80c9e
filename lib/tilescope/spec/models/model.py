"""A Model: its kinds of attention layer, and the sizes of everything around them."""

from typing import Literal

from tilescope.spec.errors import InputError, suggest
from tilescope.spec.limits import MAX_DIMENSION, MAX_LENGTH
from tilescope.spec.models.kinds import Latent, LayerKind, Rope
from tilescope.spec.value import Value, knob


class Experts(Value):
    """A mixture-of-experts feed-forward block."""

    count: int = knob(..., "Routed experts", ge=1, le=MAX_DIMENSION)
    per_token: int = knob(..., "Experts that a token is sent to", ge=1, le=MAX_DIMENSION)
    intermediate_size: int = knob(..., "Inner width of one expert", ge=1, le=MAX_DIMENSION)
    shared_size: int = knob(0, "Inner width of all the shared experts together", ge=0, le=MAX_DIMENSION)
    idle: int = knob(0, "Further choices of the router, which pass a token on unchanged", ge=0)
    layers: tuple[int, ...] = knob((), "Indices of the layers that have experts")

    # As in spec.experts.Router, which checks them when they are used.
    scoring: str = knob("softmax", "How logits become scores")
    groups: int = knob(1, "Equal groups of neighbouring experts")
    top_groups: int | None = knob(None, "Groups from which a token may choose")
    group_best: int = knob(1, "A group scores the sum of this many of its best experts")
    normalise: bool = knob(True, "A token's gates are divided by their sum")
    gate_scale: float = knob(1.0, "The gates are then multiplied by this")


class Model(Value):
    name: str = knob(..., "A preset, file or Hub name")
    family: str = knob("", "The config's model_type")
    layers: int = knob(..., "Layers, with attention or without", ge=1)
    kinds: tuple[LayerKind, ...] = knob(..., "Kinds of attention layer, the commonest first", min_length=1)
    recurrent_layers: tuple[int, ...] = knob((), "Layers whose state does not grow: linear, Mamba, conv")
    recurrent_state: int | None = knob(None, "Values in one such layer's state, where the config says")

    hidden_size: int = knob(..., "Width of the residual stream", ge=1, le=MAX_DIMENSION)
    intermediate_size: int | None = knob(None, "Inner width of a dense MLP", ge=1, le=MAX_DIMENSION)
    gated_mlp: bool = knob(True, "The MLP multiplies its up-projection by a gate, as SwiGLU does")
    experts: Experts | None = knob(None, "The mixture of experts")
    vocab_size: int | None = knob(None, "Tokens in the vocabulary", ge=1, le=MAX_DIMENSION)
    tied_embeddings: bool = knob(False, "The output head reuses the embedding table")
    norm: Literal["rms", "layer"] = knob("rms", "RMSNorm or LayerNorm")
    norm_eps: float = knob(1e-5, "Added to the variance in a norm", ge=0)
    max_context: int | None = knob(None, "The longest sequence that the config declares", ge=1)

    def kind(self, which: str | int | None = None) -> LayerKind:
        """A layer kind by its name, or by its position in `kinds`. By default the commonest."""
        if which is None:
            return self.kinds[0]
        for position, kind in enumerate(self.kinds):
            if str(which).lower() in (kind.name, str(position)):
                return kind
        names = [kind.name for kind in self.kinds]
        raise InputError(f"{self.name} has no layer kind {which!r}; {suggest(which, names)}")

    @property
    def mla(self) -> Latent | None:
        return self.kind().mla

    @property
    def rope(self) -> Rope | None:
        return self.kind().rope

    @property
    def window(self) -> int | None:
        """Of the commonest kind that has one."""
        return next((kind.window for kind in self.kinds if kind.window), None)

    @property
    def kv_bytes_per_token(self) -> int:
        """Over all layers, in a 16-bit cache, while no window or chunk is full."""
        return sum(kind.kv_bytes_per_token for kind in self.kinds)

    def kv_bytes(self, context: int) -> int:
        """The 16-bit cache of one sequence of `context` tokens."""
        if not 0 <= context <= MAX_LENGTH:
            raise InputError(f"context is {context}, but must be from 0 to {MAX_LENGTH} tokens")
        return sum(kind.kv_bytes(context) for kind in self.kinds)

    @property
    def matmuls(self) -> dict[str, tuple[int, int]]:
        """The (n, k) of each weight matrix, in a layer of the commonest kind, and of the output head."""
        return self.matmuls_of(self.kind())

    def matmuls_of(self, kind: LayerKind) -> dict[str, tuple[int, int]]:
        """Projections that read the same input are fused, as serving engines do."""
        shapes = {name: (n, k) for name, n, k in kind.matmuls}
        experts = self.experts
        if self.intermediate_size:
            shapes |= self._mlp_matmuls("", self.intermediate_size)
        if experts:
            shapes["router"] = (experts.count + experts.idle, self.hidden_size)
            shapes |= self._mlp_matmuls("expert_", experts.intermediate_size)
        if experts and experts.shared_size:
            shapes |= self._mlp_matmuls("shared_", experts.shared_size)
        if self.vocab_size:
            shapes["lm_head"] = (self.vocab_size, self.hidden_size)
        return shapes

    def _mlp_matmuls(self, prefix: str, inner: int) -> dict[str, tuple[int, int]]:
        first, outputs = ("gate_up", 2 * inner) if self.gated_mlp else ("up", inner)
        return {prefix + first: (outputs, self.hidden_size), prefix + "down": (self.hidden_size, inner)}
