"""Runs a list of steps again and again on the same buffers, so that validation is paid for once.

In decode, validating a small operation takes far longer than computing it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilescope.kernels.cache_calls import RepeatedAttention, RepeatedWrite
from tilescope.kernels.matmul_call import PackedCall, PlainCall
from tilescope.kernels.row_launch import RowCall, record_row_calls
from tilescope.kernels.weights import PackedWeights
from tilescope.layers.step import Step
from tilescope.run.steps import Tensors, activations_for, addends, inputs_of, operands, run_step
from tilescope.spec.problem import Attention, Matmul


class Replay:
    """Making one runs the steps once. It keeps `tensors`, to which it adds each step's result.

    Between runs, write new values into the float arrays among them. Replace any other: a cache, or lengths.
    """

    def __init__(self, steps: Sequence[Step], tensors: Tensors, threads: int) -> None:
        self.tensors, self._threads = tensors, threads
        self.results: dict[str, Any] = {}  # by step, as `run_step` gives them
        self.actions = [self._record(step) for step in steps]  # one for each step

    def run(self) -> None:
        for action in self.actions:
            action()

    def _record(self, step: Step) -> Callable[[], Any]:
        tensors, threads = self.tensors, self._threads
        inputs = inputs_of(step, tensors)
        with record_row_calls() as calls:
            result = self.results[step.name] = run_step(step, tensors, threads)
        outputs = list(result) if isinstance(result, tuple) else [result]

        def again() -> None:
            for row_call in calls:
                row_call.run()

        if isinstance(step.problem, Matmul):
            x, w = operands(step.problem, inputs)
            call: PackedCall | PlainCall
            if isinstance(w, PackedWeights):
                call = PackedCall(x, w, step.schedule, threads, activations_for(step.problem, x))
            else:
                call = PlainCall(x, w, step.schedule, threads)
            total, added = result.reshape(step.problem.batch, step.problem.m, -1), addends(inputs)

            def multiply() -> None:
                np.copyto(total, call.run())
                for addend in added:
                    np.add(total, addend, total)
                again()  # the rounding

            if np.may_share_memory(call.source, inputs["x"]) and np.may_share_memory(total, result):
                return multiply
        elif isinstance(step.problem, Attention):
            q = inputs["q"].reshape(-1, step.problem.heads, step.problem.head_dim)
            if RepeatedAttention.serves(step.problem, q) and np.may_share_memory(q, inputs["q"]):
                return self._attend(
                    step, RepeatedAttention(step.problem, q, inputs["cache"], result, step.schedule, threads)
                )
        elif "v" in inputs:
            return self._write(step, inputs)
        elif calls and all(_works_in(call, [*inputs.values(), *outputs]) for call in calls):
            return again
        return lambda: self._run_afresh(step)

    def _attend(self, step: Step, call: RepeatedAttention) -> Callable[[], None]:
        names = [step.inputs[role].tensor for role in ("cache", "block_table", "kv_lens", "q_lens")]

        def attend() -> None:
            cache, *lengths = [self.tensors[name] for name in names]
            if call.reads(cache):
                call.run(cache, *lengths)
            else:
                self._run_afresh(step)

        return attend

    def _write(self, step: Step, inputs: Tensors) -> Callable[[], None]:
        call = RepeatedWrite(inputs["cache"], inputs["x"], inputs["v"])
        cache, slots = step.inputs["cache"].tensor, step.inputs["slots"].tensor

        def write() -> None:
            nonlocal call
            if self.tensors[cache] is call.cache:
                call.run(self.tensors[slots])
            else:
                self._run_afresh(step)
                call = RepeatedWrite(self.tensors[cache], inputs["x"], inputs["v"])

        return write

    def _run_afresh(self, step: Step) -> None:
        """Later steps were recorded on the old results' buffers, so the new ones are copied there."""
        old = {name: self.tensors.get(name) for name in (step.name, f"{step.name}.scale")}
        run_step(step, self.tensors, self._threads)
        for name, buffer in old.items():
            if isinstance(buffer, np.ndarray):
                np.copyto(buffer, self.tensors[name])
                self.tensors[name] = buffer


def _works_in(call: RowCall, tensors: list[Any]) -> bool:
    """False if it was given a copy or a value that NumPy worked out, either of which would go stale."""
    arrays = [tensor for tensor in tensors if isinstance(tensor, np.ndarray)]
    return all(any(np.may_share_memory(used, array) for array in arrays) for used in call.arrays)
