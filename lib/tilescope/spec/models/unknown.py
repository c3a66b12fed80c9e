"""Which of the keys that the reader never asked for could change attention. A config with one is refused."""

import re
from collections.abc import Mapping
from typing import Any


def _words(words: str) -> re.Pattern[str]:
    """Matches a key that has any of these between its underscores."""
    return re.compile(rf"(^|[_-])({'|'.join(words.split())})($|[_-])", re.IGNORECASE)


_ATTENTION = _words(
    r"\w*attention\w* \w*attn\w* att heads? kv\w* qk qkv [qkvo]_(lora|dim) query key_(value|dim|multiplier) "
    r"windows? sliding swa (local|global)_layers? chunk(ed)? alibi sinks? mla mqa gqa cla cca nsa dsa moba "
    r"latent ^index indexer \w*sparse sparsify compress causal prefix_lm softmax softcap logn dilat\w+ mask "
    r"cross_layer (layer|block|mixer)_types? block_(configs|overrides) hybrid loops? cycles ut_steps "
    r"recurrent relative position_bias interleaved_layers"
)
_RECURRENT = _words(r"mamba\w* ssm kda lightning ^linear linear_att\w+ ^chunk_size$")
_OTHER_PART = _words(
    "vision visual vit image img video audio speech mm resampler perceiver projector aligner qformer ngram "
    "mtp nextn experts? moe router mlp ffn feed_forward lm_head token_(ids?|index) query_(num|tokens) "
    "quantization quant classifier summary"
)
# Steps before and after attention, and hints about how to run it.
_AROUND = _words(
    r"dropout p?drop \w*norm ln bias$ init fp32 dtype gat(e|ed|ing) rope rotary clip adapter flash\w* impl "
    "implementation fusion allocate"
)
_INSIDE = _words(r"sinks? windows? sliding alibi \w*sparse relative rel position")

# Keys that repeat others, or leave the kernel's work the same.
_INERT = frozenset(
    {
        "apply_query_key_layer_scaling",  # divides, then multiplies again
        "attn_uses_sequence_id",  # packing, in training
        "cla_share_factor",  # has no effect without use_cla, which is refused
        "index_n_heads",
        "mla_use_nope",
        "offset_alibi",  # the same for a whole row
        "output_attentions",
        "parallel_attn",
        "qk_head_dim",
        "reorder_and_upcast_attn",
    }
)
# Keys that are understood only with these values.
_INERT_VALUES: dict[str, tuple[Any, ...]] = {
    "alibi_bias_max": (8,),
    "attention_method": ("MLA",),
    "attention_type": ("original_full",),
    "attn_type": ("multihead_attention", "multiquery_attention", "grouped_query_attention"),
    "attn_mechanism": ("vanilla", "eager", "sdpa"),
    "full_attn_mod": (1,),
    "order_of_interleaved_layers": ("local_attn_first",),
}


def unknown_attention_keys(table: Mapping[str, Any], asked: set[str], layers_listed: bool) -> list[str]:
    """`layers_listed`: the config says which layers are recurrent, so their sizes are of no concern."""
    return [
        key
        for key, given in table.items()
        if given  # null, false, 0 and [] switch a feature off
        and key not in asked
        and key not in _INERT
        and given not in _INERT_VALUES.get(key, ())
        and _could_change_attention(key, layers_listed)
    ]


def _could_change_attention(key: str, layers_listed: bool) -> bool:
    if _OTHER_PART.search(key):
        return False
    if _RECURRENT.search(key):
        return not layers_listed
    return bool(_ATTENTION.search(key) and (_INSIDE.search(key) or not _AROUND.search(key)))
