"""Replays as work for a worker process: small arguments in, results of bounded size out."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilescope.kernels.arrays import Array
from tilescope.run.progress import Progress, quiet
from tilescope.serving.opened_step import OpenedStep, open_step
from tilescope.serving.records import MOST_LANES, Outcomes, ReplicaLog
from tilescope.serving.replay import Replayed, replay
from tilescope.serving.report import LATENCIES, summarise
from tilescope.serving.request import make_trace
from tilescope.serving.scenario import Scenario
from tilescope.serving.settings import Prices, Stretch, Target
from tilescope.serving.sweep import Swept, sweep_serving
from tilescope.serving.trace import Trace
from tilescope.serving.trace_files import read_trace
from tilescope.serving.workload import Workload
from tilescope.spec.value import Value

CURVE_PERCENTILES = np.linspace(0, 100, 201)


class TraceSource(Value):
    """A generated workload; or a file that is never written again, with the `name` that messages give it."""

    source: str = "chat"
    name: str = ""
    workload: Workload = Workload()
    stretch: Stretch = Stretch()

    def trace(self, scenario: Scenario, progress: Progress) -> Trace:
        if not self.name:
            return make_trace(self.source, scenario, self.workload)
        if self.source not in _last_file:
            _last_file.clear()
            _last_file[self.source] = read_trace(self.source, self.name, progress)
        return _last_file[self.source].between(self.stretch.start, self.stretch.duration)


@dataclass(frozen=True, eq=False)
class Overview:
    summary: dict[str, Any]
    first_requests: Outcomes
    replicas: list[ReplicaLog]
    curves: dict[str, Array]  # each latency at CURVE_PERCENTILES


_last_file: dict[str, Trace] = {}
_last_replay: dict[tuple[TraceSource, Scenario], Replayed] = {}


def overview(source: TraceSource, scenario: Scenario, progress: Progress = quiet) -> Overview:
    """A change of prices alone is not replayed again."""
    if (key := (source, scenario.replace(prices=Prices()))) not in _last_replay:
        _last_replay.clear()
        _last_replay[key] = replay(source.trace(scenario, progress), scenario, progress)
    replayed = replace(_last_replay[key], scenario=scenario)
    latencies = {name: getattr(replayed.outcomes, name) for name in LATENCIES}
    curves = {
        name: np.percentile(times, CURVE_PERCENTILES) for name, times in latencies.items() if len(times)
    }
    return Overview(summarise(replayed), replayed.outcomes.take(slice(MOST_LANES)), replayed.replicas, curves)


def one_step(source: TraceSource, scenario: Scenario, progress: Progress = quiet, **which: Any) -> OpenedStep:
    return open_step(source.trace(scenario, progress), scenario, **which, progress=progress)


def sweep_settings(
    source: TraceSource, scenario: Scenario, target: Target, progress: Progress = quiet
) -> Swept:
    return sweep_serving(source.trace(scenario, progress), scenario, target, progress=progress)
