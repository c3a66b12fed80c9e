"""Checks and times one schedule at a time. This runs in the worker process, which keeps the data."""

import fcntl
import os
import platform
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from statistics import median_low
from typing import Any

import numpy as np
from platformdirs import user_cache_path

from tilescope.check.diff import Verdict, judge
from tilescope.check.operations import values_of
from tilescope.kernels.arrays import as_array
from tilescope.kernels.native import isa, poison_outputs, thread_count
from tilescope.run.cases.steps import StepsCase
from tilescope.run.execution import checked_plan
from tilescope.run.prepared import prepare
from tilescope.run.progress import Progress, quiet
from tilescope.run.steps import run_step
from tilescope.sim.cpu_facts import cpu_name, nominal_cpu
from tilescope.spec.errors import InputError
from tilescope.spec.experiment import Experiment
from tilescope.spec.schedule import Schedule
from tilescope.tune import own_kernel as own
from tilescope.tune.own_data import own_data
from tilescope.tune.own_kernel import Command, Function, KernelFailure, OwnKernel
from tilescope.tune.store import Sample, digest

_SAMPLE_SECONDS = 1.5e-3  # a shorter call is repeated for this long, and the median is its sample
_WARM_SCHEDULES = 24  # fewer than the kernels keep plans for


@dataclass(frozen=True)
class Identity:
    """Samples are comparable only if all of this is the same."""

    cpu: str
    kernel_version: str
    checked: bool  # whether the kernel's output is seen


class BuiltInTrial:
    def __init__(self, experiment: Experiment, progress: Progress = quiet) -> None:
        self._prepared, self._threads = prepare(experiment, progress), thread_count(experiment.threads)
        self._is_step = isinstance(self._prepared.case, StepsCase)
        if not self._is_step:
            self._prepared.expected(progress)
        self._verdicts: dict[Schedule, Verdict] = {}
        self._warm: deque[Schedule] = deque(maxlen=_WARM_SCHEDULES)

    def sample(self, schedule: Schedule, parameters: Mapping[str, Any]) -> Sample:
        with _alone_on_this_computer():
            if schedule not in self._verdicts:
                try:
                    self._verdicts[schedule] = self._check(schedule)
                except InputError as error:
                    return Sample(None, f"Refused: {error}")
            elif schedule not in self._warm:
                self._run(schedule)
            if not (verdict := self._verdicts[schedule]).ok:
                return Sample(None, verdict.summary)
            if schedule not in self._warm:
                self._warm.append(schedule)
            seconds: list[float] = []
            while sum(seconds) < _SAMPLE_SECONDS:
                start = time.perf_counter()
                self._run(schedule)
                seconds.append(time.perf_counter() - start)
        return Sample(median_low(seconds) * 1e6, "", verdict.storage_error, sum(seconds))

    def _run(self, schedule: Schedule) -> Any:
        case = self._prepared.case
        if self._is_step:
            return run_step(
                replace(case.step, schedule=schedule), dict(case.tensors), self._threads, wide=False
            )
        return case.call.run(schedule, self._threads)

    def _check(self, schedule: Schedule) -> Verdict:
        case = self._prepared.case
        if not self._is_step:
            checked_plan(self._prepared, schedule, self._threads)
        with poison_outputs():
            result = self._run(schedule)
        if self._is_step:
            return judge(values_of(result, case.tensors), case.expect_step(case.step, case.tensors, quiet))
        return judge(result[0], self._prepared.expected(), result[1])


class OwnTrial:
    """Every call gets its own copy of the tensors and is checked, so none can live off an earlier one."""

    def __init__(self, experiment: Experiment, kernel: Function, progress: Progress = quiet) -> None:
        self._kernel = kernel
        self._problem: Any = experiment.problem
        self._tensors = self._expected = None
        if _is_checked(kernel):
            self._problem, self._tensors, self._expected = own_data(experiment, progress)

    def sample(self, schedule: Schedule, parameters: Mapping[str, Any]) -> Sample:
        start = time.perf_counter()
        return replace(self._call(schedule, parameters), seconds=time.perf_counter() - start)

    def _call(self, schedule: Schedule, parameters: Mapping[str, Any]) -> Sample:
        tensors = self._tensors and {name: array.copy() for name, array in self._tensors.items()}
        arguments = [tensors, parameters] if isinstance(self._kernel, Command) else [tensors] * bool(tensors)
        try:
            time_us, output = own.read_result(self._kernel(self._problem, schedule, *arguments))
        except KernelFailure as failure:
            return Sample(None, str(failure))
        except Exception as error:
            return Sample(None, f"Raised {type(error).__name__}: {' '.join(str(error).split())[:300]}")
        if not tensors or self._tensors is None or self._expected is None:
            if output is not None:
                raise InputError(
                    "function returns an output but has no inputs; give it a third argument, tensors"
                )
            return Sample(time_us)
        try:
            result = as_array("the output", tensors["out"] if output is None else output).astype(np.float32)
        except ValueError as error:
            return Sample(None, f"Wrong: {error}")
        if result.shape != (shape := self._tensors["out"].shape):
            return Sample(None, f"Wrong: the output has shape {result.shape}, where {shape} was due")
        verdict = judge(result, self._expected)
        return Sample(time_us, "", verdict.storage_error) if verdict.ok else Sample(None, verdict.summary)


def _is_checked(kernel: Function) -> bool:
    return kernel.takes_tensors if isinstance(kernel, Command) else own.takes_tensors(kernel)


def _callable(kernel: OwnKernel) -> Function:
    with suppress(OSError):  # another computer may have no such folder
        os.chdir(kernel.folder)
    return Command(kernel.command) if kernel.command else own.load_function(kernel)


@contextmanager
def _alone_on_this_computer() -> Iterator[None]:
    """Two tuners that timed the C kernels at once would measure each other."""
    with ExitStack() as stack:
        with suppress(OSError):  # with nowhere to write, they go unguarded
            path = user_cache_path("tilescope", ensure_exists=True) / "timing.lock"
            fcntl.flock(stack.enter_context(path.open("a")), fcntl.LOCK_EX)
        yield


def _kernels_version() -> str:
    native, library = find_spec("tilescope._native"), Path(__file__).parents[1]
    assert native and native.origin
    sources = sorted([*library.glob("kernels/*.py"), *library.glob("plan/*.py")])
    return digest(*(path.read_bytes() for path in (Path(native.origin), *sources)))


def identify(
    kernel: OwnKernel | None, function: Function | None = None, progress: Progress = quiet
) -> Identity:
    """`function` stands in for a kernel that has no address."""
    chip = nominal_cpu(isa(), thread_count(None))
    cpu = f"{cpu_name() or platform.machine()}, {isa()}, {chip.cores} cores, {chip.l2_mib:g} MiB cache"
    if kernel is None:
        return Identity(cpu, _kernels_version(), True)
    loaded = function or _callable(kernel)
    version = own.command_version(kernel) if kernel.command else own.function_version(kernel, loaded)
    return Identity(cpu, version, _is_checked(loaded))


_trials: list[BuiltInTrial | OwnTrial] = []  # holds one


def set_up(experiment: Experiment, kernel: OwnKernel | None, progress: Progress = quiet) -> None:
    _trials.clear()
    _trials.append(
        OwnTrial(experiment, _callable(kernel), progress) if kernel else BuiltInTrial(experiment, progress)
    )


def take_sample(knobs: dict[str, Any], parameters: dict[str, Any], progress: Progress = quiet) -> Sample:
    return _trials[0].sample(Schedule(**knobs), parameters)
