"""`tilescope predict`: a table of kernel launches, with the simulated time of each."""

import csv
import io
import re
import sys
from pathlib import Path

import numpy as np

from tilescope.plan.buffers import check_buffers
from tilescope.sim import get_machine
from tilescope.sim.calibration import percentage_error
from tilescope.sim.explain import describe_error
from tilescope.sim.timings import read_timings
from tilescope.spec.machine import KERNEL_NAMES

_COLUMN = "predicted_us"
_FORMULA = re.compile(r"[=@]|[+-](?![\d., eE+-]*$)")


def predict(table: Path, /, *, machine: str = "cpu") -> None:
    """Print a table as CSV, with each row's simulated time added as predicted_us.

    That cell is empty if the row's tile cannot run. The model's error goes to stderr.

    Parameters
    ----------
    table
        A CSV file with a row for each launch. Any field of a problem or a schedule may be a column.
    machine
        A machine's name (such as h100 or ascend910b), or a machine file.
    """
    timings = read_timings(table)
    chip = get_machine(machine)
    estimates = timings.predict(chip)
    assert timings.table
    kept = [place for place, name in enumerate(timings.table.names) if name != _COLUMN]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # as the table was, whatever the locale
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow([*(_as_text(timings.table.headings[place]) for place in kept), _COLUMN])
    for cells, time in zip(timings.table.rows, estimates.predicted_us.tolist(), strict=True):
        writer.writerow(
            [*(_as_text(cells[place]) for place in kept), "" if np.isnan(time) else round(time, 4)]
        )

    notes = [f"Times are simulated on {chip.name}."]
    for family in (name for name in KERNEL_NAMES if name in estimates.family):
        notes.append(f"{family}: {describe_error(chip, family)}")
    if (compared := estimates.legal & np.isfinite(timings.measured_us)).any():
        error = percentage_error(estimates.predicted_us[compared], timings.measured_us[compared])
        notes.append(
            f"Against this table's {compared.sum():,} measured times, the mean error is {error:.1f}%."
        )
    if (illegal := np.flatnonzero(~estimates.legal)).size:
        first = illegal[0]
        reason = check_buffers(timings.problems[first], timings.schedules[first], chip).message
        notes.append(
            f"Tiles that cannot run: {len(illegal):,}. On line {timings.table.lines[first]}: {reason}"
        )
    print("\n".join(notes), file=sys.stderr)


def _as_text(cell: str) -> str:
    """So that a spreadsheet does not take a note for a formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell
