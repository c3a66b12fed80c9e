"""Runs an experiment's list of steps: for its results, for each step's time, and for each step's trace."""

import time
from collections.abc import Sequence
from functools import partial

import numpy as np

from tilescope.kernels.native import Trace, record_trace
from tilescope.layers.step import Step
from tilescope.plan.grid import TASK
from tilescope.run.progress import Progress
from tilescope.run.replay import Replay
from tilescope.run.steps import run_step
from tilescope.run.steps_case import StepsCase
from tilescope.run.timing import Timing, summarise, time_call


class StepRuns:
    """Making one runs the steps once. A layer is then replayed, as it is for its users; a single
    operation is called in full each time, and stores its result in its own format.
    """

    def __init__(self, steps: Sequence[Step], case: StepsCase, threads: int) -> None:
        self._steps, self.tensors = steps, dict(case.tensors)
        if len(steps) > 1:
            replay = Replay(steps, self.tensors, threads)
            self._actions, self.results = replay.actions, replay.results
        else:
            self._actions = [partial(run_step, steps[0], self.tensors, threads, wide=False)]
            self.results = {steps[0].name: self._actions[0]()}

    def timings(self, progress: Progress) -> tuple[Timing, list[Timing]]:
        """Of the whole list, and of each step inside it: which finds the CPU's caches as it would in use."""
        laps: list[list[float]] = []

        def call() -> None:
            marks = [time.perf_counter()]
            for action in self._actions:
                action()
                marks.append(time.perf_counter())
            laps.append(marks)

        whole = time_call(call, progress)
        return whole, [summarise(seconds) for seconds in np.diff(laps).T.tolist()]

    def traces(self) -> list[Trace]:
        """A write to a cache follows no plan, so its trace is empty."""
        found = []
        for step, action in zip(self._steps, self._actions, strict=True):
            with record_trace() as traces:
                action()
            # After a matmul comes the rounding of its result. A join has a call for each of its parts.
            found.append(side_by_side(traces) if step.problem.op == "transfer" else traces[0])
        return found


def side_by_side(traces: list[Trace]) -> Trace:
    none = np.zeros(0, np.int64)
    joined = Trace(np.zeros(0, TASK), none, np.zeros(0), np.zeros(0), none)
    for part in traces:
        tasks, start = part.tasks.copy(), joined.end_us.max(initial=0)
        tasks["column"] += (joined.tasks["column"] + joined.tasks["columns"]).max(initial=0)
        joined = Trace(
            np.append(joined.tasks, tasks),
            np.append(joined.thread, part.thread),
            np.append(joined.start_us, start + part.start_us),
            np.append(joined.end_us, start + part.end_us),
            np.append(joined.tiles, part.tiles),
        )
    return joined
