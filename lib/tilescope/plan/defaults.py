"""The default schedule of the C kernels: a cheap rule.

In attention, whatever changes the order of summation (tile_q, tile_kv, the split) is taken from a sequence's
own shape. Only what cannot change a bit (task_heads, order) looks at batch-mates and threads.
"""

import os
from math import gcd
from typing import Any

import numpy as np

from tilescope.plan.tiling import UNBOUNDED, Ints, ceil_div, round_up
from tilescope.spec.problem import Attention, Matmul, Problem
from tilescope.spec.schedule import AttentionOrder, Schedule

FEW_ROWS = 12  # up to here C decodes inside the load; past it, a tile at a time (kernels_c/panels.h)
_TASKS_PER_THREAD = 4  # enough that the last task leaves little idle time
_TASKS_PER_SEQUENCE = 4  # so that one short sequence can still use a few cores
_SHORTEST_SPLIT = 256  # keys
_LONG_SPLIT = 1024  # keys; loading Q and merging then cost about 2% of a task
_UNSPLIT_TASKS = 64  # a sequence with more query tiles times KV heads than this needs no split
_WIDE_HEADS = 384  # Q plus output columns; past this, 256 rows of them crowd a 512 KiB L2
_STREAMED_ROWS = 4  # so few rows only stream float weights, which goes fastest in long stretches
_LONGEST_STRETCH = 1536  # rows of weights
_PACKED_STRETCH = 8192  # inputs; an AVX-512 panel of them and the prefetched next one fill half a 1 MiB L2
_WIDEST_PLAIN = 512  # columns; each task transposes its rows of x, which then costs about 2% of it


def available_threads() -> int:
    """The cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def automatic_split(q_tiles: Any, keys: Any, kv_heads: Any) -> Ints:
    """Keys in a split, for sequences of `q_tiles` query tiles that each see up to `keys` keys."""
    tasks = q_tiles * kv_heads
    wanted = round_up(ceil_div(keys * tasks, _TASKS_PER_SEQUENCE), _SHORTEST_SPLIT)
    split = np.minimum(wanted, _LONG_SPLIT * np.minimum(ceil_div(tasks, 4), 4))
    return np.where((split >= keys) | (tasks > _UNSPLIT_TASKS), UNBOUNDED, split)


def cpu_schedule(problem: Problem, threads: int | None = None) -> Schedule:
    """split_kv stays open: each sequence gets its own, from `automatic_split`."""
    threads = threads or available_threads()
    if isinstance(problem, Attention):
        return _attention(problem, _TASKS_PER_THREAD * threads)
    if isinstance(problem, Matmul):
        return _matmul(problem, threads)
    return Schedule(tile_m=max(1, min(problem.rows, (1 << 15) // problem.width)), tile_n=problem.width)


def _attention(problem: Attention, wanted_tasks: int) -> Schedule:
    tile_q = 256 if problem.head_dim + problem.value_dim <= _WIDE_HEADS else 128
    task_heads = 1
    if problem.kv_heads > 1 and int(problem.q_lens.max()) * problem.group <= 16:
        # In decode, a task that covers several heads reads longer stretches of each page.
        seen = np.minimum(problem.kv_lens, problem.window or UNBOUNDED)
        splits = int(ceil_div(seen, automatic_split(1, seen, problem.kv_heads)).sum())
        parts = min(problem.kv_heads, ceil_div(wanted_tasks, max(splits, 1)))
        task_heads = ceil_div(problem.kv_heads, max(parts, ceil_div(problem.kv_heads, 8)))
    order: AttentionOrder = "heads"
    if problem.causal and not problem.window and int(problem.q_lens.max()) * problem.group > tile_q:
        # A causal prefill's longest tasks come last, and among few tasks they leave the other threads idle.
        tasks = int(ceil_div(problem.q_lens * problem.group, tile_q).sum()) * problem.kv_heads
        order = "longest" if tasks <= 8 * wanted_tasks else order
    return Schedule(tile_q=tile_q, tile_kv=64, task_heads=task_heads, order=order)


def _matmul(problem: Matmul, threads: int) -> Schedule:
    groups = problem.expert_rows or (problem.m,)
    longest, products = max(groups), problem.batch * (len(groups) - groups.count(0))
    is_plain = problem.weight_bits > 8 and not problem.transpose_w
    tile_m = ceil_div(longest, ceil_div(longest, 128 if is_plain else 256))
    if is_plain and tile_m < longest:
        tile_m = round_up(tile_m, 16)  # whole panels
    row_tiles = products * ceil_div(longest, tile_m)
    if is_plain:
        # Equal tiles, as wide as they can be while every thread gets as many as the others.
        widest, least = (_LONGEST_STRETCH, 1) if longest <= _STREAMED_ROWS else (_WIDEST_PLAIN, 2 * threads)
        in_step = threads // gcd(threads, row_tiles)
        column_tasks = round_up(max(ceil_div(problem.n, widest), ceil_div(least, row_tiles)), in_step)
        tile_n = round_up(ceil_div(problem.n, column_tasks), 16)
    else:
        column_tasks = ceil_div(2 * _TASKS_PER_THREAD * threads, row_tiles)
        tile_n = min(1024 if problem.transpose_w else 256, round_up(ceil_div(problem.n, column_tasks), 64))
    # Long stretches of weights stream fastest, but a decoded tile must stay in L2, and a few rows in L1.
    is_cached = problem.activation_bits > 8 and tile_m > (_STREAMED_ROWS if is_plain else FEW_ROWS)
    stretch = 16384 if problem.weight_bits > 8 else _PACKED_STRETCH
    tile_k = 1024 if is_cached else stretch if tile_m <= _STREAMED_ROWS else 4096
    # An expert with one row tile has its weights read from end to end.
    order = "rows" if problem.expert_rows and longest == tile_m else "columns"
    return Schedule(tile_m=tile_m, tile_n=tile_n, tile_k=tile_k, split_k=0, order=order, swizzle=1)
