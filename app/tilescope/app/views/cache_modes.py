"""The same attention on every way of storing its cache."""

import math

from tilescope.app.blocks import Block, bar, button, card, cell, table, text
from tilescope.app.jobs import QUICK_US
from tilescope.app.scene import Scene
from tilescope.app.views.roofline import point_cells
from tilescope.app.wording import error_text, machine_text
from tilescope.run.cache_modes import cache_modes, compare_cache_modes

_ERROR_DECADES = 7


def cache_modes_view(scene: Scene) -> list[Block | None]:
    desk, experiment, done = scene.desk, scene.experiment, scene.run.value
    quick = done is not None and not done.sample and done.timing.median_us < QUICK_US
    measured = quick or desk.options.get("measured_modes") == experiment
    job = desk.jobs.ask(compare_cache_modes, experiment) if measured else None
    points = (job and job.value) or compare_cache_modes(experiment, measure=False)
    modes = list(cache_modes(experiment.problem).values())  # type: ignore[arg-type]
    widest = max(point.bytes_per_token or 1 for point in points)

    def measure() -> None:
        desk.options["measured_modes"] = experiment
        desk.jobs.retry()

    rows = [
        [
            point.value,
            bar((point.bytes_per_token or 0) / widest, "load", f"{point.bytes_per_token or 0:,} B"),
            bar(_error_share(point.storage_error), "error", error_text(point.storage_error)),
            *point_cells(point),
            cell(point.note, "muted", wrap=True),
        ]
        for point in points
    ]
    present = [all(experiment.value_of(name) == value for name, value in mode.items()) for mode in modes]
    headings = [
        "Mode",
        "Bytes per token",
        "Storage lost (log scale)",
        f"Simulated on {machine_text(scene.machine)}",
    ]
    compared = table(
        "modes",
        [*headings, "Measured here", "Kernel error", ""],
        rows,
        align="lllrrrl",
        chosen=present.index(True) if any(present) else None,
        on=lambda place: desk.change(**modes[int(place)]),
    )
    caption = (
        "Each mode really stores the same keys and values, and the C kernel reads it. Click one to use it."
    )
    note = text(
        job.status if job and not job.value else scene.simulation.error_note if scene.simulation else "",
        "muted",
    )
    tools = (
        []
        if job and not job.stopped
        else [button("measure_modes", "Measure each on this CPU", measure, style="primary")]
    )
    return [card("Cache modes", caption, compared, note, tools=tools)]


def _error_share(error: float | None) -> float:
    return 1 + math.log10(error) / _ERROR_DECADES if error else 0
