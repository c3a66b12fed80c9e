"""Replays a trace in simulation: routes its requests to devices, and runs each to the end."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tilescope.run.progress import Progress, quiet
from tilescope.serving.classes import STANDARD, route
from tilescope.serving.device import Device
from tilescope.serving.records import DeviceLog, Outcomes
from tilescope.serving.scenario import Scenario
from tilescope.serving.sequence import Batch
from tilescope.serving.trace import Trace

_BATCHES_PER_REPORT = 256


@dataclass(frozen=True, eq=False)
class Replayed:
    trace: Trace
    scenario: Scenario
    outcomes: Outcomes
    devices: list[DeviceLog]

    @property
    def seconds(self) -> float:
        """From the first arrival to the last token."""
        return float(np.fmax.reduce(self.outcomes.finish, initial=0.0))


def replay(trace: Trace, scenario: Scenario, progress: Progress = quiet) -> Replayed:
    outcomes, devices = set_up(trace, scenario)
    for device in devices:
        for _ in watched(device, len(trace), progress, sum(other.taken for other in devices)):
            pass
    return Replayed(trace, scenario, outcomes, [device.log for device in devices])


def watched(
    device: Device, requests: int, progress: Progress, done: int = 0
) -> Iterator[tuple[Batch, float]]:
    for number, priced in enumerate(device.batches()):
        if not number % _BATCHES_PER_REPORT:
            progress("Replaying", (done + device.taken) / requests)
        yield priced


def set_up(trace: Trace, scenario: Scenario) -> tuple[Outcomes, list[Device]]:
    """Outcomes that are still empty, and a device for each model that gets a request; the main one first."""
    classes = (*scenario.classes, STANDARD)
    chosen = route(trace.class_names, trace.classes, trace.prompts, scenario.classes)
    context, limit = (
        np.array([getattr(found, name) for found in classes], np.int32)[chosen]
        for name in ("context_tokens", "max_output")
    )
    arrival = trace.arrivals / scenario.serving.load
    arrival -= arrival.min()
    admitted, first_token, finish = np.full((3, len(trace)), np.nan)
    # Reading a prompt always gives one token, even if the trace kept none.
    prompt, output = trace.prompts + context, trace.outputs.clip(1, limit)
    outcomes = Outcomes(arrival, admitted, first_token, finish, prompt, output, np.zeros_like(prompt), chosen)

    order, models = np.argsort(arrival, kind="stable"), [found.model or scenario.model for found in classes]
    devices = []
    for model in dict.fromkeys([scenario.model, *models]):
        requests = order[np.array([other == model for other in models])[chosen[order]]]
        if len(requests):
            devices.append(Device(scenario, model, trace, classes, outcomes, requests))
    return outcomes, devices
