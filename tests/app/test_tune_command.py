import json

import pytest

import tilescope as ts
from tilescope.app.cli import main


@pytest.fixture
def tilescope(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TILESCOPE_STORE", str(tmp_path / "samples.sqlite"))

    def call(words, status=0):
        assert main(words.split()) == status
        printed = capsys.readouterr()
        return printed.err if status == 2 else json.loads(printed.out) if "--json" in words else printed.out

    return call


def test_tuning_this_cpu_ends_in_a_file_that_runs(tilescope):
    words = "tune --kv-len 300,77 --tile-kv 32,48 --budget 4 --session first --json"
    found = tilescope(f"{words} --save best.toml --report report.html")
    assert found["ties"][0] == found["best"] and found["best"]["tile_kv"] in (32, 48)
    assert found["measured"] == 5 < found["candidates"]  # with the current config
    assert found["best_us"] > 0 and found["default_us"] > 0 and found["times"].startswith("measured")
    assert ts.load_experiment("best.toml").schedule == ts.Schedule(**found["best"])
    assert tilescope("run best.toml --json")["ok"]

    again = tilescope("tune --session first")
    assert "attention batch=2 kv_len=300,77" in again
    assert "0 new samples" in " ".join(again.split()) and f"tile_kv={found['best']['tile_kv']}" in again
    assert [(each["session"], each["state"]) for each in tilescope("sessions --json")] == [
        ("first", "finished")
    ]


def test_a_table_for_a_row_of_batches_on_this_cpu(tilescope):
    shown = tilescope("tune --n 64 --k 64 --batches 1,40 --budget 2 --table table.json")
    table = ts.load_dispatch_table("table.json")
    assert [bucket.batch for bucket in table.buckets] == [1, 40] and "Loss" in shown
    assert all(0 <= bucket.loss <= 0.02 for bucket in table.buckets)


def test_a_simulated_machine_with_the_kernels_own_names(tilescope, tmp_path):
    (tmp_path / "tiles.csv").write_text("\ufeffMy tiles\r\nBLOCK_M;Block N\r\n\r\n16;32\r\n128;128\r\n")
    words = "tune --m 16 --dtype f16 --machine h100 --profile triton-matmul --current BLOCK_M=256"
    found = tilescope(f"{words} --candidates tiles.csv --json --triton configs.py")
    assert found["parameters"] == {"BLOCK_M": 16, "BLOCK_N": 32} and found["default"]["tile_m"] == 256
    assert (found["measured"], found["times"]) == (0, "simulated on h100")
    assert "triton.Config({'BLOCK_M': 16, 'BLOCK_N': 32})" in (tmp_path / "configs.py").read_text()


def test_a_table_shows_what_splits_would_save_its_smallest_batch(tilescope):
    words = (
        "tune --heads 32 --kv-heads 4 --machine h100 --profile triton-paged --batches 1,64 --lengths 256,8k"
    )
    cases = {each["case"]: each for each in tilescope(f"{words} --json")["cases"]}
    split = cases["batch=1 kv_len=8192"]["rewrites"][0]
    assert split["schedule"]["split_kv"] > 0 and split["saving"] > 0.5
    assert "batch=1 kv_len=8192: Split the keys" in tilescope(words)


def test_refused_timings_leave_the_shortlists_session_as_it_was(tilescope):
    words = "tune --m 16 --dtype f16 --machine h100 --profile triton-matmul --tile-m 16 --tile-n 32"
    tilescope(f"{words} --shortlist tiles.csv")
    before = tilescope("sessions --json")
    assert "fill that column in" in tilescope(f"{words} --timings tiles.csv", status=2)
    assert tilescope("sessions --json") == before and before[0]["state"] == "finished"


def test_no_working_candidate_is_a_failed_check(tilescope):
    shown = tilescope("tune --m 4 --machine h100 --command false", status=1)
    assert "No candidate worked" in shown and "Crashed with status 1" in shown


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--knob tile_kv", "needs a value"),
        ("--session nobody", "no session 'nobody'"),
        ("--machine h100 --cluster tcp://127.0.0.1:1", "nothing to measure"),
        ("--machine h100 --timings missing.csv", "cannot read missing.csv"),
        ("--store missing/samples.sqlite", "cannot use"),
        ("--table table.json", "give --batches"),
    ],
)
def test_bad_input(tilescope, words, message):
    error = tilescope(f"tune {words}", status=2)
    assert message in error and error.count("\n") == 1
