"""The MLA layer as an experiment: stage by stage against float64, and through files, links and flags."""

import json
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilescope as ts
from tilescope.app.cli import main
from tilescope.layers import mla, schedules
from tilescope.layers.from_model import mla_fields
from tilescope.layers.original import PRESETS
from tilescope.layers.step import Source, edges
from tilescope.run import steps as running
from tilescope.run.cases.steps import StepsCase
from tilescope.run.execution import execute
from tilescope.run.layer import step_experiment, steps_of
from tilescope.run.prepared import prepare
from tilescope.run.result import simulate_experiment
from tilescope.run.sample import sample_to_run
from tilescope.run.worker import Worker
from tilescope.spec.experiment_files import from_toml, to_toml
from tilescope.spec.models import parse_config
from tilescope.spec.problem import Pairing

SMALL = ts.Experiment().change(op="mla", kv_len=[70, 2, 9], q_len=2, page_size=8)
INT8 = {"int8_query": True, "smoothing": True, "int8_output": True}


@pytest.fixture(autouse=True)
def quick_timing(monkeypatch):
    monkeypatch.setattr("tilescope.run.timing._MOST", 3)


@st.composite
def layers(draw):
    def pick(*options):
        return draw(st.sampled_from(options))

    q_lens = draw(st.lists(st.integers(0, 3), min_size=1, max_size=3).filter(any))
    cache_dtype, window, int8_query = (
        pick(None, "f32", "fp8", "int8", "int4"),
        pick(None, None, 5),
        pick(False, True),
    )
    fields = {
        "op": "mla", "q_len": q_lens, "kv_len": [q_len + pick(0, 1, 7, 40) for q_len in q_lens],
        "heads": pick(1, 3, 20), "hidden": pick(17, 64), "q_lora_rank": pick(0, 24, 33),
        "kv_lora_rank": pick(19, 32), "nope_dim": pick(5, 16), "rope_dim": pick(0, 4, 20),
        "v_head_dim": pick(7, 16), "dtype": pick("f16", "bf16", "f32"), "pairing": pick(*get_args(Pairing)),
        "int8_query": int8_query, "smoothing": int8_query and pick(False, True),
        "int8_output": pick(False, True),
        "cache": pick("paged", "contiguous", "ring" if window else "paged"), "page_size": pick(1, 4, 16),
        "cache_dtype": cache_dtype, "layout": pick("nd", "nz"), "rope_apart": pick(False, True),
        "scaling": pick("token", "channel") if cache_dtype in ("fp8", "int8", "int4") else "token",
        "offset": cache_dtype == "int8" and pick(False, True), "window": window, "top_k": pick(None, None, 6),
        "original_tiles": pick(False, True), "as_original": not window and pick(False, True),
        "data": pick("gaussian", "outliers"), "seed": draw(st.integers(0, 99)), "tile_kv": pick(None, 3),
    }  # fmt: skip
    for step in draw(st.lists(st.sampled_from(list(ts.MlaLayer.OPERATIONS)), max_size=4)):
        if step != "attention":
            fields |= {f"{step}.tile_m": pick(1, 2, 16), f"{step}.tile_n": pick(1, 3, 32)}
        if ts.MlaLayer.OPERATIONS[step] == "matmul":
            fields |= {f"{step}.tile_k": pick(4, 64), f"{step}.split_k": pick(0, 16)}
    return ts.Experiment().change(**fields)


@settings(max_examples=120)
@given(layers(), st.sampled_from(ts.isas()))
def test_every_option_stage_by_stage(experiment, isa):
    with ts.use_isa(isa):
        done = execute(experiment)
    assert done.verdict.ok, done.verdict.summary
    assert list(done.steps) == list(steps_of(experiment))
    assert all(step.verdict.checked_rows == step.verdict.rows for step in done.steps.values())
    assert ts.from_link(ts.to_link(experiment)) == from_toml(to_toml(experiment)) == experiment


@pytest.mark.parametrize("name", [name for name in ts.MlaLayer.OPERATIONS if name != "k_join"])
def test_a_fault_is_found_in_the_step_that_has_it(name, monkeypatch):
    def record_faulty(replay, step):
        tensors = replay.tensors
        result = replay.results[step.name] = running.run_step(step, tensors)
        if step.name == name == "scatter":
            result.write(tensors["slots"][:1], result.read(tensors["slots"][:1])[0] * 1.01)
        elif step.name == name:
            corner = tensors[name].reshape(-1)[:1]
            corner += np.where(corner > 0, -2, 2).astype(corner.dtype) if corner.dtype.kind == "i" else 0.02
        return lambda: step.name == "scatter" or running.run_step(step, dict(tensors))

    monkeypatch.setattr("tilescope.run.replay.Replay._record", record_faulty)
    done = execute(SMALL.change(**INT8))
    assert not done.verdict.ok and done.verdict.summary.startswith(f"Wrong in {name}:")


def test_wrong_wiring_is_found_though_every_step_is_right(monkeypatch):
    def miswired(layer):
        steps = mla.mla_steps(layer)
        inputs = steps["q_rope"].inputs | {"x": Source("q_up", layer.heads, (0, layer.rope_dim))}
        return steps | {"q_rope": replace(steps["q_rope"], inputs=inputs)}

    monkeypatch.setattr(schedules, "mla_steps", miswired)
    done = execute(SMALL)
    assert all(step.verdict.ok for step in done.steps.values())
    assert not done.verdict.ok and done.verdict.kernel_excess > 10


def test_only_what_a_tile_changes_is_worked_out_again(monkeypatch):
    experiment = SMALL.change(seed=5)
    execute(experiment)
    case = prepare(experiment).case
    monkeypatch.setattr(StepsCase, "_work_out", lambda *_: pytest.fail("a reference was not kept"))
    assert execute(experiment.change(c1="16,16,32,32,32,32", **{"q_norm.tile_m": 1})).verdict.ok
    assert prepare(experiment).case is case
    assert prepare(experiment.change(batch=5, cache_dtype="int8")).case.weights is case.weights


def test_fault_21_the_scale_follows_the_head_and_yarn():
    def output(layer):
        cache = ts.KVCache(1, 2, 1, 576, latent_dim=512)
        k, q = np.zeros((2, 1, 576)), np.zeros((1, 1, 576))
        k[0, 0, 0], q[0, 0, 0] = 1, 16
        cache.write([0, 1], k)
        return ts.paged_attention(q, cache, [[0]], [2], scale=layer.attention.scale)[0, 0, 0]

    preset, model = (
        ts.make_experiment("mla-low-latency"),
        ts.make_experiment(model="deepseek-v3", layer="mla"),
    )
    assert output(preset.problem) == pytest.approx(0.6608, abs=1e-4)
    assert output(preset.change(scale=None).problem) == pytest.approx(0.7604, abs=1e-4)
    assert model.problem.scale == pytest.approx(0.13523, abs=1e-5)
    assert output(model.problem) == pytest.approx(0.8969, abs=1e-4)
    assert ts.make_experiment("mla-low-latency", model="deepseek-v3").problem.scale == model.problem.scale
    original = model.change(as_original=True).problem.attention
    assert (original.scale, original.causal) == (pytest.approx(1 / 24), False)


@pytest.mark.parametrize("name", ["deepseek_v3", "deepseek_v2_lite", "minicpm3_4b", "current/deepseek_v32"])
def test_a_layer_from_a_config(reference_data, name):
    path = reference_data / "configs" / f"{name}.json"
    config, experiment = (
        json.loads(path.read_text()),
        ts.make_experiment(model=str(path), op="mla", machine="a100"),
    )
    steps = steps_of(experiment)
    assert ("q_down" in steps) == bool(config["q_lora_rank"])
    assert steps["kv_down"].problem.n == config["kv_lora_rank"] + config["qk_rope_head_dim"]
    assert steps["attention"].problem.top_k == config.get("index_topk")
    assert simulate_experiment(experiment).predicted_us > 0


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("machine", ["ascend910b", "ascend910c", "h100", "rtx4090", "cpu"])
@pytest.mark.parametrize("path", [{}, INT8 | {"nz_weights": True}], ids=["plain", "int8"])
def test_presets_are_legal(preset, machine, path):
    simulated = simulate_experiment(ts.make_experiment(preset, machine=machine, **path))
    assert ("k_join" in simulated.steps) == machine.startswith("ascend")
    assert simulated.timeline is not None and simulated.predicted_us > 0


def test_a_joined_page_leaves_main_memory_once():
    steps = simulate_experiment(ts.make_experiment("mla-high-throughput")).steps
    join, cache_bytes = steps["k_join"], 32 * 4096 * 576 * 2
    assert join.memory_bytes == 0 and join.loaded_bytes == pytest.approx(cache_bytes)
    assert steps["attention"].memory_bytes >= cache_bytes
    assert 2 * cache_bytes / (join.machine.l2_gbs * 1e3) < join.predicted_us < steps["attention"].predicted_us


def test_a_gated_model_is_not_taken_for_the_plain_layer():
    config = {"model_type": "axk2", "num_hidden_layers": 2, "hidden_size": 256, "num_attention_heads": 4}
    model = parse_config(json.dumps(config).encode())
    assert model.matmuls["q_up"] == (4 * (96 + 64), 2 * 384)
    with pytest.raises(ValueError, match="gates its attention"):
        mla_fields(model)


def test_presets_carry_the_published_tiles():
    steps = steps_of(ts.make_experiment("mla-high-throughput", **INT8))
    tiles = {
        name: (step.schedule.tile_m, step.schedule.tile_k, step.schedule.tile_n)
        for name, step in steps.items()
    }
    assert [tiles[name] for name in ("q_up", "v_up", "o")] == [(32, 256, 256), (32, 512, 128), (32, 512, 64)]
    assert (steps["v_up"].schedule.l0, tiles["o_quant"]) == ((32, 128, 256), (1, None, 16384))
    attention = steps["attention"]
    assert (attention.schedule.tile_q, attention.schedule.tile_kv) == (128, 4096)
    assert attention.problem.bytes_per_token * 32 * 4096 == pytest.approx(151e6, rel=1e-3)
    assert set(steps) == set(ts.MlaLayer.OPERATIONS) == {name for edge in edges(steps) for name in edge}
    assert {name: step.problem.op for name, step in steps.items()} == ts.MlaLayer.OPERATIONS


def test_the_low_latency_preset_from_the_command_line(capsys, tmp_path):
    flags = [
        "--tile",
        "q_up=16,16,128,256,64,128",
        "--tile",
        "o.split_k=1024",
        "--trace",
        str(tmp_path / "t.json"),
    ]
    assert main(["run", "mla-low-latency", "--json", *flags]) == 0
    found = json.loads(capsys.readouterr().out)
    steps = {step["name"]: step for step in found["steps"]}
    assert found["ok"] and found["max_error"] < 0.01 and found["measured_us"] > 0
    assert found["predicted_us"] == pytest.approx(sum(step["predicted_us"] for step in steps.values()))
    assert (steps["q_up"]["schedule"]["l0"], steps["o"]["schedule"]["split_k"]) == ([16, 64, 128], 1024)
    assert steps["k_join"]["measured_us"] is None and steps["o"]["bytes"] > 7168 * 4096
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert {"q_down", "attention", "o"} <= {event["name"] for event in events if event["pid"] == 1 << 24}


def test_a_large_layer_is_simulated_in_full_and_run_on_a_sample():
    fields = {"batch": 24, "q_len": 2, "kv_len": "uniform(1k, 32k)", "page_size": 128}
    experiment = ts.make_experiment("mla-high-throughput", **fields)
    sample, lengths = sample_to_run(experiment.problem), experiment.problem.kv_len
    assert "of 24 sequences" in sample.note and max(sample.problem.kv_len) == max(lengths)
    before = simulate_experiment(experiment)
    assert before.steps["attention"].flops == pytest.approx(sum(lengths) * 2 * 128 * 2 * 1088, rel=0.01)
    for change in ({"c1": "64,64,64,64,64,64"}, {"cache_dtype": "int8"}):
        assert simulate_experiment(experiment.change(**change)).predicted_us != before.predicted_us


def test_a_sample_runs_and_says_so(monkeypatch):
    monkeypatch.setattr("tilescope.run.budgets.RUN_SECONDS", 0.1)
    done = execute(SMALL.change(batch=40, seed=7))
    assert done.verdict.ok and "of 40 sequences" in done.sample and done.measured_us is None


def test_the_worker_sweeps_cache_modes_and_single_steps():
    with Worker() as worker:
        done = worker.submit(execute, SMALL.change(**{"o.tile_n": 16})).result(60)
    assert done.verdict.ok and done.steps["o"].schedule.tile_n == 16
    modes = {point.value: point for point in ts.compare_cache_modes(SMALL)}
    assert all(point.ok for point in modes.values())
    assert modes["int4"].storage_error > modes["int8"].storage_error > modes["f16"].storage_error
    points = ts.sweep(SMALL.change(machine="ascend910b"), "q_up.tile_n")
    assert len({point.predicted_us for point in points}) > 2
    on_ascend = SMALL.change(**INT8, machine="ascend910b", original_tiles=True)
    assert all(ts.run_experiment(step_experiment(on_ascend, name)).ok for name in steps_of(on_ascend))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["mla-low-latency", "--tile", "q_up=16,16,512,512,256,256"], "q_up: this tile cannot run"),
        (["mla-low-latency", "--c1", "32,48,64,64,128,128"], "whole multiple"),
        (["mla-low-latency", "--tile", "scatter=1,64"], "may not cut"),
        (["mla-low-latency", "--tile", "qup=1,2"], "did you mean 'q_up'"),
        (["mla-low-latency", "--tile", "q_up=1,2"], "6 sizes"),
        (["mla-low-latency", "--tile", "q_norm.tile_k=8"], "q_norm has no field"),
        (["mla-low-latency", "--tile", "q_up.tile_n=0"], "q_up.tile_n is 0"),
        (["mla-low-latency", "--tile", "128"], "needs an operation"),
        (["mla-low-latency", "--smoothing"], "needs int8_query"),
        (["mla-low-latency", "--q-len", "300"], "kv_len must include"),
        (["mla-low-latncy"], "did you mean 'mla-low-latency'"),
        (["--tile", "q_up.tile_n=64"], "single operation"),
        (["--model", "llama-3.1-8b", "--layer", "mla"], "no MLA layer"),
    ],
)
def test_bad_input_is_named(flags, message, capsys):
    assert main(["run", *flags]) == 2
    assert message in capsys.readouterr().err
