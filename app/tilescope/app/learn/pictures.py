"""Small pictures that several lessons use. None needs plotly, so a lesson opens at once."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from tilescope.app.blocks import Block, Tone, bar, box, stat, table, text
from tilescope.app.lanes import timeline_block
from tilescope.app.scene import Desk, Part, Scene
from tilescope.app.views.tiles import tiles_card
from tilescope.run.request import make_experiment
from tilescope.run.result import simulate_experiment
from tilescope.sim import Simulation, Simulations, Timeline
from tilescope.sim.timeline import KINDS


@cache
def simulated(**fields: Any) -> Any:
    """The Simulation of an experiment with these fields. Name a machine: this CPU's differs for everyone."""
    found: Simulation | Simulations = simulate_experiment(make_experiment(**fields))
    return found


def scene(**fields: Any) -> Scene:
    """For the Workbench's views that need no run. Clicks in them do nothing."""
    jobs: Any = None
    return Scene(make_experiment(**fields), Desk(jobs, lambda **fields: None, lambda fields: None))


def tile_picture(part: Part, height: int) -> Block:
    """The Workbench's map of tiles, with none selected."""
    picture: Block = tiles_card(part, height).fields["children"][0]
    return replace(picture, on=None, fields=picture.fields | {"marks": [], "rowHeight": height})


def task_timeline(key: str, simulation: Simulation, span_us: float) -> Block:
    """The Workbench's timeline, with a lane for each core. Pictures that share `span_us` can be compared."""
    drawn = simulation.timeline
    lanes = {place: "tasks" for place, lane in enumerate(drawn.lanes) if lane.pipe == "tasks"}
    return timeline_block(key, _only(drawn, lanes), 290, tasks_only=True, span=max(span_us, drawn.end_us))


def core_timeline(key: str, simulation: Simulation, span_us: float, pipes: Mapping[str, str]) -> Block:
    """The work of some pipes of the first core. `pipes` has the name to show for each."""
    drawn = simulation.timeline
    places = {lane.pipe: place for place, lane in enumerate(drawn.lanes) if lane.core == 0}
    is_work = np.array([role != "overhead" for _, role in KINDS.values()])
    work = replace(drawn, slices=drawn.slices[is_work[drawn.kind]])
    shown = _only(work, {places[pipe]: name for pipe, name in pipes.items()})
    return timeline_block(key, shown, 130, span=max(span_us, drawn.end_us))


def _only(drawn: Timeline, names: Mapping[int, str]) -> Timeline:
    """These lanes, renamed and in this order, with no critical path."""
    order = np.full(len(drawn.lanes), -1)
    order[list(names)] = np.arange(len(names))
    slices = drawn.slices[order[drawn.lane] >= 0]
    slices["lane"], slices["critical"] = order[slices["lane"]], False
    lanes = tuple(drawn.lanes[place]._replace(pipe=name) for place, name in names.items())
    return replace(drawn, slices=slices, lanes=lanes)


def figures(*shown: tuple[str, str] | tuple[str, str, str] | tuple[str, str, str, Tone]) -> Block:
    """Each is a label and a value, and perhaps a note and a tone."""
    return box("figures", *(stat(*figure) for figure in shown))


def titled(title: str, *children: Block | None, note: str = "") -> Block:
    return box("titled", box("label-of", text(title)), *children, text(note, "muted") if note else None)


def bars(
    key: str,
    heading: str,
    columns: Mapping[str, tuple[Mapping[Any, float], Callable[[float], str], str]],
    chosen: Any = None,
) -> Block:
    """A row for each setting. A column has a value for each, how to write one, and a colour."""
    settings = list(next(iter(columns.values()))[0])
    rows = [
        [
            f"{setting:,}" if isinstance(setting, int) else str(setting),
            *(
                bar(values[setting] / (max(values.values()) or 1), colour, write(values[setting]))
                for values, write, colour in columns.values()
            ),
        ]
        for setting in settings
    ]
    return table(
        key, [heading, *columns], rows, chosen=settings.index(chosen) if chosen in settings else None
    )
