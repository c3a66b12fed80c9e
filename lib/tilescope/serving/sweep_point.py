"""Judges one replay against a sweep's target."""

import math
from dataclasses import dataclass
from itertools import islice

import numpy as np

from tilescope.run.progress import Progress
from tilescope.serving.cache_error import attention_error
from tilescope.serving.records import History, Outcomes
from tilescope.serving.replay import Replayed, run_replicas, set_up
from tilescope.serving.report import costs
from tilescope.serving.scenario import Scenario
from tilescope.serving.settings import Target
from tilescope.serving.trace import Trace
from tilescope.spec.formats import FormatName

_MOST_BACKLOG = 0.03  # a server keeps up if its queue drains within this share of the arrivals' span


@dataclass(frozen=True)
class SweepPoint:
    """One setting, and its simulated figures in one replay."""

    page_size: int
    cache_dtype: FormatName
    max_seqs: int
    pages: int | None  # None: as many as fit
    replicas: int  # that the trace needs
    devices: int  # in all those replicas
    meets: bool  # the latency targets, with a queue that does not grow
    load: float  # times the trace's rate
    requests_per_s: float
    ttft_ms: float  # at the target's percentile
    tpot_ms: float
    refused: int
    weight_bytes: int  # like the next two, on one device
    cache_bytes: int
    peak_cache_bytes: int
    attention_error: float
    cost_per_million_tokens: float | None


def try_replay(
    trace: Trace, scenario: Scenario, give_up_on: Target | None, progress: Progress, history: bool = False
) -> tuple[Replayed, bool]:
    """A replay, and whether it is whole: it ends as soon as it is certain to miss `give_up_on`."""
    outcomes, replicas = set_up(trace, scenario)
    if not history:  # whose samples cut runs of decodes short, and take half of a short replay's time
        for replica in replicas:
            replica.log.history = History(next_time=math.inf)
    replayed = Replayed(trace, scenario, outcomes, [replica.log for replica in replicas])
    between_checks = max(32, len(trace) // 16)  # batches; a check reads every request
    for _ in islice(run_replicas(replicas, progress), 0, None, between_checks):
        if give_up_on and must_miss(outcomes, give_up_on):
            return replayed, False
    return replayed, True


def must_miss(outcomes: Outcomes, target: Target) -> bool:
    """Whether so many requests have been late that the others cannot save the percentile."""
    requests = len(outcomes.arrival)
    place = math.floor(target.percentile / 100 * (requests - 1) * (1 - 1e-12))  # among the sorted times
    ttft_ms = 1e3 * (outcomes.first_token - outcomes.arrival)
    late = max(
        np.count_nonzero(ttft_ms > target.ttft_ms), np.count_nonzero(outcomes.tpot_ms > target.tpot_ms)
    )
    return bool(late >= requests - place)


def point_of(replayed: Replayed, target: Target) -> SweepPoint:
    trace, scenario, outcomes = replayed.trace, replayed.scenario, replayed.outcomes
    serving = scenario.serving
    ttft, tpot = (
        float(np.percentile(times, target.percentile)) if len(times) else 0.0
        for times in (outcomes.ttft_ms, outcomes.tpot_ms)
    )
    span = float(outcomes.arrival[-1])
    keeps_up = bool(np.fmax.reduce(outcomes.admitted) <= span * (1 + _MOST_BACKLOG))
    fullest = max(replayed.replicas, key=lambda replica: replica.peak_cache_bytes)
    return SweepPoint(
        page_size=serving.page_size,
        cache_dtype=serving.cache_dtype,
        max_seqs=serving.max_seqs,
        pages=serving.pages,
        replicas=serving.replicas,
        devices=replayed.devices_paid,
        meets=keeps_up and ttft <= target.ttft_ms and tpot <= target.tpot_ms,
        load=serving.load,
        requests_per_s=len(trace) / span,
        ttft_ms=ttft,
        tpot_ms=tpot,
        refused=int(np.isnan(outcomes.finish).sum()),
        weight_bytes=fullest.weight_bytes,
        cache_bytes=fullest.cache_bytes,
        peak_cache_bytes=fullest.peak_cache_bytes,
        attention_error=attention_error(scenario.model.kind(), serving.cache_dtype),
        # Traffic goes on after the stretch, so its last answers' time is not billed to it.
        cost_per_million_tokens=costs(replayed, span)["cost_per_million_tokens"],
    )
