"""Where one element of a KV cache lives, and which bytes the load of a KV tile touches."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from tilescope.plan.tiling import Ints, ceil_div, unroll
from tilescope.spec.layouts import PlaneLayout

_MAP_CELLS = 4096
_FEWEST_LINE_BYTES = 64


@dataclass(frozen=True)
class Address:
    """Bytes count from the start of the plane's array, or of its array of scales."""

    page: int
    row: int
    chunk: int  # always 0 in ND
    byte: int
    byte_in_page: int
    half: str  # "low" or "high" for a 4-bit element, else ""
    scale_byte: int | None  # None if the scale is per channel, or there is none


@dataclass(frozen=True)
class Load:
    """What reading some slots of one KV head takes from one plane."""

    pages: int
    data_bytes: int
    scale_bytes: int
    runs: int  # stretches of consecutive bytes

    @property
    def run_bytes(self) -> float:
        return self.data_bytes / max(self.runs, 1)


class Byte(IntEnum):
    OUTSIDE = 0  # only fills the map's last line
    EMPTY = 1  # of a slot that holds no token
    STORED = 2
    LOADED = 3
    TOKEN = 4
    ELEMENT = 5


@dataclass(frozen=True, eq=False)
class ByteMap:
    """One KV head's part of one page, in order of address, cut into lines."""

    cells: NDArray[np.uint8]  # [line, cell]: the highest Byte that the cell holds
    cell_bytes: int
    first_byte: int  # within the page


def address_of(plane: PlaneLayout, slot: int, head: int, column: int) -> Address:
    page, row = divmod(slot, plane.page_size)
    byte = int(plane.byte_offset(slot, head, column))
    half = ("low", "high")[column % 2] if plane.format.bits == 4 else ""
    scale = int(plane.scale_offset(slot, head)) if plane.token_terms else None
    return Address(page, row, column // plane.chunk, byte, byte - page * plane.page_bytes, half, scale)


def load_of(plane: PlaneLayout, slots: Ints, head: int) -> Load:
    slots = np.unique(slots)
    pages = len(np.unique(slots // plane.page_size))
    # Consecutive slots of a page are one piece in each chunk. Pieces that meet end to end are one run.
    opens = (np.diff(slots, prepend=-2) > 1) | (slots % plane.page_size == 0)
    lengths = np.diff(np.flatnonzero(opens), append=len(slots)) * plane.chunk_bytes
    starts = plane.byte_offset(slots[opens, None], head, np.arange(plane.chunks) * plane.chunk)
    runs = int((~np.isin(starts, starts + lengths[:, None])).sum())
    data_bytes = len(slots) * plane.chunks * plane.chunk_bytes
    return Load(pages, data_bytes, len(slots) * plane.row_bytes - data_bytes, runs)


def byte_map(plane: PlaneLayout, slot: int, head: int, column: int, loaded: Ints, filled: int) -> ByteMap:
    """Of the page that holds `slot`. `loaded` are the slots that a tile reads; `filled` rows hold tokens."""
    size, piece = plane.page_bytes // plane.heads, plane.chunk_bytes
    cell_bytes = max(plane.format.bytes_for(1), 1 << (ceil_div(size, _MAP_CELLS) - 1).bit_length())
    count = ceil_div(size, cell_bytes)
    line = max(_FEWEST_LINE_BYTES // cell_bytes, 1 << (count.bit_length() + 2) // 2)
    cells = np.full(ceil_div(count, line) * line, Byte.OUTSIDE, np.uint8)
    row_of_cell = np.arange(count) * cell_bytes // piece % plane.page_size
    cells[:count] = np.where(row_of_cell < filled, Byte.STORED, Byte.EMPTY)

    def mark(rows: Ints, kind: Byte) -> None:
        starts = plane.byte_offset(rows[:, None], 0, np.arange(plane.chunks) * plane.chunk).ravel()
        first = starts // cell_bytes
        owner, index = unroll((starts + piece - 1) // cell_bytes - first + 1)
        cells[first[owner] + index] = kind

    page, row = divmod(slot, plane.page_size)
    mark(loaded[loaded // plane.page_size == page] % plane.page_size, Byte.LOADED)
    mark(np.array([row]), Byte.TOKEN)
    cells[plane.byte_offset(row, 0, column) // cell_bytes] = Byte.ELEMENT
    return ByteMap(cells.reshape(-1, line), cell_bytes, head * size)
