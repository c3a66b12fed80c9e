"""The model against the public tables of timings, on the shapes that its constants were not fitted to."""

import numpy as np

from tilescope.sim.calibration import percentage_error
from tilescope.sim.timings import read_timings


def held_out(folder, pattern):
    """(name, timings, predicted times) for each table whose name matches."""
    for path in sorted((folder / "measured").glob(f"{pattern}.csv")):
        timings = read_timings(path)
        timings = timings.take(timings.held_out)
        yield path.stem, timings, timings.predict(path.stem.split("_")[0]).predicted_us


def untiled_errors(folder):
    tables = held_out(folder, "*_[!t]*[!0-9]")
    return {name: percentage_error(predicted, timings.measured_us) for name, timings, predicted in tables}


def choice_quality(shapes, predicted_us, measured_us, tries=1):
    """The speed of the best of the `tries` tiles predicted fastest, against each shape's true best, in %."""
    speeds = []
    for shape in np.unique(shapes):
        measured = measured_us[shapes == shape]
        ranked = np.argsort(predicted_us[shapes == shape], kind="stable")
        speeds.append(measured.min() / measured[ranked[:tries]].min())
    return float(100 * np.mean(speeds))


def tile_choices(folder):
    """For each sweep: its shapes, and the speed of the best of one and of three predicted tiles."""
    return {
        name: (
            len(set(timings.shapes)),
            *(choice_quality(timings.shapes, predicted, timings.measured_us, tries) for tries in (1, 3)),
        )
        for name, timings, predicted in held_out(folder, "*_tiles_*")
    }
