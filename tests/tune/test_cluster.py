"""A real Dask scheduler and its workers, as processes on loopback."""

import os
import sqlite3
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest

import tilescope as ts
from tilescope.kernels.native import isas

KERNEL = """
import os, signal
def measure(problem, schedule):
    with open("calls", "a") as log:
        log.write(f"{os.environ['NAME']}\\n")
    if os.environ["NAME"] == "doomed" and open("calls").read().count("doomed") == 5:
        os.kill(os.getppid(), signal.SIGKILL)  # the Dask worker that the test started
        signal.pause()
    return 100 + abs(schedule.tile_m - problem.m)
"""
WORKER = """
import asyncio, sys, distributed
async def main():
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    async with distributed.Worker(sys.argv[1], nthreads=1, **local) as worker:
        await worker.finished()
asyncio.run(main())
"""


@pytest.fixture
def cluster(need_module, tmp_path):
    """Starts a worker for each environment, and returns the scheduler's address."""
    distributed = need_module("distributed")
    with ExitStack() as stack:
        local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp://"}
        scheduler = stack.enter_context(distributed.LocalCluster(n_workers=0, **local))

        def start(*environments):
            for more in environments:
                command = [sys.executable, "-c", WORKER, scheduler.scheduler_address]
                worker = stack.enter_context(subprocess.Popen(command, env=os.environ | more, cwd=tmp_path))
                stack.callback(worker.kill)
            scheduler.wait_for_workers(len(environments), 300)
            return scheduler.scheduler_address

        yield start


def test_a_sweep_outlives_a_worker_and_never_mixes_cpus(cluster, tmp_path, monkeypatch, store):
    (tmp_path / "kernel.py").write_text(KERNEL)
    monkeypatch.chdir(tmp_path)
    other_cpu = [{"NAME": "other", "TILESCOPE_ISA": isas()[-1]}] * (len(isas()) > 1)
    address = cluster({"NAME": "doomed"}, {"NAME": "survivor"}, *other_cpu)
    options = {"function": "kernel.py:measure", "batches": [16, 32, 64]}
    options["candidates"] = [ts.Schedule(tile_m=size, tile_n=32) for size in options["batches"]]
    experiment = ts.make_experiment(m=1, machine="h100")
    tuning = ts.tune_experiment(experiment, cluster=address, **options)

    assert [bucket.schedule.tile_m for bucket in tuning.table.buckets] == [16, 32, 64]
    assert not any(record.reason for each in tuning.outcomes for record in each.records.values())
    calls = (tmp_path / "calls").read_text().split()
    assert set(calls) == {"doomed", "survivor"} and calls.count("doomed") == 5
    assert len(calls) == tuning.new_samples + 1
    assert any("1 of 3 workers went unused" in note for note in tuning.notes) == bool(other_cpu)
    with closing(sqlite3.connect(store)) as database:
        assert database.execute("SELECT count(DISTINCT cpu) FROM subjects").fetchone() == (1,)
    here = ts.tune_experiment(experiment, **options)  # the same CPU, so the same samples serve
    assert (here.table, here.new_samples) == (tuning.table, 0)
