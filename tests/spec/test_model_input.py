"""Where models come from, what is refused, and the `tilescope model` command."""

import copy
import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilescope.app.cli import main
from tilescope.spec.errors import InputError
from tilescope.spec.models import MODEL_PRESETS, load_hub_model, load_model, parse_config
from tilescope.spec.models.keys import SPELLINGS
from tilescope.spec.models.sources import MAX_CONFIG_BYTES

LLAMA = MODEL_PRESETS["llama-3.1-8b"]
TEXT = json.dumps(LLAMA, indent=2)


def read(config):
    return parse_config(json.dumps(config).encode())


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Stands in for the Hub, and lists the names that were asked for."""
    asked = []

    def download(repository, file):
        asked.append(repository)
        (tmp_path / file).write_text(TEXT)
        return str(tmp_path / file)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.chdir(tmp_path)
    return asked


@pytest.mark.parametrize(
    "keys",
    [
        {"attention_dilation": 2, "kv_merge_stride": 4},
        {"compress_ratios": [4, 128]},
        {"dual_chunk_attention_config": {"chunk_size": 4096}},
        {"blocksparse_vert_stride": 8},
        {"use_cla": True},
        {"num_sink_tokens": 4},
        {"attention_bias_type": "t5"},
        {"attention_chunk_size": 64},  # which layers?
        {"q_lora_rank": 512},  # with no latent
        {"index_head_dim": 128},  # with no top-k
        {"mamba_d_state": 16},  # which layers?
        {"alibi_bias_max": 16},
        {"add_cross_attention": True},
    ],
)
@pytest.mark.parametrize("place", ["top", "text_config"])
def test_unknown_attention_keys_are_named(keys, place):
    configs = {"top": LLAMA | keys, "text_config": {"text_config": LLAMA | keys}}
    with pytest.raises(InputError, match="not understood") as refusal:
        read(configs[place])
    assert all(key in str(refusal.value) for key in keys)


def test_keys_beside_a_text_config():
    assert read({"text_config": LLAMA, "seconds_per_chunk": 2}) == read(LLAMA)
    with pytest.raises(InputError, match="attention_dilation"):
        read({"text_config": LLAMA, "attention_dilation": 2})


def test_harmless_keys_change_nothing():
    harmless = {
        "attention_probs_dropout_prob": 0.1,
        "mask_token_id": 3,
        "ignore_index": -100,
        "use_qk_norm": True,
        "mlp_window_size": 3,
        "vision_config": {"window_size": 112, "num_attention_heads": 7},
        "quantization_config": {"kv_cache_scheme": {"num_bits": 8}},
        "_attn_implementation": "sdpa",
        "use_mystery_attention": False,
        "global_step": 9000,
    }
    assert read(LLAMA | harmless) == read(LLAMA)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert"}, "is an encoder,"),
        ({"model_type": "new", "architectures": ["NewModel"], "type_vocab_size": 2}, "is an encoder,"),
        ({"use_bidirectional_attention": True}, "is an encoder;"),
        ({"is_encoder_decoder": True}, "encoder-decoder"),
        ({"model_type": "mamba2"}, "no attention layers"),
        ({"layer_types": ["mamba"] * 32}, "no layer has attention"),
        ({"num_attention_heads": None}, "num_attention_heads is missing"),
        ({"num_attention_heads": "32"}, "num_attention_heads is '32'"),
        ({"num_attention_heads": True}, "num_attention_heads is True"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers is 1000000000000"),
        ({"head_dim": 0}, "head_dim is 0"),
        ({"head_dim": 64.5}, "head_dim is 64.5"),
        ({"hidden_size": float("nan")}, "hidden_size is nan"),
        ({"sliding_window": -5}, "sliding_window is -5"),
        ({"num_key_value_heads": 5}, r"num_key_value_heads \(5\) must divide"),
        ({"layer_types": ["full_attention"] * 31}, "31 entries"),
        ({"layer_types": ["folded_attention"] * 32}, "folded_attention"),
        ({"layer_types": ["sliding_attention"] * 32}, "sliding_window is missing"),
        ({"layer_types": ["indexed_attention"] * 32, "indexer_stride": 4}, "indexer_stride"),
        ({"model_type": "zamba2"}, "layer_types is missing"),
    ],
)
def test_bad_configs_name_the_cause(changes, message):
    with pytest.raises(InputError, match=message):
        read(LLAMA | changes)


@pytest.mark.parametrize(
    "data",
    [b"", b"[]", TEXT[:-9].encode(), b"\x89PNG\xff", b"[" * 10**5, b" " * (MAX_CONFIG_BYTES + 1)],
    ids=len,
)
def test_other_files_are_refused(data):
    with pytest.raises(InputError, match=r"^upload.*( config\.json|over 16 MiB)"):
        parse_config(data, "upload")


OTHER_KEYS = """model_type architectures text_config attn_config ffn_config block_configs per_layer_config
block_types attention_types attention_other_setting linear_attn_config hybrid_override_pattern
no_rope_layers indexer_types cross_attention_layers attn_layer_period num_kv_shared_layers kv_lora_rank
position_embedding_type attn_type moe_layer_freq mlp_layer_types index_topk use_sliding_window
query_pre_attn_scalar rotary_dim"""
NAMES = st.sampled_from([*SPELLINGS, *OTHER_KEYS.split(), "attention", "factor", "rope_type", "0"])
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 70) | st.just(10**400) | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=400)
@given(st.sampled_from(list(MODEL_PRESETS)), st.dictionaries(NAMES, JUNK, min_size=1, max_size=2))
def test_a_damaged_config_is_refused_or_usable(preset, damage):
    try:
        model = read(MODEL_PRESETS[preset] | damage)
    except InputError as error:
        assert str(error).startswith("config.json: ")
    else:
        assert all(kind.attention().bytes_per_token > 0 for kind in model.kinds)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_or_its_folder_as_an_editor_saves_it(tmp_path, encoding):
    (tmp_path / "config.json").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    expected = load_model("llama-3.1-8b").replace(name=tmp_path.name)
    assert load_model(tmp_path) == load_model(str(tmp_path / "config.json")) == expected


def test_presets_ignore_case_and_punctuation_and_stay_unchanged():
    before = copy.deepcopy(MODEL_PRESETS)
    assert load_model("Llama3.1_8B") == load_model("llama-3.1-8b")
    assert [load_model(name).name for name in MODEL_PRESETS] == list(before)
    assert before == MODEL_PRESETS


def test_hub_names_are_downloaded(hub):
    assert load_model("owner/model").kv_bytes_per_token == 131072
    assert hub == ["owner/model"]


@pytest.mark.parametrize(
    "name", ["deepsek-v3", "", "a/config.json", "./a", "/a/b", "a/b/c", "~/no", "here/model"]
)
def test_mistyped_names_do_not_reach_the_hub(hub, tmp_path, name):
    (tmp_path / "here").mkdir()
    with pytest.raises(InputError, match=r"did you mean 'deepseek-v3'|empty|no such file"):
        load_model(name)
    assert not hub


def test_the_hub_loader_never_reads_a_path(hub, tmp_path):
    with pytest.raises(InputError, match="not a Hub name"):
        load_hub_model(str(tmp_path))
    assert load_hub_model("owner/model").name == "owner/model" and hub == ["owner/model"]


def test_hub_failures_name_the_fix(monkeypatch):
    from huggingface_hub.errors import LocalEntryNotFoundError

    def offline(repository, file):
        raise LocalEntryNotFoundError("offline")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    with pytest.raises(InputError, match="cannot be reached"):
        load_model("owner/model")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(InputError, match="hub extra"):
        load_model("owner/model")


def test_picking_a_kind():
    model = load_model("gemma-3-27b")
    assert model.kind() is model.kind("sliding") is model.kind(0)
    assert model.kind(1) is model.kind("1") is model.kind("Full")
    for missing in ("global", 2, -1):
        with pytest.raises(InputError, match="no layer kind"):
            model.kind(missing)


def test_command(capsys):
    assert main(["model", "gemma-3-27b", "--context", "4096", "--json"]) == 0
    expected = {
        "layers": 62,
        "q_heads": 32,
        "kv_heads": 16,
        "window": 1024,
        "kv_bytes_per_token": 507904,
        "kv_bytes": (52 * 1024 + 10 * 4096) * 8192,
    }
    assert json.loads(capsys.readouterr().out).items() >= expected.items()

    assert main(["model", "gemma-3-27b"]) == 0
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "sliding 52 32 16 128 128 window 1024 425,984" in rows

    assert main(["model", "gpt2", "--context=-1"]) == 2
    assert "context is -1" in capsys.readouterr().err
