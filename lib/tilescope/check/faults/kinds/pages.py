"""Faults in finding a token's slot."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from tilescope.check.faults.fault import Fault, Query, Settings, github
from tilescope.check.faults.host import Cut, Host
from tilescope.check.faults.trial import answer, by_hand, showcase
from tilescope.check.walk import Rows
from tilescope.kernels.arrays import Array

_PAGE_ELEMENTS = 16 * 8 * 128  # of the server that OverflowingOffset stands for
_FIRST_PAGE = 131072 - 8  # where this pool lies in that server's


@dataclass(frozen=True, eq=False)
class ReadsUnusedSlots(Host):
    padding_page: int = -1  # that an unused entry of the table leads to

    def slots(self, rows: Rows, positions: Array) -> Array:
        size, table = self.plan.problem.page_size, self.call.block_table[rows.sequence]
        first = positions[0] if positions[0] >= 0 else self.call.kv_lens[rows.sequence]
        entry, row = np.divmod(first + np.arange(len(positions)), size)
        pages = np.append(table, -1)[np.minimum(entry, len(table))]
        return np.asarray(np.where(pages < 0, self.padding_page, pages) % self.call.cache.pages * size + row)


@dataclass(frozen=True, eq=False)
class ConsecutiveSlots(Host):
    """It looks up one token, and counts on from there."""

    anchor: Literal["first new", "last cached", "first"] = "first new"

    def counted_slots(self, sequence: int) -> Array:
        slots, tokens = self.call.slots(sequence), self.call.token_range(sequence)
        new = len(slots) - (tokens.stop - tokens.start)
        anchor = max(0, {"first new": new, "last cached": new - 1, "first": 0}[self.anchor])
        slots[anchor:] = slots[anchor : anchor + 1] + np.arange(len(slots) - anchor)
        return slots % (self.call.cache.pages * self.plan.problem.page_size)

    def slots(self, rows: Rows, positions: Array) -> Array:
        return np.asarray(np.append(self.counted_slots(rows.sequence), -1)[positions])


class ConsecutiveWrites(ConsecutiveSlots):
    @cached_property
    def _source(self) -> Array:
        """For each slot, the slot at which a right cache has what this one holds; -1 for nothing."""
        call, source = self.call, np.arange(self.call.cache.pages * self.plan.problem.page_size)
        new = [(at, -count) for at, count in enumerate(call.problem.q_lens.tolist()) if count]
        right = np.concatenate([call.slots(at)[first:] for at, first in new])
        source[right] = -1
        source[np.concatenate([self.counted_slots(at)[first:] for at, first in new])] = right
        return np.append(source, -1)

    def slots(self, rows: Rows, positions: Array) -> Array:
        return np.asarray(self._source[Host.slots(self, rows, positions)])


class PaddingWraps(Host):
    def load_keys(self, rows: Rows, slots: Array) -> tuple[Array, Array]:
        last = self.call.cache.pages * self.plan.problem.page_size - 1
        return super().load_keys(rows, np.where(slots == last, -1, slots))  # the padding's zeros are there


class OverflowingOffset(Host):
    @staticmethod
    def offsets(pages: Array) -> Array:
        return pages.astype(np.int32) * np.int32(_PAGE_ELEMENTS)

    def load_keys(self, rows: Rows, slots: Array) -> tuple[Array, Array]:
        outside = self.offsets(_FIRST_PAGE + slots // self.plan.problem.page_size)[:, None] < 0
        keys, values = super().load_keys(rows, slots)
        return np.where(outside, 0, keys), np.where(outside, 0, values)  # some other memory


def _offset_of_page(kind: type[Host]) -> list[int]:
    page = np.array([131072])
    return [int((kind.offsets(page) if kind is OverflowingOffset else page * _PAGE_ELEMENTS)[0])]


def _unused_cuts(query: Query, walk: Host) -> Iterator[Cut]:
    size = query.call.problem.page_size
    yield query.exact_cut
    page_end = query.kv_len + -query.kv_len % size
    for end in (page_end, page_end + size):
        yield Cut((query.begin - query.begin % size, max(end, 1)))


def _anchors(*anchors: str) -> Settings:
    return [{"anchor": anchor} for anchor in anchors]


_COUNTS_UP = "A fresh allocator hands out pages in order, and then counting on is right."
_DRAFT_REPORTS = github("huggingface/text-generation-inference/pull/2711", "vllm-project/vllm/pull/16370")
_DRAFT_INPUT = (
    "Pages of 4, the table [5, 2], three cached tokens and three new ones, equal scores, V = [0, …, 5]."
)

FAULTS = [
    Fault(
        name="unused-slots",
        title="Unused slots poison the output",
        step="slots",
        story="The kernel loads whole tiles, past the end of the sequence, and masks their scores. "
        "Their weight is 0, but 0 × NaN is NaN.",
        hidden_by="Tests fill the pool with zeros or random numbers. A real pool holds whatever was there.",
        fix="Mask the loads of V as well as the scores.",
        reports=github("vllm-project/vllm/pull/47305", "vllm-project/vllm/pull/936"),
        walk=ReadsUnusedSlots,
        smallest_input="A page of 4 that holds 2 tokens, equal scores, V = [1, 3, NaN, NaN].",
        smallest=lambda kind: answer(by_hand(kind, [1, 3], unused=np.nan)),
        trial=showcase((45, 64, 23), unused=np.nan),
        ordinary={"unused": 0.0},
        settings=lambda query: [{}, {"padding_page": 0}],
        cuts=_unused_cuts,
    ),
    Fault(
        name="consecutive-reads",
        title="Tokens are read from consecutive slots, past the end of their page",
        step="slots",
        story="The kernel looks up one token's slot and adds 1 for each that follows. "
        "Past the end of that page lies another sequence's.",
        hidden_by=_COUNTS_UP,
        fix="Look up every token: table[position // page_size] * page_size + position % page_size.",
        reports=_DRAFT_REPORTS,
        walk=ConsecutiveSlots,
        smallest_input=_DRAFT_INPUT,
        smallest=lambda kind: answer(by_hand(kind, range(6), q_len=3, table=[5, 2])),
        trial=showcase(),
        ordinary={"shuffled": False},
        settings=lambda query: _anchors("first new", "last cached", "first"),
    ),
    Fault(
        name="consecutive-writes",
        title="New tokens are written to consecutive slots, past the end of their page",
        step="slots",
        story="Draft tokens go to the slots after the last one, not to the next page of the table. "
        "Their own slots stay empty, and another sequence's are overwritten.",
        hidden_by=_COUNTS_UP,
        fix="Allocate a page for every new token first, then look each one up in the table.",
        reports=_DRAFT_REPORTS,
        walk=ConsecutiveWrites,
        smallest_input=_DRAFT_INPUT,
        smallest=lambda kind: answer(by_hand(kind, range(6), q_len=3, table=[5, 2])),
        trial=showcase(),
        ordinary={"shuffled": False},
        settings=lambda query: _anchors("first new", "last cached"),
    ),
    Fault(
        name="padding-slot-wraps",
        title="Padding is written to slot −1, which is the last slot",
        step="load_keys",
        story="A padded batch marks its spare tokens with slot −1. In NumPy and PyTorch that index counts "
        "from the end, so the write lands on a real token.",
        hidden_by="The last page of the pool is used only when the pool is full.",
        fix="Skip negative slots when writing.",
        reports=github("vllm-project/vllm/issues/43810"),
        walk=PaddingWraps,
        smallest_input="The pool's last page holds V = [1, 1, 1, 9], and padding of 0 is written to slot −1.",
        smallest=lambda kind: answer(by_hand(kind, [1, 1, 1, 9], table=[2])),
        trial=showcase(full_pool=True),
        ordinary={"full_pool": False},
    ),
    Fault(
        name="offset-overflow",
        title="Page number times stride overflows 32 bits",
        step="load_keys",
        story="Past 2³¹ elements the offset turns negative, and the kernel reads other memory. "
        "Here the pool stands for the pages on both sides of page 131,072.",
        hidden_by="It takes a cache of over 4 GiB. Test the offset by itself.",
        fix="Widen the page number to 64 bits before multiplying.",
        reports=github("vllm-project/vllm/pull/47671", "vllm-project/vllm/issues/50427"),
        walk=OverflowingOffset,
        smallest_input="The offset of page 131,072, with pages of 16 × 8 × 128 elements.",
        smallest=_offset_of_page,
        trial=showcase(shuffled=False),
        ordinary={"kv_len": (32, 32, 32)},
        settings=None,
    ),
]
