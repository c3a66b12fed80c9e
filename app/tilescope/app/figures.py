"""The Workbench's plotly figures, and the axes that all figures share."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import numpy as np
import plotly.graph_objects as go

from tilescope.app.theme import colour
from tilescope.run.sweep import Point
from tilescope.sim.pipeline import Floats
from tilescope.sim.simulation import Roofline
from tilescope.spec.field_text import to_text
from tilescope.spec.machine import Machine

MARKERS = {  # shape tells the two apart as well as colour does
    "simulated": {"color": colour("simulated"), "symbol": "diamond", "size": 10},
    "measured": {"color": colour("measured"), "symbol": "circle", "size": 8},
}
_MOST_POINTS = 5000


def roofline_figure(roofline: Roofline, times_us: Mapping[str, float]) -> go.Figure:
    """`times_us` has a "simulated" time, and perhaps a "measured" one."""
    here = max(roofline.intensity, 1e-3)
    reach = np.array([min(here, roofline.ridge) / 10, roofline.ridge, max(here, roofline.ridge) * 10])
    giga, unit = (1e3, "TFLOP/s") if roofline.peak_gflops >= 1e4 else (1, "GFLOP/s")
    limits = np.minimum(reach * roofline.memory_gbs, roofline.peak_gflops) / giga
    speeds = {name: roofline.gflops(time) / giga for name, time in times_us.items()}
    figure = base_figure(
        log_axis("Arithmetic intensity (FLOP per byte)", reach),
        log_axis(f"Speed ({unit})", [*limits, *speeds.values(), 1.1 * limits[-1]]),
    )
    figure.add_scatter(
        x=reach.tolist(), y=limits.tolist(), mode="lines", name="limit", line={"color": colour("overhead")},
        hovertemplate=f"{roofline.memory_gbs:,.0f} GB/s, up to {limits[-1]:,.0f} {unit}",
    )  # fmt: skip
    for name, speed in speeds.items():
        figure.add_scatter(
            x=[here], y=[speed], mode="markers", name=name, marker=MARKERS[name],
            hovertemplate="%{y:,.4~r} " + unit + " at %{x:.3~r} FLOP per byte",
        )  # fmt: skip
    return figure


def sweep_figure(points: Sequence[Point], label: str, machine: str, current: Any) -> go.Figure:
    """Each point's customdata is its place in `points`."""
    everything = [time for point in points for time in (point.predicted_us, point.measured_us)]
    names = [plain_label(to_text(point.value)) for point in points]
    x_axis = {"title": label, "type": "category", "categoryorder": "array", "categoryarray": names}
    figure = base_figure(x_axis | {"range": [-0.5, len(names) - 0.5]}, log_axis("Time (µs)", everything))
    ordered = all(isinstance(point.value, int) for point in points)
    series = {
        "simulated": (f"simulated on {plain_label(machine)}", [point.predicted_us for point in points]),
        "measured": ("measured on this CPU", [point.measured_us for point in points]),
    }
    for kind, (name, times) in series.items():
        if any(times):
            figure.add_scatter(
                x=names, y=times, name=name, mode="lines+markers" if ordered else "markers",
                marker=MARKERS[kind], line={"color": colour(kind), "width": 1.5},
                customdata=list(range(len(points))), hovertemplate="%{x}: %{y:,.4~r} µs",
            )  # fmt: skip
    if plain_label(to_text(current)) in names:
        place = names.index(plain_label(to_text(current)))
        figure.add_shape(
            type="rect", x0=place - 0.3, x1=place + 0.3, y0=0, y1=1, yref="paper",
            fillcolor=colour("empty"), line={"width": 0}, layer="below",
        )  # fmt: skip
    return figure


def accuracy_figure(measured_us: Floats, predicted_us: Floats, names: Sequence[str]) -> go.Figure:
    """Each point's customdata is its place in the arrays. A long table is thinned evenly."""
    shown = np.arange(0, len(names), -(-len(names) // _MOST_POINTS))
    ends = [
        0.7 * min(measured_us.min(), predicted_us.min()),
        1.4 * max(measured_us.max(), predicted_us.max()),
    ]
    figure = base_figure(log_axis("Measured (µs)", ends), log_axis("Simulated (µs)", ends))
    figure.add_scatter(
        x=ends, y=ends, mode="lines", name="equal", line={"color": colour("overhead")}, hoverinfo="skip"
    )
    figure.add_scatter(
        x=measured_us[shown].tolist(), y=predicted_us[shown].tolist(), mode="markers",
        name="a launch" if len(shown) == len(names) else f"one launch in {shown[1]}",
        marker=MARKERS["simulated"] | {"size": 6, "opacity": 0.6}, customdata=shown.tolist(),
        text=[plain_label(names[row]) for row in shown.tolist()],
        hovertemplate="%{text}: measured %{x:,.4~r} µs, simulated %{y:,.4~r} µs<extra></extra>",
    )  # fmt: skip
    return figure


def known_errors_figure(machines: Sequence[Machine], chosen: str) -> go.Figure:
    """A bar for each family of kernels that was measured on a machine itself."""
    bars = [
        (plain_label(f"{machine.name}: {family.replace('_', ' ')}"), found, machine.name == chosen)
        for machine in machines
        for family, found in machine.accuracy.items()
        if not found.borrowed_from
    ]
    y_axis = {"autorange": "reversed", "showgrid": False, "dtick": 1}
    figure = base_figure({"title": "Mean error of the simulated time (%)"}, y_axis)
    figure.add_bar(
        y=[name for name, _, _ in bars], x=[found.error for _, found, _ in bars], orientation="h",
        marker={"color": [colour("simulated" if is_chosen else "overhead") for _, _, is_chosen in bars]},
        customdata=[found.rows for _, found, _ in bars],
        hovertemplate="%{x:.1f}% on %{customdata:,} timings<extra></extra>",
    )  # fmt: skip
    return figure.update_layout(showlegend=False, margin_t=6)


def plain_label(words: str) -> str:
    """plotly reads some HTML tags, links among them."""
    return escape(words, quote=False)


def log_axis(title: str, values: Any) -> dict[str, Any]:
    """Ticks fall on 1, 2 and 5 while there is room. Values that lie close together get a plain axis."""
    found = [value for value in values if value] or [1]
    decades = np.log10(max(found) / min(found))
    if decades < 1:
        return {"title": title, "rangemode": "tozero", "tickformat": ",~r"}
    ticks = {"dtick": "D2", "minorloglabels": "complete"} if decades < 2.2 else {"dtick": 1 + decades // 7}
    return {"title": title, "type": "log", "tickformat": ",~r", **ticks}


def base_figure(x_axis: dict[str, Any], y_axis: dict[str, Any]) -> go.Figure:
    shared = {"gridcolor": colour("line"), "zeroline": False, "automargin": True, "fixedrange": True}
    return go.Figure(
        layout={
            "template": "none",
            "xaxis": shared | x_axis,
            "yaxis": shared | y_axis,
            "margin": {"l": 72, "r": 10, "t": 28, "b": 44},
            "showlegend": True,
            "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
            "hoverlabel": {"namelength": -1},
        },
        layout_yaxis_title_standoff=8,
    )
