"""How wrong the simulator is: on published timings, and on the visitor's own."""

from functools import partial
from typing import Any

import numpy as np

from tilescope.app.blocks import (
    Block,
    bar,
    box,
    card,
    columns,
    placeholder,
    plot,
    stat,
    table,
    text,
    upload,
)
from tilescope.app.figures import accuracy_figure
from tilescope.app.panel import Upload
from tilescope.app.scene import Desk, Scene
from tilescope.app.wording import machine_text
from tilescope.sim.calibration import percentage_error
from tilescope.sim.timings import Timings, parse_timings
from tilescope.spec.tables import MAX_TABLE_BYTES

_HEIGHT = 380
_FULL_BAR_PERCENT = 30
_COLUMNS_HELP = (
    "Upload a CSV of launches that you timed on the chosen machine. It needs a measured_us column, "
    "and a column for each field that is not at its default, such as op, m, n, k, dtype and tile_m."
)


def accuracy(scene: Scene) -> list[Block | None]:
    return [columns(_known_card(scene), _table_card(scene))]


def _known_card(scene: Scene) -> Block:
    machine, simulation = scene.machine, scene.part.simulation
    known = {family: found for family, found in machine.accuracy.items() if not found.borrowed_from}
    rows = [
        [
            family.replace("_", " "),
            bar(found.error / _FULL_BAR_PERCENT, "simulated", f"{found.error:.1f}%"),
            f"{found.rows:,} {'held out' if found.held_out else 'fitted to'}",
        ]
        for family, found in known.items()
    ]
    chosen = list(known).index(simulation.family) if simulation and simulation.family in known else None
    sources = "; ".join(dict.fromkeys(found.source for found in known.values() if found.source))
    return card(
        f"Known error on {machine_text(machine)}",
        "The mean absolute difference between simulated and measured times.",
        table("accuracy", ["Kernels", "Mean error", "Timings"], rows, align="llr", chosen=chosen)
        if rows
        else None,
        text(sources and f"Timings: {sources}.", "muted"),
        text(f"This experiment: {scene.simulation.error_note}") if scene.simulation else None,
    )


def _table_card(scene: Scene) -> Block:
    title, desk = "Simulated against your own timings", scene.desk
    tools = [upload("timings", "Upload a table…", ".csv,.tsv,.txt", MAX_TABLE_BYTES, partial(_keep, desk))]
    timings: Timings | None = desk.options.get("timings")
    if timings is None or timings.table is None:
        return card(title, "", placeholder(_COLUMNS_HELP, _HEIGHT), tools=tools)
    predicted, measured = timings.predict(scene.machine).predicted_us, timings.measured_us
    rows = np.flatnonzero(np.isfinite(predicted) & np.isfinite(measured))
    if not len(rows):
        words = f"No row has both a measured_us and a tile that can run on {machine_text(scene.machine)}."
        return card(title, timings.table.source, placeholder(words, _HEIGHT, "bad"), tools=tools)

    def open_row(place: Any) -> None:
        if place is not None:
            row = int(rows[int(place)])
            schedule = timings.schedules[row].model_dump(exclude_none=True)
            desk.start_from(timings.problems[row].model_dump() | schedule)

    ratios = predicted[rows] / measured[rows]
    figures = box(
        "stats",
        stat("Mean error", f"{percentage_error(predicted[rows], measured[rows]):.1f}%", key="table_error"),
        stat("Median ratio", f"{np.median(ratios):.2f}", hint="Simulated over measured"),
        stat("Rows compared", f"{len(rows):,} of {len(timings):,}"),
    )
    figure = accuracy_figure(measured[rows], predicted[rows], [timings.table.lines[row] for row in rows])
    caption = f"{timings.table.source}, on {machine_text(scene.machine)}. Click a point to open that launch."
    return card(title, caption, figures, plot("predicted", figure, _HEIGHT, open_row), tools=tools)


def _keep(desk: Desk, file: Upload) -> None:
    desk.options["timings"] = parse_timings(file.text(), file.name)
