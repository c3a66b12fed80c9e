"""The worker processes that all pages share, and the order in which jobs get them."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Generic, TypeVar

from tilescope.app.crowding import computing
from tilescope.run.blas import ONE_BLAS_THREAD
from tilescope.run.worker import Worker

_Value = TypeVar("_Value")
_PROCESSES = min(max((os.cpu_count() or 1) // 4, 3), 8)  # each is started when it is first needed
_ALONE_SECONDS = 0.25  # for which no other job starts, so that most timings are taken alone
_LONG_SECONDS = 1.5  # after which a job may be set aside for one that waits
_TICK_SECONDS = 0.05  # between a waiting job's looks at those clocks


@dataclass(eq=False)
class Job(Generic[_Value]):
    call: Callable[[Worker], "Future[_Value]"]
    owner: object = None  # the page that asked for it
    value: _Value | None = None
    error: str = ""
    stopped: bool = False
    stage: str = "Waiting for a worker"
    share: float = 0.0
    crowded: bool = False  # others computed at the same time, which may have slowed its timings
    set_aside: bool = False  # it is long, and once had to give up its worker
    ended: "Future[None] | None" = None  # None until it is started
    _wake: threading.Event = field(default_factory=threading.Event)

    @property
    def pending(self) -> bool:
        return self.value is None and not self.error and not self.stopped

    @property
    def status(self) -> str:
        """Why there is no value."""
        return self.error or ("Stopped before it finished." if self.stopped else "Running…")


class Workers:
    """Jobs start in the order of their arrival, and long ones never hold the last worker against a new one.

    A long job that gives up its worker starts again when it can leave one free. Only the job that started
    last is ever set aside, so the others run to their end.
    """

    def __init__(self, processes: int = _PROCESSES) -> None:
        self.workers = [Worker(defaults=ONE_BLAS_THREAD) for _ in range(processes)]
        self._idle: dict[Worker, object] = dict.fromkeys(self.workers)  # each with the owner of its last job
        self._waiting: list[Job[Any]] = []
        self._running: dict[Job[Any], float] = {}  # when each started, in that order
        self._changed, self._is_closed = threading.Condition(), False

    def warm_up(self, call: Callable[[Worker], "Future[Any]"]) -> None:
        """Before any job: has every worker make this call, so that no visitor waits for one to start."""
        wait([call(worker) for worker in self.workers])

    def start(self, job: Job[Any]) -> "Future[None]":
        """Returns what tells of its end, whether with a value, an error or a stop."""
        job.ended = ended = Future[None]()
        with self._changed:
            self._waiting.append(job)
        threading.Thread(target=self._see_through, args=[job, ended], daemon=True).start()
        return ended

    def stop(self, job: Job[Any]) -> None:
        """On return its worker is free, so its owner's next job finds the data still there."""
        with self._changed:
            job.stopped |= job.pending
            job._wake.set()
            self._changed.notify_all()
        if job.ended:
            job.ended.result()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
        for worker in self.workers:
            worker.close()

    def _see_through(self, job: Job[Any], ended: "Future[None]") -> None:
        while worker := self._take_worker(job):
            try:
                self._run(job, worker)
            except Exception as error:
                job.error = str(error) or type(error).__name__
            with self._changed:
                del self._running[job]
                self._idle[worker] = job.owner
                self._waiting.append(job)
                self._changed.notify_all()
        ended.set_result(None)

    def _take_worker(self, job: Job[Any]) -> Worker | None:
        """None once the job needs none."""
        with self._changed:
            while job.pending and not self._is_closed and not self._may_start(job):
                self._changed.wait(_TICK_SECONDS)
            self._waiting.remove(job)
            job.stopped |= job.pending and self._is_closed
            if not job.pending:
                self._changed.notify_all()
                return None
            # The owner's own still holds its data. Another's may be finishing work that was stopped.
            worker = max(
                reversed(self._idle),
                key=lambda each: (
                    self._idle[each] is job.owner is not None,
                    not each.is_busy,
                    bool(each.pid),
                ),
            )
            del self._idle[worker]
            self._running[job], job._wake = time.monotonic(), threading.Event()
            return worker

    def _may_start(self, job: Job[Any]) -> bool:
        """If only a long job stands in its way, this sets that one aside."""
        if job is not min(self._waiting, key=lambda each: each.set_aside):
            return False
        if not self._running:
            return True
        latest, started = next(reversed(self._running.items()))
        age = time.monotonic() - started
        if not self._idle and not job.set_aside and age > _LONG_SECONDS:
            latest.set_aside = True
            latest._wake.set()
        return age > _ALONE_SECONDS and len(self._idle) > job.set_aside

    def _run(self, job: Job[Any], worker: Worker) -> None:
        job.stage, wake = "Starting", job._wake
        with computing(job.owner) as run:
            future = job.call(worker)
            future.add_done_callback(lambda _: wake.set())
            wake.wait()
        if future.done() and not future.cancelled():
            job.crowded = run.crowded
            job.value, job.stopped = future.result(), False
        else:
            worker.stop()
            job.stage, job.share = "Waiting for others' long runs", 0.0


@cache
def shared_workers() -> Workers:
    return Workers()
