"""Where the error sits in the output, and what else a kernel's rounding would add."""

from dataclasses import replace
from typing import Any

import numpy as np

from tilescope.app.blocks import Block, axis, box, card, columns, grid, placeholder, stat, text
from tilescope.app.jobs import QUICK_US
from tilescope.app.scene import Part, plan_followed
from tilescope.app.views.stepper import walk_options
from tilescope.app.wording import error_text, sentence, share_text
from tilescope.check.diff import ErrorMap, tile_map_row
from tilescope.check.tolerance import Rounding
from tilescope.plan.attention import AttentionPlan
from tilescope.plan.tile_map import Place, Plan, locate, place_of_query_tile
from tilescope.run.execution import Execution, execute
from tilescope.run.stepping import walk_experiment

_CAPTIONS = {
    "storage": ("Error that storage caused", "float64 on the stored inputs against the exact ones."),
    "kernel": ("Error that the kernel added", "The C kernel against float64. Lines are tile borders."),
}
_DECADES = 1e3  # that a colour scale spans below the smaller map's largest error


def correctness(part: Part) -> list[Block | None]:
    done = part.run.value
    maps = columns(error_card(part, "storage", 190, True), error_card(part, "kernel", 190, True))
    return [
        _figures(done) if done else None,
        maps,
        _rounding_card(part) if part.problem.op == "attention" else None,
    ]


def error_card(part: Part, which: str = "kernel", height: int = 240, shared_scale: bool = False) -> Block:
    title, caption = _CAPTIONS[which]
    run = part.run
    if run.value is None:
        return card(title, caption, placeholder(sentence(run.status), height + 19))
    errors = run.value.error_map
    compared = [errors.kernel, errors.storage] if shared_scale else [getattr(errors, which)]
    if run.value.sample:
        caption = f"On a sample: {run.value.sample}."
    return card(title, caption, _error_grid(part, run.value, which, getattr(errors, which), compared, height))


def _error_grid(
    part: Part, done: Execution, key: str, values: Any, compared: list[Any], height: int
) -> Block:
    if not values.size:
        return placeholder("The output is empty.", height)
    errors, plan = done.error_map, plan_followed(done)
    (high, wide), is_attention = errors.cell, isinstance(plan, AttentionPlan)

    def select(cell: Any) -> None:
        place = _place_at(plan, int(cell[0] * high), int(cell[1] * wide))
        part.desk.select(replace(place, inner=part.desk.place.inner))

    return grid(
        key, values, axis("output column", wide), axis("output row" if is_attention else "row", high),
        height=height, on=None if done.sample else select, scale=_scale(compared),
        rowLines=(errors.row_borders[:4096] / high).astype(np.float32),
        columnLines=(errors.column_borders[:4096] / wide).astype(np.float32),
        marks=[] if done.sample else _marks(plan, errors, part.desk.place),
    )  # fmt: skip


def _scale(maps: list[Any]) -> dict[str, Any]:
    largest = [float(values[np.isfinite(values)].max(initial=0)) for values in maps]
    largest = [error for error in largest if error > 0] or [1e-7]
    low, high = 10 ** np.ceil(np.log10([min(largest) / _DECADES * 10, max(largest)]))
    return {"ramp": "error", "log": True, "low": low, "high": high, "label": "error", "blank": "not checked"}


def _marks(plan: Plan, errors: ErrorMap, place: Place) -> list[list[float]]:
    tile = locate(plan, place)
    if tile is None or tile.place.prefix:
        return []
    if isinstance(plan, AttentionPlan):
        top = int(tile_map_row(plan, tile.query_tile, tile.place.head))
    else:
        top = tile.place.batch * plan.extents[0] + tile.rows.start
    high, wide = errors.cell
    return [[top / high, tile.columns.start / wide, len(tile.rows) / high, len(tile.columns) / wide]]


def _place_at(plan: Plan, row: int, column: int) -> Place:
    if not isinstance(plan, AttentionPlan):
        product, within = divmod(row, plan.extents[0])
        return Place(product, 0, within, column)
    starts = tile_map_row(plan, np.arange(plan.own_tiles)[:, None], np.arange(plan.problem.kv_heads))
    tile, head = np.unravel_index(np.where(starts <= row, starts, -1).argmax(), starts.shape)
    place = place_of_query_tile(plan, int(tile), int(head), 0)
    return replace(place, row=place.row + row - int(starts[tile, head]), column=column)


def _figures(done: Execution) -> Block:
    verdict = done.verdict
    return box(
        "figures",
        stat(
            "Storage lost",
            error_text(verdict.storage_error),
            f"on outputs of up to {verdict.output_size:.3g}",
        ),
        stat("The kernel added", error_text(verdict.kernel_error), "the largest absolute error"),
        stat(
            "Tolerance used",
            share_text(verdict.kernel_excess),
            "of what rounding can explain",
            "" if verdict.kernel_excess <= 1 else "bad",
            hint="Each output has its own tolerance, which follows from the formats and the data",
        ),
        stat(
            "Rows checked",
            f"{verdict.checked_rows:,} of {verdict.rows:,}",
            "of the sample" * bool(done.sample),
        ),
    )


def _rounding_card(part: Part) -> Block:
    title = "What rounding would add"
    caption = (
        "The C kernel keeps scores and P in float32, and accelerators often do not. "
        "This walks the same tiles in NumPy, as chosen here."
    )
    rescale, rounding, tools = walk_options(part.desk)
    run = part.desk.jobs.ask(execute, part.experiment)
    done = run.value
    if done is None:
        return card(title, caption, text(sentence(run.status), "muted"), tools=tools)
    if (rescale, rounding) == ("running", Rounding()) and done.timing.median_us > QUICK_US:
        hint = text("Choose a 16-bit format, or the other way of rescaling, to start the walk.", "muted")
        return card(title, caption, hint, tools=tools)
    job = part.desk.jobs.ask(walk_experiment, part.experiment, rescale=rescale, rounding=rounding)
    if job.value is None:
        return card(title, caption, placeholder(sentence(job.status), 150), tools=tools)
    verdict, errors = job.value.verdict, job.value.error_map.kernel
    figures = box(
        "stack",
        stat("This walk adds", error_text(verdict.kernel_error), verdict.summary, key="walk_error"),
        stat("The C kernel adds", error_text(done.verdict.kernel_error), "on the same data"),
    )
    picture = _error_grid(part, done, "walk", errors, [errors, done.error_map.kernel], 130)
    return card(title, caption, columns(figures, picture, widths=[1, 2]), tools=tools)
