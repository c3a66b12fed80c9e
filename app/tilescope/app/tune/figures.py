"""The tuner's plotly figures, for the page and the report. A point's customdata is its place in a list."""

from collections.abc import Sequence

import numpy as np
import plotly.graph_objects as go

from tilescope.app.figures import MARKERS, base_figure, log_axis, plain_label
from tilescope.app.theme import colour
from tilescope.app.tune.tables import value_cell
from tilescope.app.wording import bytes_text, error_text, time_text
from tilescope.tune.front import Point, on_front
from tilescope.tune.heatmap import Cell, Heatmap
from tilescope.tune.outcome import Candidate, Outcome
from tilescope.tune.wording import knobs_text

_PALEST = 2.0  # times the fastest cell
_MOST_LABELLED = 8  # columns


def heatmap_caption(outcome: Outcome) -> str:
    measured = " A bold time is measured." * outcome.is_measured
    return f"Simulated time: stronger colour is faster.{measured} ✗ cannot run, or was rejected."


def heatmap_figure(grid: Heatmap, x_label: str, y_label: str) -> go.Figure:
    """Cells are numbered row by row."""
    axes = [
        {"title": label, "tickvals": list(range(len(values))), "ticktext": list(map(value_cell, values))}
        | {"showgrid": False, "range": [-0.5, len(values) - 0.5]}
        for label, values in ((x_label, grid.x), (y_label, grid.y))
    ]
    figure = base_figure(*axes).update_layout(showlegend=False, margin_t=6)
    times = np.array([[cell.predicted_us for cell in row] for row in grid.cells], float)
    fails = np.array([[bool(cell.reason) for cell in row] for row in grid.cells])
    slowness = np.log(times / np.nanmin(times, initial=np.inf))
    shared = {
        "customdata": np.arange(times.size).reshape(times.shape).tolist(),
        "hovertext": [list(map(_hover, row)) for row in grid.cells],
        "hoverinfo": "text", "hoverongaps": False, "showscale": False, "xgap": 2, "ygap": 2,
    }  # fmt: skip
    palest = min(max(float(np.nanmax(slowness, initial=0)), 0.1), np.log(_PALEST))
    scale = [[0, colour("simulated")], [1, colour("empty")]]
    figure.add_heatmap(
        z=_holes(slowness, fails), zmin=0, zmax=palest, colorscale=scale, opacity=0.6, **shared
    )
    if fails.any():
        scale = [[0, colour("overhead")], [1, colour("overhead")]]
        figure.add_heatmap(z=_holes(np.ones(times.shape), ~fails), colorscale=scale, opacity=0.6, **shared)
    labels = [_label(cell, len(grid.x) <= _MOST_LABELLED) for row in grid.cells for cell in row]
    rows, columns = np.indices(times.shape).reshape(2, -1).tolist()
    figure.add_scatter(
        x=columns, y=rows, text=labels, mode="text",
        textfont={"color": colour("ink")}, hoverinfo="skip",
    )  # fmt: skip
    for row, column in zip(rows, columns, strict=True):
        if grid.cells[row][column].schedule == grid.centre:
            corners = {"x0": column - 0.48, "x1": column + 0.48, "y0": row - 0.48, "y1": row + 0.48}
            figure.add_shape(type="rect", **corners, line={"color": colour("ink"), "width": 2})
    return figure


def _holes(values: np.ndarray, where: np.ndarray) -> list[list[float | None]]:
    found: list[list[float | None]] = np.where(where, None, values).tolist()  # type: ignore[call-overload]
    return found


def _label(cell: Cell, has_room: bool) -> str:
    if cell.reason or not has_room:
        return "✗" * bool(cell.reason)
    return time_text(cell.predicted_us) + f"<br><b>{time_text(cell.measured_us)}</b>" * bool(cell.measured_us)


def _hover(cell: Cell) -> str:
    times = {"simulated": cell.predicted_us, "measured": cell.measured_us}
    return plain_label(cell.reason) or ", ".join(
        f"{kind} {time_text(us)}" for kind, us in times.items() if us
    )


def measured_points(outcome: Outcome) -> list[Candidate]:
    everyone = map(outcome.candidate, list(outcome.records))
    return [each for each in everyone if each.measured_us and each.predicted_us]


def agreement_figure(outcome: Outcome, points: Sequence[Candidate]) -> go.Figure:
    """The line is a simulator that ranks perfectly, and is off only by one factor."""
    predicted = np.array([each.predicted_us for each in points], float)
    measured = np.array([each.measured_us for each in points], float)
    axes = [
        log_axis(title, values) | {"rangemode": "normal"}
        for title, values in (("Simulated (µs)", predicted), ("Measured (µs)", measured))
    ]
    figure, factor = base_figure(*axes), float(np.median(measured / predicted))
    ends = np.array([predicted.min(), predicted.max()])
    figure.add_scatter(
        x=ends.tolist(), y=(factor * ends).tolist(), mode="lines", name=f"{factor:.3g} × simulated",
        line={"color": colour("overhead")}, hoverinfo="skip",
    )  # fmt: skip
    looks = {
        "others": MARKERS["measured"] | {"symbol": "circle-open", "size": 7},
        "ties": MARKERS["measured"] | {"size": 7},
        "winner": {"color": colour("good"), "symbol": "star", "size": 15},
        "current": {"color": colour("accent"), "symbol": "square-open", "size": 16},
    }
    kinds = [{"best": "winner", "tie": "ties"}.get(each.status, "others") for each in points]
    for name, marker in looks.items():
        if places := [
            at for at, each in enumerate(points) if name in (kinds[at], "current" * each.is_current)
        ]:
            figure.add_scatter(
                x=predicted[places].tolist(), y=measured[places].tolist(), mode="markers", name=name,
                marker=marker, customdata=places,
                text=[knobs_text(outcome, points[at].schedule) for at in places],
                hovertemplate="%{text}<br>simulated %{x:,.4~r} µs, measured %{y:,.4~r} µs<extra></extra>",
            )  # fmt: skip
    return figure


def front_figure(points: Sequence[Point], kind: str) -> go.Figure:
    """One series for each error, since caches of one format all lose the same."""
    memory = np.array([point.memory_bytes / 2**20 for point in points])
    times = np.array([point.time_us for point in points])
    figure = base_figure(log_axis("Memory (MiB)", memory), log_axis(f"Time, {kind} (µs)", times))
    errors = [error_text(point.error) for point in points]
    symbols = ("circle", "square", "diamond", "triangle-up", "star", "hexagon", "cross", "triangle-down")
    for number, error in enumerate(dict.fromkeys(errors)):
        places = [at for at, each in enumerate(errors) if each == error]
        shapes = [
            symbols[number % len(symbols)] + "-open" * (not on_front(points[at], points)) for at in places
        ]
        figure.add_scatter(
            x=memory[places].tolist(), y=times[places].tolist(), mode="markers", name=f"error {error}",
            marker={"color": colour(kind), "size": 10, "symbol": shapes}, customdata=places,
            text=[f"{points[at].outcome.case.label}: {bytes_text(points[at].memory_bytes)}" for at in places],
            hovertemplate="%{text}, %{y:,.4~r} µs",
        )  # fmt: skip
    return figure
