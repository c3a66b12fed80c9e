"""Turns the keys of a config.json into a Model."""

from collections.abc import Mapping
from typing import Any

from tilescope.spec.models.kinds import Latent, LayerKind
from tilescope.spec.models.model import Model


def read_config(config: Mapping[str, Any], name: str) -> Model:
    keys = config.get("text_config", config)
    layers, heads = keys["num_hidden_layers"], keys["num_attention_heads"]
    width = keys.get("head_dim") or keys["hidden_size"] // heads
    shape = {"kv_heads": keys.get("num_key_value_heads", heads), "head_dim": width, "v_dim": width}
    if rank := keys.get("kv_lora_rank"):
        nope, rope = keys["qk_nope_head_dim"], keys["qk_rope_head_dim"]
        mla = Latent(
            q_lora_rank=keys["q_lora_rank"], kv_lora_rank=rank, nope_dim=nope, rope_dim=rope, v_dim=nope
        )
        shape, width = {"kv_heads": 1, "head_dim": rank + rope, "v_dim": rank, "mla": mla}, nope + rope
    kind = LayerKind(layers=tuple(range(layers)), heads=heads, scale=width**-0.5, **shape)
    sizes = {key: keys.get(key) for key in ("hidden_size", "intermediate_size", "vocab_size")}
    return Model(name=name, layers=layers, kinds=(kind,), **sizes)
