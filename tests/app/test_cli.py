import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilescope as ts
from tilescope.app.cli import main
from tilescope.check.call import AttentionCall
from tilescope.plan.defaults import available_threads
from tilescope.spec.experiment import PROBLEMS, fields_for
from tilescope.spec.models import MODEL_PRESETS

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(arguments, status=0):
        assert main(["run", *shlex.split(arguments), "--json"]) == status
        return json.loads(capsys.readouterr().out)

    return call


@pytest.mark.parametrize(("config", "heads"), [("deepseek_v3", 128), ("llama31_8b", 32)])
def test_real_models_run_in_full_on_the_vector_path(run, reference_data, config, heads):
    found = run(f"--model {reference_data}/configs/{config}.json --batch 4 --kv-len 4096")
    assert found["ok"] and found["max_error"] < 1e-4
    assert found["checked_rows"] == found["rows"] == 4 * heads
    assert (found["isa"], found["threads"]) == (ts.isas()[0], available_threads())
    assert found["measured_us"] > 0 and found["predicted_us"] > 0


def test_a_context_is_written_as_a_length_is(capsys):
    assert main(["model", "llama-3.1-8b", "--context", "128k", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["kv_bytes"] == 131072 * 131072


def test_flags_override_the_model_which_overrides_the_file(run):
    run("--batch 2 --window 5 --heads 4 --save a.toml")
    problem = run("a.toml --model llama-3.1-8b --kv-heads 4")["problem"]
    assert [problem[name] for name in ("batch", "window", "heads", "kv_heads")] == [2, None, 32, 4]


def test_a_model_may_stand_alone(run):
    Path("config.json").write_text(json.dumps(MODEL_PRESETS["gpt2"]))
    problems = [run(given)["problem"] for given in ("--model gpt2", "GPT-2", "config.json", ".")]
    assert problems[0]["heads"] == 12 and problems == problems[:1] * 4


def test_model_lists_the_presets_and_what_layer_may_name(capsys):
    assert main(["model"]) == 0
    assert capsys.readouterr().out.split() == list(MODEL_PRESETS)
    assert main(["model", "deepseek-v3"]) == 0
    text = capsys.readouterr().out
    assert re.search(r"^expert_down +7168 +2048$", text, re.M) and "8 of 256 for each token" in text


def test_a_saved_file_and_a_link_repeat_the_run(run):
    first = run("--q-len 3 --kv-len '[9, 30]' --tree -1,0,0 --clamp -1,2 --sinks --tile-kv 4 --save a.toml")
    link = ts.to_link(ts.load_experiment("a.toml"))
    for again in (run("a.toml"), run(f"'http://localhost:2718/?{link}'")):
        assert all(again[key] == first[key] for key in ("problem", "schedule", "max_error"))
    assert first["problem"]["tree"] == [-1, 0, 0] and first["problem"]["batch"] == 2


def test_a_models_matmul_and_the_users_tensors(run):
    problem = run("--model gpt-oss-20b --layer router --m 3 --dtype w4a16 --group 32")["problem"]
    assert (problem["op"], problem["m"], problem["n"], problem["k"]) == ("matmul", 3, 32, 2880)
    np.savez("dump.npz", q=np.ones((1, 6, 8)), k=np.ones((5, 3, 8)), v=np.ones((5, 3, 8)))
    assert run("--tensors dump.npz --save dump.toml")["problem"]["kv_heads"] == 3
    assert run("dump.toml --dtype fp8")["ok"]


def test_the_trace_has_simulated_and_measured_slices(run):
    run("--batch 3 --machine ascend910b --trace trace.json")
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    names = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    assert all(name.endswith(("simulated", "measured")) for name in names.values())
    for label in ("simulated", "measured"):
        slices = [event for event in events if event["ph"] == "X" and label in names[event["pid"]]]
        assert slices and all(event["dur"] >= 0 for event in slices)
    assert {event["args"]["sequence"] for event in slices} == {0, 1, 2}


def test_a_wrong_kernel_exits_with_one(run, monkeypatch):
    right = AttentionCall.run
    monkeypatch.setattr(AttentionCall, "run", lambda *given: [part * np.nan for part in right(*given)])
    found = run("", status=1)
    assert found["ok"] is False and found["max_error"] is None


def test_text_labels_each_time(capsys):
    assert main(["run", "--machine", "h100", "--no-causal"]) == 0
    text = capsys.readouterr().out
    assert re.search(r"^Measured .* on this CPU", text, re.M) and re.search(
        r"^Simulated .* on h100", text, re.M
    )
    assert "Correct within" in text and "causal=false" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("runn", "run"),
        ("run --kv-lens 3", "--kv-len"),
        ("run --batch", "--batch"),
        ("run --batch x", "'x' is not a whole number"),
        ("run --batch -1", "batch is -1"),
        ("run --tile-kv 0", "tile_kv is 0"),
        ("run --dtype int5", "dtype is 'int5'"),
        ("run --heads 7", "multiple of kv_heads"),
        ("run --tile-m 4", "tile_m applies when op is 'matmul'"),
        ("run --machine h1000", "did you mean 'h100'"),
        ("run --machine h100 --kv-len 9000 --tile-kv 8192", "nearest tile that fits"),
        ("run --model llama-3.1-8b --layer donw", "did you mean 'down'"),
        ("run --layer full", "give a model"),
        ("run llama3", "did you mean 'llama-3.1-8b'"),
        ("run config.json", "config.json: no such file"),
        ("run gpt2 --model mpt-7b", "give one"),
        ("run gpt2 --m 4", "layer must name a matmul"),
        ("run --seq-len 4k", "Did you mean --kv-len"),
        ("run --BLOCK_M=64", "Did you mean --tile-m"),
        ("run --order row", "'rows' or 'columns'"),
        ("model gpt2 --context 1.5", "not a whole number"),
        ("frob", "'frob' is not a command"),
        ("run missing.toml", "cannot read missing.toml"),
        ("run --tensors missing.npz", "cannot read missing.npz"),
        ("run --save no/such/folder.toml", "cannot write"),
        ("model gpt2 --context 128.000", "thousands separators"),
        ("run --trace .", "it is a folder"),
        ("run ?v=1&bach=2", "link: unknown key 'bach'"),
    ],
)
def test_bad_input_is_one_message_and_status_two(capsys, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert main(arguments.split()) == 2
    output = capsys.readouterr()
    assert output.out == "" and output.err.count("\n") == 1 and message in output.err


@pytest.mark.parametrize(
    ("arguments", "unneeded"),
    [
        ("model gpt2", "numpy rich"),
        ("run --help", "tilescope.run.request tilescope.sim"),
        ("predict --help", "numpy pydantic"),
        ("calibrate --help", "numpy pydantic"),
        ("run --machine h100", "scipy polars rich marimo plotly tilescope.tune tilescope.serving"),
    ],
)
def test_a_command_imports_only_what_it_needs(arguments, unneeded):
    script = (
        f"import sys; from tilescope.app.cli import main; assert main({arguments.split()}) == 0;"
        f"sys.exit(', '.join(sys.modules.keys() & {unneeded.split()}) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_help_lists_every_field(capsys):
    assert main(["run", "--help"]) == 0
    listed = set(re.findall(r"--([\w-]+)", capsys.readouterr().out))
    assert {name.replace("_", "-") for op in PROBLEMS for name in fields_for(op)} <= listed


@pytest.mark.parametrize(
    ("command", "words"),
    [("run", "Devices: Tokens in the batch [default 128]"), ("replay", "0 reuses none [seconds]")],
)
def test_help_gives_units_and_each_operations_default(capsys, monkeypatch, command, words):
    monkeypatch.setenv("COLUMNS", "200")
    assert main([command, "--help"]) == 0
    assert words in capsys.readouterr().out


def test_the_file_and_the_link_in_the_docs_are_one_experiment(tmp_path):
    text = (DOCS / "formats.md").read_text()
    (tmp_path / "docs.toml").write_text(re.search(r"```toml\n(.*?)```", text, re.S)[1])
    assert ts.to_link(ts.load_experiment(tmp_path / "docs.toml")) == re.search(r"`(v=1.*?)`", text)[1]
