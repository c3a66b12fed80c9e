"""Lays out the costs of one priced problem as a timeline: tasks on cores, and their stages on pipes."""

import heapq
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilescope.plan.columns import Columns
from tilescope.plan.tiling import Ints
from tilescope.sim.chains import StepCosts, Walked, critical_path, reasons, step_costs, walk
from tilescope.sim.cost import Priced
from tilescope.sim.pipeline import Floats
from tilescope.sim.timeline import KIND_NAMES, NONE, SLICE, Lane, Operation, Timeline
from tilescope.sim.units import Units, first_units
from tilescope.spec.machine import Machine
from tilescope.spec.problem import Problem
from tilescope.spec.schedule import Schedule

_TASK_SHARE = 4  # whole tasks take at most one in this many slices
_FEWEST_SLOTS = 4  # whose pipes share the other slices, however long their tasks are
_MOST_SLOTS = 132  # that get lanes: one on each core of an H100
_MOST_WALKED = 25_000  # stages walked one by one; a chain like an earlier one is copied
_Chain = tuple[tuple[int, ...], ...]  # kind, in the tail, steps and steps drawn, of each task


class _Chains(NamedTuple):
    """The units whose stages are drawn, slot by slot. Those of a chain follow each other without draining."""

    units: Ints
    drawn: Ints  # [unit]: its steps that are drawn
    bounds: Ints  # [chain + 1]: places in `units`
    walks: list[Walked]  # [chain]; equal chains share one


def lay_out(
    problem: Problem, schedule: Schedule, machine: Machine, priced: Priced, max_slices: int
) -> Timeline:
    work, pipeline = priced.work, priced.pipeline
    slots, dealt = int(priced.full.active[0]), int(work.runs.count.sum())
    units = first_units(problem, schedule, machine, work, max(max_slices // _TASK_SHARE, 1))
    table, lead = units.table, float(priced.launch[0] + priced.prepare[0])
    end = lead + float(priced.tasks[0])
    pieces = [_chip_slices(priced)]
    notes, stretch, width = [], 1.0, len(pipeline.pipes) + 1
    if len(table):
        complete = len(table) >= dealt
        stretch = _deal(table, priced, slots, complete)
        table.start, table.end, table.drained = table.start + lead, table.end + lead, table.drained + lead
        critical = int(table.slot[table.drained.argmax()]) if complete else 0
        used = np.unique(table.slot).tolist()
        shown = list(dict.fromkeys([critical, *used]))
        shown = shown[: min(_MOST_SLOTS, max(max_slices // _TASK_SHARE, 1))]
        pieces.append(_task_slices(table, shown, critical, width, None if complete else end))
        if not complete:
            notes.append(f"the first {len(table):,} of {dealt:,} tasks")
        if len(shown) < slots:
            notes.append(f"{len(shown)} of {slots:,} slots")
        budget = max_slices - sum(map(len, pieces))
        chains = _walk_chains(table, priced, shown, budget)
        if chains.walks:
            pieces.append(_stage_slices(units, priced, chains, width))
        detailed = np.unique(table.slot[chains.units])
        whole = chains.drawn.sum() == table.steps[np.isin(table.slot, detailed)].sum()
        if len(detailed) < len(shown) or not whole:
            notes.append(f"the pipes of {len(detailed)} slots{'' if whole else ', for their first steps'}")

    slices = np.concatenate(pieces)
    codes, slices["lane"] = np.unique(
        _by_core(slices["lane"], width, machine.cores, slots), return_inverse=True
    )
    per_core = -(-slots // machine.cores) * width
    pipes = ("tasks", *pipeline.pipes)
    lanes = [
        Lane(code // per_core, code % per_core // width, pipes[code % width]) for code in codes[1:].tolist()
    ]
    left_out = f"Only these are drawn: {'; '.join(notes)}." if notes else ""
    operations = (Operation(problem.op, 0.0, float(priced.total[0])),)
    return Timeline(
        machine.name,
        slices,
        (Lane(NONE, 0, "chip"), *lanes),
        reasons(pipeline),
        operations,
        left_out,
        stretch,
    )


def _by_core(lane: NDArray[Any], width: int, cores: int, slots: int) -> NDArray[Any]:
    """From slot * width + pipe to a number that sorts by core. Slot s is on core s % cores."""
    slot, pipe = np.divmod(lane.astype(np.int64), width)
    return np.where(lane == NONE, NONE, (slot % cores * -(-slots // cores) + slot // cores) * width + pipe)


def _blank(count: int, **fields: Any) -> NDArray[Any]:
    slices = np.zeros(count, SLICE)
    for name, values in (dict.fromkeys(("task", "query_tile", "kv_tile", "wait"), NONE) | fields).items():
        slices[name] = values
    return slices


def _chip_slices(priced: Priced) -> NDArray[Any]:
    times = np.array([priced.launch[0], priced.prepare[0], priced.tasks[0], priced.merge[0]])
    kinds = [KIND_NAMES.index(name) for name in ("launch", "prepare", "more", "merge")]
    slices = _blank(
        4, lane=NONE, start_us=times.cumsum() - times, duration_us=times, kind=kinds, critical=True
    )
    slices["wait"][3] = len(reasons(priced.pipeline)) - 1
    return slices[[True, times[1] > 0, priced.work.problems.least_bytes[0] == 0, times[3] > 0]]


def _deal(table: Columns, priced: Priced, slots: int, complete: bool) -> float:
    """Gives each unit its `slot`, its `start` and `end`, and when it has `drained`. Returns the stretch."""
    bundle = int(priced.work.problems.bundle[0])
    span, drain = priced.full.spans(table.kind, table.steps)
    span, table.bundle = span / bundle, np.arange(len(table)) // bundle
    lengths = np.bincount(table.bundle, span).astype(float)
    placed = _first_free(lengths, slots) if priced.work.turns is None else _in_turn(lengths, slots)
    table.slot = placed[table.bundle, 1].astype(np.int64)
    ends = placed[table.bundle, 0] + span.cumsum() - (lengths.cumsum() - lengths)[table.bundle]

    full_until, speed = priced.waves.full_until[0], priced.tail_speed[0]
    table.in_tail = ends - span / 2 > full_until
    start, end = (time + np.maximum(time - full_until, 0) * (speed - 1) for time in (ends - span, ends))
    drained = end + np.where(table.in_tail, priced.tail.spans(table.kind, table.steps)[1], drain)
    # A task that another follows drains behind that one.
    last = np.unique(table.slot[::-1], return_index=True)[1]
    drained = np.where(np.isin(np.arange(len(table))[::-1], last), drained, end)
    stretch = float(priced.tasks[0] / drained.max())
    stretch = stretch if complete else min(stretch, 1.0)
    table.start, table.end, table.drained = np.maximum(start, 0) * stretch, end * stretch, drained * stretch
    return stretch


def _first_free(lengths: Floats, slots: int) -> Floats:
    """[task, (start, slot)]"""
    free = [(0.0, slot) for slot in range(slots)]
    return np.array(
        [heapq.heapreplace(free, (free[0][0] + length, free[0][1])) for length in lengths.tolist()]
    )


def _in_turn(lengths: Floats, slots: int) -> Floats:
    waves = np.pad(lengths, (0, -len(lengths) % slots)).reshape(-1, slots)
    starts = (waves.cumsum(axis=0) - waves).ravel()[: len(lengths)]
    return np.stack([starts, np.arange(len(lengths)) % slots], axis=1)


def _task_slices(
    table: Columns, shown: list[int], critical: int, width: int, rest_until: float | None
) -> Any:
    last = np.zeros(table.slot.max() + 1, np.int64)
    last[table.slot] = np.arange(len(table))
    ends = table.end.copy()
    ends[last[shown]] = table.drained[last[shown]]
    slices = _blank(len(table), lane=table.slot * width, kind=KIND_NAMES.index("task"), task=table.task)
    slices["start_us"], slices["duration_us"] = table.start, ends - table.start
    slices["query_tile"], slices["critical"] = table.query_tile, table.slot == critical
    rest = _blank(len(shown) * (rest_until is not None), kind=KIND_NAMES.index("more"))
    if rest_until is not None:
        rest["lane"], rest["start_us"] = np.array(shown) * width, ends[last[shown]]
        rest["duration_us"], rest["critical"][0] = rest_until - rest["start_us"], True
    return np.concatenate([slices[np.isin(table.slot, shown)], rest[rest["duration_us"] > 0]])


def _walk_chains(table: Columns, priced: Priced, shown: list[int], budget: int) -> _Chains:
    """Of as many of the `shown` slots, in that order, as `budget` slices allow."""
    pipeline, costs = priced.pipeline, cache(partial(step_costs, priced))
    walked_stages = 0

    @cache
    def walk_chain(chain: _Chain) -> tuple[Walked, int]:
        """With the number of its slices."""
        nonlocal walked_stages
        steps: list[StepCosts] = []
        for kind, in_tail, count, drawn in chain:
            middle = [costs(kind, in_tail, False, False, 0)] * (min(drawn, count - 1) - 1)
            last = [costs(kind, in_tail, False, True, 0)] * (drawn == count > 1)
            steps += [costs(kind, in_tail, True, count == 1, count), *middle, *last]
        walked_stages += len(steps) * len(pipeline.stages)
        walked = walk(pipeline, steps)
        return walked, int(np.count_nonzero(walked.duration))

    takes_time = priced.full.busy.max(axis=1, keepdims=True) > 0
    per_step = int((takes_time & pipeline.each_step).sum())
    per_task = int(takes_time.sum()) - per_step
    most_walked = _MOST_WALKED * (per_step + 1) // len(pipeline.stages)
    allowance = min(budget, most_walked) // min(len(shown), _FEWEST_SLOTS)  # slices, for each slot

    place_of_slot = np.full(table.slot.max() + 1, len(shown))
    place_of_slot[shown] = np.arange(len(shown))
    place = place_of_slot[table.slot]
    units = np.argsort(place, kind="stable")[: (place < len(shown)).sum()]
    place, steps = place[units], table.steps[units].astype(np.int64)
    needed = steps * per_step + per_task
    before = needed.cumsum() - needed
    before -= before[np.searchsorted(place, place)]  # of its own slot
    drawn = ((allowance - before - per_task) // max(per_step, 1)).clip(0, steps)
    wanted = np.bincount(place, needed).clip(max=allowance).tolist()
    units, place, steps, drawn = (column[drawn > 0] for column in (units, place, steps, drawn))

    chain_ids = place if priced.full.persistent[0] else table.bundle[units]
    bounds = np.append(np.flatnonzero(np.diff(chain_ids, prepend=NONE)), len(units))
    tasks = list(
        map(tuple, np.column_stack([table.kind[units], table.in_tail[units], steps, drawn]).tolist())
    )
    ends, slot_bounds = bounds.tolist(), np.searchsorted(place[bounds[:-1]], range(len(shown) + 1)).tolist()
    walks: list[Walked] = []
    for (first, last), slices in zip(pairwise(slot_bounds), wanted, strict=True):
        if first == last or slices > budget or walked_stages > _MOST_WALKED:
            break
        for begin, end in pairwise(ends[first : last + 1]):
            walked, count = walk_chain(tuple(tasks[begin:end]))
            walks.append(walked)
            budget -= count
    kept = ends[len(walks)]
    return _Chains(units[:kept], drawn[:kept], bounds[: len(walks) + 1], walks)


def _stage_slices(units: Units, priced: Priced, chains: _Chains, width: int) -> NDArray[Any]:
    """The first slot's are marked with their critical path."""
    table, pipeline, (mine, drawn, bounds, walks) = units.table, priced.pipeline, chains
    start, duration, _, reason = (np.concatenate(parts) for parts in zip(*walks, strict=True))
    first, last = mine[bounds[:-1]], bounds[1:] - 1
    lengths = np.add.reduceat(drawn, bounds[:-1])
    offsets = lengths.cumsum() - lengths

    # A chain takes the time that it was dealt. One that is cut short keeps its own pace.
    own = np.maximum.reduceat((start + duration).max(axis=1), offsets)
    scale = (table.drained[mine[last]] - table.start[first]) / own
    scale = np.where(drawn[last] == table.steps[mine[last]], scale, np.minimum(scale, 1)).repeat(lengths)

    critical = np.zeros(start.shape, bool)
    paths: dict[int, Ints] = {}
    for walked, offset in zip(walks, offsets[table.slot[first] == table.slot[first[0]]], strict=False):
        if id(walked) not in paths:
            paths[id(walked)] = critical_path(walked)
        critical.flat[paths[id(walked)] + offset * start.shape[1]] = True

    step, stage = at = np.nonzero(duration * scale[:, None] > 0)
    unit = mine.repeat(drawn)[step]
    pipes = np.array([pipeline.pipes.index(each.pipe) for each in pipeline.stages])
    return _blank(
        len(step),
        lane=table.slot[unit] * width + 1 + pipes[stage],
        start_us=table.start[first].repeat(lengths)[step] + start[at] * scale[step],
        duration_us=duration[at] * scale[step],
        kind=np.array([KIND_NAMES.index(each.name) for each in pipeline.stages])[stage],
        task=table.task[unit],
        query_tile=table.query_tile[unit],
        kv_tile=np.where(pipeline.each_step[stage, 0], units.step_ids(mine, drawn)[step], NONE),
        critical=critical[at],
        wait=reason[at],
    )
