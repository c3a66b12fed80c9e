import json
import threading
import zlib
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import pytest

from tilescope.app import jobs as jobs_module
from tilescope.app.blocks import Block
from tilescope.app.jobs import Jobs
from tilescope.app.panel import Panel


class FakeWorkers:
    """Runs nothing. A test ends each job itself."""

    def __init__(self):
        self.started = []

    def start(self, job):
        self.started.append(job)
        job.ended = Future()
        return job.ended

    def stop(self, job):
        job.stopped |= job.pending
        if job.ended and not job.ended.done():
            job.ended.set_result(None)


class FakeTimer:
    def __init__(self, seconds, function, arguments):
        self.seconds, self.fire = seconds, lambda: function(*arguments)

    def start(self):
        self.running.append(self)


@pytest.fixture
def page(monkeypatch):
    """Its jobs, of which one slow one is under way; its workers; its started timers; and its redraws."""
    workers, timers, redraws = FakeWorkers(), [], []
    monkeypatch.setattr(jobs_module, "shared_workers", lambda: workers)
    monkeypatch.setattr(threading, "Timer", type("Timer", (FakeTimer,), {"running": timers}))
    jobs = Jobs(lambda: redraws.append(1), lambda: None)
    jobs.ask(print, 0)
    jobs.finish_drawing()
    return jobs, workers, timers, redraws


def test_a_dragged_slider_starts_only_its_last_run_and_only_after_the_drawing(page):
    jobs, workers, timers, redraws = page
    for position in (1, 2, 3):
        last = jobs.ask(print, position)
        assert jobs.ask(print, position) is last is jobs.running and len(timers) == position - 1
        jobs.finish_drawing()
    assert len(workers.started) == 1 and workers.started[0].stopped and not redraws
    for timer in timers:
        timer.fire()
    assert workers.started[1:] == [last]
    last.value = "done"
    last.ended.set_result(None)
    assert redraws == [1]


def test_after_a_quick_run_the_next_starts_at_once(page, monkeypatch):
    jobs, workers, timers, _ = page
    monkeypatch.setattr(jobs_module, "time", SimpleNamespace(monotonic=lambda: 0.0))
    quick = jobs.ask(print, 1)
    jobs.finish_drawing()
    timers.pop().fire()
    quick.value = "done"
    quick.ended.set_result(None)
    assert jobs.ask(print, 2) is workers.started[-1]


def test_a_held_run_can_be_stopped(page):
    jobs, workers, timers, _ = page
    held = jobs.ask(print, 1)
    jobs.finish_drawing()
    jobs.stop()
    timers.pop().fire()
    assert held.stopped and held not in workers.started


def test_a_large_array_travels_deflated():
    values = np.arange(50_000, dtype=np.int32) // 100
    panel = Panel([Block("grid", "map", {"values": values})])
    sent = panel.arrays[json.loads(panel.tree)["blocks"][0]["values"]["array"]]
    panel.close()
    assert zlib.decompress(sent) == values.tobytes() and len(sent) < values.nbytes / 10
