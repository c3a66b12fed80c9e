"""How pages share one process, its memory and its workers."""

import subprocess
import sys
import time
from concurrent.futures import Future

import psutil
import pytest

from pages import Visit
from tilescope.app import live, memory, turns
from tilescope.app.crowding import computing, note_work
from tilescope.app.panel import Panel
from tilescope.app.workers import Job, Workers


def compute_for(seconds):
    def step():
        return time.thread_time()

    end = step() + seconds
    while step() < end:
        pass


def test_only_others_work_marks_a_timing():
    with computing("mine") as alone:
        note_work("mine", 1.0)
    with computing("mine") as beside_a_plan:
        note_work("theirs", 1.0)
    with computing("mine") as first, computing("theirs") as second:
        time.sleep(0.06)
    assert [run.crowded for run in (alone, beside_a_plan, first, second)] == [False, True, True, True]


def test_work_for_a_closed_page_is_abandoned():
    with turns.taking_turns("open"):
        compute_for(0.2)
    with pytest.raises(turns.Abandoned), turns.taking_turns("closed", is_wanted=lambda: False):
        compute_for(30)


def test_a_plan_that_takes_the_last_memory_is_abandoned_and_its_page_goes_on(monkeypatch):
    page, sizes = Visit("v=1&machine=a100"), iter(range(1 << 30, 1 << 60, 1 << 30))
    monkeypatch.setattr(live, "_open_pages", {page.bench, "another"})
    with monkeypatch.context() as short:
        short.setattr(turns, "server_bytes", lambda: next(sizes))
        short.setattr(turns, "is_server_too_large", lambda: True)
        short.setattr(page.bench, "draw", lambda: compute_for(30))
        page.use("batch", "3", wait=False)
    assert "too little memory" in page.words("failure")
    page.use("batch", "2")
    assert page.find("result")["state"] == "correct" and not page.find("failure")
    page.bench.close()


def test_only_the_largest_worker_is_ended_for_memory():
    def holding(size):
        code = f"held = b'x' * {size}; print(flush=True); input()"
        process = psutil.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        process.stdout.readline()
        return process

    with holding(1) as small, holding(memory.LARGE_BYTES) as large:
        memory.end_largest([small])
        memory.end_largest([small, large])
        small.communicate(b"\n")
    assert (small.returncode, large.returncode) == (0, -9)


def test_a_long_job_gives_up_the_last_worker_and_starts_again(monkeypatch):
    monkeypatch.setattr("tilescope.app.workers._LONG_SECONDS", 0.3)
    workers, started = Workers(2), []

    def start(name):
        def call(worker):
            started.append(name)
            return future

        future = Future()
        workers.start(job := Job(call, name))
        return job, future

    jobs = {name: start(name) for name in ("first", "second", "quick")}
    for name in ("quick", "first", "second"):
        job, future = jobs[name]
        future.set_result(name)
        job.ended.result(60)
        assert job.value == name
    assert started == ["first", "second", "quick", "second"]


def test_a_browser_cannot_set_a_panels_traits():
    panel = Panel()
    before = panel.get_state()
    panel.set_state({"_css": "/etc/hostname", "tree": "[]", "answered": "x"})
    assert panel.get_state() == before
