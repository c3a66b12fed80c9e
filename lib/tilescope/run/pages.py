"""Which physical page holds each page of each sequence. No tensor is needed, so any size will do."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilescope.plan.tiling import Ints, ceil_div, check_count, unroll
from tilescope.spec.attention import Attention
from tilescope.spec.errors import InputError
from tilescope.spec.experiment import Experiment

_SPARE_PAGES = 2  # never written, so that a stray read meets NaN
_SHUFFLE = 1 << 16  # longest permutation that is drawn; a larger pool is shuffled in two levels
_MAX_TABLE = 1 << 26


@dataclass(frozen=True, eq=False)
class PageMap:
    """Pages are shuffled, except in a contiguous cache. Sequences with equal prefixes share those pages."""

    problem: Attention  # as stored
    seed: int = 0
    given: tuple[tuple[int, ...], ...] | None = None  # the experiment's own block table

    @cached_property
    def logical_pages(self) -> Ints:
        """[sequence]: entries in its row of the block table."""
        return ceil_div(self.problem.kv_lens, self.problem.page_size)

    @cached_property
    def pool_pages(self) -> int:
        if self.given is not None:
            return int(self._given_table.max(initial=0)) + 1
        if self.problem.cache == "contiguous":
            return self.problem.batch
        rounds, length = self._shuffle_shape
        return rounds * length

    @cached_property
    def used_pages(self) -> int:
        if self.given is not None:
            return len(np.unique(self._given_table[self._given_table >= 0]))
        if self.problem.cache == "contiguous":
            return self.problem.batch
        return int(self._own_pages.sum() + self._prefix_groups[0].sum())

    @property
    def wasted_slots(self) -> int:
        """Slots of the used pages that hold no token."""
        problem, size = self.problem, self.problem.page_size
        if problem.cache == "ring":
            return int((self._own_pages * size - np.minimum(problem.kv_lens, self._ring_tokens)).sum())
        if problem.cache == "contiguous":
            return int((size - problem.kv_lens).sum())
        ends = np.flatnonzero(problem.kv_lens % size)
        last_pages, inverse = np.unique(self.lookup(ends, self.logical_pages[ends] - 1), return_inverse=True)
        filled = np.zeros(len(last_pages), np.int64)
        np.maximum.at(filled, inverse, problem.kv_lens[ends] % size)
        filled[np.isin(last_pages, self._shared_full_pages())] = size
        return int((size - filled)[last_pages >= 0].sum())

    def lookup(self, sequence: ArrayLike, page: ArrayLike) -> Ints:
        """The physical page of a sequence's logical page, or -1 past its end. The two broadcast."""
        sequence, page = np.broadcast_arrays(np.asarray(sequence, np.int64), np.asarray(page, np.int64))
        inside = page < self.logical_pages[sequence]
        page = page * inside
        if self.given is not None:
            physical = self._given_table[sequence, page]
        elif self.problem.cache == "contiguous":
            physical = sequence
        else:
            group_pages, group = self._prefix_groups
            own, shared = self._own_pages, group_pages[group[sequence]]
            own_start = (group_pages.sum() + own.cumsum() - own)[sequence]
            shared_start = (group_pages.cumsum() - group_pages)[group[sequence]]
            in_own = own_start + (page - shared) % np.maximum(own[sequence], 1)  # a ring wraps here
            physical = self._shuffled(np.where(page < shared, shared_start + page, in_own))
        return np.where(inside, physical, -1)

    def table(self) -> Ints:
        """[sequence, page], padded with -1. `lookup` gives any part of a table too large for this."""
        batch, width = self.problem.batch, max(1, int(self.logical_pages.max()))
        check_count(batch * width, _MAX_TABLE, "block table entries", "look up only a part")
        return self.lookup(np.arange(batch)[:, None], np.arange(width))

    def owners(self) -> Ints:
        """[sequence, page]: the longest of the sequences that share the page. Its tokens fill it."""
        table = self.table()
        owners = np.broadcast_to(np.arange(len(table))[:, None], table.shape).copy()
        if self.given is not None or self.problem.shared_prefix:
            longest_first = np.argsort(-self.problem.kv_lens, kind="stable")
            _, first, inverse = np.unique(table[longest_first], return_index=True, return_inverse=True)
            owners[longest_first] = longest_first[first // table.shape[1]][inverse].reshape(table.shape)
        return owners

    def _shared_full_pages(self) -> Ints:
        """Pages that one sequence fills, and in which another might end."""
        full = self.problem.kv_lens // self.problem.page_size
        if self.given is not None:
            return self.lookup(*unroll(full))
        group_pages, group = self._prefix_groups
        passing = np.flatnonzero((full >= group_pages[group]) & (group_pages[group] > 0))
        return self.lookup(passing, group_pages[group[passing]] - 1)

    @property
    def _ring_tokens(self) -> Ints:
        return np.maximum((self.problem.window or 0) + self.problem.q_lens - 1, 1)

    @cached_property
    def _prefix_groups(self) -> tuple[Ints, Ints]:
        """The pages of each distinct prefix, and which of them each sequence has."""
        lengths, group = np.unique(self.problem.prefix_lens, return_inverse=True)
        return ceil_div(lengths, self.problem.page_size), group

    @cached_property
    def _own_pages(self) -> Ints:
        if self.problem.cache == "ring":
            return np.minimum(self.logical_pages, ceil_div(self._ring_tokens, self.problem.page_size))
        group_pages, group = self._prefix_groups
        return self.logical_pages - group_pages[group]

    @cached_property
    def _shuffle_shape(self) -> tuple[int, int]:
        spare = _SPARE_PAGES if self.problem.page_size <= _SHUFFLE else 0
        pages = max(1, self.used_pages + spare)
        rounds = ceil_div(pages, _SHUFFLE)
        return rounds, ceil_div(pages, rounds)

    @cached_property
    def _shuffle(self) -> tuple[Ints, Ints]:
        rounds, length = self._shuffle_shape
        rng = np.random.default_rng(self.seed)
        return rng.permutation(length), rng.integers(rounds, size=length)

    def _shuffled(self, index: Ints) -> Ints:
        (rounds, length), (order, shifts) = self._shuffle_shape, self._shuffle
        high, low = np.divmod(index, length)
        return np.asarray((high + shifts[low]) % rounds * length + order[low])

    @cached_property
    def _given_table(self) -> NDArray[np.int64]:
        table = np.full((self.problem.batch, max(1, int(self.logical_pages.max()))), -1, np.int64)
        for row, entries, count in zip(table, self.given or (), self.logical_pages, strict=True):
            row[:count] = entries[:count]
        return table


def page_map(experiment: Experiment) -> PageMap:
    if not isinstance(experiment.problem, Attention):
        raise InputError(f"a {experiment.problem.op} has no pages; only attention has")
    return PageMap(experiment.problem.as_stored(), experiment.seed, experiment.block_table)
