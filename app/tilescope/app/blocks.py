"""What a Panel can draw. Text in a block is always shown as text, never read as HTML."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

Handler = Callable[[Any], Any]
Tone = Literal["", "muted", "good", "bad"]


@dataclass(frozen=True, eq=False)
class Block:
    type: str  # names its renderer in static/
    key: str = ""  # keeps its element, with its focus and zoom, from one drawing to the next
    fields: dict[str, Any] = field(default_factory=dict)
    on: Handler | None = None


def _present(blocks: Iterable[Block | None]) -> list[Block]:
    return [block for block in blocks if block]


def box(style: str, *children: Block | None, key: str = "", **fields: Any) -> Block:
    """`style` is a class of panel.css, such as "line" or "stack"."""
    return Block("box", key, {"style": style, "children": _present(children), **fields})


def columns(*children: Block | None, widths: Sequence[float] = ()) -> Block:
    return box("columns", *children, widths=list(widths) or [1] * len(_present(children)))


def card(title: str, caption: str, *children: Block | None, tools: Iterable[Block | None] = ()) -> Block:
    fields = {"title": title, "caption": caption, "tools": _present(tools), "children": _present(children)}
    return Block("card", title, fields)


def group(title: str, *children: Block | None, folded: bool = False, note: str = "") -> Block:
    return Block(
        "group", title, {"title": title, "folded": folded, "note": note, "children": _present(children)}
    )


def text(content: str, tone: Tone = "", key: str = "") -> Block:
    return Block("text", key, {"text": content, "tone": tone})


def placeholder(content: str, height: int, tone: Tone = "muted") -> Block:
    """Holds the place of a picture that is not there yet, or says why there is none."""
    return Block("placeholder", "", {"text": content, "tone": tone, "height": height})


def stat(label: str, value: str, note: str = "", tone: Tone = "", key: str = "", hint: str = "") -> Block:
    return Block("stat", key, {"label": label, "value": value, "note": note, "tone": tone, "hint": hint})


def progress(share: float) -> Block:
    return Block("progress", "progress", {"share": share})


def bar(share: float, colour: str, label: str = "") -> dict[str, Any]:
    """A cell of a table. `colour` is a name in theme.py."""
    return {"text": label, "share": float(np.clip(np.nan_to_num(share), 0, 1)), "colour": colour}


def cell(content: str, tone: Tone = "", **look: Any) -> dict[str, Any]:
    """A cell of a table. `look` may be indent, swatch (a colour), code or wrap."""
    return {"text": content, "tone": tone, **look}


def table(
    key: str,
    headings: Sequence[str],
    rows: Sequence[Sequence[Any]],
    *,
    align: str = "",
    chosen: int | None = None,
    on: Handler | None = None,
    sortable: bool = False,
) -> Block:
    """A cell is text, a `cell` or a `bar`. `align` has l or r for each column. `on` gets a clicked row.

    If it is `sortable`, `on` also gets {"heading": column} for a clicked heading.
    """
    fields = {"headings": headings, "rows": rows, "align": align, "chosen": chosen, "sortable": sortable}
    return Block("table", key, fields, on)


def plot(key: str, figure: "Figure", height: int = 340, on: Handler | None = None) -> Block:
    """`on` gets the customdata of the point that was clicked."""
    return Block("plot", key, {"figure": figure.to_json(), "height": height}, on)


def axis(label: str, step: float = 1, start: float = 0, names: Sequence[tuple[float, str]] = ()) -> Any:
    """Cell i of a grid stands for start + i * step. `names` label cells in place of numbers."""
    return {"label": label, "step": step, "start": start, "names": names}


def grid(
    key: str,
    values: NDArray[Any],
    x: Any,
    y: Any,
    *,
    kinds: Mapping[Any, tuple[str, str]] | None = None,
    height: int = 240,
    on: Handler | None = None,
    **look: Any,
) -> Block:
    """A map of [row, column] cells. `on` gets the [row, column] that was clicked, with fractions.

    Values are either codes, each with a meaning and a colour in `kinds`, or numbers with a `scale`.
    static/grid.js lists what `look` may hold.
    """
    legend = [[int(code), *kind] for code, kind in (kinds or {}).items() if (values == code).any()]
    packed = values.astype(np.uint8 if kinds else np.float32)
    fields = {"values": packed, "shape": values.shape, "x": x, "y": y, "height": height, **look}
    return Block("grid", key, fields | {"kinds": legend if kinds else None}, on)


def button(key: str, label: str, on: Callable[[], Any], hint: str = "", style: str = "") -> Block:
    return Block("button", key, {"label": label, "hint": hint, "style": style}, lambda _: on())


def upload(key: str, label: str, accept: str, limit: int, on: Handler, hint: str = "") -> Block:
    """`on` gets a panel.Upload of at most `limit` bytes."""
    return Block("upload", key, {"label": label, "accept": accept, "limit": limit, "hint": hint}, on)


def choice(
    key: str,
    label: str,
    options: Mapping[str, str],
    value: str,
    on: Callable[[str], Any],
    *,
    hint: str = "",
    style: Literal["select", "segments", "tabs"] = "select",
) -> Block:
    """`options` has the label of each value. Only those values reach `on`."""
    fields = {"label": label, "options": list(options.items()), "value": value, "hint": hint}
    return Block(style, key, fields, lambda chosen: on(chosen) if chosen in list(options) else None)


def toggle(key: str, label: str, value: bool, on: Callable[[bool], Any], hint: str = "") -> Block:
    return Block("toggle", key, {"label": label, "value": value, "hint": hint}, lambda given: on(bool(given)))


def entry(key: str, label: str, value: str, on: Callable[[str], Any], **look: Any) -> Block:
    """A text box. `look` may be hint, unit, placeholder, wide; and stops with position, for a slider."""
    return Block("entry", key, {"label": label, "value": value, **look}, lambda given: on(str(given)))
