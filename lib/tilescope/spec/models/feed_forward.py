"""Reads the sizes of a model's MLPs and experts."""

from statistics import mode
from typing import Any

from tilescope.spec.models.families import Family
from tilescope.spec.models.keys import Keys, wrong
from tilescope.spec.models.model import Experts


def read_feed_forward(keys: Keys, family: Family, types: list[str]) -> tuple[int | None, Experts | None]:
    """The inner width of the dense MLP, if any layer has one, and the experts."""
    inner = _inner_width(keys, family)
    experts = _read_experts(keys, inner, types)
    if experts is None:
        return inner or _size(keys, "shared_expert_intermediate_size"), None
    has_dense = "mlp" in types if "moe" in types else len(experts.layers) < len(types)
    if has_dense or family.mlp_beside_experts:
        return _size(keys, "intermediate_size_mlp") or inner, experts
    return None, experts


def _size(keys: Keys, name: str) -> int | None:
    """Where a size differs between layers, the commonest. 0 is none."""
    key, given = keys.find(name)
    if isinstance(given, list) and all(isinstance(entry, int) for entry in given):
        keys = keys.over({key: mode(given or [0])})
    return keys.whole(name, lowest=0) or None


def _round_up(size: float, multiple: int) -> int:
    return -(-int(size) // multiple) * multiple


def _inner_width(keys: Keys, family: Family) -> int | None:
    hidden, inner = keys.required("hidden_size"), _size(keys, "intermediate_size")
    if inner is None:
        blocks = [Keys((block,)).section("ffn") for block in keys.entries("block_configs") or []]
        if ratios := [Keys((block,)).number("ffn_mult") or 0 for block in blocks if block.get("ffn_mult")]:
            return _round_up(2 * mode(ratios) * hidden / 3, 256)
        ratio = keys.number("expansion_ratio") or family.mlp_ratio
        return int(ratio * hidden) if ratio else None
    if keys.flag("block_auto_adjust_ff_dim"):  # LFM2 gives the width that an MLP with no gate would have
        gated = int(2 * inner / 3) * (keys.number("block_ffn_dim_multiplier") or 1)
        return _round_up(gated, keys.whole("block_multiple_of") or 1)
    return inner // 2 if family.mlp_counts_gate else inner


def _read_experts(keys: Keys, inner: int | None, types: list[str]) -> Experts | None:
    count, per_token = _size(keys, "num_experts") or 0, _size(keys, "num_experts_per_tok")
    size = _size(keys, "moe_intermediate_size") or inner
    if count < 2 or not per_token or not size or not keys.flag("enable_moe_block", True):
        return None
    if per_token > count:
        raise wrong(keys.find("num_experts_per_tok")[0], per_token, f"at most the {count} experts")
    shared = _size(keys, "shared_expert_intermediate_size") or size * (_size(keys, "n_shared_experts") or 0)
    layers = tuple(_expert_layers(keys, types))
    if not layers:
        return None
    idle = _size(keys, "zero_expert_num") or 0
    return Experts(
        count=count, per_token=per_token, intermediate_size=size, shared_size=shared, idle=idle,
        layers=layers, **_read_router(keys),
    )  # fmt: skip


def _read_router(keys: Keys) -> dict[str, Any]:
    scoring, factor = str(keys.raw("scoring_func") or "softmax"), keys.raw("routed_scaling_factor")
    router = {
        "scoring": scoring,
        "normalise": keys.raw("norm_topk_prob") not in (False, 0),
        "gate_scale": keys.number("routed_scaling_factor") if factor else 1.0,
    }
    groups = _size(keys, "n_group") or 1
    if groups > 1 and keys.raw("topk_method") != "greedy":
        best = 2 if scoring == "sigmoid" else 1  # as in DeepSeek-V3, and in V2
        router |= {"groups": groups, "top_groups": _size(keys, "topk_group"), "group_best": best}
    return router


def _expert_layers(keys: Keys, types: list[str]) -> list[int]:
    indices = range(len(types))
    if "moe" in types:
        return [index for index in indices if types[index] == "moe"]
    for name in ("mlp_layer_types", "moe_layer_freq"):
        if isinstance(marks := keys.raw(name), list):
            return [index for index, mark in zip(indices, marks, strict=False) if mark in ("sparse", 1)]
    listed: Any = keys.raw("moe_layers")
    if isinstance(listed, str | list):
        labels = listed.replace(" ", "").split(",") if isinstance(listed, str) else map(str, listed)
        chosen = set(labels)
        return [index for index in indices if str(index) in chosen]
    if period := keys.whole("expert_layer_period"):
        return list(indices[keys.whole("expert_layer_offset", lowest=0) or 0 :: period])
    first, dense = _size(keys, "first_k_dense_replace") or 0, keys.entries("mlp_only_layers") or []
    step, frequency = _size(keys, "decoder_sparse_step") or 1, _size(keys, "moe_layer_freq") or 1
    return [
        index
        for index in indices[first:]
        if (index + 1) % step == 0 and index % frequency == 0 and index not in dense
    ]
