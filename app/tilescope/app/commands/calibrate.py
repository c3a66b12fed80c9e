"""`tilescope calibrate`: a machine file fitted to a table of timings, or to this CPU."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from tilescope.app.terminal import progress_bar
from tilescope.spec.errors import InputError
from tilescope.spec.saving import check_writable, save_text

# The simulator is imported inside the functions, so that --help does not wait for it.
if TYPE_CHECKING:
    from tilescope.sim.timings import Timings
    from tilescope.spec.machine import KernelName, Machine

_FARTHEST = 3  # times that a typical row may be off after the fit
_SLOWER_BY_FAR = 98  # per cent of error, in predicting a fiftieth of each time


def calibrate(
    table: Path | None = None,
    /,
    *,
    machine: str = "cpu",
    output: Annotated[Path, Parameter(name=["--output", "-o"])],
) -> None:
    """Fit a machine's constants to measured times, and write them as a machine file.

    Parameters
    ----------
    table
        A CSV file as for predict, with measured_us. Without one, this CPU is measured for about a minute,
        and the result also becomes the machine "cpu".
    machine
        The machine to start from: a name, or a machine file.
    output
        The machine file to write.
    """
    from tilescope.spec.machine_files import format_machine

    check_writable(output)
    if table and output.expanduser().resolve() == table.expanduser().resolve():
        raise InputError(f"the machine file would overwrite the table {table}; give -o another name")
    fitted, notes = _fit_table(table, machine) if table else _measure_cpu(machine)
    save_text(output, format_machine(fitted))
    print("\n".join([*notes, f"Wrote {output}. Use it with --machine {output}"]))


def _fit_table(table: Path, machine: str) -> tuple["Machine", list[str]]:
    """The fitted machine, and what to say of the fit."""
    from tilescope.sim import calibration
    from tilescope.sim.timings import read_timings

    timings = read_timings(table)
    if not (timings.measured_us > 0).any():
        raise InputError(f"{table} has no measured_us; give each row's time in that column, in microseconds")
    with progress_bar() as progress:
        progress(f"Fitting to {len(timings):,} rows", 0.0)
        found = calibration.calibrate(timings, machine, source=table.name)
    _check_plausible(timings, found.machine)
    notes = list(timings.notes)
    for family, error in found.error_before.items():
        notes.append(f"{_accuracy(found.machine, family)}; it was {error:.1f}%")
    for family in found.beyond_peak:
        notes.append(
            f"The {family} timings are faster than {found.machine.name} can be, and the fit follows them. "
            "Check --machine, and that the benchmark does not reuse its data from a cache."
        )
    if any(_SLOWER_BY_FAR < error < 100 for error in found.error_before.values()):
        notes.append(
            "Some timings are over 50 times what was predicted. Check that they are in microseconds."
        )
    if found.unused_rows:
        notes.append(f"Rows left out, with no measured time or a tile that cannot run: {found.unused_rows:,}")
    return found.machine, notes


def _check_plausible(timings: "Timings", fitted: "Machine") -> None:
    """Refuses a fit that stayed far from most timings: they are in another unit, or from another chip."""
    import numpy as np

    ratio = float(np.nanmedian(timings.measured_us / timings.predict(fitted).predicted_us))
    if not 1 / _FARTHEST <= ratio <= _FARTHEST:
        gap = f"{1 / ratio:,.0f} times shorter" if ratio < 1 else f"{ratio:,.0f} times longer"
        raise InputError(
            f"the timings are {gap} than any fit of {fitted.name} gives; "
            "check --machine, and that measured_us is in microseconds"
        )


def _measure_cpu(machine: str) -> tuple["Machine", list[str]]:
    """The same for this CPU, which is remembered as the machine "cpu"."""
    if machine.strip().lower() != "cpu":
        raise InputError(f"only this CPU can be measured here; give a table of timings from {machine}")
    from tilescope.sim.cpu import measure_cpu
    from tilescope.sim.machines import get_machine, remember_cpu

    print("Measuring this CPU, for about a minute.", file=sys.stderr)
    with progress_bar() as progress:
        fitted = measure_cpu(get_machine("cpu", measure=False).cores, thorough=True, progress=progress)
    remember_cpu(fitted)
    return fitted, [_accuracy(fitted, family) for family in fitted.accuracy]


def _accuracy(machine: "Machine", family: "KernelName") -> str:
    found = machine.accuracy[family]
    noun = "row" if found.rows == 1 else "rows"
    rows = f"held-out {noun}" if found.held_out else f"fitted {noun} (too few to hold any out)"
    return f"{family}: mean error {found.error:.1f}% on {found.rows:,} {rows}"
