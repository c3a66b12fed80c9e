"""Finds the page size, cache format and batch limit that meet a latency target at least cost.

A device costs the same busy or idle, so the cheapest setting is the one that carries most traffic within the
target. Each setting is replayed at higher and lower loads to find that point.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from tilescope.run.progress import Progress, quiet
from tilescope.serving.replay import Replayed, replay
from tilescope.serving.report import costs
from tilescope.serving.scenario import Scenario
from tilescope.serving.settings import MAX_PAGES, Target
from tilescope.serving.trace import Trace
from tilescope.spec.formats import FORMATS, FormatName

PAGE_SIZES = (16, 64, 256)
CACHE_FORMATS: tuple[FormatName, ...] = ("bf16", "fp8", "int4")
BATCH_LIMITS = (16, 64, 256)
_LEAST_LOAD, _MOST_LOAD = 2.0**-12, 2.0**12
_PRECISION = 1.02  # of the load that is found


@dataclass(frozen=True)
class SweepPoint:
    """Its figures are those at `load`; or, if no load meets the target, at the lowest that was tried."""

    page_size: int
    cache_dtype: FormatName
    max_seqs: int
    pages: int | None  # None: as many as fit
    meets: bool
    load: float  # times the trace's rate
    ttft_ms: float  # at the target's percentile
    tpot_ms: float
    refused: int
    cost_per_million_tokens: float | None


def sweep(
    trace: Trace,
    scenario: Scenario,
    target: Target,
    page_sizes: Sequence[int] = PAGE_SIZES,
    formats: Sequence[FormatName] = CACHE_FORMATS,
    batch_limits: Sequence[int] = BATCH_LIMITS,
    progress: Progress = quiet,
) -> list[SweepPoint]:
    """The best first. Among those that meet the target, fewer refusals go before a lower cost."""
    trace, points, load = trace.head(target.sweep_requests), [], 1.0
    settings = list(product(batch_limits, formats, page_sizes))
    for done, (max_seqs, cache_dtype, page_size) in enumerate(settings):
        changed = scenario.change(page_size=page_size, cache_dtype=cache_dtype, max_seqs=max_seqs)
        if given := scenario.serving.pages:  # a pool that was sized by hand keeps its bytes
            before, after = (
                side.serving.page_size * side.served(side.model).bytes_per_token
                for side in (scenario, changed)
            )
            changed = changed.change(pages=min(max(1, given * before // after), MAX_PAGES))
        progress(f"Pages of {page_size}, {cache_dtype}, {max_seqs} sequences", done / len(settings))
        points.append(_highest_load(trace, changed, target, load))
        load = points[-1].load if points[-1].meets else load
    return sorted(points, key=_rank)


def _rank(point: SweepPoint) -> tuple[bool, int, float, int]:
    """At one price, the more exact format is the better."""
    cost = float(f"{point.cost_per_million_tokens or np.inf:.3g}")
    return not point.meets, point.refused, cost, -FORMATS[point.cache_dtype].bits


def _highest_load(trace: Trace, scenario: Scenario, target: Target, load: float) -> SweepPoint:
    met = missed = None
    stride = 1.1  # the last setting's load is usually near
    while True:
        point = _judge(replay(trace, scenario.change(load=load)), target)
        met, missed = (point, missed) if point.meets else (met, point)
        if met and missed:
            if missed.load < met.load * _PRECISION:
                return met
            load = (met.load * missed.load) ** 0.5
        elif load >= _MOST_LOAD if met else load <= _LEAST_LOAD:
            return point
        else:
            load = min(load * stride, _MOST_LOAD) if met else max(load / stride, _LEAST_LOAD)
            stride **= 3


def _judge(replayed: Replayed, target: Target) -> SweepPoint:
    serving, outcomes = replayed.scenario.serving, replayed.outcomes
    ttft, tpot = (
        float(np.percentile(times, target.percentile)) if len(times) else 0.0
        for times in (outcomes.ttft_ms, outcomes.tpot_ms)
    )
    refused = int(np.isnan(outcomes.finish).sum())
    meets = refused < len(outcomes.finish) and ttft <= target.ttft_ms and tpot <= target.tpot_ms
    return SweepPoint(
        serving.page_size, serving.cache_dtype, serving.max_seqs, serving.pages, meets, serving.load,
        ttft, tpot, refused, costs(replayed)["cost_per_million_tokens"],
    )  # fmt: skip
