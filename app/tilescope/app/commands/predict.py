"""`tilescope predict`: a table of kernel launches, with the simulated time of each."""

import csv
import io
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from tilescope.app.terminal import progress_bar
from tilescope.spec.tables import Table, as_text

if TYPE_CHECKING:
    from tilescope.sim import Estimates
    from tilescope.sim.timings import Timings
    from tilescope.spec.machine import Machine

_COLUMN = "predicted_us"


def predict(table: Path, /, *, machine: str = "cpu") -> None:
    """Print a table as CSV, with each row's simulated time added as predicted_us.

    That cell is empty if the row's tile cannot run. The simulator's error goes to stderr.

    Parameters
    ----------
    table
        A CSV file with a row for each launch: m, n and k for a matmul, or kv_len, heads and head_dim for
        attention. Any other field of a problem or a schedule may be a column too.
    machine
        The machine that is simulated: a name such as h100 or ascend910b, or a machine file.
    """
    # Only here, so that --help does not wait for them.
    from tilescope.sim import get_machine
    from tilescope.sim.timings import read_timings

    timings = read_timings(table)
    chip = get_machine(machine)
    with progress_bar() as progress:
        estimates = timings.predict(chip, progress)
    assert timings.table
    _write(timings.table, estimates.predicted_us.tolist())
    print("\n".join(_notes(timings, estimates, chip)), file=sys.stderr)


def _write(table: Table, times: list[float]) -> None:
    kept = [place for place, name in enumerate(table.names) if name != _COLUMN]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # as the table was, whatever the locale
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow([*(as_text(table.headings[place]) for place in kept), _COLUMN])
    for cells, time in zip(table.rows, times, strict=True):
        writer.writerow(
            [*(as_text(cells[place]) for place in kept), "" if math.isnan(time) else round(time, 4)]
        )
    sys.stdout.flush()


def _notes(timings: "Timings", estimates: "Estimates", chip: "Machine") -> Iterator[str]:
    """How far to trust the times, and why some are missing."""
    from tilescope.plan.buffers import check_buffers

    assert timings.table
    yield f"Times are simulated on {chip.name}."
    yield from timings.notes
    yield from _error_notes(timings, estimates, chip)
    if (compared := estimates.legal & (timings.measured_us > 0)).any():
        error = abs(estimates.predicted_us[compared] / timings.measured_us[compared] - 1).mean()
        yield f"Against this table's {compared.sum():,} measured times, the mean error is {error:.1%}."
    if (illegal := (~estimates.legal).nonzero()[0]).size:
        first = illegal[0]
        reason = check_buffers(timings.problems[first], timings.schedules[first], chip).message
        yield f"Tiles that cannot run: {len(illegal):,}. On line {timings.table.lines[first]}: {reason}"


def _error_notes(timings: "Timings", estimates: "Estimates", chip: "Machine") -> list[str]:
    """What `tilescope run` says of the simulator's error, asked once for each sort of row."""
    from tilescope.sim import simulate

    examples: dict[object, int] = {}
    for row in estimates.legal.nonzero()[0].tolist():
        problem, schedule = timings.problems[row], timings.schedules[row]
        given = frozenset(problem.model_fields_set | schedule.model_fields_set)
        examples.setdefault((estimates.family[row], given, schedule.pipeline, schedule.kernel), row)
    notes = (
        f"{estimates.family[row]}: {simulate(timings.problems[row], timings.schedules[row], chip).error_note}"
        for row in examples.values()
    )
    return list(dict.fromkeys(notes))
