"""Turns the keys of a config.json into a Model, or refuses them."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from tilescope.spec.errors import InputError, misspelling_of
from tilescope.spec.models.attention import read_kinds
from tilescope.spec.models.families import Family, find_family
from tilescope.spec.models.feed_forward import read_feed_forward
from tilescope.spec.models.keys import Keys, lower_keys, wrong
from tilescope.spec.models.layer_types import LONGEST_CONTEXT, count_layers, layer_masks, listed_types
from tilescope.spec.models.model import Model
from tilescope.spec.models.overrides import layer_overrides
from tilescope.spec.models.unknown import unknown_attention_keys
from tilescope.spec.reading import about

Table = Mapping[str, Any]

_TEXT_SECTIONS = ("thinker_config", "text_config", "llm_config", "language_config")
_NESTED_SIZES = ("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size", "vocab_size")
_PLAINLY_ATTENTION = re.compile("attention|attn|kv_|sliding")
_KEYS_NAMED = 12


def read_config(config: Table, name: str) -> Model:
    """The model that a parsed config.json describes. `name` labels it, and any refusal."""
    with about(name):
        return _read(lower_keys(config), name)


def _read(config: Table, name: str) -> Model:
    text = _text_model(config)
    model_type = _model_type(text) or _model_type(config)
    family = find_family(model_type)
    _require_decoder(config, text, model_type, family)

    defaults = dict(family.defaults)
    if text is not config:
        defaults |= zip(_NESTED_SIZES, family.nested_sizes, strict=False)
        defaults |= {key: config[key] for key in ("tie_word_embeddings",) if key in config}
    given = _flatten(text)
    keys = Keys((given, defaults), set(family.inert))

    layers = count_layers(keys, family)
    listed = listed_types(keys, family, layers)
    types = listed or ["attention"] * layers
    masks = layer_masks(keys, family, types)
    overrides = layer_overrides(keys, family, masks, layers)
    if not overrides:
        raise InputError("no layer has attention, so there is no KV cache")
    kinds = read_kinds(keys, family, masks, overrides, layers)
    intermediate_size, experts = read_feed_forward(keys, family, types)
    # Keys beside a text_config are mostly about images and sound, so only the plainest count there.
    outer = {
        key: value for key, value in config.items() if key not in text and _PLAINLY_ATTENTION.search(key)
    }
    _refuse_unknown([outer, given, *overrides.values()], keys.asked, listed is not None)

    state = [keys.whole(f"linear_{size}") for size in ("num_value_heads", "key_head_dim", "value_head_dim")]
    return Model(
        name=name,
        family=model_type,
        layers=layers,
        kinds=kinds,
        recurrent_layers=tuple(index for index in range(layers) if types[index] in ("recurrent", "hybrid")),
        recurrent_state=math.prod(size or 0 for size in state) or None,
        hidden_size=keys.required("hidden_size"),
        intermediate_size=intermediate_size,
        gated_mlp=family.gated_mlp,
        experts=experts,
        vocab_size=keys.whole("vocab_size"),
        tied_embeddings=keys.flag("tie_word_embeddings"),
        norm=family.norm,
        norm_eps=keys.number("rms_norm_eps") or 1e-5,
        max_context=keys.whole("max_position_embeddings", highest=LONGEST_CONTEXT),
    )


def _text_model(config: Table) -> Table:
    """The language model inside a multimodal one."""
    for name in _TEXT_SECTIONS:
        if section := Keys((config,)).section(name):
            config = section
    return config


def _architecture(table: Table) -> str:
    names = table.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def _model_type(table: Table) -> str:
    given = table.get("model_type") or _architecture(table)
    if not isinstance(given, str):
        raise wrong("model_type", given, "text")
    return given


def _require_decoder(config: Table, text: Table, model_type: str, family: Family) -> None:
    architecture = _architecture(config)
    generates = architecture.endswith(("CausalLM", "LMHeadModel", "ConditionalGeneration"))
    encoder_keys = text.get("type_vocab_size") or ("patch_size" in text and "vocab_size" not in text)
    if config.get("is_encoder_decoder") or text.get("is_encoder_decoder"):
        family = find_family("t5")
    elif architecture.endswith("MaskedLM") or (encoder_keys and not generates and family == Family()):
        family = find_family("bert")
    if family.refusal:
        raise InputError(f"{model_type[:60] or 'the model'} {family.refusal}")


def _flatten(text: Table) -> Table:
    """MPT and DBRX keep some keys in sections of their own."""
    keys = Keys((text,))
    attention = dict(keys.section("attn_config"))
    if attention.get("sliding_window_size") == -1:  # MPT's "no window"
        del attention["sliding_window_size"]
    rest = {key: given for key, given in text.items() if key != "attn_config"}
    mlp = {key: given for key, given in keys.section("ffn_config").items() if key.startswith(("ffn", "moe"))}
    return mlp | rest | attention


def _refuse_unknown(tables: Iterable[Table], asked: set[str], layers_listed: bool) -> None:
    unknown = sorted({key for table in tables for key in unknown_attention_keys(table, asked, layers_listed)})
    if unknown:
        named = ", ".join(_with_suggestion(key[:60], asked) for key in unknown[:_KEYS_NAMED])
        more = f" and {len(unknown) - _KEYS_NAMED} more" if len(unknown) > _KEYS_NAMED else ""
        raise InputError(
            f"attention keys that are not understood: {named}{more}. "
            "If they change no head, width, mask or cache, remove them from a copy of the file"
        )


def _with_suggestion(key: str, known: set[str]) -> str:
    meant = misspelling_of(key, sorted(known))
    return f"{key!r} (did you mean {meant!r}?)" if meant else repr(key)
