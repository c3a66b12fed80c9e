"""Slow work for a page, which has one job at a time."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from math import inf
from typing import Any, TypeVar

from tilescope.app.workers import Job, shared_workers

__all__ = ["QUICK_US", "Job", "Jobs"]

_Value = TypeVar("_Value")
QUICK_US = 10_000  # on a kernel this quick, a view starts further runs without being asked
_REMEMBERED = 12  # jobs of a page
_PATIENCE_SECONDS = 0.12  # a job this quick is waited for, so that the page is drawn once, with its result
_HOLD_SECONDS = 0.3  # that a browser may need to receive and draw a page


class Jobs:
    """While a page is drawn, its views `ask` for what they need. What no view asked for is dropped.

    A job that is expected to be slow is held until the page has been drawn, though for no more than half the
    time that it takes. The drawing and its timings then each have the cores alone, and a slider that is
    dragged on starts no runs.

    Results are kept by their exact arguments, so none can be shown for another experiment.
    """

    def __init__(self, on_done: Callable[[], None], on_progress: Callable[[], None]) -> None:
        self._on_done, self._on_progress = on_done, on_progress
        self._known: dict[Job[Any], object] = {}  # what each was asked
        self._asked: list[Job[Any]] = []  # in the drawing under way
        self._shown: list[Job[Any]] = []  # in the last whole drawing
        self._started: Job[Any] | None = None
        self._held: threading.Timer | None = None  # launches that one; it runs once the drawing is finished
        self._seconds: dict[object, float] = {}  # of each function's last slow job; inf if it did not end

    @property
    def running(self) -> Job[Any] | None:
        return self._started if self._started and self._started.pending else None

    @property
    def crowded(self) -> bool:
        """Whether a result on the page was computed while others computed too."""
        return any(job.crowded for job in self._shown)

    def ask(self, function: Callable[..., _Value], /, *arguments: Any, **options: Any) -> Job[_Value]:
        """Jobs run in the order in which they are asked for."""
        request = function, arguments, options
        job = next((job for job, known in self._known.items() if known == request), None)
        job = job or self._new(function, arguments, options)
        self._known[job] = self._known.pop(job, request)  # at the end, so that it is forgotten last
        if len(self._known) > _REMEMBERED:
            del self._known[next(iter(self._known))]
        if job.pending and job is not self._started and self.running not in self._asked:
            self._drop_running()
            self._start(job, function)
        self._asked.append(job)
        return job

    def finish_drawing(self) -> None:
        if self.running not in self._asked:
            self._drop_running()
        self._shown, self._asked = self._asked, []
        held, self._held = self._held, None
        if held:
            held.start()

    def stop(self) -> None:
        """Also the jobs that wait behind the running one. They stay stopped until `retry`."""
        for job in list(self._known):
            shared_workers().stop(job)

    def retry(self) -> None:
        """Has the jobs that failed, were stopped or were crowded run again when they are next asked for."""
        self._known = {
            job: known for job, known in self._known.items() if not (job.error or job.stopped or job.crowded)
        }

    def _new(self, function: Callable[..., _Value], arguments: Any, options: Any) -> Job[_Value]:
        def report(stage: str, share: float) -> None:
            job.stage, job.share = stage, share
            self._on_progress()

        job = Job(lambda worker: worker.submit(function, *arguments, progress=report, **options), self)
        return job

    def _start(self, job: Job[Any], function: object) -> None:
        self._started = job
        if (seconds := self._seconds.get(function, 0)) > _PATIENCE_SECONDS:
            job.stage = "About to start"
            self._held = threading.Timer(min(seconds / 2, _HOLD_SECONDS), self._launch, [job, function, 0])
            self._held.daemon = True
        else:
            self._launch(job, function, _PATIENCE_SECONDS)

    def _launch(self, job: Job[Any], function: object, patience: float) -> None:
        """If the job outlasts the `patience`, the page is drawn again when it ends."""
        if not job.pending:
            return
        started = time.monotonic()

        def report_end(_: object) -> None:
            if not job.stopped:
                self._seconds[function] = time.monotonic() - started
            if job in self._known:  # no page shows one that was dropped
                self._on_done()

        ended = shared_workers().start(job)
        if not patience or wait([ended], patience).not_done:
            self._seconds[function] = inf
            ended.add_done_callback(report_end)

    def _drop_running(self) -> None:
        if job := self.running:
            self._known.pop(job, None)
            shared_workers().stop(job)
