import os
import signal
import threading

import numpy as np
import pytest

from experiments import make
from tilescope.run.execution import execute
from tilescope.run.stepping import step_through, walk_experiment
from tilescope.run.worker import Worker, WorkerError
from tilescope.spec.errors import InputError

WAIT = 60
SMALL = make(kv_len="40, 9")
SLOW = make(batch=64, kv_len=4000, head_dim=4, tile_q=1, tile_kv=1, split_kv=64)  # to walk: minutes


@pytest.fixture(scope="module")
def worker():
    with Worker() as running:
        yield running


def start_slow_work(worker):
    reported = threading.Event()
    future = worker.submit(walk_experiment, SLOW, progress=lambda stage, share: reported.set())
    assert reported.wait(WAIT)
    return future


def test_results_arrive_whole(worker):
    remote, local = worker.submit(execute, SMALL).result(WAIT), execute(SMALL)
    assert (remote.verdict, remote.problem, remote.schedule) == (local.verdict, local.problem, local.schedule)
    np.testing.assert_array_equal(remote.error_map.kernel, local.error_map.kernel)
    np.testing.assert_array_equal(remote.trace.tasks, local.trace.tasks)
    steps = worker.submit(step_through, SMALL, count=1).result(WAIT).steps
    np.testing.assert_array_equal(steps[0].scores, step_through(SMALL).steps[0].scores)


def test_bad_input_keeps_its_message(worker):
    with pytest.raises(InputError, match="task is 99"):
        worker.submit(step_through, SMALL, 99).result(WAIT)


def test_the_newest_request_wins_in_the_same_process(worker):
    slow, process = start_slow_work(worker), worker.pid
    futures = [worker.submit(execute, SMALL.change(tile_kv=tile)) for tile in (1, 2, 3)]
    assert futures[-1].result(WAIT).schedule.tile_kv == 3
    assert slow.cancelled() and worker.pid == process


def test_stop(worker):
    slow = start_slow_work(worker)
    worker.stop()
    assert slow.cancelled()
    assert worker.submit(execute, SMALL).result(WAIT).verdict.ok


def test_raising_from_progress_stops_the_work(worker):
    with pytest.raises(ZeroDivisionError):
        worker.submit(walk_experiment, SLOW, progress=lambda stage, share: 1 / 0).result(WAIT)
    assert worker.submit(execute, SMALL).result(WAIT).verdict.ok


def test_a_crash_fails_one_request_only(worker):
    slow = start_slow_work(worker)
    os.kill(worker.pid, signal.SIGKILL)
    with pytest.raises(WorkerError, match="signal 9"):
        slow.result(WAIT)
    assert worker.submit(execute, SMALL).result(WAIT).verdict.ok
    os.kill(worker.pid, signal.SIGKILL)  # while idle, so no request is lost
    assert worker.submit(execute, SMALL).result(WAIT).verdict.ok


def test_a_stuck_process_is_replaced_and_close_ends_it():
    with Worker(grace=0.1) as worker:
        start_slow_work(worker)
        stuck = worker.pid
        os.kill(stuck, signal.SIGSTOP)
        assert worker.submit(execute, SMALL).result(WAIT).verdict.ok
        last = worker.pid
    assert last != stuck
    with pytest.raises(ProcessLookupError):
        os.kill(last, 0)
