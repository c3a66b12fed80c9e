"""Runs each device's list of steps on this CPU: for the results, the times and the traces."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from tilescope.kernels.arrays import Array
from tilescope.kernels.collectives import run_collective
from tilescope.kernels.native import Trace, record_trace
from tilescope.layers.step import Step
from tilescope.plan.grid import TASK
from tilescope.plan.links import message_width
from tilescope.run.progress import Progress
from tilescope.run.replay import Replay
from tilescope.run.steps import Tensors, run_step
from tilescope.run.timing import Timing, summarise, time_call
from tilescope.spec.problem import Transfer

DeviceSteps = Mapping[int, Mapping[str, Step]]  # the first device has every step that any has


class Runs:
    """Making one runs the steps once: each on one device after another, and then the next.

    Results and traces are the first device's, and a step's time is that of all devices. With `replay`, for
    one device, later runs skip validation, as they do for the users of a layer's runner.
    """

    def __init__(self, steps: DeviceSteps, shards: Mapping[int, Tensors], threads: int, replay: bool) -> None:
        self._steps, self._threads = steps, threads
        self.device = next(iter(steps))
        self.steps = steps[self.device]
        self.shards = {device: dict(tensors) for device, tensors in shards.items()}
        self.tensors = self.shards[self.device]
        self._actions: list[Callable[[], object]]  # one for each step
        if replay:
            recorded = Replay(list(self.steps.values()), self.tensors, threads)
            self._actions, self.results = recorded.actions, recorded.results
        else:
            self._actions = [partial(self._run_everywhere, name) for name in self.steps]
            self.results = {name: self._run_everywhere(name) for name in self.steps}

    def timings(self, progress: Progress) -> tuple[Timing, dict[str, Timing]]:
        """Of the whole list, and of each step in it, where the CPU's caches are as they would be in use."""
        laps: list[list[float]] = []

        def run_all() -> None:
            marks = [time.perf_counter()]
            for action in self._actions:
                action()
                marks.append(time.perf_counter())
            laps.append(marks)

        whole = time_call(run_all, progress)
        return whole, dict(zip(self.steps, map(summarise, np.diff(laps).T.tolist()), strict=True))

    def traces(self) -> dict[str, Trace]:
        """Collectives, NumPy's steps and writes to a cache follow no plan, so their traces are empty."""
        found = {}
        for (name, step), action in zip(self.steps.items(), self._actions, strict=True):
            if step.peers or step.compute:
                found[name] = _side_by_side([])
                continue
            with record_trace() as traces:
                action()
            # A join has a call for each of its parts. Elsewhere, later calls round, or are another device's.
            found[name] = _side_by_side(traces) if step.problem.op == "transfer" else traces[0]
        return found

    def contributions(self, step: Step) -> list[Array]:
        """What each of a collective's peers brings to it."""
        return [self.shards[peer][self._steps[peer][step.name].inputs["x"].tensor] for peer in step.peers]

    def _run_everywhere(self, name: str) -> Any:
        """Returns the first device's result."""
        results = {}
        for device, steps in self._steps.items():
            if name not in steps or device in results:
                continue
            step = steps[name]
            if isinstance(step.problem, Transfer) and step.peers:
                sent = [rows.reshape(-1, message_width(step.problem)) for rows in self.contributions(step)]
                for peer, rows in zip(step.peers, run_collective(step.problem, sent), strict=True):
                    results[peer] = self.shards[peer][name] = rows.reshape(-1, step.problem.width)
            else:  # an operation by itself has no next kernel, so it stores its result in its own format
                results[device] = run_step(step, self.shards[device], self._threads, wide=len(steps) > 1)
        return results[self.device]


def _side_by_side(traces: list[Trace]) -> Trace:
    """One trace for calls that ran one after another, each on the next columns."""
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
