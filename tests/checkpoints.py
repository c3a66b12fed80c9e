"""Tiny checkpoints with random weights, written without torch."""

import json

import numpy as np
from safetensors.numpy import save_file

VOCABULARY = 97
CONFIG = {
    "model_type": "llama", "hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 2,
    "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 12, "vocab_size": VOCABULARY,
    "max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "tie_word_embeddings": False,
}  # fmt: skip


def write_checkpoint(folder, seed=0, **changes):
    config, random = CONFIG | changes, np.random.default_rng(seed)
    hidden, inner, width = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    q, kv = config["num_attention_heads"] * width, config["num_key_value_heads"] * width
    block = {
        "self_attn.q_proj.weight": (q, hidden), "self_attn.k_proj.weight": (kv, hidden),
        "self_attn.v_proj.weight": (kv, hidden), "self_attn.o_proj.weight": (hidden, q),
        "mlp.gate_proj.weight": (inner, hidden), "mlp.up_proj.weight": (inner, hidden),
        "mlp.down_proj.weight": (hidden, inner),
        "input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,),
    }  # fmt: skip
    if config["model_type"] == "qwen2":
        block |= {
            f"self_attn.{name}_proj.bias": (size,) for name, size in zip("qkv", (q, kv, kv), strict=True)
        }
    if config["model_type"] == "qwen3":
        block |= {f"self_attn.{name}_norm.weight": (width,) for name in "qk"}
    shapes = {
        f"model.layers.{n}.{name}": shape
        for n in range(config["num_hidden_layers"])
        for name, shape in block.items()
    }
    shapes |= {"model.embed_tokens.weight": (VOCABULARY, hidden), "model.norm.weight": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = VOCABULARY, hidden
    tensors = {
        name: random.normal(len(shape) == 1, 0.3 if len(shape) == 1 else 1.5 / shape[1] ** 0.5, shape).astype(
            np.float32
        )
        for name, shape in shapes.items()
    }
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def add_tokenizer(folder):
    """One token for each printable ASCII character."""
    vocabulary = {letter: place for place, letter in enumerate(["\n", *map(chr, range(32, 128))])}
    model = {"type": "BPE", "vocab": vocabulary, "merges": [], "unk_token": "?"}
    (folder / "tokenizer.json").write_text(
        json.dumps({"version": "1.0", "model": model, "decoder": {"type": "Fuse"}})
    )
    template = "{% for message in messages %}Q: {{ message.content }}\n{% endfor %}A:"
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return folder
