"""The layer and the RoPE tables against Hugging Face transformers, with the same random weights."""

import numpy as np
import pytest

import tilescope as ts
from tilescope.spec.models import parse_config

YARN = {
    "rope_type": "yarn", "rope_theta": 10000.0, "factor": 40.0, "original_max_position_embeddings": 16,
    "mscale": 0.9, "mscale_all_dim": 1.0, "beta_fast": 4.0, "beta_slow": 0.25,
}  # fmt: skip
SHAPES = {
    "hidden_size": 72, "num_attention_heads": 6, "num_key_value_heads": 6, "q_lora_rank": 40,
    "kv_lora_rank": 48, "qk_nope_head_dim": 20, "qk_rope_head_dim": 12, "v_head_dim": 28,
    "num_hidden_layers": 1, "max_position_embeddings": 640,
}  # fmt: skip
PROMPTS, STEPS = (13, 2, 7), (1, 1, 2, 1, 3)  # on pages of 4, every sequence crosses several


@pytest.fixture(scope="module")
def torch(need_module):
    return need_module("torch")


@pytest.fixture(scope="module")
def deepseek(need_module):
    return need_module("transformers.models.deepseek_v3.modeling_deepseek_v3")


def worst_error(torch, deepseek, changes, extra_weights=(), **fields):
    """Over a ragged prefill and several decode steps, as a share of the largest output."""
    torch.manual_seed(0)
    config = deepseek.DeepseekV3Config(**SHAPES | changes, attn_implementation="eager")
    module, rotary = (
        deepseek.DeepseekV3Attention(config, 0).eval(),
        deepseek.DeepseekV3RotaryEmbedding(config),
    )
    for weight in module.parameters():
        weight.data.normal_(*(1, 0.3) if weight.ndim == 1 else (0, weight.shape[1] ** -0.5))
    model = parse_config(config.to_json_string().encode())
    layer = ts.MlaRunner.from_model(model, module.state_dict() | dict(extra_weights), page_size=4, **fields)

    cache, table = layer.new_cache(20), np.random.default_rng(0).permutation(20)[:18].reshape(3, 6)
    cache.fill_nan()
    theirs, kv_lens, errors = [deepseek.DynamicCache(config=config) for _ in PROMPTS], np.zeros(3, int), []
    for q_lens in [np.array(PROMPTS), *(np.full(3, tokens) for tokens in STEPS)]:
        xs, wanted = [torch.randn(1, tokens, 72) for tokens in q_lens], []
        for x, past, seen in zip(xs, theirs, kv_lens, strict=True):
            positions = torch.arange(seen, seen + x.shape[1])
            mask = torch.where(torch.arange(seen + x.shape[1]) <= positions[:, None], 0, -torch.inf)
            wanted.append(module(x, rotary(x, positions[None]), mask[None, None], past)[0][0])
        kv_lens = kv_lens + q_lens
        got, wanted = (
            layer(torch.cat(xs, dim=1)[0], cache, table, kv_lens, q_lens),
            torch.cat(wanted).detach().numpy(),
        )
        errors.append(np.abs(got - wanted).max() / np.abs(wanted).max())
    return np.max(errors)


@pytest.mark.parametrize("isa", ts.isas())
@pytest.mark.parametrize("changes", [{}, {"rope_parameters": YARN}, {"q_lora_rank": None}], ids=str)
def test_float32(torch, deepseek, changes, isa):
    with ts.use_isa(isa):
        assert worst_error(torch, deepseek, changes, dtype="f32") < 1e-5


def test_weights_that_are_not_interleaved(torch, deepseek):
    assert worst_error(torch, deepseek, {"rope_interleave": False}, dtype="f32") < 1e-5


@pytest.mark.parametrize(
    ("fields", "bound"),
    [
        ({"dtype": "f16", "layout": "nz", "rope_apart": True, "original_tiles": True}, 4e-3),
        ({"dtype": "bf16"}, 3e-2),
        ({"cache_dtype": "int8", "rope_apart": True, "layout": "nz"}, 3e-2),
        ({"int8_query": True, "int8_output": True, "smoothing": True}, 5e-2),
    ],
    ids=str,
)
def test_narrow_formats(torch, deepseek, fields, bound):
    smoothing = {"smoothing": np.linspace(0.5, 2, 40)} if "smoothing" in fields else {}
    assert worst_error(torch, deepseek, {"rope_parameters": YARN}, smoothing, **fields) < bound


@pytest.mark.parametrize("fault", [{"pairing": "half"}, {"scale": 60**-0.5}, {"scale": 32**-0.5}], ids=str)
def test_faults_20_and_21_would_show(torch, deepseek, fault):
    assert worst_error(torch, deepseek, {"rope_parameters": YARN}, dtype="f32", **fault) > 0.1


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "truncate": False},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        | {"original_max_position_embeddings": 64},
        {"rope_type": "longrope", "factor": 4.0, "original_max_position_embeddings": 64}
        | {"short_factor": [1.0] * 16, "long_factor": np.linspace(1, 9, 16).tolist()},
    ],
    ids=lambda settings: settings["rope_type"],
)
def test_rope_tables(torch, need_module, settings):
    llama = need_module("transformers.models.llama.modeling_llama")
    config = llama.LlamaConfig(
        head_dim=32, max_position_embeddings=256, rope_parameters=settings | {"rope_theta": 5e4}
    )
    positions = torch.arange(0, 700, 9)[None]
    wanted = llama.LlamaRotaryEmbedding(config)(torch.zeros(1), positions)
    parameters = dict(settings)
    if (scaling := parameters.pop("rope_type")) == "dynamic":
        parameters["original_max_position_embeddings"] = 256
    for got, theirs in zip(ts.rope_tables(positions, 32, 5e4, scaling, **parameters), wanted, strict=True):
        np.testing.assert_allclose(got, theirs[..., :16], atol=2e-4)
