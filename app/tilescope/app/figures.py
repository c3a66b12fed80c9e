"""The plotly figures. They display in Jupyter as they do in the app."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go

from tilescope.app.theme import colour
from tilescope.run.sweep import Point
from tilescope.sim.pipeline import Floats
from tilescope.sim.simulation import Roofline
from tilescope.spec.field_text import to_text

_MARKERS = {  # shape tells the two apart as well as colour does
    "simulated": {"color": colour("simulated"), "symbol": "diamond", "size": 10},
    "measured": {"color": colour("measured"), "symbol": "circle", "size": 8},
}
_MOST_POINTS = 5000


def roofline_figure(roofline: Roofline, times_us: Mapping[str, float]) -> go.Figure:
    """`times_us` has a "simulated" time, and perhaps a "measured" one."""
    here = max(roofline.intensity, 1e-3)
    reach = np.array([min(here, roofline.ridge) / 10, roofline.ridge, max(here, roofline.ridge) * 10])
    figure = _figure(_log_axis("Arithmetic intensity (FLOP per byte)"), _log_axis("Speed (GFLOP/s)"))
    figure.add_scatter(
        x=reach.tolist(),
        y=np.minimum(reach * roofline.memory_gbs, roofline.peak_gflops).tolist(),
        mode="lines",
        name=f"limit: {roofline.memory_gbs:,.0f} GB/s, {roofline.peak_gflops:,.0f} GFLOP/s",
        line={"color": colour("overhead"), "width": 2},
        hoverinfo="skip",
    )
    for name, time in times_us.items():
        figure.add_scatter(
            x=[here], y=[roofline.gflops(time)], mode="markers", name=name, marker=_MARKERS[name],
            hovertemplate="%{y:,.4~r} GFLOP/s at %{x:.3~r} FLOP per byte",
        )  # fmt: skip
    return figure


def sweep_figure(points: Sequence[Point], label: str, machine: str, current: Any) -> go.Figure:
    """Each point's customdata is its place in `points`."""
    names = [to_text(point.value) for point in points]
    x_axis = {"title": label, "type": "category", "categoryorder": "array", "categoryarray": names}
    figure = _figure(x_axis | {"range": [-0.5, len(names) - 0.5]}, _log_axis("Time (µs)"))
    ordered = all(isinstance(point.value, int) for point in points)
    series = {
        "simulated": (f"simulated on {machine}", [point.predicted_us for point in points]),
        "measured": ("measured on this CPU", [point.measured_us for point in points]),
    }
    for kind, (name, times) in series.items():
        if any(times):
            figure.add_scatter(
                x=names, y=times, name=name, mode="lines+markers" if ordered else "markers",
                marker=_MARKERS[kind], line={"color": colour(kind), "width": 1.5},
                customdata=list(range(len(points))), hovertemplate="%{x}: %{y:,.4~r} µs",
            )  # fmt: skip
    if to_text(current) in names:
        place = names.index(to_text(current))
        figure.add_vrect(place - 0.3, place + 0.3, fillcolor=colour("empty"), line_width=0, layer="below")
    return figure


def accuracy_figure(measured_us: Floats, predicted_us: Floats, lines: Sequence[int]) -> go.Figure:
    """Each point's customdata is its place in the arrays. A long table is thinned evenly."""
    shown = np.arange(0, len(lines), -(-len(lines) // _MOST_POINTS))
    ends = [
        0.7 * min(measured_us.min(), predicted_us.min()),
        1.4 * max(measured_us.max(), predicted_us.max()),
    ]
    figure = _figure(_log_axis("Measured (µs)"), _log_axis("Simulated (µs)"))
    figure.add_scatter(
        x=ends, y=ends, mode="lines", name="equal", line={"color": colour("overhead")}, hoverinfo="skip"
    )
    figure.add_scatter(
        x=measured_us[shown].tolist(), y=predicted_us[shown].tolist(), mode="markers",
        name="a row of the table" if len(shown) == len(lines) else f"one row in {shown[1]}",
        marker=_MARKERS["simulated"] | {"size": 6, "opacity": 0.6}, customdata=shown.tolist(),
        text=[f"line {lines[row]}" for row in shown],
        hovertemplate="%{text}: measured %{x:,.4~r} µs, simulated %{y:,.4~r} µs<extra></extra>",
    )  # fmt: skip
    return figure


def _log_axis(title: str) -> dict[str, Any]:
    return {"title": title, "type": "log", "tickformat": ",~r", "minorloglabels": "complete", "nticks": 7}


def _figure(x_axis: dict[str, Any], y_axis: dict[str, Any]) -> go.Figure:
    shared = {"gridcolor": colour("line"), "zeroline": False, "automargin": True, "fixedrange": True}
    return go.Figure(
        layout={
            "template": "none",
            "xaxis": shared | x_axis,
            "yaxis": shared | y_axis,
            "margin": {"l": 64, "r": 10, "t": 28, "b": 44},
            "showlegend": True,
            "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
            "hoverlabel": {"namelength": -1},
        }
    )
