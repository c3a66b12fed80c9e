"""Reads each layer's heads, widths, mask and scores, and gathers equal layers into kinds."""

from collections import Counter
from typing import Any

from tilescope.spec.errors import InputError
from tilescope.spec.limits import MAX_HEADS, MAX_WIDTH
from tilescope.spec.models.families import Family
from tilescope.spec.models.keys import Keys, wrong
from tilescope.spec.models.kinds import Latent, LayerKind
from tilescope.spec.models.layer_types import rotary_layers, sliding_window
from tilescope.spec.models.positions import has_alibi, read_rope, yarn_score_factor

Fields = dict[str, Any]  # of a LayerKind
_MLA_KEYS = ("kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")


def read_kinds(
    keys: Keys, family: Family, masks: dict[int, str], overrides: dict[int, Fields], layers: int
) -> tuple[LayerKind, ...]:
    """The commonest kind comes first. A kind's RoPE is that of its first layer."""
    indexing = _indexing_layers(keys, layers)
    groups: dict[tuple[tuple[str, Any], ...], list[int]] = {}
    for index, table in overrides.items():
        own, mask = keys.over(table), masks[index]
        fields = _read_latent(own, family) or _read_heads(own, family, mask)
        fields |= _read_mask(own, mask, indexing[index])
        fields |= _read_scores(own, family, mask, index, fields)
        groups.setdefault(tuple(fields.items()), []).append(index)

    shared, rotary = _sharing_layers(keys, layers), rotary_layers(keys, layers)
    kinds = []
    seen: Counter[str] = Counter()
    for entries, indices in sorted(groups.items(), key=lambda group: -len(group[1])):
        fields, first = dict(entries), indices[0]
        mask, mla = masks[first], fields.get("mla")
        seen[mask] += 1
        width = mla.rope_dim if mla else fields["head_dim"]
        rope = read_rope(keys.over(overrides[first]), family, mask, first, width, partial=not mla)
        kinds.append(
            LayerKind(
                name=mask if seen[mask] == 1 else f"{mask}-{seen[mask]}",
                layers=tuple(indices),
                shared_layers=tuple(index for index in indices if index in shared),
                rope=None if rotary and not rotary[first] else rope,
                **fields,
            )
        )
    return tuple(kinds)


def _read_heads(keys: Keys, family: Family, mask: str) -> Fields:
    heads = keys.required("num_attention_heads", highest=MAX_HEADS)
    inputs = keys.required("hidden_size") * family.attention_input
    kv_heads = _kv_heads(keys, heads)
    width = keys.whole("head_dim", highest=MAX_WIDTH)
    if width is None:
        if inputs < heads or inputs > heads * MAX_WIDTH:
            raise InputError(f"hidden_size ({inputs}) gives {heads} heads no usable width; give head_dim")
        width = inputs // heads
    v_dim = keys.whole("v_head_dim", highest=MAX_WIDTH) or width

    queries = heads * (width + v_dim * keys.flag("attn_output_gate"))
    values_from_keys = keys.flag("attention_k_eq_v") and mask != "sliding"  # both are cached all the same
    keys_and_values = kv_heads * (width if values_from_keys else width + v_dim)
    if rank := keys.whole("share_q_dim"):
        matmuls = [("qkv", rank + keys_and_values, inputs), ("q_up", queries, rank)]
    else:
        matmuls = [("qkv", queries + keys_and_values, inputs)]
    matmuls.append(("o", keys.required("hidden_size"), heads * v_dim))
    return {
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": width,
        "v_dim": v_dim,
        "matmuls": tuple(matmuls),
    }


def _kv_heads(keys: Keys, heads: int) -> int:
    implied = 1 if keys.flag("multi_query_attention") else heads
    kv_heads = keys.whole("num_key_value_heads", highest=MAX_HEADS) or implied
    grouped = keys.flag("new_decoder_architecture")  # Falcon's, which overrides multi_query
    if (keys.flag("multi_query") and not grouped) or keys.raw("attn_type") == "multiquery_attention":
        return 1
    if not keys.flag("multi_query_attention", True):  # ChatGLM's switch for multi_query_group_num
        return heads
    if heads % kv_heads:
        key = keys.find("num_key_value_heads")[0]
        raise InputError(f"{key} ({kv_heads}) must divide num_attention_heads ({heads})")
    return kv_heads


def _read_latent(keys: Keys, family: Family) -> Fields | None:
    if not keys.flag("use_mla", True):
        keys.asked.update(_MLA_KEYS)
        return None
    rank = keys.whole("kv_lora_rank", highest=MAX_WIDTH)
    if rank is None:
        return None
    for name in ("num_key_value_heads", "head_dim"):  # neither describes what MLA caches
        keys.find(name)
    heads, hidden = keys.required("num_attention_heads", highest=MAX_HEADS), keys.required("hidden_size")
    nope = keys.required("qk_nope_head_dim", highest=MAX_WIDTH)
    rope = keys.required("qk_rope_head_dim", lowest=0, highest=MAX_WIDTH - rank)
    v_dim = keys.whole("v_head_dim", highest=MAX_WIDTH) or nope
    q_rank = keys.whole("q_lora_rank", lowest=0) or None

    queries = heads * (nope + rope + v_dim * family.gated_query)
    if q_rank:
        matmuls = [("q_down", q_rank, hidden), ("q_up", queries, q_rank * (1 + family.gated_query))]
    else:
        matmuls = [("q", queries, hidden)]
    matmuls += [
        ("kv_down", rank + rope, hidden),
        ("kv_up", heads * (nope + v_dim), rank),
        ("o", hidden, heads * v_dim),
    ]
    interleaved = keys.flag("rope_interleave", default=True)
    mla = Latent(
        q_lora_rank=q_rank,
        kv_lora_rank=rank,
        nope_dim=nope,
        rope_dim=rope,
        v_dim=v_dim,
        interleaved=interleaved,
    )
    widths = {"head_dim": rank + rope, "v_dim": rank, "mla": mla}
    return {"heads": heads, "kv_heads": 1, **widths, "matmuls": tuple(matmuls)}


def _read_mask(keys: Keys, mask: str, has_indexer: bool) -> Fields:
    if keys.flag("is_causal", True) is False or keys.raw("use_bidirectional_attention") in (True, "all"):
        raise InputError("its attention is bidirectional, so it is an encoder; give a decoder-only model")
    if mask == "sliding":
        return {"window": sliding_window(keys)}
    if mask == "chunked":
        return {"chunk": keys.required("attention_chunk_size")}
    if mask == "sparse":
        if keys.raw("index_topk") is None or keys.raw("index_head_dim") is None:
            others = sorted({key for table in keys.tables for key in table if key.startswith("index")})
            raise InputError(
                f"its indexer ({', '.join(others)[:300]}) is not understood; "
                "only one with index_topk and index_head_dim is"
            )
        index_dim = keys.required("index_head_dim", highest=MAX_WIDTH)
        return {"top_k": keys.required("index_topk"), "index_dim": index_dim * has_indexer}
    return {}


def _read_scores(keys: Keys, family: Family, mask: str, index: int, shape: Fields) -> Fields:
    mla = shape.get("mla")
    width = mla.nope_dim + mla.rope_dim if mla else shape["head_dim"]
    scale = keys.number("softmax_scale") or (keys.number("query_pre_attn_scalar") or width) ** -0.5
    if not keys.flag("scale_attn_weights", True):
        scale = 1.0
    if keys.flag("scale_attn_by_inverse_layer_idx"):
        scale /= index + 1
    if mla:
        scale *= yarn_score_factor(keys, family, mask)
    sinks = keys.flag("add_swa_attention_sink_bias"), keys.flag("add_full_attention_sink_bias")
    uncapped = keys.raw("attn_logit_softcapping") == 0
    return {
        "scale": scale * family.scale_factor,
        "softcap": None if uncapped else keys.number("attn_logit_softcapping"),
        "sinks": family.sinks or sinks[mask != "sliding"],
        "alibi": "linear" if has_alibi(keys, family) else None,
        "logn": keys.required("seq_length", lowest=2) if keys.flag("use_logn_attn") else None,
    }


def _indexing_layers(keys: Keys, layers: int) -> list[bool]:
    """Whether each layer picks its own keys. The others reuse an earlier layer's choice."""
    period = keys.whole("index_topk_freq", lowest=0) or 1
    offset = keys.whole("index_skip_topk_offset", lowest=0)
    pattern = keys.per_layer("index_topk_pattern", layers)
    listed = keys.per_layer("indexer_types", layers) or pattern
    if listed is None:
        start = 1 if offset is None else offset - 1
        return [max(index - start, 0) % period == 0 for index in range(layers)]
    if any(entry not in ("full", "F", "shared", "S") for entry in listed):
        raise wrong("indexer_types", listed, "'full' or 'shared' for each layer")
    return [entry in ("full", "F") for entry in listed]


def _sharing_layers(keys: Keys, layers: int) -> range:
    """The last layers, which read the cache of an earlier one."""
    count = keys.whole("num_kv_shared_layers", lowest=0, highest=layers - 1) or 0
    return range(layers - count, layers)
