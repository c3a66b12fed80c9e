"""Finds one tile in a plan, and maps which tiles a plan computes and which it skips."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilescope.plan.attention import AttentionPlan, reach_of
from tilescope.plan.grid import GridPlan
from tilescope.plan.query_tiles import kv_tile_count, visible_range
from tilescope.plan.tiling import Ints, ceil_div

Plan = AttentionPlan | GridPlan
MAP_ROWS, MAP_COLUMNS = 128, 256  # a larger map shows one tile in every few
_LEADING_TASKS = 1 << 18


@dataclass(frozen=True)
class Place:
    """A point of a problem. It names a tile under any schedule, so it outlives a change of tile size."""

    batch: int = 0  # the sequence, or the product
    head: int = 0  # KV head
    row: int = 0  # in attention: token * group + head within the group
    column: int = 0
    inner: int = -1  # along the axis that is summed over: a key, or an input; -1 is the first that is seen
    prefix: bool = False  # in the pass over a shared prefix


@dataclass(frozen=True)
class Tile:
    """One step of one task. `place` is the point that was asked for, moved inside the problem."""

    place: Place
    rows: range
    columns: range
    inner: range
    query_tile: int = -1
    visited: bool = True


class Cell(IntEnum):
    ABSENT = 0  # past the end of its sequence
    SKIPPED = 1
    SHARED = 2  # read once, by the pass over the shared prefix
    PARTIAL = 3  # computed, but partly masked or cut short
    WHOLE = 4


@dataclass(frozen=True, eq=False)
class TileMap:
    """Query tiles by KV tiles, for one KV head; or the output tiles of one product."""

    cells: NDArray[np.uint8]  # [row, column]: a Cell
    rows: Ints  # [row]: which tile of that axis is shown there
    columns: Ints
    shape: tuple[int, int]  # of the whole map, in tiles
    opens_split: NDArray[np.bool_]  # [row, column]: a later split starts at this tile


def locate(plan: Plan, place: Place) -> Tile | None:
    """None if the plan has no tile at all."""
    if isinstance(plan, AttentionPlan):
        return _attention_tile(plan, place) if len(plan.tiles) else None
    wanted = place.row, place.column, place.inner
    row, column, inner = (_inside(at, extent) for at, extent in zip(wanted, plan.extents, strict=True))
    top, height = plan.row_tile(plan.row_tile_of(row))
    return Tile(
        Place(_inside(place.batch, plan.batch), 0, row, column, inner),
        range(top, top + height),
        _span(column, plan.tile[1], range(plan.extents[1])),
        _span(inner, plan.tile_k, _span(inner, plan.tile[2], range(plan.extents[2]))),
    )


def leading_tasks(plan: Plan) -> NDArray[Any]:
    """All the tasks, or of a huge plan the first ones, numbered as a simulated timeline numbers them."""
    if isinstance(plan, GridPlan):
        return plan.tasks(0, _LEADING_TASKS)
    tile_end = np.searchsorted(plan.tiles.splits.cumsum() * plan.head_blocks, _LEADING_TASKS, "right")
    return plan.tasks(0, max(int(tile_end), 1))


def find_task(tasks: NDArray[Any], tile: Tile) -> int | None:
    """The place among `tasks` of the one that computes this tile."""
    place = tile.place
    if tile.query_tile < 0:
        mine = (tasks["row"] == tile.rows.start) & (tasks["column"] == tile.columns.start)
        mine &= tasks["batch"] >= place.batch  # the first such; in a grouped matmul it is the rows' expert
        begin, end = tasks["k_begin"], tasks["k_end"]
    else:
        mine = (tasks["tile"] == tile.query_tile) & (tasks["head"] <= place.head)
        mine &= place.head < tasks["head"] + tasks["heads"]
        begin, end = tasks["key_begin"], tasks["key_end"]
    found = np.flatnonzero(mine & (begin < tile.inner.stop) & (tile.inner.start < end))
    return int(found[0]) if len(found) else None


def place_of_task(plan: Plan, task: Any, step: int = -1) -> Place:
    """`step` is as in a timeline: the tile's first key // tile_kv, or first input // tile_k."""
    if isinstance(plan, GridPlan):
        inner = _step_start(int(task["k_begin"]), int(task["k_begin"]), step, plan.tile_k)
        return Place(int(task["batch"]), 0, int(task["row"]), int(task["column"]), inner)
    inner = _step_start(int(task["key_begin"]), int(task["origin"]), step, plan.tile_kv)
    return place_of_query_tile(plan, int(task["tile"]), int(task["head"]), inner)


def place_of_query_tile(plan: AttentionPlan, tile: int, head: int, key: int) -> Place:
    tiles = plan.tiles
    return Place(int(tiles.sequence[tile]), head, int(tiles.row[tile]), 0, key, tile >= plan.own_tiles)


def place_of_cell(plan: Plan, row: int, column: int, near: Place) -> Place:
    """Of a tile of the whole map. The head, or the product and the step of K, stay those of `near`."""
    if isinstance(plan, GridPlan):
        return Place(near.batch, 0, int(plan.row_tile(row)[0]), column * plan.tile[1], near.inner)
    return place_of_query_tile(plan, row, near.head, int(_first_key(plan, plan.tiles.split[row], column)))


def cell_of_tile(plan: Plan, tile: Tile) -> tuple[int, int]:
    """Its row and column in the whole map."""
    if isinstance(plan, GridPlan):
        return int(plan.row_tile_of(tile.rows.start)), tile.columns.start // plan.tile[1]
    return tile.query_tile, int(_column(plan, plan.tiles.split[tile.query_tile], tile.inner.start))


def tile_map(plan: Plan) -> TileMap:
    if isinstance(plan, AttentionPlan):
        return _attention_map(plan)
    rows, columns = _thinned(plan.grid[0], MAP_ROWS), _thinned(plan.grid[1], MAP_COLUMNS)
    whole_rows = plan.row_tile(rows)[1] == plan.tile[0]
    whole_columns = (columns + 1) * plan.tile[1] <= plan.extents[1]
    cells = np.where(whole_rows[:, None] & whole_columns, Cell.WHOLE, Cell.PARTIAL).astype(np.uint8)
    return TileMap(cells, rows, columns, plan.grid[:2], np.zeros(cells.shape, bool))


def visited_totals(plan: AttentionPlan) -> tuple[int, int]:
    """The KV tiles that are computed for one KV head, and the keys that they load."""
    if plan.visited is not None:
        tasks = plan.tasks()
        _, begin, end, visited = plan.kv_tiles(tasks[tasks["head"] == 0])
        return int(visited.sum()), int((end - begin)[visited].sum())
    tile, count, begin, end = plan.tiles.split_runs()
    steps = kv_tile_count(begin, end, plan.tiles.split[tile], plan.tile_kv)
    return int((count * steps).sum()), int((count * np.maximum(end - begin, 0)).sum())


def unmasked_total(plan: AttentionPlan) -> int:
    """The KV tiles that one KV head would take if no tile were skipped."""
    own = slice(plan.own_tiles)
    return int((_column(plan, plan.tiles.split, _key_counts(plan) - 1)[own] + 1).clip(0).sum())


def _attention_tile(plan: AttentionPlan, place: Place) -> Tile:
    tiles, problem = plan.tiles, plan.problem
    shared = place.prefix and len(tiles) > plan.own_tiles
    among = np.arange(plan.own_tiles, len(tiles)) if shared else np.arange(plan.own_tiles)
    distance = np.abs(tiles.sequence[among] - place.batch)
    among = among[tiles.sequence[among] == tiles.sequence[among[distance.argmin()]]]
    tile = int(among[max(np.searchsorted(tiles.row[among], place.row, "right") - 1, 0)])
    rows = range(int(tiles.row[tile]), int(tiles.row[tile] + tiles.rows[tile]))
    keys = range(int(_key_counts(plan)[tile]))
    key = _inside(int(tiles.key_begin[tile]) if place.inner < 0 else place.inner, len(keys))
    inner = _span(key, plan.tile_kv, _span(key, int(tiles.split[tile]), keys))
    inside = Place(
        int(tiles.sequence[tile]), _inside(place.head, problem.kv_heads), _inside(place.row, rows.stop),
        _inside(place.column, max(problem.head_dim, problem.value_dim)), key, shared,
    )  # fmt: skip
    visited = _visited(plan, np.array(tile), np.array(inner.start), np.array(inner.stop))
    return Tile(inside, rows, range(problem.value_dim), inner, tile, bool(visited))


def _attention_map(plan: AttentionPlan) -> TileMap:
    tiles, problem, key_counts = plan.tiles, plan.problem, _key_counts(plan)
    width = int(_column(plan, tiles.split, key_counts - 1).max(initial=0)) + 1
    rows, columns = _thinned(len(tiles), MAP_ROWS), _thinned(width, MAP_COLUMNS)
    shown = rows[:, None]
    split, keys, sequence = tiles.split[shown], key_counts[shown], tiles.sequence[shown]
    begin = _first_key(plan, split, columns)
    end = np.minimum(begin + plan.tile_kv, np.minimum((begin // split + 1) * split, keys))

    whole = (end - begin == plan.tile_kv) & (tiles.key_begin[shown] <= begin)
    if not problem.top_k:  # every row must see every key: the first and the last row decide
        first, edges = (problem.kv_lens - problem.q_lens)[sequence], (0, tiles.rows[shown] - 1)
        for edge in edges:
            position = first + (tiles.row[shown] + edge) // problem.group
            low, high = visible_range(position, keys, problem.causal, *reach_of(problem))
            whole &= ((low <= begin) & (end <= high)) | (shown >= plan.own_tiles)
    in_prefix = (shown < plan.own_tiles) & (end <= problem.prefix_lens[sequence])
    cells = np.select(
        [begin >= keys, in_prefix, ~_visited(plan, shown, begin, end), whole],
        [Cell.ABSENT, Cell.SHARED, Cell.SKIPPED, Cell.WHOLE],
        Cell.PARTIAL,
    ).astype(np.uint8)
    later_split = np.diff(begin // split, axis=1, prepend=0) > 0
    opens_split = later_split & (cells >= Cell.PARTIAL) & (begin > tiles.key_begin[shown])
    return TileMap(cells, rows, columns, (len(tiles), width), opens_split)


def _visited(plan: AttentionPlan, tile: Ints, begin: Ints, end: Ints) -> NDArray[np.bool_]:
    begin, end = np.maximum(begin, plan.tiles.key_begin[tile]), np.minimum(end, plan.tiles.key_end[tile])
    visited = begin < end
    if (cells := plan.visited) is not None:
        first, last = (np.clip(key // plan.tile_kv, 0, cells.shape[1] - 1) for key in (begin, end - 1))
        visited = visited & (cells[tile, first] | cells[tile, last])
    return np.asarray(visited)


def _key_counts(plan: AttentionPlan) -> Ints:
    """[query tile]: the keys that it would meet with no mask."""
    tiles, problem = plan.tiles, plan.problem
    if problem.top_k:
        return tiles.key_end
    return np.where(np.arange(len(tiles)) < plan.own_tiles, problem.kv_lens[tiles.sequence], tiles.key_end)


def _first_key(plan: AttentionPlan, split: Any, column: Any) -> Ints:
    """The grid of KV tiles starts afresh at each split."""
    whole_splits, within = np.divmod(column, ceil_div(split, plan.tile_kv))
    return np.asarray(whole_splits * split + within * plan.tile_kv)


def _column(plan: AttentionPlan, split: Any, key: Any) -> Ints:
    return np.asarray(key // split * ceil_div(split, plan.tile_kv) + key % split // plan.tile_kv)


def _step_start(begin: int, origin: int, step: int, size: int) -> int:
    return max(begin, step * size + origin % size)


def _thinned(count: int, most: int) -> Ints:
    return np.arange(0, count, max(1, ceil_div(count, most)))


def _inside(index: int, count: int) -> int:
    return max(0, min(index, count - 1))


def _span(index: int, size: int, within: range) -> range:
    """The piece of `within` that holds `index`, when it is cut into pieces of `size`."""
    start = index - (index - within.start) % size
    return range(start, min(start + size, within.stop))
