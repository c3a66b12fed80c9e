"""A block table and its pool of pages as small maps, with the pages of one tile marked."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from tilescope.plan.tiling import Ints, ceil_div
from tilescope.run.pages import PageMap

_TABLE_ROWS = 8
_POOL_CELLS = 1024
_MOST_LOOKED_UP = 1 << 18


class Page(IntEnum):
    NONE = 0
    FREE = 1
    OTHER = 2  # of another sequence
    OWN = 3  # of the tile's sequence
    LOADED = 4  # by the tile


@dataclass(frozen=True, eq=False)
class TableWindow:
    """The part of a block table around one token."""

    sequences: Ints
    logical: Ints
    physical: Ints  # [sequence, logical page], or -1
    use: NDArray[np.uint8]  # a Page for each
    empty_share: NDArray[np.float64]  # of its slots that this sequence leaves empty


def slots_of(pages: PageMap, sequence: int, tokens: range) -> Ints:
    """-1 for a token whose page is not in the table."""
    page, row = np.divmod(np.arange(tokens.start, tokens.stop), pages.problem.page_size)
    physical = pages.lookup(sequence, page)
    return np.where(physical < 0, -1, physical * pages.problem.page_size + row)


def filled_rows(pages: PageMap, sequence: Ints | int, page: Ints | int) -> Ints:
    """Rows of a logical page that hold this sequence's tokens."""
    size = pages.problem.page_size
    return np.asarray(np.clip(pages.problem.kv_lens[sequence] - page * size, 0, size))


def table_window(pages: PageMap, sequence: int, token: int, loaded: range, width: int = 24) -> TableWindow:
    size = pages.problem.page_size
    sequences = _around(sequence, _TABLE_ROWS, pages.problem.batch)
    logical = _around(token // size, width, max(1, int(pages.logical_pages[sequences].max())))
    physical, own = pages.lookup(sequences[:, None], logical), sequences[:, None] == sequence
    in_tile = own & (logical * size < loaded.stop) & (loaded.start < (logical + 1) * size)
    use = np.select([physical < 0, in_tile, own], [Page.NONE, Page.LOADED, Page.OWN], Page.OTHER)
    empty = (1 - filled_rows(pages, sequences[:, None], logical) / size) * (physical >= 0)
    return TableWindow(sequences, logical, physical, use.astype(np.uint8), empty)


def pool_use(pages: PageMap, sequence: int, loaded_slots: Ints) -> tuple[NDArray[np.uint8], int]:
    """The highest Page in each cell of the pool, and the pages that a cell stands for."""
    per_cell = ceil_div(pages.pool_pages, _POOL_CELLS)
    listed = pages.problem.batch * int(pages.logical_pages.max()) <= _MOST_LOOKED_UP
    # A pool too large to list has a few spare pages at most, so each of its cells holds a used one.
    cells = np.full(ceil_div(pages.pool_pages, per_cell), Page.FREE if listed else Page.OTHER, np.uint8)
    own = pages.lookup(sequence, np.arange(min(pages.logical_pages[sequence], _MOST_LOOKED_UP)))
    marks = [(own, Page.OWN), (loaded_slots // pages.problem.page_size, Page.LOADED)]
    for physical, use in [(pages.table(), Page.OTHER), *marks] if listed else marks:
        cells[physical[physical >= 0] // per_cell] = use
    return cells, per_cell


def _around(index: int, count: int, total: int) -> Ints:
    """Windows lie on a grid, so that one stays put while the index moves within it."""
    start = max(0, min(index - index % count, total - count))
    return np.arange(start, min(start + count, total))
