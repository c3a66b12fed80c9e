"""The cache's pages, and the bytes that the selected tile loads."""

from dataclasses import replace
from typing import Any

import numpy as np

from tilescope.app.blocks import Block, axis, box, card, cell, columns, grid, stat, table, text
from tilescope.app.controls import index_control
from tilescope.app.scene import Part
from tilescope.app.views.buffers import buffers_card, operands_card
from tilescope.app.wording import bytes_text, counted, share_text
from tilescope.plan.tile_map import Tile
from tilescope.plan.tiling import Ints
from tilescope.plan.touched import Address, Byte, address_of, byte_map, load_of
from tilescope.run.page_use import Page, filled_rows, pool_use, slots_of, table_window
from tilescope.run.pages import PageMap
from tilescope.spec.layouts import PlaneLayout
from tilescope.spec.problem import Attention, Matmul

_PAGES = {
    Page.LOADED: ("read by the selected tile", "load"),
    Page.OWN: ("its sequence", "own"),
    Page.OTHER: ("other sequences", "stored"),
    Page.FREE: ("free", "empty"),
}
_BYTES = {
    Byte.ELEMENT: ("the element", "ink"),
    Byte.TOKEN: ("its token", "token"),
    Byte.LOADED: ("read by the selected tile", "load"),
    Byte.STORED: ("other tokens", "own"),
    Byte.EMPTY: ("empty slots", "empty"),
}
_PLANES = {"k": "keys", "v": "values", "latent": "latent", "rope": "rope"}
_TABLE_DIGITS = 72
_POOL_COLUMNS = 16, 64  # fewest and most


def memory(part: Part) -> list[Block | None]:
    problem, tile, experiment = part.problem, part.tile, part.experiment
    if isinstance(problem, Matmul) and tile:
        return [operands_card(part, problem, tile), buffers_card(part)]
    if not isinstance(problem, Attention) or tile is None:
        return [buffers_card(part)]
    pages = PageMap(problem.as_stored(), experiment.seed, experiment.block_table)
    # With top_k a tile is a stretch of a list, whose keys may lie anywhere.
    tokens = tile.inner if tile.visited and not problem.top_k else range(0)
    loaded = slots_of(pages, tile.place.batch, tokens)
    loaded = loaded[loaded >= 0]
    maps = columns(_table_card(part, pages, tile, tokens), _pool_card(pages, tile, loaded), widths=[5, 3])
    return [_figures(pages), maps, _element_card(part, pages, tile, loaded), buffers_card(part)]


def _figures(pages: PageMap) -> Block:
    problem = pages.problem
    slots = pages.used_pages * problem.page_size
    return box(
        "figures",
        stat("Cache", bytes_text(slots * problem.bytes_per_token), "of this one layer"),
        stat(
            "Per token", f"{problem.bytes_per_token:,} B", f"{problem.dtype}, {problem.layout.upper()} layout"
        ),
        stat("Pages in use", f"{pages.used_pages:,}", f"of {counted(problem.page_size, 'slot')} each"),
        stat(
            "Wasted slots",
            f"{pages.wasted_slots:,}",
            f"{share_text(pages.wasted_slots / max(slots, 1))} of those pages",
            key="wasted",
        ),
    )


def _table_card(part: Part, pages: PageMap, tile: Tile, tokens: range) -> Block:
    place, size = tile.place, pages.problem.page_size
    width = min(24, _TABLE_DIGITS // (len(str(pages.pool_pages)) + 1))  # so that every number fits its cell
    window = table_window(pages, place.batch, place.inner, tokens, width)
    first_sequence, first_page = int(window.sequences[0]), int(window.logical[0])

    def select(at: Any) -> None:
        sequence, page = first_sequence + int(at[0]), first_page + int(at[1])
        part.desk.select(replace(place, batch=sequence, inner=page * size, prefix=False))

    caption = "Each sequence's pages, in order. The number is the physical page."
    if len(window.sequences) < pages.problem.batch or len(window.logical) < pages.logical_pages.max():
        caption += " Only a part is drawn."
    names = [(at + 0.5, f"sequence {number}") for at, number in enumerate(window.sequences)]
    picture = grid(
        "block_table_map", window.use, axis("logical page", start=first_page),
        axis("sequence", start=first_sequence, names=names),
        kinds=_PAGES, height=190, on=select, rowHeight=32, columnWidth=90,
        labels=window.physical.astype(np.int32), labelName="physical page",
        cut=window.empty_share.astype(np.float32), cutName="wasted slots" * bool(window.empty_share.any()),
    )  # fmt: skip
    return card("Block table", caption, picture)


def _pool_card(pages: PageMap, tile: Tile, loaded: Ints) -> Block:
    cells, per_cell = pool_use(pages, tile.place.batch, loaded)
    width = int(np.clip(1 << (len(cells).bit_length() + 2) // 2, *_POOL_COLUMNS))
    lines = np.pad(cells, (0, -len(cells) % width)).reshape(-1, width)
    numbers = (np.arange(lines.size) * per_cell).astype(np.int32)
    caption = "The same pages where they lie in memory." + f" A cell is {per_cell:,} pages." * (per_cell > 1)
    picture = grid(
        "pool",
        lines,
        axis(""),
        axis(""),
        kinds=_PAGES,
        height=190,
        rowHeight=24,
        labels=numbers,
        labelName="page",
    )
    return card("Physical pages", caption, picture)


def _element_card(part: Part, pages: PageMap, tile: Tile, loaded: Ints) -> Block | None:
    problem, place, desk = pages.problem, tile.place, part.desk
    planes = {plane.name: plane for plane in problem.planes}
    name, which = desk.option("plane", "Array", {name: _PLANES[name] for name in planes}, style="segments")
    plane, length = planes[name], int(problem.kv_lens[place.batch])
    if not length:
        return None
    token, column = min(place.inner, length - 1), min(place.column, plane.width - 1)

    def pick(label: str, field: str, value: int, count: int) -> Block | None:
        def move(index: Any) -> None:
            desk.select(replace(place, **{field: index}))

        return index_control(f"element_{field}", label, value, count, move) if count > 1 else None

    pickers = box(
        "line short",
        pick("Sequence", "batch", place.batch, problem.batch),
        pick("Token", "inner", token, length),
        pick("KV head", "head", place.head, problem.kv_heads),
        pick("Column", "column", column, plane.width),
    )
    title, tools = "Follow one element", [which if len(planes) > 1 else None]
    slot = int(slots_of(pages, place.batch, range(token, token + 1))[0])
    if slot < 0:
        return card(title, "This token's page has left the block table.", pickers, tools=tools)
    logical, address = token // problem.page_size, address_of(plane, slot, place.head, column)
    found = byte_map(plane, slot, place.head, column, loaded, int(filled_rows(pages, place.batch, logical)))
    line_bytes = found.cells.shape[1] * found.cell_bytes
    picture = grid(
        "page_bytes", found.cells, axis("bytes along the line", found.cell_bytes),
        axis("byte of the page", line_bytes, found.first_byte), kinds=_BYTES, height=200, rowHeight=16,
    )  # fmt: skip
    facts = table("address", [], _address_rows(plane, address, token, logical))
    loads = [text(_load_text(each, loaded, place.head), "muted") for each in planes.values() if len(loaded)]
    caption = f"At the right, KV head {place.head}'s part of page {address.page:,}, in order of address."
    return card(
        title, caption, pickers, columns(box("stack", facts, *loads), picture, widths=[2, 3]), tools=tools
    )


def _address_rows(plane: PlaneLayout, address: Address, token: int, logical: int) -> list[list[Any]]:
    rows = [
        ("Page", f"token {token:,} → logical page {logical:,} → physical page {address.page:,}"),
        ("Slot", f"row {address.row:,}" + f", chunk {address.chunk} of {plane.chunks}" * (plane.chunks > 1)),
        ("Byte", f"{address.byte_in_page:,} of the page, {address.byte:,} of the array"),
        (
            "Bits",
            f"the {address.half} half of that byte"
            if address.half
            else f"{plane.format.bits}, as {plane.format.name}",
        ),
    ]
    if address.scale_byte is not None:
        rows.append(
            (
                "Scale",
                f"byte {address.scale_byte:,} of the scales{', then its offset' * (plane.token_terms > 1)}",
            )
        )
    elif plane.format.quantised:
        rows.append(("Scale", "its column's, which all tokens share"))
    return [[cell(name, "muted"), cell(words, wrap=True)] for name, words in rows]


def _load_text(plane: PlaneLayout, slots: Ints, head: int) -> str:
    load = load_of(plane, slots, head)
    runs = f"{counted(load.runs, 'run')} of {bytes_text(load.run_bytes)}"
    scales = f", and {bytes_text(load.scale_bytes)} of scales" * bool(load.scale_bytes)
    return (
        f"Its tile reads {bytes_text(load.data_bytes)} of {_PLANES[plane.name]} from "
        f"{counted(load.pages, 'page')}, in {runs}{scales}."
    )
