"""Each expert's tokens against the row tile: padding, imbalance and weight traffic."""

from collections.abc import Sequence
from math import inf
from typing import Any

import numpy as np

from tilescope.app.blocks import Block, axis, bar, box, card, grid, placeholder, stat, table
from tilescope.app.controls import STOPS, label_of
from tilescope.app.scene import Scene
from tilescope.app.wording import bytes_text, counted, machine_text, share_text, time_text
from tilescope.layers.experts import draw_routing
from tilescope.plan.expert_load import ExpertLoad, expert_load
from tilescope.plan.tiling import ceil_div
from tilescope.run.layer import steps_of
from tilescope.run.sweep import sweep
from tilescope.sim import resolve
from tilescope.spec.experiment import Experiment
from tilescope.spec.experts import ExpertsLayer
from tilescope.spec.machine import Machine
from tilescope.spec.problem import Matmul

_MOST_BANDS, _MOST_EXPERTS = 192, 1024
_KINDS = {1: ("a token", "task"), 2: ("padding", "overhead")}
_SWEEPS: dict[str, tuple[str, Sequence[Any]]] = {
    "tile_m": ("Row tile", [16, 32, 64, 128, 256]),
    "tokens": ("Tokens", [8, 32, 128, 512, 2048]),
    **{name: (label_of(name), STOPS[name]) for name in ("skew", "expert_capacity", "capacity")},
}


def experts(scene: Scene) -> list[Block | None]:
    layer, part = scene.experiment.problem, scene.parts.get("gate_up")
    assert isinstance(layer, ExpertsLayer)
    if part is None or not isinstance(part.problem, Matmul):
        return [card("Tokens per expert", "", placeholder("No token is above the threshold.", 240))]
    load = expert_load(part.problem, part.schedule.tile_m or 1)
    entering = len(draw_routing(layer, scene.experiment.seed).entering)
    caption = (
        "Of the gate and up projections. Lines mark the row tiles; an accelerator multiplies padding too."
    )
    if layer.devices > 1:
        caption += f" These are the experts of the busiest of {layer.devices} devices."
    elif lost := _dropped_rows(scene.experiment, load):
        caption += f" Full experts drop {counted(lost, 'row')}."
    if entering < layer.tokens:
        caption += f" {layer.tokens - entering:,} of {layer.tokens:,} tokens skip the block."
    return [
        card("Tokens per expert", caption, load_figures(load), load_picture(load, 200)),
        _sweep_card(scene, load),
    ]


def load_figures(load: ExpertLoad) -> Block:
    tiles = int(load.tiles.sum())
    return box(
        "stats",
        stat("Experts in use", f"{load.busy:,} of {len(load.rows):,}", counted(int(load.rows.sum()), "row")),
        stat(
            "Padding",
            share_text(load.padding),
            f"of {counted(tiles, 'row tile')} of {load.tile_m}",
            key="padding",
        ),
        stat("Imbalance", f"{load.imbalance:.1f} times", "the busiest over the mean"),
        stat(
            "Weights loaded",
            bytes_text(load.weight_bytes),
            f"{bytes_text(load.busy * load.matrix_bytes)} are in use",
        ),
    )


def load_picture(load: ExpertLoad, height: int = 240) -> Block:
    """A bar for each expert, the busiest first."""
    thinning = ceil_div(len(load.rows), _MOST_EXPERTS)
    order = np.argsort(-load.rows, kind="stable")[::thinning]
    rows, padded = load.rows[order], load.tiles[order] * load.tile_m
    band = ceil_div(int(padded[0]), _MOST_BANDS)
    first = np.arange(0, padded[0], band)[::-1, None]
    cells = np.where(first < rows, 1, 2) * (first < padded)
    borders = len(first) - np.arange(0, padded[0] + 1, load.tile_m) / band
    return grid(
        "expert_rows", cells, axis("experts, the busiest first", thinning), axis("tokens", band),
        kinds={0: ("no tile", "empty"), **_KINDS}, height=height,
        rowLines=borders.astype(np.float32), upward=True,
    )  # fmt: skip


def _sweep_card(scene: Scene, present_load: ExpertLoad) -> Block:
    desk, experiment, title = scene.desk, scene.experiment, "As one setting changes"
    labels = {name: label for name, (label, _) in _SWEEPS.items()}
    field, switch = desk.option("experts_sweep", "Change", labels, style="segments")
    present = present_load.tile_m if field == "tile_m" else experiment.value_of(field)
    tried = sorted({*_SWEEPS[field][1], present}, key=lambda value: inf if value is None else value)
    name = scene.parts["gate_up"].flat_name(field) if field == "tile_m" else field
    times = {
        point.value: point.predicted_us for point in sweep(experiment, name, tried) if point.predicted_us
    }
    changed = {value: experiment.change(**{name: value}) for value in times}
    loads = {value: load for value, each in changed.items() if (load := _load_of(each, scene.machine))}
    if len(loads) < 2:
        words = placeholder("No other value of this setting works with the rest.", 90)
        return card(title, "", words, tools=[switch])
    heaviest, slowest = max(load.weight_bytes for load in loads.values()), max(times.values())
    rows = [
        [
            "none" if value is None else f"{value:,g}",
            *[f"{load.tile_m:,}"] * (field != "tile_m"),  # one that is left open follows the load
            f"{load.busy:,}",
            f"{int(load.rows.sum()):,}",
            f"{_dropped_rows(changed[value], load):,}",
            bar(load.padding, "overhead", share_text(load.padding)),
            f"{load.imbalance:.1f}",
            bar(load.weight_bytes / heaviest, "load", bytes_text(load.weight_bytes)),
            bar(times[value] / slowest, "simulated", time_text(times[value])),
        ]
        for value, load in loads.items()
    ]
    counts = [*dict.fromkeys([labels[field], labels["tile_m"]]), "In use", "Rows", "Dropped"]
    headings = [*counts, "Padding", "Imbalance", "Weights loaded"]
    values = list(loads)
    compared = table(
        "experts_sweep_points", [*headings, f"The layer, simulated on {machine_text(scene.machine)}"], rows,
        align="r" * len(counts) + "lrll", chosen=values.index(present) if present in values else None,
        on=lambda place: desk.change(**{name: values[int(place)]}),
    )  # fmt: skip
    caption = "The rest stay as they are. Click a row to take it."
    if field == "tile_m" and scene.parts["gate_up"].schedule.kernel == "library":
        caption += " A tile that is set is priced as your own kernel, not the vendor's."
    return card(title, caption, compared, tools=[switch])


def _load_of(experiment: Experiment, machine: Machine) -> ExpertLoad | None:
    """None if no token enters the block."""
    step = steps_of(experiment).get("gate_up")
    if step is None or not isinstance(step.problem, Matmul):
        return None
    return expert_load(step.problem, resolve(step.problem, step.schedule, machine).tile_m or 1)


def _dropped_rows(experiment: Experiment, load: ExpertLoad) -> int:
    """By experts that are full."""
    layer = experiment.problem
    if not isinstance(layer, ExpertsLayer) or layer.expert_capacity is None:
        return 0
    return draw_routing(layer, experiment.seed).chosen.size - int(load.rows.sum())
