"""A layer's steps, each with the schedule that it was given or that the original operator has."""

from collections.abc import Mapping
from dataclasses import replace

from tilescope.layers.devices import devices_programs
from tilescope.layers.experts import experts_programs
from tilescope.layers.mla import mla_steps
from tilescope.layers.original import original_schedule
from tilescope.layers.program import Program
from tilescope.layers.step import Step
from tilescope.spec.devices import ShardedLayer
from tilescope.spec.experts import ExpertsLayer
from tilescope.spec.layers import Layer, operation_of
from tilescope.spec.mla import MlaLayer
from tilescope.spec.schedule import Schedule


def programs_of(layer: ExpertsLayer | ShardedLayer, seed: int, every: bool = False) -> list[Program]:
    """The busiest device's; and with `every`, the others' after it. The seed draws the routing."""
    if isinstance(layer, ExpertsLayer):
        return experts_programs(layer, seed, every)
    return devices_programs(layer, every)


def with_schedules(program: Program, schedules: Mapping[str, Schedule]) -> dict[str, Step]:
    return {
        name: replace(step, schedule=schedules.get(operation_of(name), step.schedule))
        for name, step in program.steps.items()
    }


def scheduled_steps(
    layer: Layer, schedules: Mapping[str, Schedule], machine_kind: str, seed: int = 0
) -> dict[str, Step]:
    """The steps that this kind of machine performs; of several devices, those of the busiest."""
    if not isinstance(layer, MlaLayer):
        return with_schedules(programs_of(layer, seed)[0], schedules)
    if machine_kind == "gpu":  # the original's tiles mean nothing there
        layer = layer.replace(original_tiles=False)
    steps: dict[str, Step] = {}
    for name, step in mla_steps(layer).items():
        schedule = schedules.get(name, step.schedule)
        if layer.original_tiles:
            original = original_schedule(layer, name, step.stage).replace(fused=bool(steps))  # one launch
            if (
                schedule.tile_m or schedule.tile_n or schedule.tile_k
            ):  # its L0 tile may not divide the new one
                original = original.replace(l0=None)
            schedule = schedule.over(original)
        if machine_kind != "cpu" or not step.accelerator_only:
            steps[name] = replace(step, schedule=schedule)
    return steps
