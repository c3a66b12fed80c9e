"""What a tuning exports, and what comes back from a device."""

import csv
import io
import json

import numpy as np
import polars
import pytest

import tilescope as ts
from tilescope.run.result import simulate_experiment
from tilescope.sim import estimate
from tilescope.tune import export, wording
from tilescope.tune.device_timings import shortlist
from tilescope.tune.front import on_front
from tilescope.tune.tuner import Tuner

MLA = {"heads": 16, "kv_heads": 1, "head_dim": 80, "latent_dim": 64, "scale": 1 / 24, "kv_len": (300, 41)}


@pytest.fixture
def unchecked(monkeypatch):
    """Starts no worker to check a simulated winner."""
    monkeypatch.setattr(Tuner, "_check_winners", lambda *arguments: None)


def run_text(text, **names):
    exec(text, names)
    return names


def test_a_layer_exports_an_experiment_and_pypto_tiles_that_say_the_same(unchecked, tmp_path):
    tuning = ts.tune_experiment(ts.make_experiment("mla-low-latency"), knobs={"q_up.nL1": 128})
    assert tuning.profile.name == "pypto-mla"
    assert tuning.default_us == pytest.approx(simulate_experiment(tuning.experiment).predicted_us)
    ts.save_experiment(tuning.best_experiment, tmp_path / "best.toml")
    simulated = simulate_experiment(ts.load_experiment(tmp_path / "best.toml"))
    assert simulated.predicted_us == pytest.approx(tuning.best_us) and tuning.best_us < tuning.default_us
    tiles = run_text(export.pypto_settings(tuning))["tiles"]
    up, attention = simulated.steps["q_up"].schedule, simulated.steps["attention"].schedule
    assert tiles["q_up"]["cube"] == [[up.l0[0], up.tile_m], [up.l0[2], up.tile_k], [up.l0[1], 128]]
    assert np.ravel(tiles["attention"]["c1TileShape"]).tolist() == list(attention.c1)
    assert tiles["attention"]["blockSize"] == 256


def test_a_simulated_win_is_set_against_the_simulators_error(unchecked):
    experiment = ts.make_experiment(m=64, n=4096, k=4096, dtype="bf16", machine="h100")
    tuning = ts.tune_experiment(experiment, profile="triton-matmul")
    assert "larger than the simulator's error" in wording.verdict(tuning)
    assert "less in" in wording.why(tuning) and tuning.measured == 0
    near = next(each for each in tuning.main.candidates() if 1.03 < each.predicted_us / tuning.best_us < 1.06)
    again = ts.tune_experiment(experiment.replace(schedule=near.schedule), profile="triton-matmul")
    assert "within the simulator's error" in wording.verdict(again)


def test_a_table_states_each_buckets_loss():
    def kernel(problem, schedule):
        return 100 + abs(np.log2(schedule.tile_m / problem.m)) * 10

    options = {"function": kernel, "profile": "triton-matmul", "batches": [16, 32, 128]}
    options["knobs"] = {"BLOCK_N": 64, "BLOCK_K": 32, "GROUP_M": 8, "num_stages": 3, "num_warps": 4}
    experiment = ts.make_experiment(m=1, machine="h100")
    tuning = ts.tune_experiment(experiment, **options)
    assert "takes 88% of the current" in wording.headline(tuning) and tuning.main.case.label == "m=16"
    whole = tuning.table
    assert [(each.schedule.tile_m, each.loss) for each in whole.buckets] == [(16, 0), (32, 0), (128, 0)]
    single = json.loads(export.dispatch_json(ts.tune_experiment(experiment, **options, configs=1)))
    assert [each["parameters"]["BLOCK_M"] for each in single["buckets"]] == [32] * 3
    assert [each["loss"] for each in single["buckets"]] == pytest.approx([0.1, 0, 0.2])


def test_our_kernels_load_a_table(tmp_path):
    buckets = [
        {
            "batch": batch,
            "length": length,
            "schedule": {"tile_kv": length // 4, "split_kv": 0, "tile_q": batch},
        }
        for batch in (1, 4)
        for length in (16, 64)
    ]
    (path := tmp_path / "table.json").write_text(
        json.dumps({"version": 1, "op": "attention", "buckets": buckets}), encoding="utf-8-sig"
    )
    table, cache = ts.load_dispatch_table(path), ts.KVCache(1, 128, 1, 8)
    for lengths, tile_q, tile_kv in [([16], 1, 4), ([17], 1, 16), ([3, 12], 4, 4), ([128] * 5, 4, 16)]:
        with ts.record_trace() as traces:
            ts.paged_attention(
                np.ones((len(lengths), 4, 8)), cache, [[0]] * len(lengths), lengths, schedule=table
            )
        assert (traces[0].tasks["rows"].max(), traces[0].tiles.max()) == (tile_q, -(-max(lengths) // tile_kv))
    x = np.ones((8, 8), np.float32)
    with pytest.raises(ts.InputError, match="table for attention"):
        ts.matmul(x, x, schedule=table)
    rows = ts.DispatchTable(
        op="matmul", buckets=[{"batch": m, "schedule": {"tile_m": m // 2}} for m in (4, 8)]
    )
    with ts.record_trace() as traces:
        ts.matmul(x[:5], x, schedule=rows)
    assert traces[0].tasks["rows"].max() == 4
    for change, message in [
        ({"version": 2}, "version 1"),
        ({"buckets": buckets[:3]}, "each batch with each"),
    ]:
        path.write_text(json.dumps({"version": 1, "op": "attention", "buckets": buckets} | change))
        with pytest.raises(ts.InputError, match=message):
            ts.load_dispatch_table(path)


@pytest.mark.parametrize("machine", ["ascend910b", "h100"])
def test_a_shortlist_is_timed_on_the_device_and_read_back(machine, unchecked, tmp_path):
    experiment = ts.make_experiment(**MLA, machine=machine)
    profile = "pypto-mla" if machine == "ascend910b" else None
    simulated = ts.tune_experiment(experiment, profile=profile, budget=4)
    rows = list(csv.DictReader(io.StringIO(export.shortlist_csv(simulated))))
    assert len(rows) in (4, 5) and not any(row["measured_us"] for row in rows)
    assert simulated.best in shortlist(simulated.main, 1)
    with (path := tmp_path / "timed.csv").open("w") as file:
        writer = csv.DictWriter(file, rows[0], delimiter=";")
        writer.writeheader()
        for row, time in zip(rows, ("50,5", "", "30,25", "30,5"), strict=False):
            writer.writerow(row | {"measured_us": time, "scale": "0,041666667"})
    timed = ts.tune_experiment(experiment, profile=profile, timings=path)
    assert (timed.default_us, timed.measured) == (50.5, 3) and timed.best_us < 31
    assert [timed.main.time_us(each) < 31 for each in timed.ties] == [True, True]
    assert timed.times.startswith("measured") and not any("left out" in note for note in timed.notes)
    path.write_text(path.read_text().replace("0,041666667", "0,5", 1))
    assert "left out: 1 of" in ts.tune_experiment(experiment, profile=profile, timings=path).notes[0]
    with pytest.raises(ts.InputError, match="same problem"):
        ts.tune_experiment(experiment.change(heads=32), profile=profile, timings=path)


def test_the_front_weighs_time_memory_and_error():
    experiment = ts.make_experiment(batch=64, kv_len=130, head_dim=128, machine="a100")
    tuning = ts.tune_experiment(
        experiment, profile="triton-paged", knobs={"page_size": [16, 128], "dtype": "f16,int4"}
    )
    points = {tuple(point.outcome.case.storage.values()): point for point in tuning.front}
    assert points[16, "f16"].memory_bytes == 64 * 144 * 2 * 2 * 128 * 2
    assert points[128, "f16"].memory_bytes == 64 * 256 * 2 * 2 * 128 * 2
    assert points[16, "int4"].error > 20 * points[16, "f16"].error > 0
    assert on_front(points[16, "int4"], tuning.front) and on_front(points[16, "f16"], tuning.front)
    assert on_front(points[128, "f16"], tuning.front) == (
        points[128, "f16"].time_us < points[16, "f16"].time_us
    )
    assert tuning.best_experiment.problem.dtype == "f16"  # accuracy is never given up unasked


@pytest.mark.parametrize("name", ["all.csv", "all.parquet"])
def test_results_hold_every_candidate(name, unchecked, tmp_path):
    experiment = ts.make_experiment(m=300, n=300, k=300, dtype="f16", machine="a100")
    tuning = ts.tune_experiment(experiment, profile="triton-matmul")
    export.save_results(tuning, tmp_path / name)
    frame = (polars.read_csv if name.endswith("csv") else polars.read_parquet)(tmp_path / name)
    illegal = frame.filter(polars.col("status") == "illegal")
    assert len(frame) == tuning.main.ranking.space.size == tuning.candidates + len(illegal)
    assert len(illegal) and illegal["reason"].null_count() == 0
    assert frame["predicted_us"][0] == pytest.approx(
        estimate(experiment.problem, tuning.best, "a100").predicted_us[0]
    )
