"""A layer's steps, each with the schedule that it was given or that the original operator has."""

from collections.abc import Mapping
from dataclasses import replace

from tilescope.layers.mla import mla_steps
from tilescope.layers.original import original_schedule
from tilescope.layers.step import Step
from tilescope.spec.mla import Layer
from tilescope.spec.schedule import Schedule


def scheduled_steps(layer: Layer, schedules: Mapping[str, Schedule], machine_kind: str) -> dict[str, Step]:
    """The steps that this kind of machine performs. The original's tiles mean nothing to a GPU."""
    if machine_kind == "gpu":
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
