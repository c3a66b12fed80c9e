"""The plan of an attention Problem."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from tilescope.plan.defaults import automatic_split, cpu_schedule
from tilescope.plan.query_tiles import QueryTiles, cut_queries, kv_tile_count, visible_range
from tilescope.plan.tiling import UNBOUNDED, Ints, ceil_div, check_count, least_limit, unroll
from tilescope.spec.attention import Attention
from tilescope.spec.errors import InputError
from tilescope.spec.limits import MAX_TASKS
from tilescope.spec.schedule import AttentionOrder, Schedule

# Both mirror structs of kernels_c/api.h, field for field.
TOKEN = np.dtype([(name, np.int32) for name in ("source", "position", "key_begin", "key_end")])
TASK = np.dtype(
    [
        (name, np.int32)
        for name in (
            *("tile", "sequence", "head", "heads", "row", "rows"),
            *("key_begin", "key_end", "origin", "split", "splits", "merge"),
        )
    ]
)
_MAX_MASK_CELLS = 1 << 28


@dataclass(frozen=True, eq=False)
class AttentionPlan:
    """Query tiles, each standing for a run of tasks. `tasks` expands them, to execute or to draw.

    A shared prefix adds query tiles at the end. Their rows are further copies of the sharing tokens, side by
    side, so that one pass over the prefix serves them all; the two results of a token are then merged.
    With top_k, key ranges count places in a token's list of keys.
    """

    problem: Attention  # as stored
    schedule: Schedule  # with its defaults filled in
    tile_q: int
    tile_kv: int
    task_heads: int
    tiles: QueryTiles
    first_row: Ints  # [query tile]: its first row among all tokens' rows
    own_tiles: int  # query tiles from here on read a shared prefix
    sharing: Ints  # sequences whose tokens are copied for a shared prefix, in that order
    seen: NDArray[np.bool_] | None  # [token, key]: the user's explicit mask

    @property
    def head_blocks(self) -> int:
        return ceil_div(self.problem.kv_heads, self.task_heads)

    @property
    def task_count(self) -> int:
        return int(self.tiles.splits.sum()) * self.head_blocks

    @cached_property
    def tokens(self) -> NDArray[Any]:
        """A TOKEN for each query token, then for each copy: its row of q, its position, the keys it sees."""
        problem = self.problem
        q_lens, kv_lens = problem.q_lens, problem.kv_lens
        sequence, index = unroll(q_lens)
        position = (kv_lens - q_lens)[sequence] + index
        begin, end = visible_range(position, kv_lens[sequence], problem.causal, *reach_of(problem))
        if problem.inactive:
            off = np.isin(sequence, problem.inactive)
            begin[off] = end[off] = 0
        table = np.array([np.arange(len(sequence)), position, begin, end], np.int32).T
        if len(self.sharing):
            place, index = unroll(q_lens[self.sharing])
            copies = table[(q_lens.cumsum() - q_lens)[self.sharing][place] + index]
            copies[:, 3] = table[copies[:, 0], 2] = problem.prefix_lens[self.sharing][place]
            table = np.concatenate([table, copies])
        return np.ascontiguousarray(table).view(TOKEN)[:, 0]

    @cached_property
    def visited(self) -> NDArray[np.bool_] | None:
        """[query tile, key // tile_kv]: whether a pattern or an explicit mask leaves any key there seen.

        None when key ranges say it all. A KV tile is skipped if every cell that it meets is False.
        """
        problem, sparse = self.problem, self.problem.sparse
        if problem.top_k or not len(self.tiles) or (self.seen is None and sparse is None):
            return None
        starts = np.arange(0, max(1, int(problem.kv_lens.max())), self.tile_kv)
        tokens = int(problem.q_lens.sum())
        if sparse:
            cells = max(len(self.tiles), sparse.blocks + 1) * max(len(starts), sparse.blocks + 1)
            check_count(cells, _MAX_MASK_CELLS, "mask cells", "use larger tiles")
            columns = sparse.classes(np.arange(problem.kv_lens.max()), sparse.kv_images)
            cell_has = np.zeros((sparse.blocks + 1, len(starts)), np.float32)
            cell_has[columns, np.arange(len(columns)) // self.tile_kv] = 1
            by_class = sparse.table().astype(np.float32) @ cell_has > 0
            classes = sparse.classes(unroll(problem.q_lens)[1], sparse.q_images)
        else:
            assert self.seen is not None
            by_class = np.logical_or.reduceat(self.seen[:, : starts[-1] + self.tile_kv], starts, axis=1)
            classes = np.arange(tokens, dtype=np.int32)
        first = self.first_row // problem.group
        tile, index = unroll((self.first_row + self.tiles.rows - 1) // problem.group - first + 1)
        # Tokens of one class in one tile count once, which keeps this small for a long image.
        met = np.unique(tile * len(by_class) + classes[self.tokens["source"][first[tile] + index]])
        tile, kind = np.divmod(met, len(by_class))
        return np.asarray(np.logical_or.reduceat(by_class[kind], np.searchsorted(tile, np.unique(tile))))

    def tasks(self, tile_begin: int = 0, tile_end: int | None = None) -> NDArray[Any]:
        """The TASKs of a range of query tiles, in the order in which cores take them.

        `origin` is where the task's grid of KV tiles starts. Tasks with the same `merge` are the splits of
        one result, numbered by `split`; it is -1 for a task that is not split.
        """
        tiles, blocks = self.tiles, self.head_blocks
        splits = tiles.splits[tile_begin:tile_end]
        check_count(int(splits.sum()) * blocks, MAX_TASKS, "tasks", "use a larger split_kv or tile_q")
        local, index = unroll(splits * blocks)
        tile, count = local + tile_begin, splits[local]
        block, split = np.divmod(index, count)
        begin, end = tiles.split_range(tile, split)
        head, sequence, rows = block * self.task_heads, tiles.sequence[tile], tiles.rows[tile]
        heads = np.minimum(self.task_heads, self.problem.kv_heads - head)
        merge = np.where(count > 1, local * blocks + block, -1)
        origin = begin - begin % tiles.split[tile]
        columns = [tile, sequence, head, heads, self.first_row[tile], rows, begin, end, origin, split, count]
        table = np.array([*columns, merge], np.int32).T
        if self.schedule.order == "longest":
            table = table[np.argsort((begin - end) * rows * heads, kind="stable")]
        elif self.schedule.order == "splits":
            table = table[np.lexsort((head, origin, sequence))]
        elif self.schedule.order == "heads" and len(splits) > self.problem.batch:
            table = table[np.lexsort((head, sequence))]
        return np.ascontiguousarray(table).view(TASK)[:, 0]

    def kv_tiles(self, tasks: NDArray[Any]) -> tuple[Ints, Ints, Ints, NDArray[np.bool_]]:
        """(task, key_begin, key_end, visited) for each KV tile in the key ranges of some tasks."""
        begin, end, origin = (tasks[name].astype(np.int64) for name in ("key_begin", "key_end", "origin"))
        counts = kv_tile_count(begin, end, self.tiles.split[tasks["tile"]], self.tile_kv)
        check_count(int(counts.sum()), MAX_TASKS, "KV tiles", "expand fewer tasks")
        task, index = unroll(counts)
        start = (begin - (begin - origin) % self.tile_kv)[task] + index * self.tile_kv
        begin, end = np.maximum(start, begin[task]), np.minimum(start + self.tile_kv, end[task])
        if (cells := self.visited) is None:
            return task, begin, end, np.ones(len(task), bool)
        tile = tasks["tile"][task]
        return task, begin, end, cells[tile, begin // self.tile_kv] | cells[tile, (end - 1) // self.tile_kv]


def plan_attention(
    problem: Attention,
    schedule: Schedule | None = None,
    threads: int | None = None,
    *,
    seen: NDArray[np.bool_] | None = None,
    prefix_groups: Ints | None = None,
) -> AttentionPlan:
    """Open fields of `schedule` take the C kernels' defaults.

    `prefix_groups` [batch] numbers the distinct shared prefixes; without it, equal lengths are one prefix.
    """
    problem = problem.as_stored()
    defaults = cpu_schedule(problem, threads)
    schedule = schedule.over(defaults) if schedule else defaults
    if schedule.order not in get_args(AttentionOrder):
        orders = ", ".join(get_args(AttentionOrder))
        raise InputError(f"order {schedule.order!r} is a matmul's; attention takes one of {orders}")
    assert schedule.tile_q and schedule.tile_kv and schedule.task_heads
    q_lens, kv_lens, group = problem.q_lens, problem.kv_lens, problem.group
    first_rows = (q_lens.cumsum() - q_lens) * group
    sharing = np.zeros(0, np.int64)
    if problem.inactive:
        kv_lens[list(problem.inactive)] = 0

    if problem.top_k:  # each token has its own keys, so it is cut like a sequence of its own
        owner = unroll(q_lens)[0]
        tiles = _cut(problem, schedule, 0 * owner + 1, problem.top_k * (kv_lens[owner] > 0), ranged=False)
        first_row = tiles.sequence * group + tiles.row
        tiles.sequence[:] = owner[tiles.sequence]
        tiles.row[:] = first_row - first_rows[tiles.sequence]
    else:
        tiles = _cut(problem, schedule, q_lens, kv_lens, ranged=True)
        first_row = first_rows[tiles.sequence] + tiles.row
    own_tiles = len(tiles)

    if problem.shared_prefix:
        prefix_lens = problem.prefix_lens * (kv_lens > 0)
        tiles = tiles.after(prefix_lens)
        groups = prefix_lens if prefix_groups is None else prefix_groups
        sharing = np.flatnonzero(prefix_lens)
        sharing = sharing[np.argsort(groups[sharing], kind="stable")]
        if len(sharing):
            starts = np.unique(groups[sharing], return_index=True)[1]
            tokens, leaders = np.add.reduceat(q_lens[sharing], starts), sharing[starts]
            shared = _cut(problem, schedule, tokens, prefix_lens[leaders], ranged=False)
            first_copy = (q_lens.sum() + tokens.cumsum() - tokens) * group
            first_row = np.concatenate([first_row, first_copy[shared.sequence] + shared.row])
            shared.sequence[:] = leaders[shared.sequence]
            tiles += shared

    task_heads = min(schedule.task_heads, problem.kv_heads)
    return AttentionPlan(
        problem, schedule, schedule.tile_q, schedule.tile_kv, task_heads,
        tiles, first_row, own_tiles, sharing, seen,
    )  # fmt: skip


def reach_of(problem: Attention) -> tuple[int, int]:
    """Its window and its chunk, as `visible_range` takes them."""
    return least_limit(problem.window), least_limit(problem.chunk)


def _cut(problem: Attention, schedule: Schedule, q_lens: Ints, keys: Ints, ranged: bool) -> QueryTiles:
    """With `ranged`, causality, window and chunk apply; without, every query sees all `keys`."""
    reach = reach_of(problem) if ranged else (UNBOUNDED, UNBOUNDED)
    split: Any = schedule.split_kv or UNBOUNDED
    if schedule.split_kv is None:
        q_tiles = ceil_div(q_lens * problem.group, schedule.tile_q)
        split = automatic_split(q_tiles, np.minimum(keys, min(reach)), problem.kv_heads)
    return cut_queries(q_lens, keys, problem.group, schedule.tile_q, split, ranged and problem.causal, *reach)
