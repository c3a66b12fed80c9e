"""The keys in which one layer differs from the rest of its model."""

from typing import Any

from tilescope.spec.errors import InputError
from tilescope.spec.limits import MAX_HEADS
from tilescope.spec.models.families import Family
from tilescope.spec.models.keys import Keys, wrong

# The key that a layer reads, and the one that replaces it in sliding layers.
_SLIDING = {
    "num_attention_heads": ("swa_num_attention_heads", "num_sliding_attention_heads"),
    "num_key_value_heads": ("swa_num_key_value_heads",),
    "head_dim": ("swa_head_dim",),
    "v_head_dim": ("swa_v_head_dim",),
}


def layer_overrides(
    keys: Keys, family: Family, masks: dict[int, str], layers: int
) -> dict[int, dict[str, Any]]:
    """For each layer of `masks` that really has attention: a pruned one is left out."""
    sliding, others = _sliding_overrides(keys, family), _global_overrides(keys)
    overrides = {index: dict(sliding if mask == "sliding" else others) for index, mask in masks.items()}
    for name in ("num_attention_heads", "num_key_value_heads"):
        if counts := keys.per_layer(f"{name}_per_layer", layers):
            for index, table in overrides.items():
                table[name] = counts[index]
    for label, table in keys.section("per_layer_config").items():
        if not (label.isdecimal() and len(label) < 9 and isinstance(table, dict)):
            raise wrong("per_layer_config", {label: table}, "an object for each layer number")
        overrides.get(int(label), {}).update(table)
    for index, block in enumerate(keys.per_layer("block_configs", layers) or []):
        pruned = _searched_block(keys, block)
        if pruned is None:
            overrides.pop(index, None)
        else:
            overrides.get(index, {}).update(pruned)
    return overrides


def _sliding_overrides(keys: Keys, family: Family) -> dict[str, Any]:
    table: dict[str, Any] = {}
    if family.sliding_kv_factor > 1:
        table["num_key_value_heads"] = keys.required("num_key_value_heads") * family.sliding_kv_factor
    for name, replacements in _SLIDING.items():
        for key in replacements:
            if size := keys.whole(key):
                table[name] = size
    other = dict(keys.section("attention_other_setting"))
    if other.pop("attention_type", "sliding_attention") != "sliding_attention":
        raise InputError("attention_other_setting is understood only for sliding_attention layers")
    return table | other


def _global_overrides(keys: Keys) -> dict[str, Any]:
    """Gemma 4's global layers. transformers now saves the same facts as per_layer_config."""
    table = {"head_dim": keys.whole("global_head_dim")}
    kv_heads = keys.whole("num_global_key_value_heads")
    if keys.flag("attention_k_eq_v", True):
        table["num_key_value_heads"] = kv_heads
    if keys.raw("per_layer_config") is not None:
        return {}
    return {name: size for name, size in table.items() if size}


def _searched_block(keys: Keys, block: Any) -> dict[str, Any] | None:
    """A layer of Nemotron's architecture search, or None if its attention was removed."""
    if not isinstance(block, dict) or not isinstance(block.get("attention"), dict):
        raise wrong("an entry of block_configs", block, "an object that describes its attention")
    table = dict(block["attention"])
    if table.pop("no_op", False) or table.pop("replace_with_linear", False):
        return None
    group = keys.over(table).whole("n_heads_in_group", highest=MAX_HEADS)
    heads = keys.required("num_attention_heads", highest=MAX_HEADS)
    if group and heads % group:
        raise InputError(f"n_heads_in_group ({group}) must divide num_attention_heads ({heads})")
    return table | {"num_key_value_heads": heads // group} if group else table
