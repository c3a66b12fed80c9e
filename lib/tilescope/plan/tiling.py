"""Array arithmetic that all plans share. Each function takes scalars or arrays, and broadcasts."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from tilescope.spec.errors import InputError

Ints = NDArray[np.int64]
_Count = TypeVar("_Count", int, Ints)

UNBOUNDED = 1 << 30  # stands for "no window", "no chunk" or "no split" in an array of lengths


def least_limit(*limits: int | None) -> int:
    """The smallest of some optional lengths, such as a window and a chunk; UNBOUNDED if there is none."""
    return min([UNBOUNDED, *filter(None, limits)])


def ceil_div(total: _Count, part: Any) -> _Count:
    quotient: _Count = -(-total // part)
    return quotient


def round_up(total: _Count, multiple: Any) -> _Count:
    rounded: _Count = total + -total % multiple
    return rounded


def unroll(counts: Ints) -> tuple[Ints, Ints]:
    """Counts [2, 0, 3] -> the run of each item, [0, 0, 2, 2, 2], and its place there, [0, 1, 0, 1, 2]."""
    run = np.arange(len(counts)).repeat(counts)
    return run, np.arange(len(run)) - (counts.cumsum() - counts)[run]


def cells_touched(begin: Any, end: Any, size: Any) -> Ints:
    """How many cells of a grid that starts at 0 the range [begin, end) meets."""
    return np.asarray(((end - 1) // size - begin // size + 1) * (end > begin))


def check_count(count: int, limit: int, what: str, fix: str) -> None:
    if count > limit:
        raise InputError(f"this schedule makes {count:,} {what}, and the limit is {limit:,}; {fix}")
