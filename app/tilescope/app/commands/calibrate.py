"""`tilescope calibrate`: a machine file fitted to a table of timings, or to this CPU."""

import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from tilescope.sim import calibration, get_machine
from tilescope.sim.machines import remember_cpu
from tilescope.sim.timings import read_timings
from tilescope.spec.errors import InputError
from tilescope.spec.machine import KernelName, Machine
from tilescope.spec.machine_files import format_machine
from tilescope.spec.saving import save_text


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
    if not output.expanduser().resolve().parent.is_dir():
        raise InputError(f"cannot write {output}: there is no folder {output.parent}")
    if table is None:
        fitted, notes = _this_cpu(machine)
    elif output.exists() and table.exists() and output.samefile(table):
        raise InputError(f"the machine file would overwrite the table {table}; give -o another name")
    else:
        found = calibration.calibrate(read_timings(table), machine, source=table.name)
        fitted = found.machine
        notes = [
            f"{_accuracy(fitted, family)}; it was {error:.1f}%"
            for family, error in found.error_before.items()
        ]
        for family in found.beyond_peak:
            notes.append(
                f"The {family} timings are faster than {fitted.name} can be, and the fit follows them. "
                "Check --machine, and that the benchmark does not reuse its data from a cache."
            )
        if found.unused_rows:
            notes.append(
                f"Rows left out, with no measured time or a tile that cannot run: {found.unused_rows:,}"
            )
    save_text(output, format_machine(fitted))
    print("\n".join([*notes, f"Wrote {output}. Use it with --machine {output}"]))


def _this_cpu(machine: str) -> tuple[Machine, list[str]]:
    from tilescope.sim.cpu import measure_cpu  # a table needs none of the C kernels

    if machine.strip().lower() != "cpu":
        raise InputError(f"only this CPU can be measured here; give a table of timings from {machine}")
    print("Measuring this CPU, for about a minute.", file=sys.stderr)
    fitted = measure_cpu(get_machine("cpu", measure=False).cores, thorough=True)
    remember_cpu(fitted)
    return fitted, [_accuracy(fitted, family) for family in fitted.accuracy]


def _accuracy(machine: Machine, family: KernelName) -> str:
    found = machine.accuracy[family]
    rows = "held-out rows" if found.held_out else "fitted rows (too few to hold any out)"
    return f"{family}: mean error {found.error:.1f}% on {found.rows:,} {rows}"
