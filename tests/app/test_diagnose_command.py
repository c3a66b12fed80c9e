import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import tilescope as ts
from other_kernels import flash
from tilescope.app.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:other_kernels")
SMALL = ["--heads", "2", "--kv-heads", "1", "--head-dim", "32"]


def diagnose(capsys, *arguments):
    status = main(["diagnose", *map(str, arguments), "--json"])
    printed = capsys.readouterr()
    return status, json.loads(printed.out) if printed.out else printed.err


def failure(bug, **options):
    """An fp8 call with 8 query heads, 2 KV heads and pages of 4, and its output."""
    rng = np.random.default_rng(5)
    k, v = (rng.normal(size=(2, 40, 4, 2, 32)) * 30).astype(ml_dtypes.float8_e4m3fn)
    table = rng.permutation(40)[:36].reshape(2, 18)
    q, kv_lens, q_lens = rng.normal(size=(7, 8, 32)).astype(np.float16), np.array([70, 41]), np.array([1, 6])
    out = flash(bug, dtype="f16", **options)(
        q, k, v, table, kv_lens, q_lens, 32**-0.5, window=20, k_scale=0.03, v_scale=0.07
    )
    return (
        k,
        v,
        table,
        {"query": q, "output": out.astype(np.float16), "k_scale": np.array(0.03), "v_scale": np.array(0.07)},
    )


def vllm(k, v, table):
    lengths = {
        "seq_lens": np.array([70, 41]),
        "query_start_loc": np.array([0, 1, 7]),
        "sliding_window": np.array(20),
    }
    return lengths | {"block_tables": table, "kv_cache": np.stack([k, v]).view(np.uint8)}


def older_vllm(k, v, table):
    arrays = vllm(k, v, table)
    del arrays["kv_cache"]
    keys = k.reshape(40, 4, 2, 2, 16).transpose(0, 2, 3, 1, 4)
    return arrays | {"key_cache": keys.copy(), "value_cache": v.transpose(0, 2, 3, 1).copy()}


def flashinfer(k, v, table):
    return {
        "paged_kv_cache": np.stack([k, v], axis=1), "qo_indptr": np.array([0, 1, 7]),
        "window_left": np.array(19),
        "paged_kv_indptr": np.array([0, 18, 29]), "paged_kv_indices": np.append(table[0], table[1, :11]),
        "paged_kv_last_page_len": np.array([2, 1]),
    }  # fmt: skip


def flashinfer_hnd(k, v, table):
    return flashinfer(k, v, table) | {"paged_kv_cache": np.stack([k, v], axis=1).swapaxes(2, 3).copy()}


@pytest.mark.parametrize(
    ("suffix", "bug", "fault"), [("npz", "", None), ("safetensors", "wide", "window-too-wide")]
)
def test_probes_go_out_and_outputs_come_back(tmp_path, capsys, suffix, bug, fault):
    probes, outputs = tmp_path / f"probes.{suffix}", tmp_path / "outputs.npz"
    assert diagnose(capsys, "-o", probes, *SMALL, "--window", 50, "--dtype", "bf16")[0] == 0
    kernel = flash(bug, block_n=128, dtype="bf16")
    np.savez(outputs, **{f"{name}.out": kernel(**given) for name, given in ts.read_probes(probes).items()})
    status, found = diagnose(capsys, outputs, probes)
    assert (status, found["fault"], found["precision"]) == (int(bool(bug)), fault, "bf16")
    assert "softcap" in found["notes"][0]

    main(["diagnose", str(probes), str(outputs)])
    assert ("The window is one too wide" if bug else "Correct within") in capsys.readouterr().out
    assert "output is missing" in diagnose(capsys, probes)[1]
    assert "give the probes' file too" in diagnose(capsys, outputs)[1]


def test_outputs_named_as_keywords_or_with_a_slip(tmp_path, capsys):
    probes, outputs = tmp_path / "probes.npz", tmp_path / "outputs.npz"
    ts.write_probes(probes, heads=2, kv_heads=1, head_dim=32, window=50)
    out = flash("wide", dtype="f16")(**ts.read_probes(probes)["decode"])
    np.savez(outputs, decode_out=out)
    assert diagnose(capsys, probes, outputs)[1]["fault"] == "window-too-wide"
    np.savez(outputs, **{"decod.out": out})
    assert "did you mean 'decode'" in diagnose(capsys, probes, outputs)[1]


def test_a_model_that_cannot_be_probed_gets_its_shape_listed(tmp_path, capsys):
    status, message = diagnose(capsys, "--model", "mpt-7b", "-o", tmp_path / "probes.npz")
    assert status == 2 and "alibi" in message and "kv_heads 32, head_dim 128, heads 32" in message


@pytest.mark.parametrize("layout", [vllm, older_vllm, flashinfer, flashinfer_hnd])
@pytest.mark.parametrize(("bug", "status"), [("", "correct"), ("wide", "known"), ("heads-modulo", "unknown")])
def test_a_dumped_failure(tmp_path, capsys, layout, bug, status):
    *pages, arrays = failure(bug)
    arrays |= layout(*pages)
    np.savez(tmp_path / "dump.npz", **arrays)
    save_file(arrays, tmp_path / "dump.safetensors")
    for path in tmp_path.iterdir():
        found = diagnose(capsys, path, "--tile-kv", 32)[1]
        assert (found["status"], found["fault"]) == (status, "window-too-wide" if bug == "wide" else None)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"block_tables": None}, "block_table is missing"),
        ({"block_tables": np.full((2, 18), 99)}, "block_table"),
        ({"seq_lens": np.array([700, 41])}, "block_table"),
        ({"seq_lens": np.array([7.0, 4.0])}, "integers"),
        ({"query_start_loc": np.array([0, 1, 5])}, "q"),
        ({"output": np.zeros((7, 32, 8))}, "out has shape"),
        ({"k_scale": np.ones(5)}, "k_scale"),
        ({"query": np.full((7, 8, 32), np.nan)}, "no right answer"),
        ({"sliding_window": np.array([19, 0])}, "one number"),
        ({"sliding_window": np.array(np.nan)}, "window is NaN"),
        ({"sliding_window": None, "sliding_windw": np.array(20)}, "did you mean 'sliding_window'"),
        ({"attn_mask": np.zeros((7, 70))}, "give it as an additive bias"),
        ({"version": np.array(2)}, "a newer Tilescope"),
    ],
)
def test_a_bad_dump_is_refused(tmp_path, capsys, changes, words):
    *pages, arrays = failure("")
    arrays |= vllm(*pages) | changes
    np.savez(tmp_path / "dump.npz", **{name: array for name, array in arrays.items() if array is not None})
    status, message = diagnose(capsys, tmp_path / "dump.npz")
    assert status == 2 and words in message


@pytest.mark.parametrize("respell", [str.upper, lambda name: name.replace("_", "-"), "layer0.{}".format])
def test_names_and_flags_as_people_spell_them(tmp_path, capsys, respell):
    *pages, arrays = failure("wide")
    np.savez(tmp_path / "dump.npz", **{respell(name): each for name, each in (arrays | vllm(*pages)).items()})
    for flags in ([], ["--order", "VLLM", "--precision", "torch.bfloat16"]):
        assert diagnose(capsys, tmp_path / "dump.npz", *flags)[1]["fault"] == "window-too-wide"


def test_the_default_file_is_not_replaced(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [diagnose(capsys, *SMALL)[0] for _ in range(2)] == [0, 2]
    assert "for writing probes" in diagnose(capsys, "probes.npz", *SMALL)[1]
