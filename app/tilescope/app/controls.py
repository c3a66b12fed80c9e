"""A control for any field of an Experiment, made from the field's own declaration."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from pydantic.fields import FieldInfo

from tilescope.app.blocks import Block, choice, entry, toggle
from tilescope.spec.errors import InputError
from tilescope.spec.experiment import LENGTH_FIELDS
from tilescope.spec.field_text import choices, to_text, type_parts
from tilescope.spec.lengths import parse_integer
from tilescope.spec.value import Value

_LABELS = {
    "batch": "Batch size", "kv_len": "Lengths", "q_len": "New tokens", "heads": "Query heads",
    "kv_heads": "KV heads", "head_dim": "Head width", "v_dim": "Value width", "latent_dim": "Latent width",
    "dtype": "Format", "cache_dtype": "Cache format", "cache": "Cache mode", "rope_dtype": "Rope apart, as",
    "q_dtype": "Query format", "out_dtype": "Output format", "head_keep": "Kept per head", "top_k": "Top k",
    "tree": "Draft tree", "sparse": "Block-sparse", "inactive": "Switched off", "softcap": "Soft cap",
    "alibi": "ALiBi", "logn": "LogN", "scale": "Softmax scale", "tile_q": "Query tile", "tile_kv": "KV tile",
    "split_kv": "Split", "task_heads": "Heads per task", "order": "Loop order", "tile_m": "Tile M",
    "tile_n": "Tile N", "tile_k": "Tile K", "split_k": "Split K", "m": "M, tokens", "n": "N, outputs",
    "k": "K, inputs", "group": "Scale group", "c1": "c1 (Q·K)", "v1": "v1 (softmax)", "c2": "c2 (P·V)",
    "v2": "v2 (update)", "l0": "L0 tile", "l1_reuse": "L1 reuse", "n_buffer": "N-buffer",
    "copy_in_bound": "Copy-in bound", "data": "Random data", "axes": "Axes in the file",
    "q_lora_rank": "Query rank", "kv_lora_rank": "Latent width", "nope_dim": "No-rope width",
    "rope_dim": "Rope width", "v_head_dim": "Value width", "hidden": "Hidden width", "eps": "Norm epsilon",
    "int8_query": "int8 query", "int8_output": "int8 output", "nz_weights": "NZ weights",
    "pairing": "RoPE pairing", "as_original": "As the original",
    "inner": "Inner width", "shared_inner": "Shared width", "per_token": "Per token",
    "capacity": "Depth capacity", "threshold": "Depth threshold", "link_dtype": "Link format",
    "expert_rows": "Rows by expert", "kernel": "Priced as",
}  # fmt: skip
_SLIDER_ENDS = {
    "batch": 256, "kv_len": 1 << 17, "q_len": 4096, "page_size": 4096, "window": 1 << 15, "tile_q": 512,
    "tile_kv": 4096, "split_kv": 1 << 15, "task_heads": 64, "m": 1 << 14, "n": 1 << 15, "k": 1 << 15,
    "rows": 1 << 14, "width": 1 << 15, "tile_m": 512, "tile_n": 1024, "tile_k": 4096, "split_k": 1 << 14,
    "swizzle": 32, "warps": 32, "tokens": 1 << 14, "devices": 64, "chunks": 64, "experts": 512,
    "per_token": 16,
}  # fmt: skip
_POWERS = {name: [1 << power for power in range(end.bit_length())] for name, end in _SLIDER_ENDS.items()}
# Where each slider stops; None leaves the field open. Any value that the field allows can still be typed.
STOPS: dict[str, Sequence[float | None]] = {
    **_POWERS,
    **{name: [0, *(size for size in _POWERS[name] if size >= 32)] for name in ("split_kv", "split_k")},
    "window": [None, *_POWERS["window"][1:]],
    "stages": range(1, 9),
    "skew": [0, 0.25, 0.5, 1, 2],
    "capacity": [0.125, 0.25, 0.5, 0.75, None],
    "expert_capacity": [0.5, 1, 1.25, 2, 4, None],
}
_EXAMPLES = {
    "tree": "-1,0,0,1", "clamp": "-30,30", "inactive": "0,3", "head_keep": "64,512",
    "sparse": "image_tokens:256,block:64, with Causal off",
}  # fmt: skip
_LENGTHS_HELP = ". One length, a pasted list, or uniform(a, b), normal(mean, sd) or lognormal(median, sigma)"


def label_of(name: str) -> str:
    step, _, field = name.rpartition(".")
    return (_LABELS.get(field) or field.replace("_", " ").capitalize()) + f" of {step}" * bool(step)


def field_control(
    name: str,
    field: FieldInfo,
    value: Any,
    on: Callable[[Any], Any],
    *,
    automatic: Any = None,
    spelled: str = "",
    without: tuple[str, ...] = (),
) -> Block:
    """`automatic` is what an open field is filled with. `spelled` replaces the value's own text."""
    label, options = label_of(name), [option for option in choices(field) if option not in without]
    usage = (
        _LENGTHS_HELP
        if name in LENGTH_FIELDS
        else f". For example, {_EXAMPLES[name]}"
        if name in _EXAMPLES
        else ""
    )
    hint = f"{field.description}{usage} ({name})"
    if isinstance(field.default, bool):
        return toggle(name, label, value, on, hint)
    open_text = "none" if automatic is None else f"auto: {_value_text(automatic)}".removesuffix(": auto")
    if options:
        labels = {"": open_text} if field.default is None else {}
        labels |= {to_text(option): _value_text(option) for option in options}
        return choice(name, label, labels, "" if value is None else to_text(value), on, hint=hint)

    if name in LENGTH_FIELDS and isinstance(value, tuple):  # 32,768 could be read as one number
        spelled = spelled or ", ".join(map(str, value))
    tags: Any = field.json_schema_extra
    shown = spelled or ("" if value is None else _value_text(value))
    look: dict[str, Any] = {"hint": hint, "unit": "" if tags["unit"] in label.lower() else tags["unit"]}
    look["placeholder"] = open_text
    if name in STOPS and {int, float} & {*type_parts(field.annotation)}:
        stops = ["none" if stop is None else stop for stop in STOPS[name]]
        position = _nearest_stop(STOPS[name], automatic if value is None else value)
        look |= {"stops": stops, "position": position, "wide": bool(spelled)}
    if "stops" in look or isinstance(automatic, tuple):  # there is no room, and grey says the same
        look["placeholder"] = open_text.removeprefix("auto: ")
    return entry(name, label, shown, on, **look)


def index_control(
    key: str, label: str, value: int, count: int, on: Callable[[int], Any], hint: str = ""
) -> Block:
    """Picks one of `count` things, counted from 0."""

    def pick(given: str) -> None:
        if not 0 <= (index := parse_integer(label, given)) < count:
            raise InputError(f"{label} is {index:,}, but must be from 0 to {count - 1:,}")
        on(index)

    stops = np.unique(np.linspace(0, count - 1, min(count, 256)).round().astype(int))
    position = int(np.abs(stops - value).argmin())
    return entry(key, label, str(value), pick, stops=stops.tolist(), position=position, hint=hint)


def _nearest_stop(stops: Sequence[float | None], value: Any) -> int:
    if not isinstance(value, int | float | tuple):
        return stops.index(None) if None in stops else 0
    return int(np.nanargmin(np.abs(np.log1p(np.array(stops, float)) - np.log1p(np.mean(value)))))


def _value_text(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, Value):
        return to_text(value.model_dump())
    return to_text(value)
