"""Finds the page size, cache format and batch limit that meet a latency target at least cost.

A device costs the same busy or idle, so the cheapest setting is the one that carries most traffic within the
target. Each setting replays the trace's busiest stretch on one replica, faster and slower, to find that load.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from tilescope.run.execution import execute
from tilescope.run.progress import Progress, quiet
from tilescope.serving.replay import Replayed, replay
from tilescope.serving.report import costs
from tilescope.serving.scenario import Scenario
from tilescope.serving.settings import MAX_PAGES, Target
from tilescope.serving.trace import MAX_SECONDS, Trace
from tilescope.spec.errors import InputError
from tilescope.spec.experiment import Experiment
from tilescope.spec.formats import FormatName
from tilescope.spec.models import Model

PAGE_SIZES = (16, 64, 256)
CACHE_FORMATS: tuple[FormatName, ...] = ("bf16", "int8", "fp8", "int4")
BATCH_LIMITS = (16, 64, 256)
_LEAST_LOAD, _MOST_LOAD = 1e-4, 1e6
_PRECISION = 1.02  # of the load that is found
_MOST_BACKLOG = 0.03  # a server keeps up if its queue drains within this share of the arrivals' span
_ERROR_KEYS = 1024


@dataclass(frozen=True)
class SweepPoint:
    """One setting on one replica, at its highest load; or at the lowest tried, if none meets the target."""

    page_size: int
    cache_dtype: FormatName
    max_seqs: int
    pages: int | None  # None: as many as fit
    meets: bool
    load: float  # times the rate of the trace's busiest stretch
    requests_per_s: float
    replicas: int  # that carry that stretch, at the scenario's own load
    ttft_ms: float  # at the target's percentile
    tpot_ms: float
    refused: int
    peak_cache_bytes: int  # on one device
    attention_error: float  # see `attention_error`
    cost_per_million_tokens: float | None


def sweep_serving(
    trace: Trace,
    scenario: Scenario,
    target: Target | None = None,
    page_sizes: Sequence[int] = PAGE_SIZES,
    cache_dtypes: Sequence[FormatName] = CACHE_FORMATS,
    batch_limits: Sequence[int] = BATCH_LIMITS,
    progress: Progress = quiet,
) -> list[SweepPoint]:
    """Every combination, the best first: those that meet the target, by refusals and then by cost."""
    target = target or Target()
    stretch = trace.busiest(target.sweep_requests)
    if not stretch.seconds:
        raise InputError(
            f"{len(stretch):,} requests of {trace.name} arrive at one moment, so they have no rate for a "
            "sweep to vary; give exact arrival times, or raise sweep_requests"
        )
    search = _Search(stretch.repeated(target.sweep_requests), scenario, target)
    settings = list(product(batch_limits, cache_dtypes, page_sizes))
    points: list[SweepPoint] = []
    for max_seqs, cache_dtype, page_size in settings:
        stage = f"Pages of {page_size}, {cache_dtype}, {max_seqs} sequences"
        changed = _with_cache(scenario, page_size, cache_dtype).change(max_seqs=max_seqs, replicas=1)

        def report(_: str, share: float, stage: str = stage) -> None:
            progress(stage, len(points) / len(settings))

        points.append(search.highest_load(changed, points, report))
    return sorted(points, key=_rank)


def best_of_each_format(points: list[SweepPoint]) -> list[SweepPoint]:
    """Of a sweep's points that meet the target: the choice between cost and accuracy."""
    best: dict[str, SweepPoint] = {}
    for point in points:
        if point.meets:
            best.setdefault(point.cache_dtype, point)
    return list(best.values())


def attention_error(model: Model, cache_dtype: FormatName) -> float:
    """The largest change that a format makes to one layer's attention, over its largest output.

    It is measured on the kernels, with the model's heads and Gaussian data.
    """
    problem = model.kind().attention(dtype=cache_dtype, batch=1, q_len=1, kv_len=_ERROR_KEYS)
    verdict = execute(Experiment(problem=problem)).verdict
    return verdict.storage_error / verdict.output_size


def _with_cache(scenario: Scenario, page_size: int, cache_dtype: FormatName) -> Scenario:
    """A pool that was sized by hand keeps its bytes."""
    changed = scenario.change(page_size=page_size, cache_dtype=cache_dtype)
    if not (given := scenario.serving.pages):
        return changed
    pages = given * scenario.page_bytes(scenario.model) // changed.page_bytes(scenario.model)
    return changed.change(pages=min(max(1, pages), MAX_PAGES))


def _rank(point: SweepPoint) -> tuple[bool, int, float, float, int]:
    """At one price, the more exact format is the better, and then the one that needs less memory."""
    cost = float(f"{point.cost_per_million_tokens or np.inf:.3g}")
    return not point.meets, point.refused, cost, point.attention_error, point.peak_cache_bytes


class _Search:
    def __init__(self, trace: Trace, scenario: Scenario, target: Target) -> None:
        self._trace, self._scenario, self._target = trace, scenario, target
        self._least_load = max(_LEAST_LOAD, 2 * trace.seconds / MAX_SECONDS)
        self._errors: dict[FormatName, float] = {}

    def highest_load(self, scenario: Scenario, earlier: list[SweepPoint], progress: Progress) -> SweepPoint:
        """Strides from the last setting's load until the target is crossed, and then bisects."""
        load = next((point.load for point in reversed(earlier) if point.meets), 1.0)
        only_pages_differ = bool(earlier) and earlier[-1].cache_dtype == scenario.serving.cache_dtype
        stride = _PRECISION if only_pages_differ else _PRECISION**4
        met = missed = None
        while True:
            point = self._judge(replay(self._trace, scenario.change(load=load), progress))
            met, missed = (point, missed) if point.meets else (met, point)
            if met and missed:
                if missed.load / met.load < _PRECISION**1.5:
                    return met
                load = math.sqrt(met.load * missed.load)
                continue
            further = min(load * stride, _MOST_LOAD) if met else max(load / stride, self._least_load)
            if further == load:
                return point
            load, stride = further, stride**2

    def _judge(self, replayed: Replayed) -> SweepPoint:
        serving, outcomes, target = replayed.scenario.serving, replayed.outcomes, self._target
        ttft, tpot = (
            float(np.percentile(times, target.percentile)) if len(times) else 0.0
            for times in (outcomes.ttft_ms, outcomes.tpot_ms)
        )
        span, refused = float(outcomes.arrival[-1]), int(np.isnan(outcomes.finish).sum())
        keeps_up = bool(np.fmax.reduce(outcomes.admitted) <= span * (1 + _MOST_BACKLOG))
        if serving.cache_dtype not in self._errors:
            self._errors[serving.cache_dtype] = attention_error(self._scenario.model, serving.cache_dtype)
        return SweepPoint(
            page_size=serving.page_size,
            cache_dtype=serving.cache_dtype,
            max_seqs=serving.max_seqs,
            pages=serving.pages,
            meets=keeps_up and ttft <= target.ttft_ms and tpot <= target.tpot_ms,
            load=serving.load,
            requests_per_s=len(outcomes.arrival) / span,
            replicas=math.ceil(self._scenario.serving.load / serving.load),
            ttft_ms=ttft,
            tpot_ms=tpot,
            refused=refused,
            peak_cache_bytes=max(device.peak_cache_bytes for device in replayed.devices),
            attention_error=self._errors[serving.cache_dtype],
            # Traffic goes on after the stretch, so its last answers' time is not billed to it.
            cost_per_million_tokens=costs(replayed, span)["cost_per_million_tokens"],
        )
