"""The data of a list of steps, and what each of them must return."""

from typing import Any

import numpy as np

from tilescope.check.call import Array
from tilescope.check.diff import Expected
from tilescope.check.operations import Inputs, expect_product, expect_rows, expect_transfer, values_of
from tilescope.kernels.cache import KVCache
from tilescope.layers.step import Step
from tilescope.run.progress import Progress
from tilescope.run.sample import rows_to_check
from tilescope.run.steps import Tensors, inputs_of
from tilescope.spec.problem import Attention, Matmul, RowOp

_STEP_SHARE = 1 / 6  # of the time for checking


class StepsCase:
    """A subclass makes the tensors. Each step is judged on the inputs that it really got."""

    def __init__(self, tensors: Tensors, unpacked: Tensors | None = None) -> None:
        self.tensors = tensors
        self._unpacked = unpacked or {}  # weights as plain arrays, for the references
        self._known: dict[str, tuple[dict[str, Array], Expected]] = {}

    def expect_step(self, step: Step, results: Tensors, progress: Progress) -> Expected:
        """`results` are the tensors after a run. With the same inputs as last time, nothing is worked out."""
        inputs = inputs_of(step, results | self._unpacked)
        now = {
            role: values_of(one, results) if isinstance(one, KVCache) else one for role, one in inputs.items()
        }
        before = self._known.get(step.name)
        if before is None or not all(_same(one, before[0][role]) for role, one in now.items()):
            before = self._known[step.name] = now, self._work_out(step, inputs, results, progress)
        return before[1]

    def expect_output(self, progress: Progress) -> Expected | None:
        """Of the last step, from the list's own inputs. None if the steps' checks say it all."""
        return None

    def expect_attention(self, step: Step, inputs: Inputs, results: Tensors, progress: Progress) -> Expected:
        raise NotImplementedError("a case that has attention knows how its cache was filled")

    def _work_out(self, step: Step, inputs: Inputs, results: Tensors, progress: Progress) -> Expected:
        problem = step.problem
        if isinstance(problem, Attention):
            return self.expect_attention(step, inputs, results, progress)
        if isinstance(problem, Matmul):
            return expect_product(problem, inputs, rows_to_check(problem, _STEP_SHARE))
        rows = rows_to_check(problem, _STEP_SHARE)
        return (
            expect_rows(problem, inputs, rows)
            if isinstance(problem, RowOp)
            else expect_transfer(problem, inputs, rows)
        )


def _same(first: Any, second: Any) -> bool:
    return first is second or np.array_equal(first, second)
