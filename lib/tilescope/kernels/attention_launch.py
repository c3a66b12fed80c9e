"""An attention plan made ready for C: its tasks in waves, and the table entries that they will read."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from tilescope.kernels.arrays import Array, check_size, first_outside
from tilescope.kernels.native import Wave, ffi, pointer, threads_worth
from tilescope.plan.attention import AttentionPlan
from tilescope.plan.tiling import ceil_div, unroll
from tilescope.spec.errors import InputError
from tilescope.spec.limits import MAX_SCRATCH_BYTES

# A wave ends at whichever comes first. Bounding the partial results keeps memory from growing with query
# length times key length, whatever the split.
_WAVE_WORK = 2e10  # multiply-adds for each thread: about half a second
_WAVE_PARTIAL_BYTES = 64 << 20
_WAVE_TASKS = 1 << 18


class AttentionLaunch:
    def __init__(self, plan: AttentionPlan, table_width: int, threads: int) -> None:
        problem, tiles = plan.problem, plan.tiles
        self.plan = plan
        self.own_tokens = int(problem.q_lens.sum())
        self.out_shape = len(plan.tokens), problem.heads, problem.value_dim
        check_size("the result", 4 * math.prod(self.out_shape))
        self.scale = problem.softmax_scale
        self.has_options = any((problem.softcap, problem.clamp, problem.alibi, problem.sparse, problem.top_k))
        self._entries = self._table_entries(table_width)

        rows = tiles.rows * float(problem.kv_heads)
        # A tile of under four rows is bound by loading its keys, so it costs as much as one of four.
        work = np.maximum(rows, 4 * problem.kv_heads) * (tiles.key_end - tiles.key_begin)
        work *= problem.head_dim + problem.value_dim
        splits = tiles.splits
        partial_bytes = rows * splits * (splits > 1) * (4 * problem.value_dim + 8)
        check_size(
            "one query tile's splits; use a larger split_kv. They",
            partial_bytes.max(initial=0),
            MAX_SCRATCH_BYTES,
        )
        self._threads = threads_worth(threads, work.sum())
        share = np.maximum(work / (_WAVE_WORK * threads), partial_bytes / _WAVE_PARTIAL_BYTES)
        wave = np.maximum(share, splits * (plan.head_blocks / _WAVE_TASKS)).cumsum().astype(np.int64)
        self._bounds = [0, *(np.flatnonzero(wave[1:] != wave[:-1]) + 1).tolist(), len(tiles)]
        self._only_wave = tuple(self._expand()) if len(self._bounds) == 2 else None

    def waves(self) -> Iterable[Wave]:
        return self._only_wave or self._expand()

    def checked_table(self, table: Array, pages: int) -> Array:
        """A private int32 copy in which every entry that C will read is a page of the cache."""
        copy = table.copy()
        if (place := first_outside(copy.take(self._entries), 0, pages)) is not None:
            sequence, entry = divmod(int(self._entries[place]), table.shape[1])
            raise InputError(
                f"block_table[{sequence}, {entry}] is {copy[sequence, entry]}, but sequence {sequence} "
                f"reads that page and the cache has pages 0 to {pages - 1}"
            )
        return copy.astype(np.int32, copy=False)

    def _table_entries(self, table_width: int) -> Array:
        """Flat indices into the block table."""
        problem, tokens = self.plan.problem, self.plan.tokens[: self.own_tokens]
        q_lens, page_size = problem.q_lens, problem.page_size
        asking = np.flatnonzero(q_lens)
        last = q_lens.cumsum()[asking] - 1
        keys = tokens["key_end"][last].astype(np.int64)
        end = ceil_div(keys, page_size)
        if end.max(initial=0) > table_width:
            worst = int(end.argmax())
            raise InputError(
                f"kv_lens[{asking[worst]}] is {keys[worst]}, which needs {end[worst]} pages of {page_size}, "
                f"but block_table has {table_width} columns"
            )
        begin = tokens["key_begin"][last + 1 - q_lens[asking]] // page_size * (not problem.shared_prefix)
        run, index = unroll(end - begin)
        return np.asarray((asking * table_width + begin)[run] + index)

    def _expand(self) -> Iterator[Wave]:
        plan, visited = self.plan, self.plan.visited
        for begin, end in zip(self._bounds, self._bounds[1:], strict=False):
            tasks = plan.tasks(begin, end)
            merges = int(tasks["merge"].max(initial=-1)) + 1
            merge_rows = np.zeros(merges + 1, np.int64)
            if merges:
                split = tasks[tasks["merge"] >= 0]
                merge_rows[split["merge"] + 1] = (
                    split["rows"].astype(np.int64) * split["heads"] * split["splits"]
                )
                merge_rows.cumsum(out=merge_rows)
            fields = {
                "tokens": pointer(plan.tokens),
                "tasks": pointer(tasks),
                "merge_rows": pointer(merge_rows),
                "visited": pointer(visited),
                "task_count": len(tasks),
                "merges": merges,
                "cells": 0 if visited is None else visited.shape[1],
                "heads": plan.problem.heads,
                "tile_kv": plan.tile_kv,
                "threads": self._threads,
                "own_tokens": self.own_tokens,
            }
            yield Wave(tasks, ffi.new("ts_attention_plan *", fields), [merge_rows])
