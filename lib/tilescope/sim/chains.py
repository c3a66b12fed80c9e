"""Walks a chain of steps through a pipeline, one stage at a time, to draw it."""

from typing import NamedTuple

import numpy as np

from tilescope.plan.tiling import Ints
from tilescope.sim.cost import Priced
from tilescope.sim.pipeline import Floats, Pipeline
from tilescope.sim.pipelines import STAGES
from tilescope.sim.timeline import NONE


class StepCosts(NamedTuple):
    busy: list[float]  # [stage]
    waits: list[list[tuple[int, int, float, int]]]  # [stage]: (source, steps back, delay, edge) of each


class Walked(NamedTuple):
    """When each stage of a chain ran, and why no sooner. Each is [step, stage]."""

    start: Floats
    duration: Floats
    cause: Ints  # the flat place of the stage that it last waited for, or NONE
    reason: Ints  # place in `reasons(pipeline)` of why it waited, or NONE if it followed on its pipe


def reasons(pipeline: Pipeline) -> tuple[str, ...]:
    """One for each edge, then the two that no edge gives."""
    found = []
    for edge in pipeline.edges:
        source = pipeline.stages[edge.source]
        if edge.kind == "buffer":
            found.append(f"no free buffer: {pipeline.buffers[edge.buffer].name}")
        else:
            found.append(
                f"waits for {source.pipe} to {STAGES[source.name][0].replace('barrier', 'pass the barrier')}"
            )
    return (*found, "the task has not started", "tasks are still running")


def step_costs(priced: Priced, kind: int, in_tail: bool, first: bool, last: bool, steps: int) -> StepCosts:
    """`steps` is the task's count of them, and matters only for its first."""
    pipeline, costs = priced.pipeline, priced.costs
    present = [{"each": True, "first": first, "last": last}[stage.when] for stage in pipeline.stages]
    busy = ((priced.tail if in_tail else priced.full).busy[:, kind] * present).tolist()
    waits: list[list[tuple[int, int, float, int]]] = [[] for _ in busy]
    for place, (source, target, steps_back, sort, buffer) in enumerate(pipeline.edges):
        if sort == "data":
            delay = costs.latency[source, kind] - costs.stream[source, kind] * min(busy[source], busy[target])
            waits[target].append((source, 0, float(delay), place))
        elif sort == "buffer":
            depth = int(priced.depths[buffer, kind])
            if pipeline.stages[source].when == "last":  # such a buffer is held for a whole task
                if not first:
                    continue
                depth = 1 + (depth - 1) * steps
            waits[target].append((source, steps_back + depth, 0.0, place))
    return StepCosts(busy, waits)


def walk(pipeline: Pipeline, steps: list[StepCosts]) -> Walked:
    """Each stage starts once its pipe is free, its inputs have arrived and it has a buffer."""
    width, count = len(pipeline.stages), len(steps)
    size = width * count
    begin, end, cause, reason = [0.0] * size, [0.0] * size, [NONE] * size, [NONE] * size
    order = [(at, stage.lag, pipeline.pipes.index(stage.pipe)) for at, stage in enumerate(pipeline.stages)]
    latest = [NONE] * len(pipeline.pipes)
    before_task = len(pipeline.edges)
    for turn in range(count + max(lag for _, lag, _ in order)):
        for stage, lag, pipe in order:
            if not 0 <= (step := turn - lag) < count:
                continue
            busy, waits = steps[step]
            source = latest[pipe]
            start, why = (0.0, before_task) if source == NONE else (end[source], NONE)
            for other, steps_back, delay, edge in waits[stage]:
                if 0 <= (place := (step - steps_back) * width + other) < size and end[place] + delay > start:
                    start, source, why = end[place] + delay, place, edge
            if source != NONE and begin[source] == end[source] == start:  # look through an empty stage
                source, why = cause[source], why if reason[source] == NONE else reason[source]
            here = latest[pipe] = step * width + stage
            begin[here], end[here], cause[here], reason[here] = start, start + busy[stage], source, why
    starts, ends = np.array(begin).reshape(count, width), np.array(end).reshape(count, width)
    return Walked(
        starts, ends - starts, np.array(cause).reshape(count, width), np.array(reason).reshape(count, width)
    )


def critical_path(walked: Walked) -> Ints:
    """The flat places of the stages that led, one after another, to the last."""
    cause, path = walked.cause.ravel().tolist(), []
    place = int((walked.start + walked.duration).argmax())
    while place != NONE:
        path.append(place)
        place = cause[place]
    return np.array(path)
