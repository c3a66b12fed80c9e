"""Serving as work for a worker process: small arguments in, results of bounded size out."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from tilescope.kernels.arrays import Array
from tilescope.run import wire
from tilescope.run.progress import Progress, quiet
from tilescope.serving.checkpoint import hub_checkpoint, open_checkpoint
from tilescope.serving.opened_step import OpenedStep, open_step
from tilescope.serving.quality import Quality, compare_formats, layer_tensors, sample_texts
from tilescope.serving.records import MOST_LANES, DeviceLog, Outcomes
from tilescope.serving.replay import Replayed, replay
from tilescope.serving.report import LATENCIES, summarise
from tilescope.serving.request import make_trace
from tilescope.serving.sampling import Sampling
from tilescope.serving.scenario import Scenario
from tilescope.serving.session import Frame, Generating, Session
from tilescope.serving.settings import Policy, Prices, Stretch, Target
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


class ModelSource(Value):
    name: str
    may_be_folder: bool = False  # never for a visitor's text


@dataclass(frozen=True, eq=False)
class Overview:
    summary: dict[str, Any]
    first_requests: Outcomes
    devices: list[DeviceLog]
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
    return Overview(summarise(replayed), replayed.outcomes.take(slice(MOST_LANES)), replayed.devices, curves)


def one_step(source: TraceSource, scenario: Scenario, progress: Progress = quiet, **which: Any) -> OpenedStep:
    return open_step(source.trace(scenario, progress), scenario, **which, progress=progress)


def sweep_settings(
    source: TraceSource, scenario: Scenario, target: Target, progress: Progress = quiet
) -> Swept:
    return sweep_serving(source.trace(scenario, progress), scenario, target, progress=progress)


@lru_cache(maxsize=1)
def _session(model: ModelSource) -> Session:
    return Session((open_checkpoint if model.may_be_folder else hub_checkpoint)(model.name))


def _open(model: ModelSource, progress: Progress) -> Session:
    progress("Fetching the checkpoint, if this is its first use", 0.0)
    return _session(model)


def generate(
    model: ModelSource,
    prompts: Sequence[str],
    how: Generating,
    policy: Policy,
    sampling: Sampling,
    attempt: int = 0,
    progress: Progress = quiet,
) -> Frame:
    """Frames travel as progress reports: see `frame_in`. `attempt` tells repeated requests apart."""
    for frame in _open(model, progress).stream(prompts, how, policy, sampling, progress=progress):
        made = sum(answer.output_tokens for answer in frame.answers)
        progress(json.dumps(wire.encode(frame)), made / (how.max_output * len(frame.answers)))
    return frame


def frame_in(stage: str) -> Frame | None:
    frame: Frame | None = wire.decode(json.loads(stage)) if stage.startswith("{") else None
    return frame


def quality(model: ModelSource, text: str, progress: Progress = quiet) -> list[Quality]:
    session, (passage, calibration) = _open(model, progress), sample_texts()
    encode = session.text.encode
    return compare_formats(
        session.checkpoint, encode(text or passage), encode(calibration), progress=progress
    )


def real_layer(
    model: ModelSource, how: Generating, text: str, layer: int, progress: Progress = quiet
) -> tuple[int, dict[str, Array]]:
    """The number of layers, and this one's tensors."""
    session = _open(model, progress)
    network, tokens = session.network(how, progress), session.text.encode(text or sample_texts()[0])
    return network.model.layers, layer_tensors(network, tokens, layer)
