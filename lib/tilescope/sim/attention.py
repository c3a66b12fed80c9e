"""The work of attention problems: their query tiles, cut by the plan's own functions, as runs of tasks."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tilescope.plan.attention import AttentionPlan, plan_attention
from tilescope.plan.capacity import operand_bytes, residents
from tilescope.plan.columns import OPEN, Columns, sequences_of
from tilescope.plan.defaults import automatic_split
from tilescope.plan.query_tiles import QueryTiles, cut_queries, kv_tile_count
from tilescope.plan.tiling import UNBOUNDED, Ints, ceil_div
from tilescope.sim.work import PERSISTENT, Work, merged_tasks
from tilescope.spec.machine import KernelName, Machine
from tilescope.spec.problem import Attention
from tilescope.spec.schedule import Schedule

_FILL_LEVELS = 8  # tasks whose KV tiles are equally full, to an eighth, are one kind
_KEYS_PER_PROBLEM = 1 << 21


def attention_kind_keys(rows: Any, keys: Any, steps: Any, tile_kv: Any) -> Ints:
    fill = np.ceil(_FILL_LEVELS * keys / (np.maximum(steps, 1) * tile_kv)).astype(np.int64)
    return np.asarray(rows.astype(np.int64) * (_FILL_LEVELS + 1) + fill)


def attention_work(
    family: KernelName,
    variant: bool,
    problems: Columns,
    sequences: Columns,
    machine: Machine,
    patterned: Mapping[int, Attention],
) -> Work:
    """`patterned` holds, by row, the problems whose mask skips tiles inside a range of keys."""
    kernel = machine.kernel(family)
    owner, own = sequences_of(problems, sequences)
    tiles, window, chunk = _cut(problems, owner, own)
    tile, count, begin, end = tiles.split_runs()
    sequence = tiles.sequence[tile]
    problem, rows = owner[sequence], tiles.rows[tile]
    tile_kv = problems.tile_kv[problem]
    steps, keys = kv_tile_count(begin, end, tiles.split[tile], tile_kv), np.maximum(end - begin, 0) * 1.0
    seen = np.ones(len(problems))
    for row, pattern in patterned.items():
        mine = problem == row
        share = _visited_share(_pattern_plan(pattern, problems, row))
        share = share[tile[mine] - tile[mine].min(initial=len(tiles))]
        seen[row] = np.average(share, weights=keys[mine] + 1e-9) if mine.any() else 1
        steps[mine], keys[mine] = np.ceil(steps[mine] * share - 1e-9), keys[mine] * share

    blocks = ceil_div(problems.kv_heads, problems.task_heads)
    problems.heads = problems.kv_heads / blocks  # of a task
    count = count * 1.0 * own.copies[sequence] * blocks[problem]
    split_rows = rows * count * ((tiles.splits[tile] > 1) | (own.prefix[sequence] > 0))
    split_rows = np.bincount(problem, split_rows, len(problems)) * problems.heads
    problems.merge_bytes = split_rows * (problems.value_dim + 2) * 4
    _totals(problems, owner, own, window, chunk, seen, machine)

    key = problem * _KEYS_PER_PROBLEM + attention_kind_keys(rows, keys, steps, tile_kv)
    runs = _join_neighbours(Columns(key=key, count=count, steps=steps, keys=keys * count), len(problems))
    key, runs.kind = np.unique(runs.key, return_inverse=True)
    tasks, all_steps = np.bincount(runs.kind, runs.count), np.bincount(runs.kind, runs.count * runs.steps)
    kinds = Columns(problem=key // _KEYS_PER_PROBLEM, key=key % _KEYS_PER_PROBLEM)
    kinds.rows = kinds.key // (_FILL_LEVELS + 1)
    kinds.keys = np.bincount(runs.kind, runs.keys) / np.maximum(all_steps, 1)  # in a step
    kinds.all_steps, kinds.parts = all_steps, np.ones(len(kinds))
    runs.steps = np.maximum(runs.steps, 1.0)  # a task that sees no key still writes its zeros

    problems.tasks = np.bincount(kinds.problem, tasks)
    walked = np.bincount(kinds.problem, kinds.rows * kinds.keys * all_steps) * problems.heads
    # Of the scores in the tiles that are walked, those that no mask hides.
    problems.unmasked = problems.flops / 2 / (problems.head_dim + problems.value_dim) / np.maximum(walked, 1)
    problems.residents = residents("attention", problems, machine, kernel)
    problems.bundle = np.ones(len(problems))
    dispatched = variant and machine.kind == "ascend"
    problems.chain = problems.bundle * (PERSISTENT if kernel.persistent or dispatched else 1)
    if dispatched:
        _dispatch_each_tile(problems, kinds, runs)
    return Work("attention", family, variant, problems, kinds, runs)


def _cut(problems: Columns, owner: Ints, own: Columns) -> tuple[QueryTiles, Ints, Ints]:
    window, chunk = (
        np.where(own.ranged, reach[owner], UNBOUNDED) for reach in (problems.window, problems.chunk)
    )
    group, tile_q, split = problems.group[owner], problems.tile_q[owner], problems.split_kv[owner]
    if (split == OPEN).any():
        reach = np.minimum(own.kv_len, np.minimum(window, chunk))
        automatic = automatic_split(ceil_div(own.q_len * group, tile_q), reach, problems.kv_heads[owner])
        split = np.where(split == OPEN, automatic, split)
    own.causal = own.ranged & problems.causal[owner]
    split = np.where(split == 0, UNBOUNDED, split)
    tiles = cut_queries(own.q_len, own.kv_len, group, tile_q, split, own.causal, window, chunk)
    return tiles.after(own.prefix), window, chunk


def _pattern_plan(problem: Attention, problems: Columns, row: int) -> AttentionPlan:
    if problems.sequence_count[row] == 1:  # equal sequences are cut once
        problem = problem.replace(batch=1, q_len=int(problem.q_lens[0]), kv_len=int(problem.kv_lens[0]))
    tiles = {name: int(getattr(problems, name)[row]) for name in ("tile_q", "tile_kv")}
    return plan_attention(problem, Schedule(**tiles, split_kv=0))


def _visited_share(plan: AttentionPlan) -> Any:
    """Of each query tile's KV tiles."""
    if plan.visited is None:
        return np.ones(len(plan.tiles))
    cells = ceil_div(plan.tiles.key_end, plan.tile_kv)
    within = np.arange(plan.visited.shape[1]) < cells[:, None]
    return (plan.visited & within).sum(axis=1) / np.maximum(cells, 1)


def _totals(
    problems: Columns, owner: Ints, own: Columns, window: Ints, chunk: Ints, seen: Any, machine: Machine
) -> None:
    def scores_before(position: Any) -> Any:
        """(query, key) pairs that the causal queries before a position see."""

        def in_chunk(length: Any) -> Any:
            growing = np.minimum(length, window) * 1.0
            return growing * (growing + 1) / 2 + (length - growing) * window

        return position // chunk * in_chunk(chunk) + in_chunk(position % chunk)

    def total(of_sequence: Any) -> Any:
        return np.bincount(owner, of_sequence * 1.0 * own.copies, len(problems)) * problems.kv_heads

    first = np.maximum(own.kv_len - own.q_len, 0)
    pairs = np.where(own.causal, scores_before(own.kv_len) - scores_before(first), own.q_len * own.kv_len)
    width = problems.head_dim + problems.value_dim
    problems.flops = 2 * total(pairs - own.q_len * own.prefix) * problems.group * width * seen
    begin = np.maximum(np.maximum(first + 1 - window, first - first % chunk), own.prefix)
    keys = np.maximum(own.kv_len - begin, 0) * (own.q_len > 0)
    token_bytes = problems.k_bytes + problems.v_bytes
    problems.query_bytes = np.full(len(problems), 4 if machine.kind == "cpu" else 2)  # each, in and out
    problems.kv_bytes = total(keys) * token_bytes
    problems.row_bytes = total(own.q_len) * problems.group * width * problems.query_bytes
    problems.least_bytes = problems.kv_bytes + problems.row_bytes
    problems.streams = np.maximum(total(keys > 0), 1)  # stretches of the cache: sequences times heads
    problems.prepare_bytes = total(own.q_len) * (problems.group * problems.head_dim * 2 + token_bytes)


def _join_neighbours(runs: Columns, problems: int) -> Columns:
    """Joins equal runs that follow each other. A problem with no query gets one empty task."""
    empty = np.flatnonzero(np.bincount(runs.key // _KEYS_PER_PROBLEM, minlength=problems) == 0)
    if len(empty):
        places = np.searchsorted(runs.key // _KEYS_PER_PROBLEM, empty)
        blank: dict[str, Any] = {"key": empty * _KEYS_PER_PROBLEM, "count": 1, "steps": 0, "keys": 0}
        runs = Columns(
            **{name: np.insert(getattr(runs, name), places, value) for name, value in blank.items()}
        )
    changed = (runs.key[1:] != runs.key[:-1]) | (runs.steps[1:] != runs.steps[:-1])
    starts = np.concatenate([[0], np.flatnonzero(changed) + 1])
    count, keys = np.add.reduceat(runs.count, starts), np.add.reduceat(runs.keys, starts)
    return Columns(key=runs.key[starts], count=count, steps=runs.steps[starts], keys=keys)


def _dispatch_each_tile(problems: Columns, kinds: Columns, runs: Columns) -> None:
    """The original's order: no core owns a sequence. Each merged C1 task goes to whichever core is free,
    and stands here for a part of its KV tile, with that part of the tile's V1, C2 and V2 tasks."""
    own = problems.take(kinds.problem)
    rows, keys, size = np.maximum(kinds.rows, 1), np.maximum(kinds.keys, 1), operand_bytes(own)
    tiles = np.bincount(kinds.problem, kinds.all_steps)[kinds.problem]
    for name, tile, n, k in (("c1", own.c1, keys, own.head_dim), ("c2", own.c2, own.value_dim, keys)):
        tasks = np.ceil(rows / tile[:, 1]) * np.ceil(n / tile[:, 5])
        task_bytes = (np.minimum(rows, tile[:, 1]) + np.minimum(n, tile[:, 5])) * k * size
        merged = merged_tasks(own, tasks * own.unroll, task_bytes, tasks * tiles)
        setattr(kinds, f"{name}_merged", merged)
        setattr(kinds, f"{name}_tasks", tasks / merged)
    kinds.parts = np.ceil(kinds.c1_tasks)
    runs.count = runs.count * runs.steps * kinds.parts[runs.kind]
    runs.steps = np.ones(len(runs))
