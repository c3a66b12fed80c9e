"""When two sets of timings can be told apart. Only ranks are used, so one disturbed sample changes little."""

from collections.abc import Sequence
from math import log1p, sqrt

import numpy as np

from tilescope.sim.pipeline import Floats

MARGIN = 0.02  # a gap smaller than this moves with the placement of the data, so it is never a win
SURE, LIKELY = 2.33, 1.0  # deviations: wrong 1 time in 100, and 1 in 6
_MEDIAN_STEP = 0.954  # between two normal draws, in deviations


def is_slower(
    times: Sequence[float], than: Sequence[float], paired: bool, margin: float = MARGIN, doubt: float = SURE
) -> bool:
    """Slower by more than the margin: by a rank test, or in every comparison if there are too few for one.

    `paired` timings come from the same rounds, which takes out a computer's drift (Wilcoxon's test).
    Others are compared each with each (Mann and Whitney's).
    """
    if paired:
        count = min(len(times), len(than))
        ratios = np.log(times[:count]) - np.log(than[:count])
        gaps = (ratios[:, None] + ratios)[np.triu_indices(count)] / 2
        variance = count * (count + 1) * (2 * count + 1) / 24
    else:
        gaps = np.log(times)[:, None] - np.log(than)
        variance = gaps.size * (len(times) + len(than) + 1) / 12
    lost = int((gaps > log1p(margin)).sum())
    return bool(lost == gaps.size or lost - gaps.size / 2 >= doubt * sqrt(variance))


def paces(timings: Sequence[Sequence[float]], paired: bool) -> Floats:
    """The log of each one's typical time, against the others in the same round if they are paired."""
    if not paired:
        return np.array([np.median(np.log(times)) for times in timings])
    logs = np.log(timings)
    return np.asarray(np.median(logs - np.median(logs, axis=0), axis=1))


def tied_for_first(
    timings: Sequence[Sequence[float]], paired: bool, margin: float = MARGIN, doubt: float = SURE
) -> list[int]:
    """The places of those that cannot be told from the fastest, which comes first."""
    order = np.argsort(paces(timings, paired), kind="stable").tolist()
    return [at for at in order if not is_slower(timings[at], timings[order[0]], paired, margin, doubt)]


def noise(logs: Sequence[Sequence[float]] | Floats) -> float:
    """The deviation of one log time, from each schedule's repeats. A few disturbed ones change it little."""
    steps = np.abs(np.concatenate([np.diff(each) for each in logs]))
    return float(np.median(steps) / _MEDIAN_STEP) if steps.size else 0.0
