"""Finds the page size, cache format and batch limit that carry a trace within a target, on fewest devices.

Each setting replays the trace's busiest stretch on one replica, at higher and lower loads, to find the
highest that meets the target, and so the replicas that it needs. The best is then replayed on those.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilescope.run.progress import Progress, quiet
from tilescope.serving.cache_error import attention_error
from tilescope.serving.load_search import PRECISION, TIE, LoadSearch
from tilescope.serving.pricing import cache_as_priced
from tilescope.serving.scenario import Scenario
from tilescope.serving.settings import MAX_PAGES, MAX_REPLICAS, Target
from tilescope.serving.sweep_point import SweepPoint, point_of, try_replay
from tilescope.serving.trace import Trace
from tilescope.sim import get_machine
from tilescope.spec.errors import InputError, check_type
from tilescope.spec.formats import FormatName

PAGE_SIZES = (16, 64, 256)
CACHE_DTYPES: tuple[FormatName, ...] = ("bf16", "int8", "fp8", "int4")
BATCH_LIMITS = (16, 64, 256)
_WIDE_STRIDE = PRECISION**32  # of a search that has no good guess
_SAME_MEMORY = 1.01  # or a full pool would favour whichever setting leaves it a little smaller
_HELD_BACK = 0.5  # with a mean batch past this share of the limit, a higher limit is likely to gain much
_LONGER = 10  # the best setting is replayed on this many times the requests
_MORE_REPLICAS = (1, 1.1, 1.3, 2)  # and, while it misses the target there, with these times the replicas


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


def sweep_serving(
    trace: Trace,
    scenario: Scenario,
    target: Target | None = None,
    page_sizes: Sequence[int] = PAGE_SIZES,
    cache_dtypes: Sequence[FormatName] = CACHE_DTYPES,
    batch_limits: Sequence[int] = BATCH_LIMITS,
    progress: Progress = quiet,
) -> Swept:
    """Finds each format's best batch limit, and then the best page size of each format that could win."""
    check_type("trace", trace, Trace, "make_trace")
    check_type("scenario", scenario, Scenario, "make_scenario")
    if not (page_sizes and cache_dtypes and batch_limits):
        raise InputError("give at least one each of page_sizes, cache_dtypes and batch_limits")
    target = target or Target()
    stretch, longer = (_stretch(trace, times * target.sweep_requests) for times in (1, _LONGER))
    searches = len(cache_dtypes) + len(batch_limits) + len(page_sizes) - 2  # at least

    def report(stage: str) -> None:
        progress(stage, len(sweep.points) / (max(searches, len(sweep.points) + 1) + _LONGER / 3))

    sweep, limits, other_sizes = (
        _Sweep(stretch, scenario, target, report),
        sorted(batch_limits),
        sorted(page_sizes),
    )
    middle_size = other_sizes.pop(len(page_sizes) // 2)  # small pages are slow to replay
    sweep.every_limit(middle_size, cache_dtypes[0], limits)
    for cache_dtype in cache_dtypes[1:]:
        sweep.best_limit(middle_size, cache_dtype, limits)
    for near in {point.cache_dtype: point for point in reversed(sweep.ranked())}.values():
        if _could_win(near, sweep.ranked()[0], target):
            for page_size in other_sizes:
                sweep.measure(_Setting(page_size, near.cache_dtype, near.max_seqs), near.load, PRECISION)
    sweep.every_limit(
        middle_size, sweep.ranked()[0].cache_dtype, limits
    )  # to show what the others would cost
    points, best = _confirmed(
        longer, scenario, target, sweep.ranked(), lambda *_: report("Replaying the best")
    )
    peak_rate = len(stretch) / stretch.seconds * scenario.serving.load
    return Swept(target, peak_rate, best, len(longer), points)


class _Setting(NamedTuple):
    page_size: int
    cache_dtype: FormatName
    max_seqs: int


class _Sweep:
    """The settings that have been measured. Each search starts from what the others found."""

    def __init__(
        self, trace: Trace, scenario: Scenario, target: Target, report: Callable[[str], None]
    ) -> None:
        self._trace, self._scenario, self._target, self._report = trace, scenario, target, report
        self._searches: dict[tuple[object, ...], LoadSearch] = {}
        self.points: dict[_Setting, SweepPoint] = {}

    def ranked(self, cache_dtype: FormatName | None = None) -> list[SweepPoint]:
        points = [point for point in self.points.values() if cache_dtype in (None, point.cache_dtype)]
        return _ranked(points, self._target)

    def measure(self, setting: _Setting, guess: float, stride: float) -> SweepPoint:
        point, cache_dtype = self._search(setting).highest(guess, stride), setting.cache_dtype
        error = attention_error(self._scenario.model.kind(), cache_dtype)
        self.points[setting] = replace(point, cache_dtype=cache_dtype, attention_error=error)
        return self.points[setting]

    def every_limit(self, page_size: int, cache_dtype: FormatName, limits: list[int]) -> None:
        """From the lowest, up to one that is never reached."""
        guess, stride = self._scenario.serving.load, _WIDE_STRIDE
        for max_seqs in limits:
            setting = _Setting(page_size, cache_dtype, max_seqs)
            if alike := [
                point for point in self.points.values() if point.max_seqs == max_seqs and point.meets
            ]:
                guess, stride = alike[-1].load, PRECISION**2
            guess, stride, search = (
                self.measure(setting, guess, stride).load,
                PRECISION**2,
                self._search(setting),
            )
            if not search.reached_limit:
                break
            if search.fullness > _HELD_BACK:
                guess, stride = 2 * guess, PRECISION**16

    def best_limit(self, page_size: int, cache_dtype: FormatName, limits: list[int]) -> None:
        """Starts with the last format's best limit, and measures another only if it could be as good."""
        last = self.ranked([*self.points][-1].cache_dtype)[0]
        first = _Setting(page_size, cache_dtype, last.max_seqs)
        load = self.measure(first, last.load, PRECISION**4 if last.meets else _WIDE_STRIDE).load
        for max_seqs in limits:
            setting = first._replace(max_seqs=max_seqs)
            if setting != first and self._search(setting).meets(load / TIE):
                self.measure(setting, load / TIE, TIE)
            if max_seqs >= first.max_seqs and not self._search(setting).reached_limit:
                break

    def _search(self, setting: _Setting) -> LoadSearch:
        """Formats that are stored and priced alike share one, as int8 and fp8 do on an accelerator."""
        page_size, cache_dtype, max_seqs = setting
        scenario = _with_cache(self._scenario, page_size, cache_dtype).change(max_seqs=max_seqs, replicas=1)
        models = [scenario.model, scenario.draft_model, *(found.model for found in scenario.classes)]
        machine, stage = (
            get_machine(scenario.machine),
            f"Pages of {page_size}, {cache_dtype}, {max_seqs} sequences",
        )
        key = (
            page_size,
            max_seqs,
            *(cache_as_priced(scenario.served(model), machine) for model in models if model),
        )
        search = LoadSearch(self._trace, scenario, self._target, lambda *_: self._report(stage))
        return self._searches.setdefault(key, search)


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


def _could_win(point: SweepPoint, leader: SweepPoint, target: Target) -> bool:
    """Whether another page size could put this point's format first."""
    if not _qualifies(leader, target):
        return True
    unbeatable = leader.replicas == 1 and not leader.refused  # by a less exact format
    return point.attention_error <= (leader.attention_error if unbeatable else target.max_error / 100)


def _confirmed(
    trace: Trace, scenario: Scenario, target: Target, points: list[SweepPoint], progress: Progress
) -> tuple[list[SweepPoint], SweepPoint | None]:
    """The points with the winner first, and the winner as it would run on a longer trace.

    If the first needs more replicas there, another format may do without them.
    """

    def on(replicas: int, point: SweepPoint, give_up_on: Target | None) -> SweepPoint | None:
        share = replicas if replicas > MAX_REPLICAS else 1  # one replica then stands for them all
        chosen = _with_cache(scenario, point.page_size, point.cache_dtype)
        chosen = chosen.change(max_seqs=point.max_seqs, replicas=replicas // share)
        dealt = trace.dealt(share) if share > 1 else trace
        replayed, whole = try_replay(dealt, chosen, give_up_on, progress, history=True)
        if not whole:
            return None
        one = point_of(replayed, target)
        return replace(
            one, replicas=replicas, devices=share * one.devices, requests_per_s=share * one.requests_per_s
        )

    if not _qualifies(first := points[0], target):
        return points, None
    rivals = {point.cache_dtype: point for point in reversed(points) if point.refused <= first.refused}
    trials = {
        (math.ceil(point.replicas * more), points.index(point))
        for point in rivals.values()
        if _qualifies(point, target)
        for more in _MORE_REPLICAS
    }
    for replicas, place in sorted(trials, key=lambda trial: (trial[0], points[trial[1]].attention_error)):
        if (found := on(replicas, points[place], target)) and found.meets:
            return [points[place], *points[:place], *points[place + 1 :]], found
    return points, on(first.replicas, first, None)


def _qualifies(point: SweepPoint, target: Target) -> bool:
    return point.meets and 100 * point.attention_error <= target.max_error


def _ranked(points: list[SweepPoint], target: Target) -> list[SweepPoint]:
    """By fewest refusals, fewest replicas, the most exact format, the highest load and the least memory."""

    def standing(point: SweepPoint) -> tuple[float, ...]:
        highest = max(other.load for other in points if other.cache_dtype == point.cache_dtype)
        load = highest if point.load * TIE > highest else point.load
        shortfalls = not _qualifies(point, target), not point.meets, point.refused
        return *shortfalls, point.replicas, point.attention_error, -load

    standings = {point: standing(point) for point in points}

    def rank(point: SweepPoint) -> tuple[float, ...]:
        least = min(other.peak_cache_bytes for other in points if standings[other] == standings[point])
        memory = max(point.peak_cache_bytes, _SAME_MEMORY * least)
        return *standings[point], memory, point.max_seqs, point.page_size

    return sorted(points, key=rank)
