"""The first tasks of a plan, as the units of work that a timeline deals to the cores."""

from typing import Any, NamedTuple

import numpy as np

from tilescope.plan.attention import AttentionPlan, plan_attention
from tilescope.plan.columns import Columns
from tilescope.plan.grid import plan_grid
from tilescope.plan.query_tiles import kv_tile_count
from tilescope.plan.tile_map import leading_tasks
from tilescope.plan.tiling import Ints, ceil_div, unroll
from tilescope.sim.attention import attention_kind_keys
from tilescope.sim.grid import grid_kind_keys
from tilescope.sim.timeline import NONE
from tilescope.sim.work import Work
from tilescope.spec.machine import Machine
from tilescope.spec.problem import Attention, Problem
from tilescope.spec.schedule import Schedule

_MOST_LOOKED_UP = 1 << 21  # KV tiles that are tested against a mask


class Units(NamedTuple):
    """`table` has a `task`, `query_tile`, `kind`, `steps` and `first_step` for each unit."""

    table: Columns
    plan: AttentionPlan | None = None  # given if a mask skips steps, so that they have to be looked up
    tasks: Any = None

    def step_ids(self, units: Ints, counts: Ints) -> Ints:
        """The KV tile, or step of K, of the first `counts` steps of each of these units."""
        unit, step = unroll(counts)
        if self.plan is None:
            return np.asarray(self.table.first_step[units][unit] + step)
        owner, begin, _, visited = self.plan.kv_tiles(self.tasks[self.table.task[units]])
        owner, found = owner[visited], np.append(begin[visited] // self.plan.tile_kv, NONE)
        place = np.searchsorted(owner, unit) + step
        return np.asarray(found[np.where(place < np.searchsorted(owner, unit, "right"), place, -1)])


def first_units(problem: Problem, schedule: Schedule, machine: Machine, work: Work, most: int) -> Units:
    if isinstance(problem, Attention):
        return _attention(plan_attention(problem, schedule, machine.cores), machine, work, most)
    plan = plan_grid(problem, schedule, machine.cores)
    if work.turns is None:
        tasks = plan.tasks(0, most)
        place, kind = np.arange(len(tasks)), _kinds(work, grid_kind_keys(work, tasks))
    else:
        place, kind = work.turns.task[:most], work.turns.run[:most]
        tasks = plan.tasks()[place]
    table = Columns(task=place, query_tile=0 * place + NONE, kind=kind, steps=work.runs.steps[kind])
    table.first_step = tasks["k_begin"] // plan.tile_k
    return Units(table)


def _kinds(work: Work, keys: Ints) -> Ints:
    return np.searchsorted(work.kinds.key, keys).clip(max=len(work.kinds) - 1)


def _attention(plan: AttentionPlan, machine: Machine, work: Work, most: int) -> Units:
    tasks = leading_tasks(plan)[:most]
    begin, end = tasks["key_begin"].astype(np.int64), tasks["key_end"].astype(np.int64)
    walked = kv_tile_count(begin, end, plan.tiles.split[tasks["tile"]], plan.tile_kv)
    keys = np.maximum(end - begin, 0)
    if plan.visited is not None:
        count = max(int(np.searchsorted(walked.cumsum(), _MOST_LOOKED_UP)), 1)
        tasks, begin = tasks[:count], begin[:count]
        owner, first, last, visited = plan.kv_tiles(tasks)
        walked = np.bincount(owner[visited], minlength=len(tasks))
        keys = np.bincount(owner[visited], (last - first)[visited], len(tasks))
    kind = _kinds(work, attention_kind_keys(tasks["rows"], keys, walked, plan.tile_kv))
    table = Columns(
        task=np.arange(len(tasks)), query_tile=tasks["tile"], kind=kind, steps=np.maximum(walked, 1)
    )
    table.first_step = begin // plan.tile_kv
    units = Units(table) if plan.visited is None else Units(table, plan, tasks)
    if not (machine.kind == "ascend" and work.variant):
        return units
    # Dispatched: each part of each KV tile is a unit.
    parts = work.kinds.parts[kind].astype(np.int64)
    done_before = (table.steps * parts).cumsum() - table.steps * parts
    counts = np.minimum(table.steps, ceil_div(most - done_before, parts)).clip(0).astype(np.int64)
    some = np.flatnonzero(counts)
    unit = some.repeat(counts[some])
    pieces = table.take(unit)
    pieces.first_step, pieces.steps = units.step_ids(some, counts[some]), np.ones(len(unit))
    return Units(pieces.take(np.arange(len(unit)).repeat(np.minimum(parts[unit], most))[:most]))
