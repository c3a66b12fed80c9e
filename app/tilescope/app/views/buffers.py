"""How full the on-chip buffers are, and which part of a matmul's operands the selected tile takes."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tilescope.app.blocks import Block, axis, bar, box, button, card, cell, columns, grid, table, text
from tilescope.app.scene import Part
from tilescope.app.wording import bytes_text, machine_text, sentence, share_text
from tilescope.plan.tile_map import Tile
from tilescope.plan.tiling import ceil_div
from tilescope.spec.problem import Matmul

_MOST_CELLS = 48  # along an axis of an operand
_AXES = {"row": "M", "column": "N", "inner": "K"}


def buffers_card(part: Part) -> Block:
    report = part.buffers
    rows = [
        [
            fill.buffer,
            cell(fill.holds, wrap=True),
            bar(fill.share, "bad" if fill.excess else "load", share_text(fill.share)),
            f"{bytes_text(fill.used)} of {bytes_text(fill.capacity)}",
            cell(
                f"{bytes_text(fill.excess)} over" if fill.excess else "fits",
                "bad" if fill.excess else "muted",
            ),
        ]
        for fill in report.fills
    ]
    use_nearest = button(
        "nearest", "Use that tile", partial(part.change_schedule, **report.changes), style="primary"
    )
    return card(
        "On-chip buffers",
        f"What one tile asks of a core of {machine_text(part.machine)}.",
        table("buffers", ["Buffer", "Holds", "Fill", "Size", ""], rows, align="lllrr"),
        None
        if report.legal
        else box("sentence", text(report.message, "bad"), use_nearest if report.nearest else None),
        *(text(sentence(warning), "muted") for warning in report.warnings),
    )


def operands_card(part: Part, problem: Matmul, tile: Tile) -> Block:
    extents = {"row": problem.m, "column": problem.n, "inner": problem.k}
    spans = {"row": tile.rows, "column": tile.columns, "inner": tile.inner}
    schedule = part.plan.schedule
    sizes = {"row": schedule.tile_m, "column": schedule.tile_n, "inner": schedule.tile_k}
    steps = {name: min(size or 1, extents[name]) for name, size in sizes.items()}
    steps = {name: step * ceil_div(extents[name], step * _MOST_CELLS) for name, step in steps.items()}

    def operand(name: str, down: str, across: str, bits: int | None) -> Block:
        def select(at: Any) -> None:
            moved: dict[str, Any] = {down: int(at[0]) * steps[down], across: int(at[1]) * steps[across]}
            part.desk.select(replace(tile.place, **moved))

        cells = np.zeros([ceil_div(extents[side], steps[side]) for side in (down, across)], np.uint8)
        cells[spans[down].start // steps[down], spans[across].start // steps[across]] = 1
        shape = len(spans[down]), len(spans[across])
        size = f", {bytes_text(shape[0] * shape[1] * bits / 8)}" if bits else ""
        kinds = {
            1: ("loaded in this step", "load") if bits else ("summed into", "store"),
            0: ("the rest", "stored"),
        }
        x, y = (axis(_AXES[side], steps[side]) for side in (across, down))
        picture = grid(f"operand_{name}", cells, x, y, kinds=kinds, height=200, on=select)
        return box("", text(f"{name}: {shape[0]:,} by {shape[1]:,}{size}"), picture)

    return card(
        "What the selected tile touches",
        "y = x · wᵀ. Each step of K loads a piece of x and of w. Click any piece to select it.",
        columns(
            operand("x", "row", "inner", problem.activation_bits),
            operand("w", "column", "inner", problem.weight_bits),
            operand("y", "row", "column", None),
        ),
    )
