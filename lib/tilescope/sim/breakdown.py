"""Where the time of one priced problem goes, and what bounds it."""

from dataclasses import dataclass

import numpy as np

from tilescope.plan.capacity import operand_bytes
from tilescope.sim.cost import Priced
from tilescope.sim.pipeline import Floats
from tilescope.sim.pipelines import STAGES
from tilescope.sim.work import Rates
from tilescope.spec.machine import Machine

PARTS = {  # of the predicted time; they add up to it
    "launch": "the launch",
    "prepare": "the passes before the main loop",
    "work": "work on the busiest resource",
    "padding": "arithmetic on padding and masked scores",
    "stalls": "pipes that wait for loads, buffers or each other",
    "fill": "starting tasks, and filling and draining their pipelines",
    "idle": "cores with no task left",
    "merge": "merging the splits",
    "link": "messages between devices",
}


@dataclass(frozen=True)
class Breakdown:
    parts: dict[str, float]  # microseconds, by the keys of PARTS
    resource: str  # the busiest: a pipe, "main memory" or "shared cache"
    pipe_busy: dict[str, float]  # share of the predicted time, averaged over the cores
    tasks: int  # as dealt to the cores
    slots: int  # tasks that can run at once

    @property
    def bound(self) -> str:
        """The busiest resource, unless another part of the time is larger: then that key of PARTS."""
        largest = max(self.parts, key=self.parts.__getitem__)
        return self.resource if largest == "work" else largest

    @property
    def waves(self) -> float:
        return self.tasks / self.slots


def break_down(priced: Priced, machine: Machine) -> Breakdown:
    work, pipeline, costs, full = priced.work, priced.pipeline, priced.costs, priced.full
    runs, problems = work.runs, work.problems
    tasks, steps = np.bincount(runs.kind, runs.count), np.bincount(runs.kind, runs.count * runs.steps)
    times = np.where(pipeline.each_step, steps, tasks)
    roles = np.array([STAGES[stage.name][1] for stage in pipeline.stages])
    residents = np.ceil(full.active[0] / machine.cores)

    def per_core(of_stage: Floats) -> Floats:
        return np.asarray((of_stage * times).sum(axis=1) / machine.cores * (roles != "overhead"))

    demand = per_core(np.where(costs.core > 0, costs.core, costs.alone / residents))
    limits = dict(zip(pipeline.pipes, pipeline.on_pipe @ demand, strict=True))
    limits |= {"shared cache": (costs.l2 * times).sum(), "main memory": (costs.memory * times).sum()}
    resource = max(limits, key=limits.__getitem__)
    total = float(priced.tasks[0])
    busiest = min(float(limits[resource]), total)

    padding = 0.0
    if any(
        stage.pipe == resource and role == "matrix"
        for stage, role in zip(pipeline.stages, roles, strict=True)
    ):
        bits = problems.x_bits[0] if work.op == "matmul" else 8 * operand_bytes(problems)[0]
        rates = Rates(machine, machine.kernel(work.family))
        needed = rates.matrix_us(problems.flops[0] / 2, bits) / machine.cores
        padding = (
            0.0
            if machine.kind == "cpu"
            else float(np.clip(demand[roles == "matrix"].sum() - needed, 0, busiest))
        )

    # What is left is shared among its causes, in proportion to the time that each takes of a slot.
    slots = machine.cores * residents
    occupied = priced.waves.work[0] / slots
    in_steps = min((steps * full.pace.period).sum() / slots, occupied)
    waiting = max(in_steps - (steps * full.least_step).sum() / slots, 0)
    causes = {"stalls": waiting + max(in_steps - waiting - busiest, 0), "fill": occupied - in_steps}
    causes["idle"] = max(priced.waves.finish[0] - occupied, 0)
    causes["fill"] += 1e-9 + max(total - priced.waves.finish[0], 0)
    scale = (total - busiest) / sum(causes.values())
    parts = {
        "launch": priced.launch[0],
        "prepare": priced.prepare[0],
        "work": busiest - padding,
        "padding": padding,
    }
    parts |= {name: time * scale for name, time in causes.items()} | {"merge": priced.merge[0]}
    parts["link"] = priced.link[0]

    busy = pipeline.on_pipe @ per_core(np.maximum(costs.core, full.busy / residents)) / priced.total[0]
    return Breakdown(
        {name: float(time) for name, time in parts.items()},
        resource,
        {pipe: min(float(share), 1.0) for pipe, share in zip(pipeline.pipes, busy, strict=True) if share > 0},
        int(runs.count.sum()),
        int(machine.cores * problems.residents[0]),
    )
