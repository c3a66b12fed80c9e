"""An experiment's data and reference, kept for as long as only its schedule, machine or threads change."""

import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tilescope.check.diff import Expected
from tilescope.run.cases.attention import AttentionCase
from tilescope.run.cases.matmul import MatmulCase
from tilescope.run.cases.mla import MlaCase
from tilescope.run.cases.operation import OperationCase
from tilescope.run.cases.sharded import ShardedCase
from tilescope.run.progress import Progress, quiet
from tilescope.run.sample import Sample, sample_to_run
from tilescope.run.tensor_files import FileData, open_tensors
from tilescope.spec.experiment import Experiment


@dataclass(eq=False)
class Prepared:
    sample: Sample  # the part of the problem that is run: all of it, unless it has a note
    case: Any  # an AttentionCase or a MatmulCase, whose `call` runs the kernel; or else a StepsCase
    _expected: Expected | None = field(default=None, repr=False)

    def expected(self, progress: Progress = quiet) -> Expected:
        """What the `call` of its case must return."""
        if self._expected is None:
            self._expected = self.case.expect(progress=progress)
        return self._expected


_latest: dict[Any, Prepared] = {}  # holds one, since one may take most of the memory budget
_lock = threading.Lock()


def prepare(experiment: Experiment, progress: Progress = quiet) -> Prepared:
    problem = experiment.problem
    key = (
        *(problem, experiment.data, experiment.seed, experiment.block_table),
        *(experiment.tensors, experiment.axes, _file_stamp(experiment.tensors)),
    )
    with _lock:
        if key not in _latest:
            _latest.clear()
            sample = sample_to_run(problem)
            _latest[key] = Prepared(sample, _make_case(experiment, sample, progress))
        return _latest[key]


def _make_case(experiment: Experiment, sample: Sample, progress: Progress) -> Any:
    match experiment.problem.op:
        case "attention":
            return AttentionCase(experiment, sample, progress, _file(experiment))
        case "matmul":
            return MatmulCase(experiment, sample, progress, _file(experiment))
        case "row" | "transfer":
            return OperationCase(experiment, sample, progress)
        case "mla":
            return MlaCase(experiment, sample, progress)
        case "experts" | "devices":
            return ShardedCase(experiment, sample, progress)


def _file(experiment: Experiment) -> FileData | None:
    if experiment.tensors is None:
        return None
    file = open_tensors(experiment.tensors, experiment.axes)
    file.check_agrees(experiment)
    return file


def _file_stamp(path: str | None) -> Any:
    """Changes when the file does."""
    try:
        status = Path(path).expanduser().stat() if path else None
    except OSError:
        return None  # opening it gives the message
    return status and (status.st_ino, status.st_mtime_ns, status.st_size)
