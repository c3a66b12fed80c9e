"""Samples are kept, reused, shared between processes, and never mixed."""

import json
import sqlite3
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing

import numpy as np
import pytest

import tilescope as ts
from servers import TILESCOPE
from tilescope.kernels.native import isas, use_isa
from tilescope.tune.store import Store

EXPERIMENT = ts.make_experiment(m=300, n=500, k=700, machine="h100")
LOGGING_KERNEL = """
import os, time
def measure(problem, schedule):
    with open("calls", "a") as log:
        log.write(f"{schedule.tile_m}\\n")
    while os.path.exists("pause") and os.path.getsize("calls") > 60:
        open("paused", "w").close()
        time.sleep(0.01)
    return 10 + schedule.tile_m / 100
"""


def query(store, statement):
    with closing(sqlite3.connect(store)) as database, database:
        return database.execute(statement).fetchall()


def counted(candidates, experiment=EXPERIMENT, **options):
    calls = Counter()

    def kernel(problem, schedule):
        calls[schedule.tile_m] += 1
        return schedule.tile_m

    schedules = [ts.Schedule(tile_m=size, tile_n=32) for size in candidates]
    options = {"kernel_version": "1"} | options
    return ts.tune_experiment(experiment, function=kernel, candidates=schedules, **options), calls


def test_only_what_is_new_is_measured():
    first, calls = counted([16, 32])
    assert calls.total() == first.new_samples > 0
    again, calls = counted([16, 32], session="another")
    assert not calls and (again.best, again.reused_samples) == (first.best, first.new_samples)
    assert counted([16, 32, 128])[1] == {128: 2}
    assert counted([16, 32, 8])[0].best.tile_m == 8


@pytest.mark.parametrize(("pace", "newcomer", "wins"), [(1, 10.5, None), (1.3, 9, True), (0.75, 12, False)])
def test_an_added_candidate_meets_the_others_only_in_a_final(pace, newcomer, wins, store):
    old = "SELECT count(*) FROM samples WHERE phase NOT LIKE 'final%' AND schedule NOT LIKE '%:8,%'"
    listed = [ts.Schedule(tile_m=16 * size, tile_n=32) for size in range(1, 9)]

    def run(candidates, pace, seed):
        rng = np.random.default_rng([seed, len(candidates)])

        def kernel(problem, schedule):
            time = newcomer if schedule.tile_m == 8 else 10 + schedule.tile_m / 100
            return pace * time * rng.lognormal(0, 0.03)

        return ts.tune_experiment(
            EXPERIMENT, function=kernel, candidates=candidates, kernel_version=f"{seed}"
        )

    for seed in range(5):
        run(listed, 1, seed)
        before = query(store, old)
        wider, again = (run([*listed, ts.Schedule(tile_m=8, tile_n=32)], pace, seed) for _ in range(2))
        assert query(store, old) == before and wins in (None, wider.best.tile_m == 8)
        assert (again.ties, again.new_samples) == (wider.ties, 0)


def test_a_search_stopped_anywhere_goes_on_along_the_same_path():
    def run(version, stop_at=None):
        def kernel(problem, schedule):
            if calls.total() == stop_at:
                raise KeyboardInterrupt
            calls[schedule] += 1
            draw = np.random.default_rng([schedule.tile_m, schedule.tile_n, schedule.tile_k, calls[schedule]])
            return (10 + schedule.tile_k / 100) * draw.lognormal(0, 0.05)

        knobs = {"stages": 2, "warps": 4, "swizzle": 1}
        return ts.tune_experiment(EXPERIMENT, function=kernel, kernel_version=version, knobs=knobs)

    calls = Counter()
    whole, wanted = run("whole"), calls
    for stop_at in range(3, wanted.total(), wanted.total() // 8):
        calls = Counter()
        with pytest.raises(KeyboardInterrupt):
            run(str(stop_at), stop_at)
        assert (run(str(stop_at)).ties, calls) == (whole.ties, wanted)


def test_another_problem_kernel_or_cpu_shares_no_sample(store):
    taken = counted([16])[1]
    assert counted([16], EXPERIMENT.change(k=701))[1] == taken
    assert counted([16], EXPERIMENT.change(machine="a100"))[1] == taken
    assert counted([16], kernel_version="2")[1] == taken
    assert counted([16], fresh=True)[1] == taken
    assert query(store, "SELECT count(*) FROM samples") == [(5 * taken.total(),)]
    with use_isa(isas()[-1]):
        assert counted([16])[1] == (taken if len(isas()) > 1 else {})


def start(folder, *more):
    command = [*TILESCOPE, "tune", "--function", "kernel.py:measure", "--session", "mine", "--json", *more]
    return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE)


def test_a_killed_session_loses_nothing_and_two_processes_finish_it(tmp_path, store):
    (tmp_path / "kernel.py").write_text(LOGGING_KERNEL)
    (tmp_path / "pause").touch()
    with start(tmp_path, "--m", "300", "--machine", "h100", "--profile", "triton-matmul") as killed:
        while not (tmp_path / "paused").exists():
            assert killed.poll() is None
            time.sleep(0.01)
        killed.kill()
    (tmp_path / "pause").unlink()
    finished = len((tmp_path / "calls").read_text().split()) - 1
    assert query(store, "SELECT count(*) FROM samples") == [(finished,)]
    assert query(store, "SELECT name, state FROM sessions") == [("mine", "unfinished")]

    with start(tmp_path) as one, start(tmp_path) as other:
        results = [json.loads(process.communicate()[0]) for process in (one, other)]
    ((samples,),) = query(store, "SELECT count(*) FROM samples")
    assert len((tmp_path / "calls").read_text().split()) == samples + 1  # none was taken twice
    assert sum(result["new_samples"] for result in results) == samples - finished
    assert results[0]["best"] == results[1]["best"] and results[0]["profile"] == "triton-matmul"


def test_a_stored_session_names_no_code(store):
    counted([16], session="mine")
    with pytest.raises(ts.InputError, match="name them again"):
        ts.tune_experiment(session="mine")
    with pytest.raises(ts.InputError, match="did you mean 'mine'"):
        ts.tune_experiment(session="mien")
    search = json.dumps({"command": f"{sys.executable} -V"})
    query(store, f"UPDATE sessions SET own_kernel = 0, search = '{search}'")
    with pytest.raises(ts.InputError, match="unknown key 'command'"):
        ts.tune_experiment(session="mine")


def test_other_files_are_refused_and_left_alone(store, tmp_path):
    Store(store).close()
    query(store, "PRAGMA user_version = 2")
    query(tmp_path / "theirs.db", "CREATE TABLE notes (text)")
    (tmp_path / "notes.txt").write_text("not a database, though long enough to be taken for one" * 9)
    for name, message in [
        (store.name, "has format 2"),
        ("theirs.db", "not a Tilescope store"),
        ("notes.txt", "not a database"),
    ]:
        before = (tmp_path / name).read_bytes()
        with pytest.raises(ts.InputError, match=message):
            Store(tmp_path / name)
        assert (tmp_path / name).read_bytes() == before
