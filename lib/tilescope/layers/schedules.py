"""A layer's steps, each with the schedule that it was given or that the original operator has."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

from tilescope.layers.devices import devices_programs
from tilescope.layers.experts import experts_programs
from tilescope.layers.mla import mla_steps
from tilescope.layers.original import with_original_tiles
from tilescope.layers.program import Program
from tilescope.layers.step import Step
from tilescope.spec.devices import ShardedLayer
from tilescope.spec.experts import ExpertsLayer
from tilescope.spec.layers import Layer, operation_of
from tilescope.spec.mla import MlaLayer
from tilescope.spec.schedule import Schedule


@lru_cache(maxsize=4)
def programs_of(layer: ExpertsLayer | ShardedLayer, seed: int, every: bool = False) -> Sequence[Program]:
    """The busiest device's; and with `every`, the others' after it. The seed draws the routing."""
    if isinstance(layer, ExpertsLayer):
        return experts_programs(layer, seed, every)
    return devices_programs(layer, every)


def scheduled_steps(
    layer: Layer, schedules: Mapping[str, Schedule], machine_kind: str, seed: int = 0
) -> dict[str, Step]:
    """The steps that this kind of machine performs; of several devices, those of the busiest."""
    if not isinstance(layer, MlaLayer):
        return _with_schedules(programs_of(layer, seed)[0].steps, schedules)
    if machine_kind == "gpu":  # the original's tiles mean nothing there
        layer = layer.replace(original_tiles=False)
    steps = _with_schedules(mla_steps(layer), schedules)
    if layer.original_tiles:
        steps = with_original_tiles(layer, steps)
    return {name: step for name, step in steps.items() if machine_kind != "cpu" or not step.accelerator_only}


def steps_by_device(layer: Layer, schedules: Mapping[str, Schedule], seed: int) -> dict[int, dict[str, Step]]:
    """What this CPU runs for each device, the busiest first, with just the schedules that are given."""
    if isinstance(layer, MlaLayer):
        return {0: scheduled_steps(layer.replace(original_tiles=False), schedules, "cpu")}
    programs = programs_of(layer, seed, every=True)
    return {program.device: _with_schedules(program.steps, schedules) for program in programs}


def _with_schedules(steps: Mapping[str, Step], schedules: Mapping[str, Schedule]) -> dict[str, Step]:
    return {
        name: replace(step, schedule=schedules.get(operation_of(name), step.schedule))
        for name, step in steps.items()
    }
