"""When the last task ends, if each task goes to the first slot that is free."""

import heapq
from typing import Any, NamedTuple

import numpy as np

from tilescope.plan.columns import Columns
from tilescope.plan.tiling import Ints
from tilescope.sim.pipeline import Floats

_QUEUED_WAVES = 5  # so many are dealt one by one
_QUEUED_TASKS = 256, 1024  # but always this many tasks, and never more than that
_DRIFT = 1.0  # waves have blurred once slots are a whole task apart


class Waves(NamedTuple):
    finish: Floats
    full_until: Floats  # every slot is busy until the last task has started
    work: Floats  # the sum of all tasks


def deal(
    problem: Ints, count: Floats, span: Floats, slots: Any, longest_first: Any, queue: bool = False
) -> Waves:
    """For runs of `count` tasks that take `span` each, listed by problem and in the order of dealing.

    When a task starts, the work dealt before it is done, except for what other slots still have in hand.
    Equal tasks run in waves, so that amount is known exactly. Unequal ones drift apart, and each other slot
    then has half a task in hand. That is too rough for a few waves, which with `queue` are dealt one by one.
    """
    starts = np.flatnonzero(np.diff(problem, prepend=-1))
    if longest_first.any() and len(starts) < len(problem):
        order = np.lexsort((-span * longest_first[problem], problem))
        count, span = count[order], span[order]
    tasks, work = np.add.reduceat(count, starts), np.add.reduceat(count * span, starts)
    if len(starts) == len(problem):
        waves = np.ceil(count / slots)
        return Waves(waves * span, (waves - 1) * span, work)

    def running_sum(amounts: Floats, totals: Floats) -> Floats:
        # Summing shares keeps a small problem exact beside a huge one.
        return np.asarray(((amounts / totals[problem]).cumsum() - problem) * totals[problem])

    width = slots[problem]
    place = np.rint(running_sum(count, tasks)) - 1  # of each run's last task
    before = running_sum(count * span, work) - span
    squares = np.add.reduceat(count * span**2, starts)
    variance = np.maximum(squares * tasks / work**2 - 1, 0)
    in_step = np.exp(-(_DRIFT**2) * variance * np.maximum(tasks / slots - 1, 0))[problem]
    typical = np.where(longest_first[problem], span, before / np.maximum(place, 1))
    in_hand = (in_step * (place % width) + (1 - in_step) * (width - 1) / 2) * typical
    shortest = np.minimum.reduceat(span, starts)[problem]
    start = np.where(place < width, 0, np.maximum((before - in_hand) / width, shortest))
    # A run's last task has started once the runs before it have ended and its own earlier waves have too.
    scale = np.maximum.reduceat(start + span, starts)[problem]
    ended = (np.maximum.accumulate((start + span) / scale + problem) - problem) * scale
    ended_before = np.roll(ended, 1)
    ended_before[starts] = 0
    start = np.minimum(start, ended_before + (count - 1) // width * span)
    finish = np.maximum(np.maximum.reduceat(start + span, starts), work / slots)
    last = np.append(starts[1:], len(problem)) - 1
    last_start = start[last]
    few = (tasks > slots) & (tasks <= np.clip(_QUEUED_WAVES * slots, *_QUEUED_TASKS)) & (variance > 1e-4)
    for row in np.flatnonzero(few & queue):
        runs = slice(starts[row], last[row] + 1)
        finish[row], last_start[row] = _queue(span[runs].repeat(count[runs].astype(int)).tolist(), slots[row])
    return Waves(finish, np.minimum(last_start, work / slots), work)


def _queue(spans: list[float], slots: int) -> tuple[float, float]:
    """When the last task ends, and when the last one starts."""
    free, start = sorted(spans[:slots]), 0.0
    for span in spans[slots:]:
        start = heapq.heapreplace(free, free[0] + span)
    return max(free), start


def deal_in_turn(waves: Waves, turns: Columns, span: Floats, cores: int) -> Waves:
    """Corrects `waves` for the problems whose tasks each have their core fixed beforehand."""
    loads = np.bincount(turns.problem * cores + turns.core, span[turns.run], len(waves.work) * cores)
    loads = loads.reshape(-1, cores)
    fixed = loads.any(axis=1)
    finish = np.where(fixed, loads.max(axis=1), waves.finish)
    return Waves(finish, np.where(fixed, loads.min(axis=1), waves.full_until), waves.work)
