"""The map of a plan's tiles: which are computed, which are skipped, and which one is selected."""

from typing import Any

import numpy as np

from tilescope.app.blocks import Block, axis, card, grid, placeholder, text
from tilescope.app.scene import Part
from tilescope.app.wording import counted, share_text, span_text
from tilescope.plan.attention import AttentionPlan
from tilescope.plan.grid import GridPlan
from tilescope.plan.tile_map import (
    Cell,
    Tile,
    TileMap,
    cell_of_tile,
    place_of_cell,
    tile_map,
    unmasked_total,
    visited_totals,
)

_KINDS = {
    Cell.WHOLE: ("computed", "task"),
    Cell.PARTIAL: ("partly masked or cut short", "partial"),
    Cell.SKIPPED: ("skipped", "empty"),
    Cell.SHARED: ("shared prefix, read once", "own"),
}
_MOST_NUMBERED = 1024


def tiles_card(part: Part, height: int = 240) -> Block:
    plan, tile = part.plan, part.tile
    if tile is None:
        return card("Tiles", "", placeholder("No sequence has a new token, so there are no tiles.", height))
    found = tile_map(plan)
    steps = [int(shown[1]) if len(shown) > 1 else 1 for shown in (found.rows, found.columns)]

    def select(cell: Any) -> None:
        row, column = (
            int(np.clip(at * step, 0, size - 1))
            for at, step, size in zip(cell, steps, found.shape, strict=True)
        )
        part.desk.select(place_of_cell(plan, row, column, tile.place))

    row, column = cell_of_tile(plan, tile)
    if isinstance(plan, AttentionPlan):
        caption, look = _attention_look(plan, found, steps)
    else:
        caption, look = _grid_look(plan, found, steps, tile)
    if (thinning := steps[0] * steps[1]) > 1:
        caption += f" One in {thinning:,} is drawn."
    marks = [[row // steps[0], column // steps[1], 1, 1]]
    picture = grid("tiles", found.cells, height=height, on=select, marks=marks, rowHeight=52, **look)
    return card("Tiles", caption, picture, tools=[_selection_text(part, tile)])


def _selection_text(part: Part, tile: Tile) -> Block:
    if isinstance(part.plan, AttentionPlan):
        owner = "prefix" if tile.place.prefix else f"sequence {tile.place.batch}"
        where = f"{owner}, rows {span_text(tile.rows)}, keys {span_text(tile.inner)}"
    else:
        where = f"rows {span_text(tile.rows)}, columns {span_text(tile.columns)}"
    return text(f"Selected: {where}", "muted", "selection")


def _attention_look(plan: AttentionPlan, found: TileMap, steps: list[int]) -> tuple[str, dict[str, Any]]:
    visited, total = visited_totals(plan)[0], unmasked_total(plan)
    caption = f"Each cell is {plan.tile_q} query rows by {plan.tile_kv} keys, for one KV head. "
    if visited < total:
        caption += f"{total - visited:,} of {total:,} are skipped ({share_text(1 - visited / total)})."
    else:
        caption += f"All {visited:,} are computed."
    owners = np.where(found.rows < plan.own_tiles, plan.tiles.sequence[found.rows], -1)
    starts = np.flatnonzero(np.diff(owners, prepend=-2))
    names = [(at + 0.5, "prefix" if owners[at] < 0 else f"sequence {owners[at]}") for at in starts.tolist()]
    look = {
        "x": axis("KV tile", steps[1]),
        "y": axis("query tile", steps[0], names=names if len(names) > 1 else ()),
        "kinds": _KINDS,
    }
    if found.opens_split.any():
        look |= {"bars": found.opens_split, "barName": "a new split"}
    return caption, look


def _grid_look(plan: GridPlan, found: TileMap, steps: list[int], tile: Tile) -> tuple[str, dict[str, Any]]:
    rows, columns, splits = plan.grid
    caption = f"The output in {counted(rows * columns, 'tile')} of {plan.tile[0]} by {plan.tile[1]}"
    caption += f", each in {splits} splits of K." if splits > 1 else "."
    look = {
        "x": axis("column of tiles", steps[1]),
        "y": axis("row of tiles", steps[0]),
        "kinds": {Cell.WHOLE: ("whole", "task"), Cell.PARTIAL: ("cut short at the edge", "partial")},
    }
    if rows * columns * splits <= _MOST_NUMBERED and steps == [1, 1]:
        first = tile.place.batch * rows * columns * splits
        tasks = plan.tasks(first, first + rows * columns * splits)[::splits]
        order = np.zeros((rows, columns), np.int32)
        order[plan.row_tile_of(tasks["row"]), tasks["column"] // plan.tile[1]] = (
            np.arange(len(tasks)) * splits
        )
        look |= {"labels": order + first, "labelName": "task"}
        caption += " Cores take the tasks in the order of their numbers."
    return caption, look
