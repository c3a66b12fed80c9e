"""Slow work for a page. All pages share a few worker processes, and each page has one job at a time."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import cache
from queue import LifoQueue
from typing import Any, Generic, TypeVar

from tilescope.run.worker import Worker

_Value = TypeVar("_Value")
QUICK_US = 10_000  # on a kernel this quick, a view starts further runs without being asked
_PROCESSES = 2  # so that one visitor's long run leaves a process for the others
_REMEMBERED = 12  # jobs of a page
_PATIENCE_SECONDS = 0.2  # a job this quick is waited for, so that the page is drawn once, with its result


@dataclass(eq=False)
class Job(Generic[_Value]):
    call: Callable[[Worker], "Future[_Value]"]
    value: _Value | None = None
    error: str = ""
    stopped: bool = False
    stage: str = "Waiting for a worker"
    share: float = 0.0
    crowded: bool = False  # another job ran at the same time, which may have slowed its timings
    over: threading.Event = field(default_factory=threading.Event)  # it has ended, or must
    turn: "Future[None] | None" = None

    @property
    def pending(self) -> bool:
        return self.value is None and not self.error and not self.stopped

    @property
    def status(self) -> str:
        """Why there is no value."""
        return self.error or ("Stopped before it finished." if self.stopped else "Running…")


class Workers:
    def __init__(self, processes: int = _PROCESSES) -> None:
        self.workers = [Worker() for _ in range(processes)]
        self._idle: LifoQueue[Worker] = LifoQueue()  # the one used last still holds its data
        for worker in self.workers:
            self._idle.put(worker)
        self._turns = ThreadPoolExecutor(processes, "tilescope-job")
        self._running: set[Job[Any]] = set()

    def start(self, job: Job[Any]) -> "Future[None]":
        job.turn = self._turns.submit(self._run, job)
        return job.turn

    def close(self) -> None:
        self._turns.shutdown(wait=False, cancel_futures=True)
        for worker in self.workers:
            worker.close()

    def _run(self, job: Job[Any]) -> None:
        worker = self._idle.get()
        self._running.add(job)
        for other in (running := list(self._running)):
            other.crowded |= len(running) > 1
        try:
            job.stage = "Starting"
            future = job.call(worker)
            future.add_done_callback(lambda _: job.over.set())
            job.over.wait()
            if future.done() and not future.cancelled():
                job.value = future.result()
            else:
                worker.stop()
                job.stopped = True
        except Exception as error:
            job.error = str(error) or type(error).__name__
        finally:
            self._running.discard(job)
            self._idle.put(worker)


@cache
def shared_workers() -> Workers:
    return Workers()


class Jobs:
    """While a page is drawn, its views `ask` for what they need. What no view asked for is dropped.

    Results are kept by their exact arguments, so none can be shown for another experiment.
    """

    def __init__(self, on_done: Callable[[], None], on_progress: Callable[[], None]) -> None:
        self._on_done, self._on_progress = on_done, on_progress
        self._known: dict[Job[Any], object] = {}  # what each was asked
        self._asked: list[Job[Any]] = []
        self._started: Job[Any] | None = None
        self._slow: set[Any] = set()  # functions whose last job outlasted our patience

    @property
    def running(self) -> Job[Any] | None:
        return self._started if self._started and self._started.pending else None

    def ask(self, function: Callable[..., _Value], /, *arguments: Any, **options: Any) -> Job[_Value]:
        """Jobs run in the order in which they are asked for."""
        request = function, arguments, options
        job = next((job for job, known in self._known.items() if known == request), None)
        job = job or self._new(function, arguments, options)
        self._known[job] = self._known.pop(job, request)  # at the end, so that it is forgotten last
        if len(self._known) > _REMEMBERED:
            del self._known[next(iter(self._known))]
        if job.pending and not job.turn and self.running not in self._asked:
            self._drop_running()
            self._started, turn = job, shared_workers().start(job)
            if function in self._slow or wait([turn], _PATIENCE_SECONDS).not_done:
                self._slow.add(function)
                turn.add_done_callback(lambda _: self._on_done())
                threading.Timer(_PATIENCE_SECONDS, self._note_if_quick, [function, job]).start()
        self._asked.append(job)
        return job

    def finish_drawing(self) -> None:
        if self.running not in self._asked:
            self._drop_running()
        self._asked = []

    def stop(self) -> None:
        """Also the jobs that wait behind the running one. They stay stopped until `retry`."""
        self._halt()
        for job in self._known:
            job.stopped |= job.pending

    def retry(self) -> None:
        self._known = {job: known for job, known in self._known.items() if not (job.error or job.stopped)}

    def _new(self, function: Callable[..., _Value], arguments: Any, options: Any) -> Job[_Value]:
        def report(stage: str, share: float) -> None:
            job.stage, job.share = stage, share
            self._on_progress()

        job = Job(lambda worker: worker.submit(function, *arguments, progress=report, **options))
        return job

    def _note_if_quick(self, function: Any, job: Job[Any]) -> None:
        if job.value is not None:
            self._slow.discard(function)

    def _halt(self) -> None:
        if (job := self.running) and job.turn:
            job.over.set()
            if job.turn.cancel():
                job.stopped = True
            else:
                job.turn.result()  # at once; the next job then finds the same worker free

    def _drop_running(self) -> None:
        if job := self.running:
            self._halt()
            self._known.pop(job, None)
