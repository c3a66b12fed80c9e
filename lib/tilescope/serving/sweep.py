"""Finds the page size, cache format and batch limit that carry a trace within a target, on fewest devices.

Each setting replays the trace's busiest stretch on one replica, at higher and lower loads, to find the
highest that meets the target, and so the replicas that it needs. The best is then replayed on those.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import numpy as np

from tilescope.run.progress import Progress, quiet
from tilescope.serving.cache_error import attention_error
from tilescope.serving.replay import replay
from tilescope.serving.report import costs
from tilescope.serving.scenario import Scenario
from tilescope.serving.settings import MAX_PAGES, MAX_REPLICAS, Target
from tilescope.serving.trace import MAX_SECONDS, Trace
from tilescope.spec.errors import InputError
from tilescope.spec.formats import FORMATS, FormatName

PAGE_SIZES = (16, 64, 256)
CACHE_DTYPES: tuple[FormatName, ...] = ("bf16", "int8", "fp8", "int4")
BATCH_LIMITS = (16, 64, 256)
_LEAST_LOAD, _MOST_LOAD = 1e-4, 1e6
_PRECISION = 1.02  # of the load that is found
_TIE = _PRECISION**1.5  # loads closer than this are not told apart
_NOISE = 1.1  # in the highest load, from which requests share a replica
_MOST_BACKLOG = 0.03  # a server keeps up if its queue drains within this share of the arrivals' span
_LONGER = 10  # the best setting is replayed on this many times the requests
_MORE_REPLICAS = (1, 1.1, 1.3, 2)  # and, while it misses the target there, with these times the replicas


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


@dataclass(frozen=True)
class Swept:
    """What a sweep found."""

    target: Target
    peak_requests_per_s: float  # of the busiest stretch, at the scenario's own load
    best: SweepPoint | None  # on all its replicas, at the scenario's own load; None if nothing qualifies
    best_requests: int  # that it was replayed on
    points: list[SweepPoint]  # each setting on one replica at its highest load, the best first

    def best_of_each_format(self) -> list[SweepPoint]:
        """The choice between cost and accuracy, from the most exact format down."""
        best = {point.cache_dtype: point for point in reversed(self.points) if point.meets}
        return sorted(best.values(), key=lambda point: point.attention_error)


class _Guess(NamedTuple):
    load: float
    stride: float  # the factor of a search's first step from there


def sweep_serving(
    trace: Trace,
    scenario: Scenario,
    target: Target | None = None,
    page_sizes: Sequence[int] = PAGE_SIZES,
    cache_dtypes: Sequence[FormatName] = CACHE_DTYPES,
    batch_limits: Sequence[int] = BATCH_LIMITS,
    progress: Progress = quiet,
) -> Swept:
    """Tries each format with each batch limit, and then the other page sizes with each format's best."""
    if not (page_sizes and cache_dtypes and batch_limits):
        raise InputError("give at least one each of page_sizes, cache_dtypes and batch_limits")
    target = target or Target()
    stretch, longer = (_stretch(trace, times * target.sweep_requests) for times in (1, _LONGER))
    work = len(cache_dtypes) * (len(batch_limits) + len(page_sizes) - 1) + _LONGER / 3  # in searches
    points: list[SweepPoint] = []

    def staged(stage: str) -> Progress:
        return lambda *_: progress(stage, len(points) / work)

    def search(page_size: int, cache_dtype: FormatName, max_seqs: int, guess: _Guess) -> None:
        changed = _with_cache(scenario, page_size, cache_dtype).change(max_seqs=max_seqs, replicas=1)
        stage = staged(f"Pages of {page_size}, {cache_dtype}, {max_seqs} sequences")
        points.append(_highest_load(stretch, changed, target, guess, stage))

    other_sizes = sorted(page_sizes)
    middle_size = other_sizes.pop(len(page_sizes) // 2)  # small pages are slow to replay
    for max_seqs, cache_dtype in product(batch_limits, cache_dtypes):
        search(middle_size, cache_dtype, max_seqs, _guess(points, cache_dtype, max_seqs, scenario))
    for near in {point.cache_dtype: point for point in reversed(_ranked(points, target))}.values():
        for page_size in other_sizes:
            search(page_size, near.cache_dtype, near.max_seqs, _Guess(near.load, _PRECISION))
    points, best = _ranked(points, target), None
    if _qualifies(points[0], target):
        best = _as_it_would_run(longer, scenario, target, points[0], staged("Replaying the best"))
    peak_rate = len(stretch) / stretch.seconds * scenario.serving.load
    return Swept(target, peak_rate, best, len(longer), points)


def _stretch(trace: Trace, requests: int) -> Trace:
    """The busiest requests in a row. A short trace is repeated, since it would forgive a growing queue."""
    stretch = trace.busiest(requests)
    if not stretch.seconds:
        raise InputError(
            f"{len(stretch):,} requests of {trace.name} arrive at one moment, so they have no rate for a "
            "sweep to vary; give exact arrival times, or raise sweep_requests"
        )
    return stretch.repeated(requests)


def _with_cache(scenario: Scenario, page_size: int, cache_dtype: FormatName) -> Scenario:
    """A pool that was sized by hand keeps its bytes."""
    changed = scenario.change(page_size=page_size, cache_dtype=cache_dtype)
    if not (given := scenario.serving.pages):
        return changed
    pages = given * scenario.page_bytes(scenario.model) // changed.page_bytes(scenario.model)
    return changed.change(pages=min(max(1, pages), MAX_PAGES))


def _guess(earlier: list[SweepPoint], cache_dtype: FormatName, max_seqs: int, scenario: Scenario) -> _Guess:
    """A format gains about as much over the last one as it did with the last batch limit."""
    if not earlier:
        return _Guess(scenario.serving.load, _PRECISION**32)
    last = earlier[-1]
    before = next((point for point in reversed(earlier) if point.cache_dtype == cache_dtype), None)
    if before and last.max_seqs != max_seqs:
        return _Guess(before.load, _PRECISION**2)
    if before:
        return _Guess(last.load * before.load / earlier[earlier.index(before) - 1].load, _PRECISION)
    same_size = FORMATS[last.cache_dtype].bits == FORMATS[cache_dtype].bits
    return _Guess(last.load, _PRECISION if same_size else _PRECISION**4)


def _highest_load(
    trace: Trace, scenario: Scenario, target: Target, guess: _Guess, progress: Progress
) -> SweepPoint:
    """Strides from the guess until the target is crossed, and then bisects.

    Below the scenario's own load, the replica gets a share of the requests at their own times. Slowing the
    trace down would leave it all of those that arrive together. If no load meets the target, this gives the
    lowest.
    """
    own_load = scenario.serving.load
    least = min(max(_LEAST_LOAD, 2 * trace.seconds / MAX_SECONDS), own_load)

    def at(load: float) -> SweepPoint:
        replicas = math.ceil(own_load / load * (1 - 1e-12))  # own_load / 3 needs three, whatever the rounding
        changed = scenario.change(load=min(load * replicas, _MOST_LOAD))
        point = _replayed(trace.dealt(replicas), changed, target, progress)
        return replace(point, load=load, replicas=replicas, devices=replicas * point.devices)

    load, stride = min(max(guess.load, least), _MOST_LOAD), guess.stride
    met = missed = None
    while not (met and missed and missed.load / met.load < _TIE):
        point = at(load)
        met, missed = (point, missed) if point.meets else (met, point)
        if met and missed:
            load = math.sqrt(met.load * missed.load)
            continue
        further = min(load * stride, _MOST_LOAD) if met else max(load / stride, least)
        if further == load:
            return point
        load, stride = further, stride**2
    # Each count of replicas is dealt other requests, so one fewer may still meet the target.
    if met.replicas > 1 and (load := own_load / (met.replicas - 1)) < _NOISE * met.load:
        return fewer if (fewer := at(load)).meets else met
    return met


def _as_it_would_run(
    trace: Trace, scenario: Scenario, target: Target, point: SweepPoint, progress: Progress
) -> SweepPoint:
    chosen = _with_cache(scenario, point.page_size, point.cache_dtype).change(max_seqs=point.max_seqs)
    tried = []
    for replicas in sorted({math.ceil(point.replicas * more) for more in _MORE_REPLICAS}):
        if replicas <= MAX_REPLICAS:
            found = _replayed(trace, chosen.change(replicas=replicas), target, progress)
        else:
            one = _replayed(trace.dealt(replicas), chosen.change(replicas=1), target, progress)
            rate, devices = replicas * one.requests_per_s, replicas * one.devices
            found = replace(one, replicas=replicas, devices=devices, requests_per_s=rate)
        tried.append(found)
        if found.meets:
            return found
    return tried[0]


def _replayed(trace: Trace, scenario: Scenario, target: Target, progress: Progress) -> SweepPoint:
    replayed = replay(trace, scenario, progress)
    serving, outcomes = scenario.serving, replayed.outcomes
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


def _qualifies(point: SweepPoint, target: Target) -> bool:
    return point.meets and 100 * point.attention_error <= target.max_error


def _ranked(points: list[SweepPoint], target: Target) -> list[SweepPoint]:
    """By fewest refusals, fewest replicas, the most exact format, the highest load and the least memory."""

    def rank(point: SweepPoint) -> tuple[float, ...]:
        highest = max(other.load for other in points if other.cache_dtype == point.cache_dtype)
        load = highest if point.load * _TIE > highest else point.load
        shortfalls = not _qualifies(point, target), not point.meets, point.refused
        return *shortfalls, point.replicas, point.attention_error, -load, point.peak_cache_bytes

    return sorted(points, key=rank)
