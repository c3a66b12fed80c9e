"""The fields that a model's config.json decides, of each kind of layer."""

from typing import Any

from tilescope.spec.errors import InputError
from tilescope.spec.models import Model


def mla_fields(model: Model) -> dict[str, Any]:
    """The fields of an MlaLayer that a model decides. Its scale has YaRN's factor in it."""
    kind = next((kind for kind in model.kinds if kind.mla), None)
    if kind is None or kind.mla is None:
        raise InputError(f"{model.name} has no MLA layer; choose a model that has, such as deepseek-v3")
    widths, shapes = kind.mla, model.matmuls_of(kind)
    if shapes.get("q_up", shapes.get("q", (0,)))[0] != kind.heads * (widths.nope_dim + widths.rope_dim):
        raise InputError(
            f"{model.name} gates its attention's output, which the MLA layer does not; "
            "choose its attention or one of its matmuls"
        )
    return {
        "op": "mla", "hidden": model.hidden_size, "heads": kind.heads, "q_lora_rank": widths.q_lora_rank or 0,
        "kv_lora_rank": widths.kv_lora_rank, "nope_dim": widths.nope_dim, "rope_dim": widths.rope_dim,
        "v_head_dim": widths.v_dim, "eps": model.norm_eps, "scale": kind.scale, "window": kind.window,
        "top_k": kind.top_k, "pairing": "deinterleave" if widths.interleaved else "half",
    }  # fmt: skip


def experts_fields(model: Model) -> dict[str, Any]:
    experts = model.experts
    if experts is None:
        raise InputError(f"{model.name} has no experts; choose a model that has, such as deepseek-v3")
    routing = {"per_token", "scoring", "groups", "top_groups", "group_best", "normalise", "gate_scale"}
    return {
        "op": "experts", "experts": experts.count, "hidden": model.hidden_size,
        "inner": experts.intermediate_size, "shared_inner": experts.shared_size,
    } | experts.model_dump(include=routing)  # fmt: skip


def devices_fields(model: Model) -> dict[str, Any]:
    kind = model.kind()
    if kind.mla or not model.intermediate_size:
        raise InputError(
            f"{model.name} has no plain block to shard; use a dense model such as llama-3.1-8b, "
            "or layer experts with devices"
        )
    return {
        "op": "devices", "hidden": model.hidden_size, "inner": model.intermediate_size, "heads": kind.heads,
        "kv_heads": kind.kv_heads, "head_dim": kind.head_dim,
    }  # fmt: skip
