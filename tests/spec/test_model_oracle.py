"""transformers builds each model, with no weights, and its attention modules are held against our reading."""

import copy
import json

import pytest

from tilescope.spec.models import parse_config

SIZES = {"num_hidden_layers": 13, "hidden_size": 6144, "num_attention_heads": 32}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 96, "max_window_layers": 5}
YARN = {"rope_type": "yarn", "factor": 32.0, "mscale_all_dim": 0.8, "original_max_position_embeddings": 128}
TYPES = ["sliding_attention", "full_attention", "full_attention"] * 4 + ["full_attention"]
RECURRENT = ["mamba", "mamba", "attention"] * 4 + ["mamba"]

BARE = """afmoe apertus arcee cohere cohere2 cwm deepseek_v2 deepseek_v3 deepseek_v32 ernie4_5 exaone4
falcon_h1 gemma gemma2 gemma3_text gemma4_text glm glm4 glm_moe_dsa gpt_neox gpt_oss granite granitemoe
jamba lfm2 llama llama4_text minimax minimax_m2 ministral3 mistral mixtral olmo olmo2 olmo3 olmo_hybrid
olmoe phi phi3 phimoe qwen2 qwen2_moe qwen3 qwen3_5_text qwen3_moe qwen3_next seed_oss smollm3 stablelm
starcoder2"""

CASES = [(family, {}) for family in BARE.split()] + [
    ("llama", {"num_key_value_heads": 4, "head_dim": 80}),
    ("mistral", {"sliding_window": None}),
    ("ministral", {"layer_types": TYPES, "head_dim": 64}),
    ("starcoder2", {"sliding_window": 100}),
    ("phi3", {"sliding_window": 2047}),
    ("qwen2", QWEN_WINDOW),
    ("qwen2", QWEN_WINDOW | {"use_sliding_window": False}),
    ("qwen2_moe", QWEN_WINDOW),
    ("qwen3", QWEN_WINDOW),
    ("qwen3_moe", QWEN_WINDOW),
    ("qwen3_next", {"full_attention_interval": 3}),
    ("smollm3", {"use_sliding_window": True, "sliding_window": 64}),
    ("gemma2", {"query_pre_attn_scalar": 144, "attn_logit_softcapping": None}),
    ("gemma3_text", {"sliding_window_pattern": 3}),
    ("gemma3n_text", {"num_kv_shared_layers": 3}),
    ("gemma4_text", {"num_global_key_value_heads": 2, "attention_k_eq_v": True, "global_head_dim": 384}),
    ("gemma4_text", {"num_global_key_value_heads": 2, "attention_k_eq_v": False, "num_kv_shared_layers": 4}),
    ("cohere2", {"sliding_window_pattern": 3}),
    ("llama4_text", {"attention_chunk_size": None}),
    ("llama4_text", {"no_rope_layer_interval": 3, "no_rope_layers": []}),
    ("granite", {"attention_multiplier": 0.015625}),
    ("granite_swa", {"num_key_value_heads": 4}),
    ("granitemoehybrid", {"layer_types": RECURRENT, "num_key_value_heads": 4}),
    ("bamba", {"attn_layer_indices": [2, 9]}),
    ("jamba", {"attn_layer_period": 3, "attn_layer_offset": 1}),
    ("lfm2", {"full_attn_idxs": [2, 5, 11]}),
    ("nemotron_h", {"hybrid_override_pattern": "M-M*EM-M*-ME*"}),
    ("zamba", {"num_key_value_heads": 32}),
    ("zamba2", {"layers_block_type": ["mamba", "mamba", "hybrid"] * 4 + ["mamba"]}),
    ("mimo_v2_flash", {"layer_types": TYPES, "sliding_window": 128}),
    ("deepseek_v3", {"rope_parameters": YARN, "q_lora_rank": None, "num_key_value_heads": 32}),
    ("axk2", {}),
    ("gpt_bigcode", {}),
    ("gpt_bigcode", {"multi_query": False, "n_head": 32}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    ("opt", {}),
]


@pytest.fixture(scope="module")
def build(need_module):
    torch, transformers = need_module("torch"), need_module("transformers")

    def attention_modules(family, keys):
        config = transformers.AutoConfig.for_model(family, **copy.deepcopy(keys))
        with torch.device("meta"):
            model = transformers.AutoModel.from_config(config)
        found = {}
        for path, module in model.named_modules(remove_duplicate=False):
            if hasattr(module, "scaling") and type(module).__name__.endswith(("Attention", "MLA")):
                found[next(int(part) for part in path.split(".") if part.isdecimal())] = module
        return config, found

    return attention_modules


def assert_same(model, config, modules):
    ours = {index: kind for kind in model.kinds for index in kind.layers}
    assert sorted(ours) == sorted(modules)
    for index, module in modules.items():
        kind = ours[index]
        assert kind.scale == pytest.approx(module.scaling)
        assert kind.sinks == (getattr(module, "sinks", None) is not None)
        assert kind.softcap == getattr(module, "attn_logit_softcapping", None)
        assert (index in kind.shared_layers) == getattr(module, "is_kv_shared_layer", False)

        layer_type = (getattr(config, "layer_types", None) or {index: "sliding_attention"})[index]
        window = getattr(config, "sliding_window", None) if layer_type == "sliding_attention" else None
        assert kind.window == window
        assert kind.chunk == (config.attention_chunk_size if layer_type == "chunked_attention" else None)
        assert kind.top_k == (config.index_topk if layer_type == "indexed_attention" else None)

        weights = {
            name: tuple(linear.weight.shape)
            for name, linear in module.named_children()
            if hasattr(linear, "in_features")
        }
        shapes = model.matmuls_of(kind)
        if kind.mla:
            assert shapes["kv_down"] == weights["kv_a_proj_with_mqa"]
            assert shapes["kv_up"] == weights["kv_b_proj"]
            query = next(weights[name] for name in ("q_b_proj", "q_gate_proj", "q_proj") if name in weights)
            assert shapes.get("q_up", shapes.get("q")) == query
        else:
            assert kind.head_dim == getattr(module, "head_dim", getattr(module, "head_size", None))
            inputs = ("q_proj", "k_proj", "v_proj", "gate_proj", "qkv_proj", "query_key_value", "c_attn")
            if (
                parts := [weights[name] for name in inputs if name in weights]
            ) and index not in kind.shared_layers:
                assert shapes["qkv"] == (sum(outputs for outputs, _ in parts), parts[0][1])
        if "o_proj" in weights:
            assert shapes["o"] == weights["o_proj"]


@pytest.mark.parametrize(
    ("family", "changes"), CASES, ids=[f"{name}-{'-'.join(keys)}" for name, keys in CASES]
)
def test_reading_matches_transformers(build, family, changes):
    """Both from the few keys, with the rest implied, and from the file that transformers would save."""
    keys = SIZES | changes
    config, modules = build(family, keys)
    assert_same(parse_config(json.dumps({"model_type": family, **keys}).encode()), config, modules)
    assert_same(parse_config(config.to_json_string().encode()), config, modules)
