"""Slow work for a page, which has one job at a time."""

import threading
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any, TypeVar

from tilescope.app.workers import Job, shared_workers

__all__ = ["QUICK_US", "Job", "Jobs"]

_Value = TypeVar("_Value")
QUICK_US = 10_000  # on a kernel this quick, a view starts further runs without being asked
_REMEMBERED = 12  # jobs of a page
_PATIENCE_SECONDS = 0.2  # a job this quick is waited for, so that the page is drawn once, with its result


class Jobs:
    """While a page is drawn, its views `ask` for what they need. What no view asked for is dropped.

    Results are kept by their exact arguments, so none can be shown for another experiment.
    """

    def __init__(self, on_done: Callable[[], None], on_progress: Callable[[], None]) -> None:
        self._on_done, self._on_progress = on_done, on_progress
        self._known: dict[Job[Any], object] = {}  # what each was asked
        self._asked: list[Job[Any]] = []  # in the drawing under way
        self._shown: list[Job[Any]] = []  # in the last whole drawing
        self._started: Job[Any] | None = None
        self._slow: set[Any] = set()  # functions whose last job outlasted our patience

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
        if job.pending and not job.ended and self.running not in self._asked:
            self._drop_running()
            self._start(job, function)
        self._asked.append(job)
        return job

    def finish_drawing(self) -> None:
        if self.running not in self._asked:
            self._drop_running()
        self._shown, self._asked = self._asked, []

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
        def note_if_quick() -> None:
            if job.value is not None:
                self._slow.discard(function)

        self._started, ended = job, shared_workers().start(job)
        if function in self._slow or wait([ended], _PATIENCE_SECONDS).not_done:
            self._slow.add(function)
            ended.add_done_callback(lambda _: self._on_done())
            threading.Timer(_PATIENCE_SECONDS, note_if_quick).start()

    def _drop_running(self) -> None:
        if job := self.running:
            shared_workers().stop(job)
            self._known.pop(job, None)
