"""Keeps a run inside its budgets, by running or checking a stated part of the problem."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from tilescope.plan.tiling import Ints
from tilescope.run.budgets import SAMPLE_TIME_SHARE, load, stored_width
from tilescope.run.cuts import cuts, describe_cut, spread, spread_by_length
from tilescope.spec.errors import InputError
from tilescope.spec.layers import Layer
from tilescope.spec.problem import Attention, Matmul, Problem, RowOp, Transfer

CHECK_SECONDS = 6.0  # for the reference; a rough cost, as in budgets.py
_HELPS = 0.8  # a cut helps if it leaves less than this share of the load


@dataclass(frozen=True, eq=False)
class Sample:
    """The part of a problem that is run: all of it, unless there is a note."""

    problem: Any  # of the same kind as the full one
    members: Ints  # for each of its sequences, or products, which one of the full problem it is
    note: str  # how it differs from the full problem; empty if it does not

    @property
    def time_share(self) -> float:
        """Of the time for checking. What is only a sample anyway should be quick."""
        return 0.5 if self.note else 1.0


@lru_cache(maxsize=1)
def sample_to_run(full: Problem | Layer) -> Sample:
    """The problem itself if it fits the budgets. If not, it is halved until it fits those of a sample."""
    problem, members = full, np.arange(getattr(full, "batch", 1))
    if load(full) <= 1:
        return Sample(full, members, "")
    while (before := load(problem, is_sample=True)) > 1:
        options = [(load(cut.problem, is_sample=True), cut) for cut in cuts(problem)]
        if not options:
            break
        helpful = [cut for after, cut in options if after < _HELPS * before]
        problem, kept = helpful[0] if helpful else min(options, key=lambda option: option[0])[1]
        members = members[kept]
    if load(problem) > 1:
        raise InputError("even the smallest sample of this problem is too large to run here")
    return Sample(problem, members, describe_cut(full, problem))


def tokens_to_check(problem: Attention, kv_lens: Ints, time_share: float = 1.0) -> Ints:
    """The rows of q that there is time to check: all, or the first, the last and some between of a
    few sequences.

    `problem` is as stored, and `kv_lens` are its lengths before any compression.
    """
    q_lens, seconds = problem.q_lens, CHECK_SECONDS * time_share
    # [sequence]: the seconds to read its keys, and to check one of its tokens.
    reading = 1e-3 + 1.2e-8 * kv_lens * problem.kv_heads * stored_width(problem)
    each_key = 4e-8 + 1.1e-10 * (problem.head_dim + problem.value_dim)
    each_token = problem.heads * (kv_lens * each_key + 6e-7 * problem.value_dim)
    if (reading + q_lens * each_token).sum() <= seconds:
        return np.arange(q_lens.sum())
    budget = seconds * SAMPLE_TIME_SHARE
    least = (reading + np.minimum(q_lens, 8) * each_token).mean()
    chosen = spread_by_length(kv_lens * (q_lens > 0), max(2, int(budget / least)))
    starts, picked = q_lens.cumsum() - q_lens, []
    for sequence in chosen:
        count = max(2, int((budget / len(chosen) - reading[sequence]) / each_token[sequence]))
        picked.append(starts[sequence] + spread(q_lens[sequence], count))
    return np.concatenate(picked)


def rows_to_check(problem: Matmul | RowOp | Transfer, time_share: float = 1.0) -> Ints:
    """The rows of x that there is time to check. In a matmul they are the same in each product."""
    seconds = CHECK_SECONDS * time_share
    if isinstance(problem, Matmul):
        rows, each_row = problem.m, problem.batch * problem.n * (1.1e-10 * problem.k + 6e-7)
    else:
        rows, each_row = problem.rows, 2e-7 * problem.width
    if rows * each_row <= seconds:
        return np.arange(rows)
    return spread(rows, max(2, int(seconds * SAMPLE_TIME_SHARE / each_row)))
