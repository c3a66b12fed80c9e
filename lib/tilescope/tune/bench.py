"""Takes samples in a worker process, and outlives a candidate that crashes or hangs."""

import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from typing import Any, Protocol, TypeVar

from tilescope.run.progress import Progress
from tilescope.run.worker import Worker, WorkerError
from tilescope.spec.errors import InputError
from tilescope.spec.experiment import Experiment
from tilescope.spec.schedule import Schedule
from tilescope.tune import trial
from tilescope.tune.own_kernel import Function, OwnKernel, remove_scratch
from tilescope.tune.store import Sample
from tilescope.tune.trial import Identity, OwnTrial

_Result = TypeVar("_Result")
POLL_SECONDS = 0.1  # between chances to stop
_LOADING_SECONDS = 120.0  # that importing the user's code may take, whatever the timeout


class Bench(Protocol):
    """While it waits it calls `progress`, with an empty stage unless it has one of its own."""

    def sample(
        self, experiment: Experiment, schedule: Schedule, parameters: Mapping[str, Any], progress: Progress
    ) -> Sample: ...


class Benches:
    """Benches that are all alike, of which `count` work at once. By default: one, on this computer."""

    count = 1
    note = ""

    def identify(self, progress: Progress) -> Identity:
        raise NotImplementedError

    @contextmanager
    def lend(self, progress: Progress) -> Iterator[Bench]:
        yield self

    def sample(
        self, experiment: Experiment, schedule: Schedule, parameters: Mapping[str, Any], progress: Progress
    ) -> Sample:
        raise NotImplementedError

    def close(self) -> None:
        """Ends the processes that it started."""


def hung(timeout: float) -> str:
    return f"Hung: no answer in {timeout:g} s"


class ProcessBench(Benches):
    def __init__(self, kernel: OwnKernel | None, timeout: float) -> None:
        self._kernel, self._timeout = kernel, timeout
        self._worker = Worker()
        self._experiment: Experiment | None = None  # that the process has the data of
        self._used = self._has_failed = False  # of the present process

    def identify(self, progress: Progress) -> Identity:
        try:
            return self._call(progress, max(self._timeout, _LOADING_SECONDS), trial.identify, self._kernel)
        except (WorkerError, TimeoutError) as error:
            raise InputError(f"the kernel could not be loaded: {str(error) or 'it hung'}") from None

    def sample(
        self, experiment: Experiment, schedule: Schedule, parameters: Mapping[str, Any], progress: Progress
    ) -> Sample:
        """A failure that an earlier candidate may have caused is tried again in a new process."""
        self._set_up(experiment, progress)
        was_used, had_failed, self._used = self._used, self._has_failed, True
        knobs = schedule.model_dump(exclude_none=True)
        try:
            sample = self._call(progress, self._timeout, trial.take_sample, knobs, dict(parameters))
        except TimeoutError:
            self.close()
            return Sample(None, hung(self._timeout))
        except WorkerError as error:
            sample, suspect = Sample(None, f"Crashed: {str(error).removesuffix('; run it again')}"), was_used
            self.close()
        else:
            self._has_failed |= (raised := sample.reason.startswith("Raised"))
            if suspect := raised and had_failed:
                self.close()
        return self.sample(experiment, schedule, parameters, progress) if suspect else sample

    def close(self) -> None:
        if pid := self._worker.pid:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)  # it leads a group, which holds any command that it started
            remove_scratch(pid)
        self._worker.close()
        self._worker, self._experiment = Worker(), None
        self._used = self._has_failed = False

    def _set_up(self, experiment: Experiment, progress: Progress) -> None:
        if experiment is not self._experiment and experiment != self._experiment:
            self._experiment = None
            try:
                self._call(progress, float("inf"), trial.set_up, experiment, self._kernel)
            except WorkerError as error:
                raise InputError(f"the data could not be prepared: {error}") from None
            self._experiment = experiment

    def _call(
        self, progress: Progress, timeout: float, function: Callable[..., _Result], *given: Any
    ) -> _Result:
        latest = [("", 0.0)]
        future = self._worker.submit(function, *given, progress=lambda *report: latest.append(report))
        deadline = time.monotonic() + timeout
        while wait([future], POLL_SECONDS).not_done:
            progress(*latest[-1])
            if time.monotonic() > deadline:
                raise TimeoutError
        return future.result()


class InlineBench(Benches):
    """For a function that no other process can load. Its exceptions are caught, but not a crash or a hang."""

    note = (
        "The function is not at the top level of a file, so it ran in this process, "
        "where a crash or a hang would end the search."
    )

    def __init__(self, kernel: OwnKernel, function: Function) -> None:
        self._kernel, self._function = kernel, function
        self._trials: dict[Experiment, OwnTrial] = {}  # holds one

    def identify(self, progress: Progress) -> Identity:
        return trial.identify(self._kernel, self._function)

    def sample(
        self, experiment: Experiment, schedule: Schedule, parameters: Mapping[str, Any], progress: Progress
    ) -> Sample:
        if experiment not in self._trials:
            self._trials = {experiment: OwnTrial(experiment, self._function, progress)}
        return self._trials[experiment].sample(schedule, parameters)
