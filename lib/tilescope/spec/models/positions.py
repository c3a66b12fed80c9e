"""How a layer learns where a token is: RoPE, ALiBi or neither."""

import math
from collections.abc import Mapping
from typing import Any

from tilescope.spec.models.families import Family
from tilescope.spec.models.keys import Keys, wrong
from tilescope.spec.models.kinds import Rope

_OWN_FIELDS = ("rope_theta", "factor", "partial_rotary_factor")
_ROTARY = ("rope", "rope_gptj", "rotary")
_NOT_ROTARY = ("nope", "alibi", "absolute", "learned")


def has_alibi(keys: Keys, family: Family) -> bool:
    by_size = family.alibi_hidden_size == keys.whole("hidden_size")
    return keys.flag("alibi") or by_size or keys.raw("position_embedding_type") == "alibi"


def read_rope(keys: Keys, family: Family, mask: str, index: int, width: int, partial: bool) -> Rope | None:
    """`width` is a head's. `partial` is false for MLA, whose rope columns all turn."""
    style = keys.raw("position_embedding_type")
    if style is not None and style not in _ROTARY + _NOT_ROTARY:
        raise wrong("position_embedding_type", style, f"one of {', '.join(_ROTARY + _NOT_ROTARY)}")
    unused = family.rope == "none" and not keys.flag("use_mem_rope")
    only_sliding = family.rope == "sliding" and mask != "sliding" and keys.raw("sliding_window")
    if unused or only_sliding or style in _NOT_ROTARY or has_alibi(keys, family):
        return None

    table = _parameters(keys, family, mask)
    local = mask == "sliding" and (keys.number("rope_local_base_freq") or keys.number("swa_rope_theta"))
    keys = keys.over({"rope_theta": local} if local else {}).over(table)
    theta = _of_layer(keys, "rope_theta", index) or 10000 * (keys.number("rope_ratio") or 1)
    if partial:
        share = _of_layer(keys, "partial_rotary_factor", index)
        width = int(width * min(share, 1)) if share else keys.whole("rotary_dim", lowest=0) or width
    if not width:
        return None
    numbers = {key: given for key, given in table.items() if isinstance(given, int | float)}
    return Rope(
        dim=width,
        theta=theta,
        scaling=_scaling(table),
        factor=keys.number("factor") or 1.0,
        parameters=tuple(sorted(entry for entry in numbers.items() if entry[0] not in _OWN_FIELDS)),
    )


def yarn_score_factor(keys: Keys, family: Family, mask: str) -> float:
    """What MLA multiplies its softmax scale by. Other models fold YaRN's factor into the rotation."""
    table = _parameters(keys, family, mask)
    if _scaling(table) == "default" or not table.get("mscale_all_dim"):
        return 1.0
    scaling = Keys((table,))
    stretch = max(scaling.number("factor") or 1, 1)
    return (1 + 0.1 * (scaling.number("mscale_all_dim") or 0) * math.log(stretch)) ** 2


def _scaling(table: Mapping[str, Any]) -> str:
    name = table.get("rope_type") or table.get("type") or "default"
    if not isinstance(name, str):
        raise wrong("rope_type", name, "text")
    return name.strip().lower()


def _parameters(keys: Keys, family: Family, mask: str) -> Mapping[str, Any]:
    table = keys.section("rope_parameters")
    if any(isinstance(entry, dict) for entry in table.values()):  # one for each layer type
        by_type = Keys((table,))
        named = "indexed_attention" if mask == "sparse" else f"{mask}_attention"
        return by_type.section(named) or by_type.section("full_attention")
    if family.rope == "scaled-if-full" and mask == "sliding":
        return {key: table[key] for key in ("rope_theta",) if key in table}
    return table


def _of_layer(keys: Keys, name: str, index: int) -> float | None:
    key, given = keys.find(name)
    if isinstance(given, list) and index < len(given):
        keys = keys.over({key: given[index]})
    return None if keys.raw(name) == 0 else keys.number(name)
