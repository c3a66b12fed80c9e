"""The highest load at which one setting, on one replica, meets a target."""

import math
from dataclasses import replace

from tilescope.run.progress import Progress
from tilescope.serving.scenario import Scenario
from tilescope.serving.settings import Target
from tilescope.serving.sweep_point import SweepPoint, point_of, try_replay
from tilescope.serving.trace import MAX_SECONDS, Trace

PRECISION = 1.02  # of the load that is found
TIE = PRECISION**1.5  # loads closer than this are not told apart
_LEAST_LOAD, _MOST_LOAD = 1e-4, 1e6
_NOISE = 1.1  # in the highest load, from which requests share a replica


class LoadSearch:
    """Replays a trace at several loads, each only once.

    Below the scenario's own load, the replica gets a share of the requests at their own times. Slowing the
    trace down would leave it all of those that arrive together.
    """

    def __init__(self, trace: Trace, scenario: Scenario, target: Target, progress: Progress) -> None:
        self._trace, self._scenario, self._target, self._progress = trace, scenario, target, progress
        self._own_load = scenario.serving.load
        self._least = min(max(_LEAST_LOAD, 2 * trace.seconds / MAX_SECONDS), self._own_load)
        self._tried: dict[float, SweepPoint | None] = {}
        self.found: SweepPoint | None = None
        self.reached_limit = False  # if no replay did, a higher batch limit would only take the pool's memory
        self.fullness = 0.0  # the mean batch over that limit, at the highest load that met the target

    def meets(self, load: float) -> bool:
        point = self._at(min(max(load, self._least), _MOST_LOAD))
        return bool(point and point.meets)

    def highest(self, load: float, stride: float) -> SweepPoint:
        """Strides from a guess until the target is crossed, then bisects. If no load meets it: the lowest."""
        self.found = self.found or self._search(min(max(load, self._least), _MOST_LOAD), stride)
        return self.found

    def _search(self, load: float, stride: float) -> SweepPoint:
        met, missed = None, 0.0
        while not (met and missed and missed / met.load < TIE):
            point = self._at(load)
            met, missed = (point, missed) if point and point.meets else (met, load)
            if met and missed:
                load = self._rounded(math.sqrt(met.load * missed), met.load)
                continue
            further = min(load * stride, _MOST_LOAD) if met else max(load / stride, self._least)
            if point and further == load:
                return point
            load, stride = self._rounded(further, met.load) if met else further, stride**2
        # Each count of replicas is dealt other requests, so one fewer may still meet the target.
        if met.replicas > 1 and (load := self._own_load / (met.replicas - 1)) < _NOISE * met.load:
            return fewer if (fewer := self._at(load)) and fewer.meets else met
        return met

    def _rounded(self, load: float, met: float) -> float:
        """A load just past that of a whole number of replicas says less than that one, which comes next."""
        whole = self._own_load / self._replicas(load)
        return whole if max(met, load / PRECISION) < whole and whole not in self._tried else load

    def _replicas(self, load: float) -> int:
        return math.ceil(self._own_load / load * (1 - 1e-12))  # a third needs three, whatever the rounding

    def _at(self, load: float) -> SweepPoint | None:
        if load not in self._tried:
            self._tried[load] = self._replay(load)
        return self._tried[load]

    def _replay(self, load: float) -> SweepPoint | None:
        """None for a miss that was ended early. The lowest load's figures are wanted even if it misses."""
        replicas, limit = self._replicas(load), self._scenario.serving.max_seqs
        scenario = self._scenario.change(load=min(load * replicas, _MOST_LOAD))
        give_up_on = self._target if load > self._least else None
        replayed, whole = try_replay(self._trace.dealt(replicas), scenario, give_up_on, self._progress)
        samples = max((found.samples for found in scenario.classes), default=1)
        self.reached_limit |= any(log.peak_seats + samples > limit for log in replayed.replicas)
        if not whole:
            return None
        if (point := point_of(replayed, self._target)).meets:
            batch = max(log.sequence_steps / max(log.steps, 1) for log in replayed.replicas)
            self.fullness = max(self.fullness, batch / limit)
        return replace(point, load=load, replicas=replicas, devices=replicas * point.devices)
