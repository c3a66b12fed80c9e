"""The Serve page and its two commands, without a browser."""

import json
import shlex
import sys

import pytest

import tilescope as ts
from checkpoints import add_tokenizer, write_checkpoint
from pages import Visit
from tilescope.app import handover
from tilescope.app.cli import main
from tilescope.app.serve import running
from tilescope.app.serve.page import ServePage

TRACE = "arrival_s,input_tokens,output_tokens\n0,40,3\n0.5,900,2\n1,2,4\n"


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "trace.csv").write_text(TRACE)

    def call(line, status=0):
        assert main(shlex.split(line)) == status
        printed = capsys.readouterr()
        return printed.err if status == 2 else json.loads(printed.out) if "--json" in line else printed.out

    return call


@pytest.fixture
def tiny(need_module, tmp_path):
    need_module("tokenizers")
    return add_tokenizer(write_checkpoint(tmp_path / "tiny"))


def serve(link="v=1&requests=30"):
    return Visit(link, page=ServePage)


def in_the_workbench(visit, key):
    opened = Visit(visit.find(key)["address"].removeprefix("/?"))
    assert opened.find("result")["state"] == "correct"
    return opened.experiment


def test_replay_refuses_what_cannot_fit_and_finishes_the_rest(command):
    line = "replay trace.csv --model qwen3-0.6b --machine a100 --pages 4 --max-tokens 32 --max-seqs 2"
    found = command(f"{line} --json")
    counts = [
        found[key] for key in ("requests", "finished", "refused", "prompt_tokens", "reusable_prompt_tokens")
    ]
    assert counts == [3, 2, 1, 942, 0]
    assert found["ttft_ms_mean"] > found["tpot_ms_mean"] > 0
    assert "line 3: it needs 57 pages of 16 tokens, and the pool has 4" in command(line)
    # Generated requests have no line, and are numbered as their lanes are.
    assert "request 0: it needs" in command("replay chat --requests 2 --pages 4")


def test_replay_saves_a_step_and_sweeps(command):
    assert "prefill, full attention" in command("replay trace.csv --step 0 --save step.toml")
    assert ts.load_experiment("step.toml").block_table == ((0, 1, 2),)
    line = "replay trace.csv --sweep --sweep-requests 12 --max-seqs 2 --page-size 32"
    found = command(f"{line} --json")
    assert found["best"]["meets"] and {point["max_seqs"] for point in found["points"]} == {2}
    assert "--page-size 32 --cache-dtype bf16 --max-seqs 2 --replicas 1" in command(line)
    assert (found["model"], found["machine"]) == ("llama-3.1-8b", "h100")
    missed = command(f"{line} --tpot-ms 0.1 --tensor-parallel 2", 1)
    assert "No setting meets the target" in missed and "later ones within 100 us" in missed
    assert "llama-3.1-8b with bf16 weights, simulated on 2 x h100" in missed
    assert "past max_error" in command(f"{line} --cache-dtype int4", 1)
    assert "Every request is refused" in command(f"{line} --max-context 2", 1)
    assert command("replay trace.csv --start 0.2 --duration 0.5 --json")["prompt_tokens"] == 900
    assert [row["requests"] for row in command("replay router --requests 8 --json")["classes"]] == [2] * 4


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("replay missing.csv", "cannot read missing.csv"),
        ("replay trace.csv --pages 0", "pages is 0"),
        ("replay trace.csv --rate 3", "--rate needs a generated workload"),
        ("replay chat --duration 3", "--duration needs a trace file"),
        ("replay trace.csv --start 9", "it lasts 1.0 s"),
        ("replay trace.csv --step 99999 --save no/such/folder.toml", "cannot write"),
        ("replay trace.csv --sweep --replicas 2", "a sweep finds it"),
        ("replay trace.csv --machine h10", "h100"),
        ("replay trace.csv --step 99", "no step 99"),
        ("replay chat --batching static --draft-tokens 2", "needs continuous batching"),
        ("replay chat --draft-model qwen3-0.6b", "needs draft_tokens"),
        ("generate", "give a prompt"),
        ("generate hello --model ./nowhere", "is not a folder"),
        ("generate hello --top-p 2", "top_p"),
    ],
)
def test_bad_input_gets_one_message(command, line, message):
    assert message in command(line, 2)


def test_generate_streams_what_it_reports(command, tiny):
    line = f"generate 'Say hello' 'Say hello twice' --model {tiny} --max-output 9 --page-size 4"
    first, second = command(f"{line} --draft-tokens 2 --json")["answers"]
    assert command(line) == f"{first['text']}\n\n{second['text']}\n".replace("\x7f", "")
    assert (first["prompt_tokens"], second["reused_tokens"]) == (len("Q: Say hello\nA:"), 12)
    assert first["drafted"] > 0 and first["output_tokens"] == 9
    assert command(f"{line} --pages 6 --json", 1)["answers"][1]["state"] == "refused"
    assert (
        command(f"generate Hi --model {tiny} --request-class quick_reply --json")["answers"][0][
            "output_tokens"
        ]
        == 32
    )
    assert "keys per channel" in command(f"generate 'Some text' --model {tiny} --quality")
    command(f"generate 'Some text' --model {tiny} --save-qkv qkv.safetensors --layer 1")
    assert command("run --tensors qkv.safetensors --json")["ok"]


def test_without_the_extra_the_way_to_get_it_is_given(command, tiny, monkeypatch):
    for name in ("tokenizers", "huggingface_hub"):
        monkeypatch.setitem(sys.modules, name, None)
    for line in ("generate hello", f"generate hello --model {tiny}"):
        assert "uv sync --extra model" in command(line, 2)
    monkeypatch.setattr(running, "find_spec", lambda name: None)
    visit = serve()
    assert visit.find("finished")["value"] == "30"
    visit.use("driver", "model")
    assert "uv sync --extra model" in visit.words("why")


@pytest.mark.parametrize(
    "link", ["", "&workload=router&repeats=0.3&result_ttl=9", "&batching=static&replicas=2", "&pages=1"]
)
def test_every_view_draws(link):
    visit = serve(f"v=1&requests=30{link}")
    for view in visit.views():
        visit.use("view", view)
        assert not visit.find("failure") and not visit.find("message")
        assert not [block for block in visit.blocks() if block["type"] == "placeholder"]
    assert serve(visit.find("copy_link")["query"]).find("ttft_ms") == visit.find("ttft_ms")


@pytest.mark.parametrize("longest_link", [4000, 10])
def test_a_clicked_step_opens_in_the_workbench_with_its_block_table(monkeypatch, longest_link):
    monkeypatch.setattr(handover, "_LONGEST_LINK", longest_link)
    visit = serve("v=1&requests=6&model=qwen3-0.6b&prefix_tokens=32&prefixes=1&prompt_tokens=20")
    visit.use("lanes", [3.5, 0])
    rows, experiment = visit.find("sequences")["rows"], in_the_workbench(visit, "open_step")
    assert rows[-1][:2] == ["3", "prefill"]
    assert experiment.problem.kv_lens.tolist() == [int(row[3]) for row in rows]
    assert [row[:2] for row in experiment.block_table] == [(0, 1)] * len(rows)
    assert "expired" in Visit("held=0").words("message")


def test_a_visitor_s_trace_is_replayed_swept_and_judged():
    visit = serve()
    visit.upload("workload_file", "mine.csv", (TRACE + "2,x,1\n").encode())
    assert "mine.csv, line 5" in visit.words("why")
    visit.upload("workload_file", "mine.csv", TRACE.encode())
    assert visit.find("finished")["value"] == "3"
    visit.use("page_size", "-4")
    assert "page_size" in visit.words("message")
    visit.use("start", "0.2")
    assert visit.find("finished")["value"] == "2"
    visit.use("view", "sweep")
    visit.use("sweep_requests", "8")
    visit.use("pages", "500")
    visit.use("sweep")
    rows = visit.find("sweep_points")["rows"]
    visit.use("sweep_points", len(rows) - 1)
    assert [visit.find(key)["value"] for key in ("cache_dtype", "page_size", "max_seqs")] == rows[-1][:3]
    assert int(visit.find("pages")["value"]) != 500
    visit.use("adopt")
    assert visit.find("cache_dtype")["value"] == "bf16" != rows[-1][0]
    assert visit.find("sweep_points")["rows"] == rows


def test_a_real_model_on_the_page(tiny, monkeypatch, tmp_path):
    monkeypatch.setenv("TILESCOPE_CHECKPOINT", str(tiny))
    visit = serve()
    visit.use("driver", "model")
    visit.use("max_output", "7")
    visit.use("go")
    assert [len(row[3]["text"]) for row in visit.find("answers")["rows"]] == [7] * 3
    visit.use("go")
    assert visit.find("reused")["value"] != "0"
    visit.use("view", "formats")
    visit.use("own_text", "A short text to score")
    visit.use("go")
    assert visit.find("cache_quality")["rows"][0][3] == "0"
    visit.use("view", "layer")
    visit.use("go")
    visit.use("layer", "1")
    assert in_the_workbench(visit, "open_layer").problem.kv_len == len("A short text to score")

    visit.use("checkpoint", str(tmp_path))  # a visitor's text is never a path
    visit.use("go")
    assert "owner/model" in visit.words("why")
