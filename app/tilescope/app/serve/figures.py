"""The Serve page's plotly figures."""

from collections.abc import Mapping, Sequence

import numpy as np
import plotly.graph_objects as go

from tilescope.app.figures import base_figure, log_axis
from tilescope.app.theme import colour
from tilescope.serving.records import ReplicaLog
from tilescope.serving.replay_work import CURVE_PERCENTILES
from tilescope.serving.report import LATENCIES
from tilescope.sim.pipeline import Floats

PAGE_COLOURS = {"shared": "task", "live": "own", "cached": "stored", "free": "empty"}  # from the bottom up
LATENCY_COLOURS = {"ttft_ms": "matrix", "tpot_ms": "load", "latency_ms": "simulated"}
_TICKS = {"tickformat": ",~r", "ticklabelstandoff": 5}
_TIME = {"title": "Simulated time (s)", "tickformat": ",~r"}
_THROUGHPUT_POINTS = 64


def pool_figure(replica: ReplicaLog, whole: bool) -> go.Figure:
    """Each point's customdata is its step. Unless `whole`, pages that were never used are cut off."""
    history = replica.history
    pages = {state: history.column(state) / replica.tables for state in PAGE_COLOURS}
    total = float(replica.settings.pages or 1)
    top = total if whole else min(total, 1.15 * max(1, total - pages["free"].min()))
    times = history.times
    figure = base_figure(
        _TIME | {"range": [0, float(times[-1]) or 1]},
        {"title": {"text": "Pages", "standoff": 10}, "range": [0, top]} | _TICKS,
    )
    steps = np.minimum(history.column("step"), replica.steps - 1)
    for state, name in PAGE_COLOURS.items():
        figure.add_scatter(
            x=times,
            y=pages[state],
            name=state,
            stackgroup="pool",
            fillcolor=colour(name),
            mode="lines",
            line={"width": 0, "color": colour(name)},
            customdata=steps,
            hovertemplate="%{y:,.0f}",
        )
    return figure.update_layout(hovermode="x unified")


def latency_figure(curves: Mapping[str, Floats]) -> go.Figure:
    everything = [time for times in curves.values() for time in times]
    figure = base_figure(
        {"title": "Percentile of requests", "range": [0, 100]}, log_axis("Simulated time (ms)", everything)
    )
    for name, times in curves.items():
        figure.add_scatter(
            x=CURVE_PERCENTILES.tolist(), y=times.tolist(), name=LATENCIES[name].lower(), mode="lines",
            line={"color": colour(LATENCY_COLOURS[name])}, hovertemplate="p%{x}: %{y:,.3~r} ms",
        )  # fmt: skip
    return figure


def throughput_figure(replica: ReplicaLog) -> go.Figure:
    stride = max(1, len(replica.history.rows) // _THROUGHPUT_POINTS)
    times, made = replica.history.times[::stride], replica.history.column("output_tokens")[::stride]
    figure = base_figure(
        _TIME, {"title": {"text": "Output tokens a second", "standoff": 10}, "rangemode": "tozero"} | _TICKS
    )
    figure.add_scatter(
        x=times[1:].tolist(),
        y=(np.diff(made) / np.diff(times)).tolist(),
        mode="lines",
        line={"color": colour("load"), "shape": "vh"},
        hovertemplate="%{y:,.0f} at %{x:,.3~r} s<extra></extra>",
    )
    return figure.update_layout(showlegend=False)


def speedup_figure(
    gains: Floats, drafts: Sequence[int], acceptances: Sequence[float], chosen: float
) -> go.Figure:
    """Each point's customdata is its draft length."""
    x_axis = {"title": "Draft length (tokens)", "dtick": 1, "range": [0.8, drafts[-1] + 0.9]}
    figure = base_figure(x_axis, {"title": "Simulated speed-up (times)", "rangemode": "tozero"})
    figure.add_hline(1, line={"color": colour("bad"), "dash": "dot", "width": 1})
    for chance, row in zip(acceptances, gains, strict=True):
        ink = colour("simulated" if chance == chosen else "overhead")
        figure.add_scatter(
            x=list(drafts),
            y=row.tolist(),
            mode="lines+markers",
            line={"color": ink},
            customdata=list(drafts),
            hovertemplate=f"%{{y:.2f}} times, at {chance:.0%} acceptance<extra></extra>",
        )
        figure.add_annotation(
            x=drafts[-1], y=row[-1], text=f"{chance:.0%} accepted", showarrow=False, xanchor="left", xshift=8,
            font={"color": ink},
        )  # fmt: skip
    return figure.update_layout(showlegend=False)
