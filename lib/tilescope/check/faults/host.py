"""The right kernel into which a fault is put."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from tilescope.check.call import AttentionCall
from tilescope.check.walk import Rows, Walk
from tilescope.kernels.arrays import Array
from tilescope.plan.tiling import round_up
from tilescope.spec.schedule import Schedule


class Cut(NamedTuple):
    """Where a kernel cuts the keys that it visits: into tiles, or into splits that it merges."""

    borders: tuple[int, ...]
    merged: bool = False


@dataclass(frozen=True, eq=False)
class Host(Walk):
    """The walk as accelerators do it: it loads whole tiles, pads them with zeros, and masks them."""

    split: int = 0  # keys; the plan itself is not split

    @classmethod
    def of(cls, call: AttentionCall, tile_q: int, tile_kv: int, **fields: Any) -> Self:
        schedule = Schedule(tile_q=tile_q, tile_kv=tile_kv, split_kv=0, task_heads=call.problem.kv_heads)
        return cls(call, call.plan(schedule), **fields)

    def attend_all(self) -> tuple[Array, Array]:
        """out [token, head, column] and lse [token, head]."""
        out = np.zeros((*self.call.q.shape[:2], self.plan.problem.value_dim), np.float32)
        lse = np.zeros(out.shape[:2], np.float32)
        for task in self.plan.tasks():
            for kv_head in range(task["heads"]):
                rows = self.rows(task, kv_head)
                out[rows.token, rows.head], lse[rows.token, rows.head] = self.attend(task, kv_head)
        return out, lse

    @np.errstate(all="ignore")
    def attend(self, task: Any, kv_head: int, cut: Cut | None = None) -> tuple[Array, Array]:
        """A query tile's output and LSE. `cut` replaces the host's own tiles and splits."""
        rows = self.rows(task, kv_head)
        if cut is None:
            splits = self.tiles_by_split(rows)
        else:
            pieces = list(pairwise(cut.borders))
            splits = [[piece] for piece in pieces] if cut.merged else [pieces]
        results = [self.finish(self.absorb(task, rows, tiles)) for tiles in splits]
        out, lse = self.merge_splits(results) if len(results) > 1 else results[0]
        if self.call.sinks is not None:
            out, lse = Walk.merge(self, (out, lse), (np.zeros_like(out), self.call.sinks[rows.head]))
        return out, self.report_lse(lse)

    def tiles_visited(self) -> int:
        """For one KV head."""
        by_task = (self.tiles_by_split(self.rows(task, 0)) for task in self.plan.tasks())
        return sum(len(tiles) for splits in by_task for tiles in splits)

    def tiles_by_split(self, rows: Rows) -> list[list[tuple[int, int]]]:
        size, (begin, end) = self.plan.tile_kv, self.key_range(rows)
        begin, end = begin - begin % size, int(round_up(end, size))
        split = self.split_length()
        borders = [*range(0, max(end, 1), split), end] if split else [0, end]
        return [
            [(at, min(at + size, last)) for at in range(max(first, begin), last, size)]
            for first, last in pairwise(borders)
        ]

    def key_range(self, rows: Rows) -> tuple[int, int]:
        return int(rows.key_begin.min()), int(rows.key_end.max())

    def split_length(self) -> int:
        return self.split

    def key_positions(self, rows: Rows, begin: int, end: int) -> Array:
        """-1 is padding: it loads as zeros, and no row sees it."""
        positions = np.arange(begin, end)
        return np.where(positions < self.call.kv_lens[rows.sequence], positions, -1)

    def merge_splits(self, results: list[tuple[Array, Array]]) -> tuple[Array, Array]:
        merged = results[0]
        for result in results[1:]:
            merged = self.merge(merged, result)
        return merged

    def report_lse(self, lse: Array) -> Array:
        return lse
