"""Replays a trace in simulation: routes its requests to replicas, and runs each to the end."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tilescope.run.progress import Progress, quiet
from tilescope.serving.classes import STANDARD, route
from tilescope.serving.records import Outcomes, ReplicaLog
from tilescope.serving.replica import Replica
from tilescope.serving.scenario import Scenario
from tilescope.serving.sequence import Batch
from tilescope.serving.trace import MAX_SECONDS, Trace
from tilescope.spec.errors import InputError, check_type

_BATCHES_PER_REPORT = 128
_SECONDS_BEFORE_FORECAST = 5


@dataclass(frozen=True, eq=False)
class Replayed:
    """What happened to each request, and on each replica."""

    trace: Trace
    scenario: Scenario
    outcomes: Outcomes
    replicas: list[ReplicaLog]

    @property
    def seconds(self) -> float:
        """From the first arrival to the last token."""
        return float(np.fmax.reduce(self.outcomes.finish, initial=0.0))

    @property
    def devices_paid(self) -> int:
        """Every replica of every model that got a request, busy or not."""
        serving = self.scenario.serving
        return len({replica.model for replica in self.replicas}) * serving.replicas * serving.tensor_parallel


def replay(trace: Trace, scenario: Scenario, progress: Progress = quiet) -> Replayed:
    """Serves the whole trace. `summarise` turns the result into figures."""
    outcomes, replicas = set_up(trace, scenario)
    for _ in run_replicas(replicas, progress):
        pass
    return Replayed(trace, scenario, outcomes, [replica.log for replica in replicas])


def run_replicas(replicas: list[Replica], progress: Progress) -> Iterator[tuple[Batch, float]]:
    """Each replica's batches with their seconds, one replica after another, reporting progress."""
    began, done, requests = time.monotonic(), 0, sum(replica.requests for replica in replicas)
    for replica in replicas:
        for number, priced in enumerate(replica.batches()):
            if not number % _BATCHES_PER_REPORT:
                share = (done + replica.taken) / requests
                progress(_stage(time.monotonic() - began, share), share)
            yield priced
        done += replica.requests


def _stage(seconds: float, share: float) -> str:
    minutes_left = seconds * (1 - share) / share / 60 if share else 0
    if seconds < _SECONDS_BEFORE_FORECAST or minutes_left < 1:
        return "Replaying"
    return f"Replaying, {minutes_left:,.0f} min to go (set a duration to replay a part)"


def set_up(trace: Trace, scenario: Scenario) -> tuple[Outcomes, list[Replica]]:
    """Outcomes that are still empty, and each replica that gets a request; the main model's come first."""
    check_type("trace", trace, Trace, "make_trace")
    check_type("scenario", scenario, Scenario, "make_scenario")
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
        replica=np.zeros(len(trace), np.int32),
    )
    models = [found.model or scenario.model for found in classes]
    replicas: list[Replica] = []
    for model in dict.fromkeys([scenario.model, *models]):
        requests = np.flatnonzero(np.array([other == model for other in models])[chosen])
        for number in range(min(serving.replicas, len(requests))):
            own = requests[number :: serving.replicas]
            outcomes.replica[own] = len(replicas)
            replicas.append(Replica(scenario, model, number, trace, outcomes, own))
    return outcomes, replicas
