"""Replays a trace in simulation: routes its requests to devices, and runs each to the end."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tilescope.run.progress import Progress, quiet
from tilescope.serving.classes import STANDARD, route
from tilescope.serving.device import Device
from tilescope.serving.records import DeviceLog, Outcomes
from tilescope.serving.scenario import Scenario
from tilescope.serving.sequence import Batch
from tilescope.serving.trace import MAX_SECONDS, Trace
from tilescope.spec.errors import InputError

_BATCHES_PER_REPORT = 128
_SECONDS_BEFORE_FORECAST = 5


@dataclass(frozen=True, eq=False)
class Replayed:
    """What happened to each request, and on each device."""

    trace: Trace
    scenario: Scenario
    outcomes: Outcomes
    devices: list[DeviceLog]

    @property
    def seconds(self) -> float:
        """From the first arrival to the last token."""
        return float(np.fmax.reduce(self.outcomes.finish, initial=0.0))

    @property
    def devices_paid(self) -> int:
        """Every replica of every model that got a request, busy or not."""
        serving = self.scenario.serving
        return len({device.model for device in self.devices}) * serving.replicas * serving.tensor_parallel


def replay(trace: Trace, scenario: Scenario, progress: Progress = quiet) -> Replayed:
    """Serves the whole trace. `summarise` turns the result into figures."""
    outcomes, devices = set_up(trace, scenario)
    for _ in run_devices(devices, progress):
        pass
    return Replayed(trace, scenario, outcomes, [device.log for device in devices])


def run_devices(devices: list[Device], progress: Progress) -> Iterator[tuple[Batch, float]]:
    """Each device's batches with their seconds, one device after another, reporting progress."""
    began, done, requests = time.monotonic(), 0, sum(device.requests for device in devices)
    for device in devices:
        for number, priced in enumerate(device.batches()):
            if not number % _BATCHES_PER_REPORT:
                share = (done + device.taken) / requests
                progress(_stage(time.monotonic() - began, share), share)
            yield priced
        done += device.requests


def _stage(seconds: float, share: float) -> str:
    minutes_left = seconds * (1 - share) / share / 60 if share else 0
    if seconds < _SECONDS_BEFORE_FORECAST or minutes_left < 1:
        return "Replaying"
    return f"Replaying, {minutes_left:,.0f} min to go (set a duration to replay a part)"


def set_up(trace: Trace, scenario: Scenario) -> tuple[Outcomes, list[Device]]:
    """Outcomes that are still empty, and each device that gets a request; the main model's come first."""
    serving, classes = scenario.serving, (*scenario.classes, STANDARD)
    if trace.seconds / serving.load > MAX_SECONDS:
        raise InputError(f"at a load of {serving.load:g}, the requests would take over 30 years; raise it")
    chosen = route(trace.class_names, trace.classes, trace.prompts, scenario.classes)
    context = np.array([found.context_tokens for found in classes], np.int32)
    limit = np.array([found.max_output for found in classes], np.int32)
    outcomes = Outcomes(
        arrival=trace.arrivals if serving.load == 1 else trace.arrivals / serving.load,
        admitted=np.full(len(trace), np.nan),
        first_token=np.full(len(trace), np.nan),
        finish=np.full(len(trace), np.nan),
        prompt=trace.prompts + context[chosen],
        output=trace.outputs.clip(1, limit[chosen]),  # reading a prompt always gives one token
        classes=chosen,
        device=np.zeros(len(trace), np.int32),
    )
    models = [found.model or scenario.model for found in classes]
    devices: list[Device] = []
    for model in dict.fromkeys([scenario.model, *models]):
        requests = np.flatnonzero(np.array([other == model for other in models])[chosen])
        for replica in range(min(serving.replicas, len(requests))):
            own = requests[replica :: serving.replicas]
            outcomes.device[own] = len(devices)
            devices.append(Device(scenario, model, replica, trace, outcomes, own))
    return outcomes, devices
