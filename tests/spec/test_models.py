"""The config reader, against reference answers and against the forms in which makers publish configs."""

import json
import math

import pytest

from tilescope.spec.models import MODEL_PRESETS, load_model, parse_config
from tilescope.spec.problem import Matmul

BASE = {"num_hidden_layers": 6, "hidden_size": 1536, "num_attention_heads": 12}


def read(**keys):
    return parse_config(json.dumps(keys).encode())


def shapes(model):
    return {kind.name: (kind.layers, kind.heads, kind.kv_heads, kind.head_dim) for kind in model.kinds}


def test_reference_configs(reference_data):
    folder = reference_data / "configs"
    answers = json.loads((folder / "EXPECTED.json").read_text())["models"]
    assert set(answers) == {path.name for path in folder.glob("*.json")} - {"EXPECTED.json"}
    for name, expected in answers.items():
        model = load_model(folder / name)
        kind, mla = model.kind(), model.mla
        full = [other for other in model.kinds if not other.window]
        found = {
            "layers": model.layers,
            "attention_kind": kind.sharing + "+linear" * bool(model.recurrent_layers),
            "q_heads": kind.heads,
            "kv_heads": kind.kv_heads,
            "qk_head_dim": mla.nope_dim + mla.rope_dim if mla else kind.head_dim,
            "v_head_dim": mla.v_dim if mla else kind.v_dim,
            "window": model.window,
            "full_layers": sum(len(other.layers) for other in full),
            "full_layer_indices": [index for other in full for index in other.layers],
            "sliding_layers": sum(len(other.layers) for other in model.kinds if other.window),
            "linear_layers": len(model.recurrent_layers),
            "kv_bytes_per_token_per_layer": kind.attention().bytes_per_token,
            "kv_bytes_per_token": model.kv_bytes_per_token,
            "kv_bytes_per_token_beyond_window": model.kv_bytes(10001) - model.kv_bytes(10000),
            "kv_bytes_at_8192_tokens": model.kv_bytes(8192),
            "recurrent_state_values_per_sequence": len(model.recurrent_layers) * (model.recurrent_state or 0),
            "softcap": kind.attention().softcap,
            "softmax_scale": pytest.approx(kind.attention().softmax_scale),
            "sinks": kind.attention().sinks,
            "alibi": bool(kind.attention().alibi),
        }
        if mla:
            expanded = model.layers * kind.heads * (mla.nope_dim + mla.rope_dim + mla.v_dim) * 2
            found |= {
                "kv_lora_rank": mla.kv_lora_rank,
                "rope_head_dim": mla.rope_dim,
                "q_lora_rank": mla.q_lora_rank,
                "absorbed_qk_dim": kind.attention().head_dim,
                "absorbed_v_dim": kind.attention().value_dim,
                "kv_bytes_per_token_if_expanded": expanded,
            }
        del expected["traps"]
        assert {key: found[key] for key in expected} == expected, name


def test_newer_reference_configs(reference_data):
    folder = reference_data / "configs" / "current"
    sparse = load_model(folder / "deepseek_v32.json")
    assert (sparse.kind().attention().top_k, sparse.kind().index_dim) == (2048, 128)
    assert sparse.kv_bytes_per_token == 61 * (576 + 128) * 2

    gemma = load_model(folder / "gemma4_26b.json")
    found = [(len(kind.layers), kind.window, kind.kv_heads, kind.head_dim) for kind in gemma.kinds]
    assert found == [(25, 1024, 8, 256), (5, None, 2, 512)]

    llama = load_model(folder / "llama4_scout.json")
    assert (llama.kind("chunked").attention().chunk, llama.window) == (8192, None)
    assert llama.kind("full").layers == tuple(range(3, 48, 4))
    assert llama.kind("full").rope is None

    nemotron = load_model(folder / "nemotron3_nano.json")
    assert (nemotron.kind().layers, nemotron.kv_bytes_per_token) == ((5, 12, 19, 26, 33, 42), 6144)


@pytest.mark.parametrize(
    ("preset", "file"),
    [
        ("deepseek-v3", "deepseek_v3"),
        ("deepseek-v3.2", "current/deepseek_v32"),
        ("deepseek-v2-lite", "deepseek_v2_lite"),
        ("llama-3.1-8b", "llama31_8b"),
        ("llama-4-scout", "current/llama4_scout"),
        ("qwen3-0.6b", "qwen3_0p6b"),
        ("qwen3-next-80b", "qwen3_next_80b"),
        ("gemma-2-9b", "gemma2_9b"),
        ("gemma-3-27b", "gemma3_27b"),
        ("gemma-4-26b", "current/gemma4_26b"),
        ("gpt-oss-20b", "gpt_oss_20b"),
        ("mistral-7b", "mistral_7b"),
        ("mpt-7b", "mpt_7b"),
    ],
)
def test_preset_equals_the_published_config(reference_data, preset, file):
    published = load_model(reference_data / "configs" / f"{file}.json")
    assert load_model(preset).model_dump() == published.replace(name=preset).model_dump()


@pytest.mark.parametrize("preset", MODEL_PRESETS)
def test_preset_makes_problems(preset):
    model = load_model(preset)
    for kind in model.kinds:
        problem = kind.attention(batch=3, kv_len=77)
        assert (problem.batch, problem.window, problem.softmax_scale) == (3, kind.window, kind.scale)
    assert all(Matmul(n=n, k=k).n == n for n, k in model.matmuls.values())


def test_explicit_head_dim_beats_hidden_over_heads():
    model = read(
        num_hidden_layers=36, hidden_size=2560, num_attention_heads=32, num_key_value_heads=8, head_dim=128
    )
    assert model.kv_bytes_per_token == 147456


def test_mla_caches_one_latent_and_scales_by_the_expanded_width():
    model = load_model("deepseek-v3")
    problem = model.kind().attention()
    assert model.kv_bytes_per_token == 70272
    assert (problem.heads, problem.kv_heads, problem.head_dim, problem.latent_dim) == (128, 1, 576, 512)
    assert problem.scale == pytest.approx((1 + 0.1 * math.log(40)) ** 2 / math.sqrt(192))


@pytest.mark.parametrize(("switch", "window"), [(False, None), (True, 4)])
def test_use_sliding_window_switches_the_window(switch, window):
    assert read(**BASE, sliding_window=4, use_sliding_window=switch).kind().attention().window == window


def test_sizes_around_attention():
    model = load_model("deepseek-v3")
    assert model.matmuls == {
        "q_down": (1536, 7168),
        "q_up": (24576, 1536),
        "kv_down": (576, 7168),
        "kv_up": (32768, 512),
        "o": (7168, 16384),
        "gate_up": (36864, 7168),
        "down": (7168, 18432),
        "router": (256, 7168),
        "expert_gate_up": (4096, 7168),
        "expert_down": (7168, 2048),
        "shared_gate_up": (4096, 7168),
        "shared_down": (7168, 2048),
        "lm_head": (129280, 7168),
    }
    assert model.experts.layers == tuple(range(3, 61))
    assert (model.rope.dim, model.rope.scaling, model.rope.factor) == (64, "yarn", 40)
    assert "down" not in load_model("gpt-oss-20b").matmuls
    assert load_model("gpt2").matmuls["up"] == (3072, 768)
    assert [(kind.rope.theta, kind.rope.factor) for kind in load_model("gemma-3-27b").kinds] == [
        (1e4, 1),
        (1e6, 8),
    ]
    assert load_model("qwen3-next-80b").rope.dim == 64


def test_cache_stops_growing_at_the_window_and_the_chunk():
    assert load_model("mistral-7b").kv_bytes(100) == 100 * 131072
    assert load_model("mistral-7b").kv_bytes(9000) == 4096 * 131072
    assert load_model("llama-4-scout").kv_bytes(20000) == (36 * 8192 + 12 * 20000) * 4096


def test_shared_layers_keep_no_cache():
    model = read(**BASE, model_type="gemma3n_text", num_kv_shared_layers=1)
    assert model.kind("sliding").shared_layers == (5,)
    assert model.kv_bytes_per_token == 5 * 2 * 512 * 2


def test_nested_config_takes_its_familys_sizes():
    text = {"model_type": "gemma3_text", "num_hidden_layers": 34, "hidden_size": 2560, "sliding_window": 1024}
    assert shapes(read(model_type="gemma3", text_config=text))["full"] == ((5, 11, 17, 23, 29), 8, 4, 256)
    assert read(model_type="llava", text_config={"vocab_size": 32064}).kv_bytes_per_token == 524288


EVERY = tuple(range(6))
MLA = {"kv_lora_rank": 96, "qk_nope_head_dim": 48, "qk_rope_head_dim": 16}
MAKERS_FORMS = {
    "chatglm": (
        {"multi_query_attention": True, "multi_query_group_num": 2, "kv_channels": 96},
        (EVERY, 12, 2, 96),
    ),
    "RefinedWeb": ({"n_head_kv": 4, "parallel_attn": True}, (EVERY, 12, 4, 128)),
    "falcon": ({"multi_query": False, "alibi": True}, (EVERY, 12, 12, 128)),
    "dbrx": ({"attn_config": {"kv_n_heads": 3, "clip_qkv": 8}}, (EVERY, 12, 3, 128)),
    "mpt": (
        {"attn_config": {"attn_type": "multiquery_attention", "sliding_window_size": -1}},
        (EVERY, 12, 1, 128),
    ),
    "bloom": ({"masked_softmax_fusion": True, "offset_alibi": 100}, (EVERY, 12, 12, 128)),
    "phi3": (
        {"sliding_window": 8192, "max_position_embeddings": 4096, "full_attn_mod": 1},
        (EVERY, 12, 12, 128),
    ),
    "hunyuan_v1_dense": ({"use_mla": False, "cla_share_factor": 2, **MLA}, (EVERY, 12, 12, 128)),
    "mllama": ({"cross_attention_layers": [1, 4], "num_key_value_heads": 4}, ((0, 2, 3, 5), 12, 4, 128)),
    "minimax_m1": (
        {"attn_type_list": [0, 0, 1] * 2, "num_key_value_heads": 4, "layernorm_linear_attention_alpha": 3.5},
        ((2, 5), 12, 4, 128),
    ),
    "kimi_linear": ({"linear_attn_config": {"full_attn_layers": [4, 6]}, **MLA}, ((3, 5), 12, 1, 112)),
    "step3_text": ({"num_attention_groups": 1, "head_dim": 256, "share_q_dim": 512}, (EVERY, 12, 1, 256)),
}


@pytest.mark.parametrize("family", MAKERS_FORMS)
def test_makers_own_keys(family):
    keys, expected = MAKERS_FORMS[family]
    assert shapes(read(**BASE, model_type=family, **keys)) == {"full": expected}


def test_searched_blocks():
    def block(group):
        attention = {"n_heads_in_group": group, "no_op": group is None, "window_length": None}
        return {"attention": attention, "ffn": {"ffn_mult": 2.625}}

    model = read(**BASE, model_type="nemotron-nas", block_configs=list(map(block, [4, None, 4, 6, None, 4])))
    assert shapes(model) == {"full": ((0, 2, 5), 12, 3, 128), "full-2": ((3,), 12, 2, 128)}
    assert (model.layers, model.intermediate_size) == (6, 2816)


def test_sliding_layers_with_their_own_heads():
    mimo = read(
        **BASE,
        model_type="mimo_v2_flash",
        hybrid_layer_pattern=[0, 1, 1, 1, 1, 0],
        sliding_window=128,
        attention_chunk_size=128,
        num_key_value_heads=2,
        swa_num_key_value_heads=6,
    )
    assert shapes(mimo) == {"sliding": ((1, 2, 3, 4), 12, 6, 192), "full": ((0, 5), 12, 2, 192)}
    assert [(kind.sinks, kind.attention().v_dim) for kind in mimo.kinds] == [(True, 128), (False, 128)]

    step = read(
        **BASE,
        model_type="step3p5",
        num_attention_groups=4,
        num_nextn_predict_layers=2,
        layer_types=["full_attention", "sliding_attention"] * 4,
        sliding_window=512,
        rope_theta=[5e6, 1e4] * 4,
        attention_other_setting={"attention_type": "sliding_attention", "num_attention_heads": 20},
    )
    assert shapes(step) == {"full": ((0, 2, 4), 12, 4, 128), "sliding": ((1, 3, 5), 20, 4, 128)}
    assert [kind.rope.theta for kind in step.kinds] == [5e6, 1e4]


def test_changes_to_the_score():
    neo = read(**BASE, model_type="gpt_neo", attention_types=[[["global", "local"], 3]], window_size=200)
    assert [(kind.layers[0], kind.window, kind.scale) for kind in neo.kinds] == [(0, None, 1), (1, 200, 1)]
    assert (
        read(**BASE, model_type="qwen", use_logn_attn=True, seq_length=2048).kind().attention().logn == 2048
    )
    assert read(**BASE, model_type="bloom").kind().attention().alibi == "linear"
    assert read(**BASE, architectures=["Gemma2ForCausalLM"]).kind().attention().softcap == 50


def test_layers_that_reuse_an_indexer_cache_no_index_keys():
    model = read(**BASE, **MLA, model_type="glm_moe_dsa", index_topk_freq=3)
    assert [(kind.layers, kind.index_dim) for kind in model.kinds] == [((0, 1, 4), 128), ((2, 3, 5), 0)]


def test_blocks_of_two_attentions():
    assert read(model_type="longcat_flash", num_layers=3, hidden_size=64, num_attention_heads=4).layers == 6
