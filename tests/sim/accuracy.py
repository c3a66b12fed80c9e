"""The model against the public tables of timings, on the shapes that its constants were not fitted to."""

from tilescope.sim.calibration import choice_quality, percentage_error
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


def tile_choices(folder):
    """For each sweep: its shapes, and the speed of the best of one and of three predicted tiles."""
    return {
        name: (
            len(set(timings.shapes)),
            *(choice_quality(timings.shapes, predicted, timings.measured_us, tries) for tries in (1, 3)),
        )
        for name, timings, predicted in held_out(folder, "*_tiles_*")
    }
