"""Builds a matmul experiment's operands, in the formats and axis orders that its problem names."""

from typing import Any

import numpy as np

from tilescope.check.call import MatmulCall
from tilescope.check.diff import Expected
from tilescope.check.expect import expect_matmul
from tilescope.check.reference import int8_step
from tilescope.kernels.arrays import Array
from tilescope.kernels.weights import quantize
from tilescope.run.cases.random_data import RandomData, away_from_ties
from tilescope.run.progress import Progress, quiet
from tilescope.run.sample import Sample, rows_to_check
from tilescope.run.tensor_files import FileData
from tilescope.spec.errors import InputError
from tilescope.spec.experiment import Experiment
from tilescope.spec.formats import FORMATS
from tilescope.spec.problem import Matmul


class MatmulCase:
    def __init__(
        self, experiment: Experiment, sample: Sample, progress: Progress = quiet, file: FileData | None = None
    ) -> None:
        problem: Matmul = sample.problem
        random = RandomData(experiment.data, experiment.seed)

        def tensor(name: str, *shape: int, members: Any = sample.members) -> Array:
            progress("Making the operands", 0.0)
            source = file if file and name in file.parts else random
            parts = [source.tensor(name, int(member), shape) for member in members]
            return np.stack(parts) if len(parts) > 1 else parts[0][None]

        if file and problem.expert_rows:
            raise InputError("expert_rows runs on random data; for your own, call matmul from Python")
        matrices = range(problem.matrices) if problem.expert_rows else sample.members
        x, w = tensor("x", problem.m, problem.k), tensor("w", problem.n, problem.k, members=matrices)
        options: dict[str, Any] = {}
        if problem.bias:
            options["bias"] = tensor("bias", problem.n, members=[0])[0]
        if problem.accumulate:
            options["start"] = tensor("y", problem.m, problem.n)
        if problem.static:
            step = options["x_scale"] = float(int8_step(x.ravel(), problem.symmetric)[0]) or 1.0
            if not problem.symmetric:
                options["x_zero_point"] = -128 - round(min(float(x.min()), 0) / step + 1e-3)
            x = away_from_ties(x, step)
        elif problem.activation_bits == 8:
            x = away_from_ties(x, int8_step(x, problem.symmetric))
        self.originals, self._rows = (x, w), rows_to_check(problem, sample.time_share)

        progress("Packing the weights", 0.5)
        if problem.weight_bits > 8:
            stored_x = _stored("x", x, problem.dtype, problem.transpose_x)
            stored_w: Any = _stored("w", w, problem.dtype, problem.transpose_w)
        else:
            stored_x = _stored("x", x, "f16" if problem.activation_bits == 16 else "f32", problem.transpose_x)
            stored_w = quantize(w, problem.weight_bits, problem.group, symmetric=problem.symmetric)
        self.call = MatmulCall(problem, stored_x, stored_w, **options)

    def expect(self, *, progress: Progress = quiet) -> Expected:
        return expect_matmul(
            self.call, self.originals, self._rows, lambda share: progress("Computing the reference", share)
        )


def _stored(name: str, values: Array, dtype: str, transposed: bool) -> Array:
    stored_as = FORMATS[dtype]
    if max(values.max(), -values.min()) > stored_as.highest:
        raise InputError(f"{name} has values past {stored_as.highest:g}, which {dtype} cannot hold; use f32")
    return np.ascontiguousarray(values.swapaxes(1, 2) if transposed else values, stored_as.storage)
