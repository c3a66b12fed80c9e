"""Cuts sequences into query tiles, and finds the keys that each must visit.

Every argument may be an array with a value for each sequence, so sequences of many problems and
schedules can be cut in one call.
"""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from tilescope.plan.tiling import UNBOUNDED, Ints, ceil_div, cells_touched, check_count, unroll
from tilescope.spec.limits import MAX_PLAN_TILES


def visible_range(position: Any, kv_len: Any, causal: Any, window: Any, chunk: Any) -> tuple[Ints, Ints]:
    """The keys [begin, end) that a query at `position` sees."""
    end = np.maximum(np.where(causal, position + 1, kv_len), 0)
    seen_from = np.maximum(position, 0)
    return np.maximum(seen_from + 1 - window, seen_from - seen_from % chunk), end


@dataclass(frozen=True)
class QueryTiles:
    """A row for each query tile. It stands for a run of tasks: every KV head, times every split.

    Splits lie on a grid that starts at key 0, and KV tiles on a grid that starts at their split.
    """

    sequence: Ints
    row: Ints  # the first, within the sequence: token * group + head within the group
    rows: Ints
    key_begin: Ints
    key_end: Ints
    split: Ints  # keys in a split; UNBOUNDED if there is only one

    def __len__(self) -> int:
        return len(self.sequence)

    def __getitem__(self, chosen: Any) -> "QueryTiles":
        return QueryTiles(*(getattr(self, column.name)[chosen] for column in fields(self)))

    def __add__(self, more: "QueryTiles") -> "QueryTiles":
        names = [column.name for column in fields(self)]
        return QueryTiles(*(np.concatenate([getattr(self, name), getattr(more, name)]) for name in names))

    def after(self, prefix: Ints) -> "QueryTiles":
        """Without the first `prefix` [sequence] keys, which a pass of their own reads."""
        return replace(self, key_begin=np.maximum(self.key_begin, prefix[self.sequence]))

    @cached_property
    def splits(self) -> Ints:
        """A tile that sees no key still has one task, which writes its zeros."""
        return np.maximum(cells_touched(self.key_begin, self.key_end, self.split), 1)

    def split_range(self, tile: Any, index: Any) -> tuple[Ints, Ints]:
        """The keys [begin, end) of the `index`-th split of query tile `tile`."""
        begin, split = self.key_begin[tile], self.split[tile]
        start = (begin // split + index) * split
        return np.maximum(start, begin), np.minimum(start + split, self.key_end[tile])

    def split_runs(self) -> tuple[Ints, Ints, Ints, Ints]:
        """(tile, count, key_begin, key_end): each tile's first split, its whole ones as a run, its last."""
        splits, tiles = self.splits, np.arange(len(self))
        index = np.stack([0 * splits, 0 * splits + 1, splits - 1], axis=1).ravel()
        count = np.stack([0 * splits + 1, splits - 2, splits > 1], axis=1).ravel()
        tile, index, count = (column[count > 0] for column in (tiles.repeat(3), index, count))
        return tile, count, *self.split_range(tile, index)


def kv_tile_count(key_begin: Any, key_end: Any, split: Any, tile_kv: Any) -> Ints:
    """KV tiles that a task walks."""
    start = key_begin - key_begin % split
    return cells_touched(key_begin - start, key_end - start, tile_kv)


def cut_queries(
    q_len: Ints,
    kv_len: Ints,
    group: Any,
    tile_q: Any,
    split: Any,
    causal: Any = True,
    window: Any = UNBOUNDED,
    chunk: Any = UNBOUNDED,
) -> QueryTiles:
    rows = q_len * group
    counts = ceil_div(rows, tile_q)
    check_count(int(counts.sum()), MAX_PLAN_TILES, "query tiles", "use a larger tile_q")
    sequence, index = unroll(counts)

    def of_tile(given: Any) -> Any:
        return given[sequence] if isinstance(given, np.ndarray) else given

    row = index * of_tile(tile_q)
    row_end = np.minimum(row + of_tile(tile_q), rows[sequence])
    # Both ends of the visible range only grow with position, so a tile's first and last rows bound it.
    positions = (kv_len - q_len)[sequence] + np.array([row, row_end - 1]) // of_tile(group)
    begin, end = visible_range(positions, kv_len[sequence], of_tile(causal), of_tile(window), of_tile(chunk))
    return QueryTiles(sequence, row, row_end - row, begin[0], end[1], of_tile(split) + 0 * row)
