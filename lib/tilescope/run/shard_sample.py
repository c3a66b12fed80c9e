"""Cuts a layer of experts, or a sharded one, down to a size at which all its devices can be run here."""

from contextlib import suppress
from typing import TypeVar

from tilescope.spec.devices import ShardedLayer
from tilescope.spec.errors import InputError
from tilescope.spec.experts import ExpertsLayer

_Layer = TypeVar("_Layer", bound=ExpertsLayer | ShardedLayer)
_WORDS = {
    "inner": "inner columns",
    "hidden": "hidden columns",
    "tokens": "tokens",
    "shared_inner": "shared columns",
    "head_dim": "head columns",
}
# About ten seconds' worth of each, with the float64 references.
_WEIGHTS, _MULTIPLY_ADDS, _ACTIVATIONS, _SCORES = 1.3e8, 1.2e10, 3e7, 3e7
_SAMPLE_SHARE = 0.25  # what is only a sample anyway should be quick


def smaller_layer(full: _Layer) -> tuple[_Layer, str]:
    """The layer itself if it fits; and how the two differ. Experts, devices and chunks are never cut."""
    layer, allowed = full, 1.0
    while (load := _load(layer)) > allowed:
        cuts, allowed = [], _SAMPLE_SHARE
        for name in _WORDS:
            unit = 1 if name == "head_dim" else layer.devices
            size = getattr(layer, name, 0) // (2 * unit) * unit
            if size > (getattr(layer, "experts", 0) if name == "hidden" else 0):
                with suppress(InputError):  # too few tokens for the devices
                    cuts.append(layer.replace(**{name: size}))
        # Of the cuts that help about equally, that of the largest size.
        helpful = [cut for cut in cuts if _load(cut) < load]
        if not helpful:
            if load <= 1:
                break
            raise InputError("even the smallest sample of this problem is too large to run here")
        layer = min(
            helpful, key=lambda cut: (round(_load(cut) / load * 4), cut.hidden + cut.inner + cut.tokens)
        )  # type: ignore[assignment]
    sizes = [(getattr(layer, name, 0), getattr(full, name, 0), words) for name, words in _WORDS.items()]
    return layer, ", ".join(f"{size:,} of {whole:,} {words}" for size, whole, words in sizes if size != whole)


def _load(layer: ExpertsLayer | ShardedLayer) -> float:
    """Roughly the share of the budgets that a run would take."""
    tokens, hidden, inner, scores = layer.tokens, layer.hidden, layer.inner, 0.0
    if isinstance(layer, ExpertsLayer):
        weights = 3 * hidden * (layer.experts * inner + layer.shared_inner)
        used = 3 * hidden * (layer.per_token * inner + layer.shared_inner)
        width = layer.per_token * (2 * hidden + inner) + layer.shared_inner + 4 * layer.experts
    elif layer.uses("chunks"):
        weights = used = hidden * inner
        width = hidden + inner * layer.axes[1] + hidden * layer.axes[0]
    else:
        heads, scores = (layer.heads + layer.kv_heads) * layer.head_dim, layer.heads * tokens**2
        scores *= 1 + layer.head_dim / 128
        weights = used = hidden * (3 * inner + 2 * heads) * (layer.scheme != "ring")
        width = (
            layer.devices * heads if layer.scheme == "ring" else 3 * layer.devices * hidden + inner + heads
        )
    work = tokens * used / _MULTIPLY_ADDS + tokens * width / _ACTIVATIONS + scores / _SCORES
    return weights / _WEIGHTS + work
