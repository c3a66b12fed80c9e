"""When two sets of timings can be told apart. Only ranks are used, so one disturbed sample changes little."""

from collections.abc import Sequence
from math import sqrt
from statistics import median

import numpy as np

MARGIN = 0.02  # a gap smaller than this moves with the placement of the data, so it is never a win
_Z = 2.33  # one-sided, 1%


def is_slower(times: Sequence[float], than: Sequence[float], margin: float = MARGIN) -> bool:
    """Slower by more than the margin: in a Mann-Whitney test, or in every pair if there are too few for one."""
    pairs = len(times) * len(than)
    lost = int((np.array(times)[:, None] > (1 + margin) * np.array(than)).sum())
    return lost == pairs or lost - pairs / 2 >= _Z * sqrt(pairs * (len(times) + len(than) + 1) / 12)


def tied_for_first(timings: Sequence[Sequence[float]], margin: float = MARGIN) -> list[int]:
    """The places of those that cannot be told from the one with the lowest median."""
    leader = min(timings, key=median)
    return [place for place, times in enumerate(timings) if not is_slower(times, leader, margin)]
