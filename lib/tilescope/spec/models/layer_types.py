"""What each layer of a model is. Families say it in many ways; all become one list of types."""

from collections.abc import Callable, Iterable
from itertools import cycle, islice
from typing import Any

from tilescope.spec.errors import InputError
from tilescope.spec.models.families import Family
from tilescope.spec.models.keys import Keys, whole_number, wrong

MAX_LAYERS = 1 << 12
LONGEST_CONTEXT = 1 << 40
MASKS = ("full", "sliding", "chunked", "sparse")

# "attention" leaves the mask to other keys. "hybrid" has attention and a recurrent state. "mlp", "moe"
# and "none" have neither.
_TYPE_NAMES = {
    "full_attention": "full",
    "global": "full",
    "sliding_attention": "sliding",
    "local": "sliding",
    "chunked_attention": "chunked",
    "indexed_attention": "sparse",
    "deepseek_sparse_attention": "sparse",
    "linear_attention": "recurrent",
    "mamba": "recurrent",
    "conv": "recurrent",
} | {name: name for name in ("attention", "hybrid", "recurrent", "mlp", "moe")}

# Keys with an entry for each layer, and what the entries mean.
_LISTS: dict[str, dict[Any, str]] = {
    "layer_types": _TYPE_NAMES,
    "hybrid_override_pattern": {"*": "attention", "M": "recurrent", "-": "mlp", "E": "moe"},
    "hybrid_layer_pattern": {0: "full", 1: "sliding"},
    "attn_type_list": {0: "recurrent", 1: "attention"},
}
# Keys from which the list would follow, had the config not given it.
_SUPERSEDED = (
    "attention_types attn_layer_indices attn_layer_offset attn_layer_period block_types "
    "full_attention_interval linear_attn_config max_window_layers sliding_window_pattern"
)


def count_layers(keys: Keys, family: Family) -> int:
    listed = keys.raw("layer_types") or keys.raw("hybrid_override_pattern")
    key, given = keys.find("num_hidden_layers")
    if given is None and isinstance(listed, list | str):
        return whole_number("the number of layers", len(listed), 1, MAX_LAYERS)
    count = keys.required("num_hidden_layers", highest=MAX_LAYERS)
    return count * family.attentions_per_layer if key == "num_layers" else count


def listed_types(keys: Keys, family: Family, layers: int) -> list[str] | None:
    """Each layer's type, or None if the config does not tell attention layers from others."""
    for name in (*_LISTS, *_SUPERSEDED.split()):
        keys.find(name)
    for name, meanings in _LISTS.items():
        if entries := keys.per_layer(name, layers):
            return _translate(keys.find(name)[0], entries, meanings)
    if family.lists_layers and not keys.raw("linear_attn_config"):
        raise InputError(
            "layer_types is missing, and the layers of this model_type differ; give the whole file"
        )
    if blocks := keys.entries("block_types"):
        return _translate("block_types", islice(cycle(blocks), layers), _TYPE_NAMES)
    if runs := keys.entries("attention_types"):
        return _expand_runs(runs, layers)
    if period := keys.whole("attn_layer_period"):
        offset = keys.required("attn_layer_offset", lowest=0, highest=period - 1)
        attention = "hybrid" if family.lead_in else "attention"
        rest = [attention if index % period == offset else "recurrent" for index in range(layers)]
        return (_translate("lead_in", family.lead_in, _TYPE_NAMES) + rest)[:layers]
    if interval := keys.whole("full_attention_interval"):
        attending: set[int] | None = set(range(interval - 1, layers, interval))
    elif linear := keys.section("linear_attn_config"):
        attending = keys.over(linear).indices("full_attn_layers", layers, first=1)
        if attending is None:
            raise InputError("linear_attn_config does not say which layers have attention (full_attn_layers)")
    else:
        attending = keys.indices("attn_layer_indices", layers)
    if attending is None:
        return ["recurrent"] * layers if family.recurrent_by_default else None
    return ["attention" if index in attending else "recurrent" for index in range(layers)]


def layer_masks(keys: Keys, family: Family, types: list[str]) -> dict[int, str]:
    """One of MASKS for each layer that has self-attention."""
    layers = len(types)
    window = sliding_window(keys)
    slides = _sliding_rule(keys, family, layers)
    rotary = rotary_layers(keys, layers)
    crossing = keys.entries("cross_attention_layers") or []  # these attend to an image, not to the text
    masks = {}
    for index, mask in enumerate(types):
        if mask in ("attention", "hybrid"):
            mask = "sliding" if window and slides(index) else "full"
            if rotary and keys.whole("attention_chunk_size") and rotary[index]:
                mask = "chunked"
        elif mask == "sliding" and not window and keys.flag("use_sliding_window", True):
            raise InputError(f"layer {index} has sliding attention, but sliding_window is missing")
        if mask == "sliding" and not window:
            mask = "full"
        if family.last_layer_full and index == layers - 1:
            mask = "full"
        if mask == "full" and keys.whole("index_topk"):
            mask = "sparse"
        if mask in MASKS and index not in crossing:
            masks[index] = mask
    context = keys.whole("max_position_embeddings", highest=LONGEST_CONTEXT)
    if set(masks.values()) == {"sliding"} and window and context and window > context:
        return dict.fromkeys(masks, "full")  # Phi's way of saying that there is no window
    return masks


def sliding_window(keys: Keys) -> int | None:
    keys.find("sliding_window")
    if not keys.flag("use_sliding_window", True):
        return None
    name = "window_size" if keys.raw("attention_types") else "sliding_window"  # GPT-Neo's word
    return keys.whole(name, highest=LONGEST_CONTEXT)


def rotary_layers(keys: Keys, layers: int) -> list[bool] | None:
    """For Llama 4 and SmolLM3. In spite of its name, no_rope_layers holds 1 where a layer has RoPE."""
    if entries := keys.per_layer("no_rope_layers", layers):
        return [bool(entry) for entry in entries]
    interval = keys.whole("no_rope_layer_interval")
    return [(index + 1) % interval != 0 for index in range(layers)] if interval else None


def _sliding_rule(keys: Keys, family: Family, layers: int) -> Callable[[int], bool]:
    key, pattern = keys.find("sliding_window_pattern")
    if isinstance(pattern, str):
        if not pattern or set(pattern) - {"L", "G"}:
            raise wrong(key, pattern, "a number, or letters such as LLLG for local and global layers")
        return lambda index: bool(pattern[index % len(pattern)] == "L")
    if period := keys.whole("sliding_window_pattern", lowest=0):
        return lambda index: (index + 1) % period != 0
    boundary = keys.whole("max_window_layers", lowest=0) or 0
    rotary = rotary_layers(keys, layers) or [False] * layers
    rules: dict[str, Callable[[int], bool]] = {
        "late": lambda index: index >= boundary,
        "even-early": lambda index: index % 2 == 0 and index < boundary,
        "all": lambda index: True,
        "no-rope": lambda index: not rotary[index],
    }
    return rules[family.sliding]


def _translate(key: str, entries: Iterable[Any], meanings: dict[Any, str]) -> list[str]:
    types = []
    for entry in entries:
        if not isinstance(entry, str | int) or entry not in meanings:
            raise InputError(f"{key} has a kind of layer that is not understood: {repr(entry)[:60]}")
        types.append(meanings[entry])
    return types


def _expand_runs(runs: list[Any], layers: int) -> list[str]:
    """GPT-Neo's [[types, repeats], ...]."""
    types: list[str] = []
    for run in runs:
        match run:
            case [list(names), int(repeats)] if len(types) + len(names) * repeats <= layers and repeats > 0:
                types += _translate("attention_types", names, _TYPE_NAMES) * min(repeats, layers)
            case _:
                raise wrong("attention_types", runs, f"[types, repeats] pairs that make {layers} layers")
    if len(types) != layers:
        raise InputError(f"attention_types makes {len(types)} layers, but the model has {layers}")
    return types
