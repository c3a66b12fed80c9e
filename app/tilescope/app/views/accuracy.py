"""How wrong the simulator is: on published timings, on this CPU just now, and on the visitor's own."""

from functools import partial
from typing import Any

import numpy as np

from tilescope.app.blocks import Block, bar, box, card, columns, placeholder, plot, stat, table, text, upload
from tilescope.app.figures import accuracy_figure, known_errors_figure
from tilescope.app.panel import Upload
from tilescope.app.scene import Desk, Scene
from tilescope.app.views.probes import time_probes
from tilescope.app.wording import machine_text, sentence
from tilescope.sim.calibration import percentage_error
from tilescope.sim.timings import Timings, parse_timings
from tilescope.spec.machine_files import load_machine, machine_names
from tilescope.spec.tables import MAX_TABLE_BYTES

_HEIGHT = 340
_FULL_BAR_PERCENT = 30
_OWN_TABLE = (
    "To plot simulated against measured times, upload a CSV of launches that you timed on this machine. "
    "It needs a measured_us column, and a column for each field that is not at its default, such as op, m, "
    "n, k, dtype and tile_m. The Tune page's shortlist.csv is such a table."
)


def accuracy(scene: Scene) -> list[Block | None]:
    return [columns(_known_card(scene), _plot_card(scene), widths=[4, 5])]


def _known_card(scene: Scene) -> Block:
    machine, simulation = scene.machine, scene.part.simulation
    known = machine.accuracy
    rows = [
        [
            family.replace("_", " "),
            bar(found.error / _FULL_BAR_PERCENT, "simulated", f"{found.error:.1f}%"),
            f"{found.rows:,} {'held out' if found.held_out else 'fitted to'}"
            + f", on {found.borrowed_from}" * bool(found.borrowed_from),
        ]
        for family, found in known.items()
    ]
    chosen = list(known).index(simulation.family) if simulation and simulation.family in known else None
    errors = table("known_errors", ["Kernels", "Mean error", "Timings"], rows, align="llr", chosen=chosen)
    sources = "; ".join(dict.fromkeys(found.source for found in known.values() if found.source))
    caption = "The mean absolute difference between simulated and measured times."
    if any(found.borrowed_from for found in known.values()):
        caption += " Where another machine is named, this one borrows its constants and was not measured."
    return card(
        f"Known error on {machine_text(machine)}",
        caption,
        errors if rows else None,
        text(sources and f"Timings: {sources}.", "muted"),
        text(f"This experiment: {scene.simulation.error_note}") if scene.simulation else None,
    )


def _plot_card(scene: Scene) -> Block:
    """Published timings are not ours to ship, so of other machines there are only the means."""
    title, desk, machine = "Simulated against measured", scene.desk, scene.machine
    keep = partial(_keep, desk)
    tools = [upload("timings", "Upload your timings…", ".csv,.tsv,.txt", MAX_TABLE_BYTES, keep, _OWN_TABLE)]
    timings: Timings | None = desk.options.get("timings")
    if timings and timings.table:
        source, names = timings.table.source, [f"line {line}" for line in timings.table.lines]
    elif scene.experiment.machine == "cpu":
        job = desk.jobs.ask(time_probes, machine.cores)
        if job.value is None:
            return card(title, "", placeholder(sentence(job.status), _HEIGHT), tools=tools)
        timings, source = job.value, "Launches that the simulator was not fitted to, timed just now"
        names = [f"{problem.op}, {problem.dtype}" for problem in timings.problems]
    else:
        machines = {each.name: each for each in (*map(load_machine, _accelerators()), machine)}
        picture = plot("every_error", known_errors_figure([*machines.values()], machine.name), _HEIGHT)
        return card("On every machine that has timings", "", picture, text(_OWN_TABLE, "muted"), tools=tools)
    caption = f"{source}, on {machine_text(machine)}. Click a point to open that launch."
    return card(title, caption, *_agreement(scene, timings, names), tools=tools)


def _accelerators() -> list[str]:
    return [name for name in machine_names() if name != "cpu"]


def _agreement(scene: Scene, timings: Timings, names: list[str]) -> list[Block]:
    predicted, measured = timings.predict(scene.machine).predicted_us, timings.measured_us
    rows = np.flatnonzero(np.isfinite(predicted) & np.isfinite(measured))
    if not len(rows):
        words = f"No row has both a measured_us and a tile that can run on {machine_text(scene.machine)}."
        return [placeholder(words, _HEIGHT, "bad")]

    def open_row(place: Any) -> None:
        if place is not None:
            row = int(rows[int(place)])
            schedule = timings.schedules[row].model_dump(exclude_none=True)
            scene.desk.start_from(timings.problems[row].model_dump() | schedule)

    ratios = predicted[rows] / measured[rows]
    figures = box(
        "stats",
        stat("Mean error", f"{percentage_error(predicted[rows], measured[rows]):.1f}%", key="table_error"),
        stat("Median ratio", f"{np.median(ratios):.2f}", hint="Simulated over measured"),
        stat("Launches compared", f"{len(rows):,} of {len(timings):,}"),
    )
    figure = accuracy_figure(measured[rows], predicted[rows], [names[row] for row in rows])
    return [figures, plot("predicted", figure, _HEIGHT, open_row)]


def _keep(desk: Desk, file: Upload) -> None:
    desk.options["timings"] = parse_timings(file.text(), file.name)
