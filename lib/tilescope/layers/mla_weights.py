"""An MLA layer's weights: from the names in a checkpoint to the tensors that its steps read."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tilescope.kernels.arrays import F32, Array, contiguous
from tilescope.kernels.rows import cast, quantize_rows
from tilescope.layers.state_dict import check_weights, named_arrays
from tilescope.spec.errors import InputError
from tilescope.spec.formats import FORMATS
from tilescope.spec.mla import MlaLayer


def query_projection(layer: MlaLayer) -> str:
    return "q_b_proj" if layer.q_lora_rank else "q_proj"


def int8_projections(layer: MlaLayer) -> list[str]:
    return [query_projection(layer)] * layer.int8_query + ["o_proj"] * layer.int8_output


def weight_shapes(layer: MlaLayer) -> dict[str, tuple[int, ...]]:
    """By their names in Hugging Face's attention modules. A matrix is [outputs, inputs]."""
    heads, hidden, rank, latent = layer.heads, layer.hidden, layer.q_lora_rank, layer.kv_lora_rank
    shapes: dict[str, tuple[int, ...]] = {
        f"{query_projection(layer)}.weight": (heads * (layer.nope_dim + layer.rope_dim), rank or hidden),
        "kv_a_proj_with_mqa.weight": (latent + layer.rope_dim, hidden),
        "kv_a_layernorm.weight": (latent,),
        "kv_b_proj.weight": (heads * (layer.nope_dim + layer.v_head_dim), latent),
        "o_proj.weight": (hidden, heads * layer.v_head_dim),
    }
    if rank:
        shapes |= {"q_a_proj.weight": (rank, hidden), "q_a_layernorm.weight": (rank,)}
    if layer.smoothing:
        shapes["smoothing"] = (rank or hidden,)
    return shapes


def mla_weights(layer: MlaLayer, named: Mapping[str, Any]) -> dict[str, Array]:
    """The tensors that the layer's steps read. An int8 projection has codes, and a scale for each output."""
    given = _checked(layer, named)

    def stored(array: Array) -> Array:
        is_ready = array.dtype == FORMATS[layer.dtype].storage and array.flags.c_contiguous
        return array if is_ready else np.asarray(cast(array, dtype=layer.dtype))

    up = given["kv_b_proj.weight"].reshape(layer.heads, -1, layer.kv_lora_rank)
    tensors = {
        "w_kv_down": stored(given["kv_a_proj_with_mqa.weight"]),
        "kv_gamma": contiguous(given["kv_a_layernorm.weight"]),
        "w_absorb": stored(up[:, : layer.nope_dim].swapaxes(1, 2)),
        "w_v_up": stored(up[:, layer.nope_dim :]),
    }
    if layer.q_lora_rank:
        tensors["w_q_down"] = stored(given["q_a_proj.weight"])
        tensors["q_gamma"] = contiguous(given["q_a_layernorm.weight"])
    if layer.smoothing:
        tensors["smoothing"] = contiguous(given["smoothing"])
        if not (tensors["smoothing"] != 0).all():
            raise InputError("smoothing holds 0, which the weights could not undo")

    for tensor, name in (("w_q_up", query_projection(layer)), ("w_o", "o_proj")):
        weights = given[f"{name}.weight"]
        if name not in int8_projections(layer):
            tensors[tensor] = stored(weights)
        elif weights.dtype == np.int8:
            tensors |= {tensor: weights, f"{tensor}_scale": contiguous(given[f"{name}.weight_scale"])}
        else:  # smoothing is never divided back out, so the weights absorb it
            undo = 1 / tensors["smoothing"] if layer.smoothing and tensor == "w_q_up" else None
            codes, scale, *_ = quantize_rows(weights, smoothing=undo)
            tensors |= {tensor: codes, f"{tensor}_scale": scale[:, 0]}
    return tensors


def _checked(layer: MlaLayer, named: Mapping[str, Any]) -> dict[str, Array]:
    given, shapes = named_arrays(named), weight_shapes(layer)
    coded = [
        name for name in int8_projections(layer) if given.get(f"{name}.weight", F32.type()).dtype == np.int8
    ]
    shapes |= {f"{name}.weight_scale": shapes[f"{name}.weight"][:1] for name in coded}
    check_weights(given, shapes, [f"{name}.weight" for name in coded])
    return given
