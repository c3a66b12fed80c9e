"""The cases that run as a list of steps on each device, and what each step must return."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilescope.check.diff import Expected
from tilescope.check.expect import expect_attention
from tilescope.check.operations import Inputs, expect_product, expect_rows, expect_transfer, values_of
from tilescope.kernels.arrays import Array
from tilescope.kernels.cache import KVCache
from tilescope.layers.step import Step
from tilescope.run.progress import Progress
from tilescope.run.sample import rows_to_check
from tilescope.run.steps import Tensors, attention_call, inputs_of
from tilescope.spec.problem import Attention, Matmul, RowOp

_STEP_SHARE = 1 / 6  # of the time for checking


class StepsCase:
    """A subclass makes each device's tensors. A step is judged on the inputs that it really got."""

    step: Step  # only if the experiment is a single operation

    def __init__(self, shards: dict[int, Tensors], unpacked: Tensors | None = None) -> None:
        self.shards = shards  # by device
        self.tensors = next(iter(shards.values()))  # of the first device, whose steps are checked singly
        self._unpacked = unpacked or {}  # its weights as plain arrays, for the references
        self._known: dict[str, tuple[dict[str, Array], Expected]] = {}  # by step: its inputs, and the answer

    def expect_step(self, step: Step, results: Tensors, progress: Progress) -> Expected:
        """`results` are the tensors after a run. With the same inputs as last time, nothing is worked out."""
        inputs = inputs_of(step, results | self._unpacked)
        values = {
            role: values_of(given, results) if isinstance(given, KVCache) else given
            for role, given in inputs.items()
        }
        known = self._known.get(step.name)
        if known is None or not all(_same(given, known[0][role]) for role, given in values.items()):
            with np.errstate(invalid="ignore"):  # an earlier step may have overflowed; its verdict says so
                known = self._known[step.name] = values, self._work_out(step, inputs, results, progress)
        return known[1]

    def _work_out(self, step: Step, inputs: Inputs, results: Tensors, progress: Progress) -> Expected:
        problem = step.problem
        if isinstance(problem, Attention):
            return expect_attention(attention_call(problem, inputs))
        rows = rows_to_check(problem, _STEP_SHARE)
        if isinstance(problem, Matmul):
            return expect_product(problem, inputs, rows)
        if isinstance(problem, RowOp):
            return expect_rows(problem, inputs, rows)
        return expect_transfer(problem, inputs, rows)


class LayerCase(StepsCase, ABC):
    """Its output is also held against a reference that knows nothing of steps, to find faults of wiring."""

    @abstractmethod
    def output(self, results: Mapping[int, Tensors]) -> Array:
        """The layer's, from each device's tensors after a run."""

    @abstractmethod
    def expect_output(self, progress: Progress) -> Expected:
        """From the layer's own inputs."""


def _same(first: Any, second: Any) -> bool:
    return first is second or np.array_equal(first, second)
