"""The fields that a model's config.json decides, of a block of experts and of a sharded layer."""

from typing import Any

from tilescope.spec.errors import InputError
from tilescope.spec.models import Model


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
