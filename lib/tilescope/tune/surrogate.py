"""Decides what to measure next: the simulator's ranking, corrected by what has been measured so far.

The log of measured over simulated time is a Gaussian process over the knobs. So a measurement also speaks
for its neighbours, and a knob whose effect the simulator misjudges is found out after a few.
"""

from collections.abc import Mapping
from math import log2
from typing import Any

import numpy as np

from tilescope.sim.pipeline import Floats
from tilescope.tune.ranking import Ranking

MOST_CONSIDERED = 4096  # the best in simulation
_KNOB_ERROR = 0.06  # of the simulator: the part that follows single knobs
_JOINT_ERROR = 0.05  # the part that follows their combination
_SLOPE_ERROR = 0.35  # by which it may overstate or understate every gap
_LEVEL_ERROR = 10.0  # its absolute times hardly matter
_NOISE = 0.025
_REACH = 0.9  # doublings of a knob over which the error stays alike
_OPTIMISM = 1.0  # deviations
_TRUST = 4  # measurements that the sizes of the errors above count for
_SCALES = 0.7, 2.0  # of those sizes, that the measurements may show
_WORST_MISS = 0.4  # a disturbed timing may teach no more than this


class Surrogate:
    def __init__(self, ranking: Ranking) -> None:
        count = min(ranking.legal, MOST_CONSIDERED)
        # The ranking's first stays first, though its equals may be lower in the last digits.
        self._prior = np.log(ranking.predicted_us[:count] / ranking.predicted_us[0]).clip(0)
        axes = [_likeness(values) for values in zip(*ranking.rows[:count], strict=True)]
        self._axes = [(codes, alike) for codes, alike in axes if len(alike) > 1]
        self._columns: dict[int, Floats] = {}

    def pick(self, times: Mapping[int, float], tried: set[int], count: int) -> tuple[list[int], float]:
        """The places to measure next, and the share of the best time that the first of them may well save.

        `times` has what was measured, by place. Each pick counts as made, so the next lies elsewhere.
        """
        known = [place for place in times if place < len(self._prior)]
        mean, scale = self._prior, 1.0
        if known:
            misses = np.log([times[place] for place in known]) - self._prior[known]
            misses = (misses - np.median(misses)).clip(None, _WORST_MISS)
            mean = mean + self._weights(known).T @ misses
            scale = self._error_scale(known, misses)
        picks: list[int] = []
        promise = 0.0
        untried = np.ones(len(mean), bool)
        untried[[place for place in tried if place < len(mean)]] = False
        for _ in range(min(count, int(untried.sum()))):
            hopes = np.where(untried, mean - scale * _OPTIMISM * self._deviation(known + picks), np.inf)
            picks.append(int(hopes.astype(np.float32).argmin()))
            untried[picks[-1]] = False
            if len(picks) == 1:
                promise = float(mean[known].min() - hopes[picks[0]]) if known else 1.0
        return picks, promise

    def _covariances(self, places: list[int]) -> Floats:
        """[place, candidate]."""
        for place in places:
            if place not in self._columns:
                alike = [table[codes[place], codes] for codes, table in self._axes] or [1.0]
                self._columns[place] = (
                    _LEVEL_ERROR**2
                    + _SLOPE_ERROR**2 * self._prior[place] * self._prior
                    + _KNOB_ERROR**2 * np.mean(alike, axis=0)
                    + _JOINT_ERROR**2 * np.prod(alike, axis=0)
                )
        return np.array([self._columns[place] for place in places])

    def _precision(self, places: list[int]) -> Floats:
        among = self._covariances(places)[:, places] + _NOISE**2 * np.eye(len(places))
        return np.asarray(np.linalg.inv(among))

    def _weights(self, places: list[int]) -> Floats:
        # einsum keeps BLAS asleep: its threads would spin beside the next timing.
        return np.asarray(np.einsum("ij,jk->ik", self._precision(places), self._covariances(places)))

    def _error_scale(self, places: list[int], misses: Floats) -> float:
        """Where the simulator has missed by more than usual, candidates further down may hold the best."""
        surprise = misses @ self._precision(places) @ misses
        return float(np.sqrt((surprise + _TRUST) / (len(places) + _TRUST)).clip(*_SCALES))

    def _deviation(self, places: list[int]) -> Any:
        if not places:
            return 0.0
        own = _LEVEL_ERROR**2 + (_SLOPE_ERROR * self._prior) ** 2 + _KNOB_ERROR**2 + _JOINT_ERROR**2
        return np.sqrt(np.maximum(own - (self._weights(places) * self._covariances(places)).sum(axis=0), 0))


def _likeness(values: tuple[Any, ...]) -> tuple[Any, Floats]:
    """Each candidate's code for one knob, and how alike each two codes are, from 0 to 1."""
    codes = {value: code for code, value in enumerate(dict.fromkeys(values))}
    if all(isinstance(value, tuple) for value in codes):
        points = np.log2(list(codes))
    elif all(type(value) is int for value in codes):
        # A split of 0 is one split longer than any other.
        points = np.array([[log2(value or 2 * max(codes) or 1)] for value in codes])
    else:
        points = np.eye(len(codes)) / 4  # a switch, or a loop order
    distances = ((points[:, None] - points) ** 2).sum(axis=-1)
    return np.array([codes[value] for value in values]), np.exp(-distances / (2 * _REACH**2))
