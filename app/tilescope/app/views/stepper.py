"""The online softmax of the selected task, one KV tile at a time."""

from dataclasses import replace
from typing import Any

import numpy as np

from tilescope.app.blocks import Block, axis, box, button, card, columns, grid, placeholder, table, text
from tilescope.app.controls import index_control
from tilescope.app.scene import Desk, Part, plan_followed
from tilescope.app.wording import sentence
from tilescope.check.tolerance import Rounding
from tilescope.check.walk import Rescale, Step
from tilescope.plan.attention import AttentionPlan
from tilescope.plan.tile_map import Place, find_task, leading_tasks, locate
from tilescope.plan.tiling import ceil_div
from tilescope.run.execution import execute
from tilescope.run.stepping import step_through

_TITLE = "Step through the online softmax"
_CAPTION = "The selected task. Each step takes one KV tile, and updates every row's maximum, sum and output."
_STEPS_AT_ONCE = 6
_MAP_ROWS, _MAP_COLUMNS, _HEIGHT = 64, 128, 170


def walk_options(desk: Desk) -> tuple[Rescale, Rounding, list[Block]]:
    ways = {"running": "the running maximum", "block": "the tile's own maximum"}
    formats = {name: name for name in ("f32", "f16", "bf16")}
    rescale, first = desk.option(
        "rescale", "Rescale against", ways, "What is subtracted before the exponential"
    )
    scores, second = desk.option(
        "round_scores", "Scores in", formats, "The format that scores are rounded to"
    )
    weights, third = desk.option("round_p", "P in", formats, "The format of P when it meets V")
    return rescale, Rounding(scores, weights), [first, second, third]


def stepper_card(part: Part) -> Block:
    rescale, rounding, tools = walk_options(part.desk)
    return card(_TITLE, _CAPTION, *_stepper(part, rescale, rounding), tools=tools)


def _stepper(part: Part, rescale: Rescale, rounding: Rounding) -> list[Block | None]:
    desk = part.desk
    run = desk.jobs.ask(execute, part.experiment)  # which says what sample, if any, is walked
    if run.value is None:
        return [placeholder(sentence(run.status), 2 * _HEIGHT)]
    plan = plan_followed(run.value)
    assert isinstance(plan, AttentionPlan)
    tile, tasks = locate(plan, desk.place), leading_tasks(plan)
    if tile is None or not tile.visited or (task := find_task(tasks, tile)) is None:
        return [
            placeholder("The selected tile is never computed. Select another in the map of tiles.", _HEIGHT)
        ]
    _, begins, _, visited = plan.kv_tiles(tasks[task : task + 1])
    begins, place = begins[visited], tile.place
    index = min(int(np.searchsorted(begins, tile.inner.start)), len(begins) - 1)

    def go(step: int) -> None:
        desk.select(replace(place, inner=int(begins[np.clip(step, 0, len(begins) - 1)])))

    row = place.row - tile.rows.start
    controls = box(
        "line",
        button("previous", "◂ Back", lambda: go(index - 1)),
        button("next", "Next ▸", lambda: go(index + 1), style="primary"),
        index_control("step", "Step", index, len(begins), go),
        index_control(
            "row", "Row", row, len(tile.rows), lambda at: desk.select(replace(place, row=tile.rows[at]))
        ),
        text(f"In a sample: {run.value.sample}." * bool(run.value.sample), "muted"),
        key="stepping",
    )
    ask = dict[str, Any](task=task, kv_head=place.head, rescale=rescale, rounding=rounding)
    first = index - index % _STEPS_AT_ONCE
    job = desk.jobs.ask(step_through, part.experiment, first=first, count=_STEPS_AT_ONCE, **ask)
    if job.value and index - first >= len(job.value.steps):  # large tiles come fewer at a time
        first, job = index, desk.jobs.ask(step_through, part.experiment, first=index, count=1, **ask)
    if job.value is None:
        return [controls, placeholder(sentence(job.status), 2 * _HEIGHT)]
    steps = job.value.steps
    history = table(
        "steps",
        [
            "Step",
            "Its largest score",
            "Running maximum m",
            "Factor on the old sum",
            "Factor on this tile",
            "Running sum l",
        ],
        [_history(first + at, step, row) for at, step in enumerate(steps)],
        align="lrrrrr",
        chosen=index - first,
        on=lambda at: go(first + int(at)),
    )
    return [controls, _pictures(desk, steps[index - first], place, row), history]


def _history(index: int, step: Step, row: int) -> list[str]:
    figures = (
        step.scores[row].max(),
        step.maximum[row],
        step.old_factor[row],
        step.new_factor[row],
        step.total[row],
    )
    return [str(index), *(f"{figure:.4g}".replace("-inf", "−∞") for figure in figures)]


def _pictures(desk: Desk, step: Step, place: Place, row: int) -> Block:
    stride = ceil_div(len(step.scores), _MAP_ROWS)

    def picture(key: str, label: str, values: Any, across: str) -> Block:
        skip = ceil_div(values.shape[1], _MAP_COLUMNS)
        finite = values[np.isfinite(values)]
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)
        shown = values[::stride, ::skip]
        return grid(
            key, shown, axis(across, skip), axis("row", stride), height=_HEIGHT,
            on=lambda cell: desk.select(replace(place, row=place.row - row + int(cell[0]) * stride)),
            scale={"ramp": "value", "low": low, "high": high, "label": label, "blank": "masked"},
            marks=[[row // stride, 0, 1, shown.shape[1]]],
        )  # fmt: skip

    weights = np.where(step.scores == -np.inf, np.nan, step.weights)
    return columns(
        box("", text("Scores S = Q · Kᵀ"), picture("scores", "S", step.scores, "key of the tile")),
        box("", text("Weights P = exp(S − maximum)"), picture("weights", "P", weights, "key of the tile")),
        box("", text("Output O so far, not yet divided by l"), picture("output", "O", step.output, "column")),
    )
