"""Maps of requests over time, and of the pool's pages."""

from collections.abc import Callable, Sequence

import numpy as np

from tilescope.app.blocks import Block, axis, grid
from tilescope.app.serve.figures import PAGE_COLOURS
from tilescope.serving.pool import PAGE_STATES
from tilescope.serving.records import Outcomes

PAGE_KINDS = {place: (state, PAGE_COLOURS[state]) for place, state in enumerate(PAGE_STATES)}
LANE_KINDS = {
    1: ("waiting", "overhead"), 2: ("reading the prompt", "matrix"), 3: ("decoding", "load"),
    4: ("preempted", "store"), 5: ("from the result cache", "good"), 6: ("refused", "bad"),
}  # fmt: skip
_MOMENTS = 900  # columns of a lane
_POOL_COLUMNS, _MOST_PAGES = 32, 1024


def lanes(
    outcomes: Outcomes,
    gaps: Sequence[tuple[int, float, float]],
    requests: range,
    height: int,
    on: Callable[[int, float], None] | None = None,
) -> Block:
    """A row for each request. `on` gets the request and the time that were clicked."""
    some = outcomes.take(slice(requests.start, requests.stop))
    start = float(some.arrival.min())
    span = max(float(np.fmax(some.finish, some.arrival).max()) - start, 1e-6) * (1 + 4 / _MOMENTS)
    cells = np.zeros((len(some.arrival), _MOMENTS), np.uint8)

    def paint(row: int, begin: float, end: float, kind: int, least: int = 1) -> None:
        first, last = (int((time - start) / span * _MOMENTS) for time in (begin, end))
        cells[row, first : max(last, first + least)] = kind

    for row, times in enumerate(zip(some.arrival, some.admitted, some.first_token, some.finish, strict=True)):
        arrival, admitted, first_token, finish = times
        if np.isnan(admitted):
            paint(row, arrival, arrival, 6 if np.isnan(finish) else 5, least=4)
        else:
            paint(row, arrival, admitted, 1, least=0)
            paint(row, first_token, finish, 3)
            paint(row, admitted, first_token, 2)
    for request, begin, end in gaps:
        if request in requests:
            paint(request - requests.start, begin, end, 4)

    def clicked(place: list[float]) -> None:
        if on:
            on(requests.start + int(place[0]), start + place[1] / _MOMENTS * span)

    unit, scale = ("s", 1) if span > 10 else ("ms", 1000)
    x = axis(f"Simulated time ({unit})", scale * span / _MOMENTS, scale * start)
    y = axis("Request", start=requests.start)
    return grid(
        "lanes", cells, x, y, kinds=LANE_KINDS, height=height, on=clicked if on else None, rowHeight=16
    )


def pool_map(states: Sequence[int], pages: int, tables: Sequence[Sequence[int]]) -> Block:
    """The first pages of the pool. A held page shows the first of `tables` that has it, counted from 1."""
    shown = min(pages, _MOST_PAGES, max(4 * _POOL_COLUMNS, len(states) + -len(states) % _POOL_COLUMNS))
    cells = np.full(shown + -shown % _POOL_COLUMNS, len(PAGE_STATES))
    cells[:shown] = [*states[:shown], *[0] * (shown - len(states))]
    owners = np.zeros(len(cells), np.int32)
    for number, table in reversed(list(enumerate(tables, 1))):
        owners[[page for page in table if 0 <= page < shown]] = number
    return grid(
        "pool_map", cells.reshape(-1, _POOL_COLUMNS), axis(""), axis(""), kinds=PAGE_KINDS,
        height=260, rowHeight=24, labels=owners, labelName="held by answer", unlabelled=0,
    )  # fmt: skip
