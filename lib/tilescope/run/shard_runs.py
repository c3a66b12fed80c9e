"""Runs each device's steps on this CPU, one device after another."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilescope.check.collectives import expect_collective
from tilescope.check.diff import Expected
from tilescope.kernels.collectives import run_collective
from tilescope.kernels.native import Trace, record_trace
from tilescope.layers.step import Step
from tilescope.run.progress import Progress
from tilescope.run.step_runs import side_by_side
from tilescope.run.steps import Tensors, run_step
from tilescope.run.timing import Timing, summarise, time_call
from tilescope.spec.problem import Transfer


class ShardRuns:
    """As StepRuns. Results and traces are the first device's; a step's time is that of all devices."""

    def __init__(
        self, lists: Mapping[int, Sequence[Step]], shards: Mapping[int, Tensors], threads: int
    ) -> None:
        self._steps = {device: {step.name: step for step in steps} for device, steps in lists.items()}
        self._shown, self._threads = next(iter(lists)), threads
        self.shards = {device: dict(tensors) for device, tensors in shards.items()}
        self.tensors = self.results = self.shards[self._shown]
        self._run()

    def timings(self, progress: Progress) -> tuple[Timing, list[Timing]]:
        laps: list[list[float]] = []
        whole = time_call(lambda: laps.append(self._run()), progress)
        return whole, [summarise(seconds) for seconds in np.diff(laps).T.tolist()]

    def traces(self) -> list[Trace]:
        """NumPy's steps follow no plan, so their traces are empty."""
        found = []
        for step in self._steps[self._shown].values():
            with record_trace() as traces:
                if not step.peers:
                    run_step(step, self.tensors, self._threads)
            found.append(side_by_side([]) if step.peers or step.compute else traces[0])
        return found

    def expect_collective(self, step: Step) -> Expected:
        assert isinstance(step.problem, Transfer)
        return expect_collective(step.problem, self._contributions(step), step.peers.index(self._shown))

    def _run(self) -> list[float]:
        """The first device has every step that any has. Returns the clock before each, and at the end."""
        marks = [time.perf_counter()]
        for name in self._steps[self._shown]:
            for device, steps in self._steps.items():
                if (step := steps.get(name)) is None:
                    continue
                if not step.peers:
                    run_step(step, self.shards[device], self._threads)
                elif device == step.peers[0]:
                    assert isinstance(step.problem, Transfer)
                    results = run_collective(step.problem, self._contributions(step))
                    for peer, result in zip(step.peers, results, strict=True):
                        self.shards[peer][name] = result
            marks.append(time.perf_counter())
        return marks

    def _contributions(self, step: Step) -> list[Any]:
        return [self.shards[peer][self._steps[peer][step.name].inputs["x"].tensor] for peer in step.peers]
