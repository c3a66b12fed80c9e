"""What a model_type implies and its config.json does not say. The facts are in families.toml."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal

from tilescope.spec.reading import plain_name


@dataclass(frozen=True)
class Family:
    """The defaults describe Llama, and serve for a model_type that is not listed."""

    defaults: Mapping[str, Any] = field(default_factory=dict)  # of omitted keys
    # A text_config is saved without the sizes that equal these: layers, hidden, heads, MLP, vocabulary.
    nested_sizes: tuple[int, ...] = ()
    inert: tuple[str, ...] = ()  # keys that this family carries and does not use
    refusal: str = ""  # why it cannot be described

    # Which layers slide, given max_window_layers: those from there on, the even ones before it, all, or
    # those without RoPE.
    sliding: Literal["late", "even-early", "all", "no-rope"] = "late"
    lists_layers: bool = False  # its layers follow no known rule, so the config must list them
    recurrent_by_default: bool = False  # if no key says which layers have attention, none has
    last_layer_full: bool = False
    lead_in: tuple[str, ...] = ()  # layer types that come before the attn_layer_period pattern starts
    attentions_per_layer: int = 1  # when num_layers counts blocks of several
    attention_input: int = 1  # in hidden sizes
    gated_query: bool = False  # MLA: q_up also gives an output gate, from its input both normed and not
    sliding_kv_factor: int = 1  # sliding layers have this many times the KV heads
    scale_factor: float = 1.0
    sinks: bool = False
    alibi_hidden_size: int | None = None  # only the model of this size has ALiBi
    rope: Literal["all", "none", "sliding", "scaled-if-full"] = "all"

    norm: Literal["rms", "layer"] = "rms"
    gated_mlp: bool = True
    mlp_ratio: int | None = None  # intermediate size over hidden size, if the former is omitted
    mlp_counts_gate: bool = False  # intermediate_size is that of the gate and the up-projection together
    mlp_beside_experts: bool = False


def find_family(name: str) -> Family:
    """By model_type or by class name: gemma3, gemma3_text and Gemma3ForCausalLM are one family."""
    return _families().get(_stem(name), Family())


def _stem(name: str) -> str:
    without_task = re.sub(r"For[A-Z].*|(LMHead)?Model$", "", name.strip())
    return plain_name(without_task).partition("_text")[0].replace("_", "")


@cache
def _families() -> dict[str, Family]:
    tables = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    families: dict[str, Family] = {}
    for name, table in tables.items():
        parent = tables.get(table.pop("like", None), {})  # stands earlier in the file, so it is resolved
        names = [name, *table.pop("also", [])]
        defaults = parent.get("defaults", {}) | table.get("defaults", {})
        tables[name] = parent | table | {"defaults": defaults}
        families |= dict.fromkeys(map(_stem, names), Family(**tables[name]))
    return families
