"""Each expert's tokens against the row tile: padding, imbalance and weight traffic."""

from typing import Any

import numpy as np

from tilescope.app.blocks import Block, axis, bar, box, card, grid, placeholder, stat, table
from tilescope.app.scene import Scene
from tilescope.app.wording import bytes_text, counted, machine_text, share_text, time_text
from tilescope.layers.experts import draw_routing
from tilescope.plan.expert_load import ExpertLoad, expert_load
from tilescope.plan.tiling import ceil_div
from tilescope.run.layer import steps_of
from tilescope.run.sweep import sweep
from tilescope.sim import resolve
from tilescope.spec.errors import InputError
from tilescope.spec.experts import ExpertsLayer
from tilescope.spec.problem import Matmul

_MOST_BANDS, _MOST_EXPERTS = 192, 1024
_KINDS = {1: ("a token", "task"), 2: ("padding", "overhead")}
_SWEEPS: dict[str, tuple[str, list[Any]]] = {
    "tile_m": ("Row tile", [16, 32, 64, 128, 256]),
    "tokens": ("Tokens", [8, 32, 128, 512, 2048]),
    "skew": ("Skew", [0.0, 0.25, 0.5, 1.0, 2.0]),
    "capacity": ("Depth capacity", [0.125, 0.25, 0.5, 0.75, 1.0]),
    "expert_capacity": ("Expert capacity", [0.5, 1.0, 1.25, 2.0, 4.0]),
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
    elif lost := entering * layer.per_token - int(load.rows.sum()):
        caption += f" Full experts drop {counted(lost, 'row')}."
    if entering < layer.tokens:
        caption += f" {layer.tokens - entering:,} of {layer.tokens:,} tokens skip the block."
    return [card("Tokens per expert", caption, load_figures(load), load_picture(load)), _sweep_card(scene)]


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
    """A column for each expert, the busiest first."""
    thinning = ceil_div(len(load.rows), _MOST_EXPERTS)
    order = np.argsort(-load.rows, kind="stable")[::thinning]
    rows, padded = load.rows[order], load.tiles[order] * load.tile_m
    band = ceil_div(int(padded[0]), _MOST_BANDS)
    first = np.arange(0, padded[0], band)[:, None]
    cells = np.where(first < rows, 1, 2) * (first < padded)
    borders = np.arange(0, padded[0] + 1, load.tile_m) / band
    return grid(
        "expert_rows", cells, axis("experts, the busiest first", thinning), axis("row", band),
        kinds={0: ("no tile", "empty"), **_KINDS}, height=height,
        rowLines=borders.astype(np.float32),
    )  # fmt: skip


def _sweep_card(scene: Scene) -> Block:
    desk, experiment = scene.desk, scene.experiment
    labels = {name: label for name, (label, _) in _SWEEPS.items()}
    field, switch = desk.option("experts_sweep", "Change", labels, style="segments")
    points = [point for point in sweep(experiment, field, _SWEEPS[field][1]) if point.predicted_us]
    title = "As one setting changes"
    if not points:
        return card(
            title, "", placeholder("This setting does not apply with the others.", 90), tools=[switch]
        )
    loads = [_load_with(scene, **{field: point.value}) for point in points]
    heaviest, slowest = (
        max(load.weight_bytes for load in loads),
        max(point.predicted_us or 0 for point in points),
    )
    rows = [
        [
            f"{point.value:,g}",
            f"{load.busy:,}",
            bar(load.padding, "overhead", share_text(load.padding)),
            f"{load.imbalance:.1f}",
            bar(load.weight_bytes / heaviest, "load", bytes_text(load.weight_bytes)),
            bar((point.predicted_us or 0) / slowest, "simulated", time_text(point.predicted_us)),
        ]
        for point, load in zip(points, loads, strict=True)
    ]
    headings = [labels[field], "In use", "Padding", "Imbalance", "Weights loaded"]
    values = [point.value for point in points]
    present = experiment.value_of(field)
    compared = table(
        "experts_sweep_points", [*headings, f"The layer, simulated on {machine_text(scene.machine)}"], rows,
        align="rrlrll", chosen=values.index(present) if present in values else None,
        on=lambda place: desk.change(**{field: values[int(place)]}),
    )  # fmt: skip
    caption = "The rest stay as they are. Click a row to take it."
    if field == "tile_m" and scene.machine.kind != "cpu":
        caption += " A tile that is set is priced as your own kernel, not the vendor's."
    return card(title, caption, compared, tools=[switch])


def _load_with(scene: Scene, **fields: Any) -> ExpertLoad:
    step = steps_of(scene.experiment.change(**fields)).get("gate_up")
    if step is None or not isinstance(step.problem, Matmul):
        raise InputError("with so few tokens, none is above the threshold")
    return expert_load(step.problem, resolve(step.problem, step.schedule, scene.machine).tile_m or 1)
