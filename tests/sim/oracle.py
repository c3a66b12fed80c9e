"""A plain SimPy model of the pipelines: one process for each pipe, and an event for each stage of each step.

It takes the stages' times from the simulator, and shares none of its arithmetic: no cycles, no closed forms,
and tasks are taken one by one from a queue.
"""

from bisect import bisect_left

import numpy as np
import simpy


def run_chain(env, pipeline, steps, depths):
    """`steps` has, for each step, a (busy, latency, stream) for each stage by name. Returns its end event."""
    started = [{stage.name: env.event() for stage in pipeline.stages} for _ in steps]
    ended = [{stage.name: env.event() for stage in pipeline.stages} for _ in steps]

    stores = [place for place, step in enumerate(steps) if step["store"][0]]

    def usable(step, source, target):
        busy, latency, stream = steps[step][source]
        yield started[step][source]
        yield env.timeout(
            max(
                started[step][source].value
                + busy
                + latency
                - stream * min(busy, steps[step][target][0])
                - env.now,
                0,
            )
        )

    def pipe(stages):
        for turn in range(len(steps) + max(stage.lag for stage in stages)):
            for stage in stages:
                if not 0 <= (step := turn - stage.lag) < len(steps):
                    continue
                for source in stage.after:
                    yield from usable(step, source, stage.name)
                for buffer, depth in zip(pipeline.buffers, depths, strict=True):
                    earlier = step - int(depth) - buffer.offset
                    if buffer.name == "accumulators":  # held from a task's first step to its store
                        done = bisect_left(stores, step)
                        earlier = stores[done - int(depth)] if done >= depth else -1
                    if buffer.taken_by == stage.name and 0 <= earlier < len(steps):
                        yield ended[earlier][buffer.freed_by]
                started[step][stage.name].succeed(env.now)
                yield env.timeout(steps[step][stage.name][0])
                ended[step][stage.name].succeed()

    queues = [[stage for stage in pipeline.stages if stage.pipe == name] for name in pipeline.pipes]
    return env.all_of([env.process(pipe(stages)) for stages in queues])


def task_steps(pipeline, busy, latency, stream, count):
    def step(place):
        present = {"each": True, "first": place == 0, "last": place == count - 1}
        return {
            stage.name: (float(busy[at]) * present[stage.when], float(latency[at]), float(stream[at]))
            for at, stage in enumerate(pipeline.stages)
        }

    return [step(place) for place in range(count)]


def chain_time(pipeline, steps, depths):
    env = simpy.Environment()
    env.run(run_chain(env, pipeline, steps, depths))
    return env.now


def simulated_us(simulation):
    """The whole launch, for a problem whose tasks are dealt in the order of the simulator's runs."""
    priced = simulation.priced
    pipeline, runs, slots = priced.pipeline, priced.work.runs, int(priced.full.active[0])
    tasks = list(
        zip(runs.kind.repeat(runs.count.astype(int)), runs.steps.repeat(runs.count.astype(int)), strict=True)
    )
    if simulation.schedule.order == "longest":
        tasks.sort(key=lambda task: -task[1])
    partial_wave = len(tasks) % slots if len(runs) == 1 else 0  # which has fewer rivals
    queue = iter(enumerate(tasks))
    env = simpy.Environment()

    def steps_of(place, kind, count):
        level = priced.tail if place >= len(tasks) - partial_wave else priced.full
        costs = level.busy[:, kind], priced.costs.latency[:, kind], priced.costs.stream[:, kind]
        return task_steps(pipeline, *costs, int(count))

    def slot():
        for place, (kind, count) in queue:
            yield run_chain(env, pipeline, steps_of(place, kind, count), priced.depths[:, kind])

    if priced.full.persistent[0]:  # each core has its list, and never drains between tasks
        for core in range(slots):
            steps = [
                step for place in range(core, len(tasks), slots) for step in steps_of(place, *tasks[place])
            ]
            run_chain(env, pipeline, steps, priced.depths[:, tasks[core][0]])
    else:
        for _ in range(slots):
            env.process(slot())
    env.run()
    return float(np.sum([priced.launch[0], priced.prepare[0], env.now, priced.merge[0]]))
