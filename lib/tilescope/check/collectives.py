"""What a collective must leave on one device: its plain meaning, and what the links' format may change."""

from collections.abc import Sequence

import numpy as np

from tilescope.check.diff import Expected
from tilescope.check.row_reference import wide
from tilescope.check.tolerance import UNIT, storage_bound
from tilescope.kernels.arrays import Array
from tilescope.spec.formats import FORMATS
from tilescope.spec.problem import Transfer


def expect_collective(problem: Transfer, shards: Sequence[Array], device: int) -> Expected:
    """All that the links add counts as the kernel's error."""
    exact = _meaning(problem, [wide(shard) for shard in shards], device)
    # No running sum is larger than the sum of the magnitudes, and each device rounds at most once.
    sizes = _meaning(problem, [np.abs(wide(shard)) for shard in shards], device).astype(np.float32)
    roundings = problem.devices if "reduce" in str(problem.collective) else 1
    step = sizes.max(axis=1, keepdims=True) / 127 if problem.dtype == "int8" else 1.0
    tolerance = roundings * (1.01 * storage_bound(sizes, FORMATS[problem.dtype], step) + UNIT * sizes)
    return Expected(np.arange(len(exact)), exact, exact, tolerance)


def _meaning(problem: Transfer, shards: list[Array], device: int) -> Array:
    if problem.collective in ("send", "broadcast"):
        return shards[device - 1 if problem.collective == "send" else 0]
    if problem.collective == "all_gather":
        return np.vstack(shards)
    ends = np.reshape(problem.row_shares, (-1, problem.devices)).cumsum(axis=1)
    if problem.collective == "all_to_all":
        return np.vstack([np.split(shard, own)[device] for shard, own in zip(shards, ends, strict=True)])
    total = np.asarray(np.sum(shards, axis=0))
    return total if problem.collective == "all_reduce" else np.split(total, ends[0])[device]
