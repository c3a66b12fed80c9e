"""The cost model: one function over arrays, for every operation and every machine.

1. Each stage of a step has a cost on an idle chip, and a claim on its core, the shared cache and memory.
2. A stage is stretched by the other tasks that it finds at the same resource (`_share_resources`).
3. The pipeline turns the stages into the time of a task (`Pipeline.pace`).
4. Tasks are dealt to the cores (`deal`). The last wave has fewer rivals, so steps 2 and 3 are done again.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilescope.plan.columns import CHOICES
from tilescope.sim.attention_prices import attention_prices
from tilescope.sim.links import link_us
from tilescope.sim.matmul_prices import matmul_prices
from tilescope.sim.pipeline import Floats, Pace, Pipeline
from tilescope.sim.pipelines import pipeline_for
from tilescope.sim.row_prices import row_prices
from tilescope.sim.waves import Waves, deal, deal_in_turn
from tilescope.sim.work import PERSISTENT, Cost, Prices, Rates, Work
from tilescope.spec.machine import Kernel, Machine

_HEATING_US = 500.0  # of matrix work, after which the clock has sagged half way
_SHARING_ROUNDS = 3  # of the fixed point between a task's time and how often it meets its rivals


class Settled(NamedTuple):
    """Each kind of task at one level of load."""

    busy: Floats  # [stage, kind]
    pace: Pace
    least_step: Floats  # no step can be shorter, with all its rivals served too
    bundle: Floats
    persistent: Any
    active: Floats  # [problem]: tasks that run at once

    def spans(self, kind: Any, steps: Floats) -> tuple[Floats, Floats]:
        """How long a bundle of tasks keeps its slot; and how much longer, in a chain, it takes to drain."""
        pace, steps = self.pace.take(kind), steps * self.bundle[kind]
        whole = pace.span(steps)
        span = np.where(self.persistent[kind], steps * pace.period, whole)
        span = np.maximum(span, steps * self.least_step[kind])
        return span, np.maximum(whole - span, 0)


@dataclass(frozen=True)
class Priced:
    """Times are [problem], in microseconds, and add up to `total`."""

    work: Work
    pipeline: Pipeline
    prices: Prices
    costs: Cost  # each field [stage, kind]
    depths: Floats  # [buffer, kind]
    full: Settled  # while every slot is busy
    tail: Settled  # after that
    waves: Waves  # at full load
    tail_speed: Floats  # a task's time in the tail over its time at full load
    launch: Floats
    prepare: Floats
    tasks: Floats
    merge: Floats
    link: Floats  # of a collective: what its messages take beyond the tasks that copy them

    @property
    def total(self) -> Floats:
        return self.launch + self.prepare + self.tasks + self.merge + self.link


def price(work: Work, machine: Machine, kernel: Kernel | None = None) -> Priced:
    kernel = kernel or machine.kernel(work.family)
    rates, problems, runs = Rates(machine, kernel), work.problems, work.runs
    pipeline = pipeline_for(work.op, machine.kind, work.variant)
    prices = {"attention": attention_prices, "matmul": matmul_prices}.get(work.op, row_prices)(work, rates)
    table = np.zeros((len(Cost._fields), len(pipeline.stages), len(work.kinds)))
    for name, place in pipeline.places.items():
        for field, amount in enumerate(prices.stages.get(name, ())):
            table[field, place] = amount
    matrix_us = problems.flops / (2 * machine.cores * machine.macs_per_us())
    table[:2] *= 1 + kernel.clock_sag * (matrix_us / (matrix_us + _HEATING_US))[work.kinds.problem]
    costs = Cost(*table)
    depths = np.ones((len(pipeline.buffers), len(work.kinds)))
    for place, buffer in enumerate(pipeline.buffers):
        depths[place] = prices.depths.get(buffer.name, 1)

    problem = work.kinds.problem[runs.kind]
    count = np.ceil(runs.count / problems.bundle[problem])
    slots = machine.cores * problems.residents

    def settle(active: Floats) -> Settled:
        return _share_resources(work, pipeline, costs, depths, active, machine.cores, kernel.interference)

    full = settle(np.minimum(np.bincount(problem, count), slots))
    span, drain = full.spans(runs.kind, runs.steps)
    longest_first = problems.order == CHOICES["order"].index("longest")
    waves = deal(problem, count, span, slots, longest_first, queue=work.op == "attention")
    if work.turns is not None:
        waves = deal_in_turn(waves, work.turns, span, machine.cores)
    rest = np.maximum(waves.finish - waves.full_until, 1e-9)
    active = np.rint((waves.work - waves.full_until * slots) / rest).clip(1, full.active)
    tail, weight = full, count * span  # long tasks are the ones still running at the end
    tail_speed = np.ones(len(problems))
    if (active < full.active).any():
        tail = settle(active)
        tail_span, drain = tail.spans(runs.kind, runs.steps)
        tail_speed = np.bincount(problem, weight * tail_span) / np.bincount(problem, weight * span)
    tasks = waves.full_until + rest * tail_speed + np.bincount(problem, weight * drain) / waves.work

    prepare = problems.prepare_bytes * kernel.prepare_passes / rates.memory
    merge = (kernel.merge_us + problems.merge_bytes / rates.l2) * (problems.merge_bytes > 0)
    launch = np.maximum(kernel.launch_us, kernel.host_us - prepare - tasks - merge)
    launch = np.where(problems.fused == 1, min(machine.dispatch_us, kernel.launch_us), launch)
    link = 0 * tasks
    if work.op == "row" and problems.link_rounds.any():
        link = np.maximum(link_us(machine, problems.link_rounds, problems.link_bytes) - tasks, 0)
    times = launch, prepare, tasks, merge, link
    return Priced(work, pipeline, prices, costs, depths, full, tail, waves, tail_speed, *times)


def _crowded(costs: Cost, active: Any, cores: int) -> Floats:
    """A stage's time if all its rivals were there at once.

    A transfer queues at its core, at the shared cache and at memory in turn. The slowest sets the pace, and
    one that is nearly as slow adds a little: two equal ones take 19% longer than either.
    """
    on_core = np.maximum(costs.alone, np.ceil(active / cores) * costs.core)
    fourth_powers = sum(
        np.square(np.square(time)) for time in (on_core, active * costs.l2, active * costs.memory)
    )
    return np.asarray(np.sqrt(np.sqrt(fourth_powers)))


def _share_resources(
    work: Work,
    pipeline: Pipeline,
    costs: Cost,
    depths: Floats,
    active: Floats,
    cores: int,
    interference: float,
) -> Settled:
    """Mean-value analysis: a rival is at a pipe for the same share of its time as this task is."""
    kinds, runs, problems = work.kinds, work.runs, work.problems
    steps = np.bincount(runs.kind, runs.count * runs.steps) / np.bincount(runs.kind, runs.count)
    chain, bundle = problems.chain[kinds.problem], problems.bundle[kinds.problem]
    persistent = chain >= PERSISTENT
    times = np.where(pipeline.each_step, steps, 1)
    # In a chain, a task's first and last stages fall among the steps of its neighbours.
    in_steady = np.where(pipeline.each_step, 1, (chain - 1) / np.maximum(chain * steps - 1, 1))

    crowded = _crowded(costs, active[kinds.problem], cores)
    loads = pipeline.on_pipe @ (crowded * times)
    saturated = np.maximum(loads.max(axis=0), 1e-9)
    slowed = 1 + interference * (loads.sum(axis=0) / saturated - 1)
    busy = crowded
    for remaining in reversed(range(_SHARING_ROUNDS + 1)):
        pace = pipeline.pace(busy * slowed, busy * slowed * in_steady, costs.latency, costs.stream, depths)
        if not remaining or (crowded <= 1.001 * costs.alone).all():
            break
        span = np.where(persistent, steps * pace.period, pace.span(steps * bundle) / bundle)
        present = pipeline.on_pipe.T @ (pipeline.on_pipe @ (busy * slowed * times)) / np.maximum(span, 1e-9)
        busy = costs.alone + (crowded - costs.alone) * np.minimum(present, 1)

    least_step = (pipeline.on_pipe @ (crowded * in_steady)).max(axis=0)
    return Settled(busy * slowed, pace, least_step, bundle, persistent, active)
