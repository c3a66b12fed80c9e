"""Wall-clock time of a kernel call, as its user would see it: with validation and planning."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

from tilescope.run.progress import Progress, quiet

_SECONDS = 0.25  # to spend on repeats
_FEWEST, _MOST = 3, 25
_SLOW_SECONDS = 0.8  # calls that take this long together vary little, so fewer will do


@dataclass(frozen=True)
class Timing:
    """Measured on this CPU, after a warm-up call, with the data wherever that call left it."""

    median_us: float
    best_us: float
    worst_us: float
    repeats: int


def time_call(call: Callable[[], object], progress: Progress = quiet) -> Timing:
    """The caller has already made the warm-up call."""
    seconds: list[float] = []
    while len(seconds) < _FEWEST or (len(seconds) < _MOST and sum(seconds) < _SECONDS):
        progress("Timing the kernel", min(1.0, max(len(seconds) / _MOST, sum(seconds) / _SECONDS)))
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
        if sum(seconds) > _SLOW_SECONDS:
            break
    return summarise(seconds)


def summarise(seconds: list[float]) -> Timing:
    return Timing(median(seconds) * 1e6, min(seconds) * 1e6, max(seconds) * 1e6, len(seconds))
