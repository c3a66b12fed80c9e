"""Finds a machine by name or file. This CPU is measured on first use, and remembered."""

import os
import platform
import zlib
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from platformdirs import user_cache_path

from tilescope.sim.cpu_facts import WHILE_BUSY, cpu_name, is_busy, nominal_cpu
from tilescope.spec.errors import InputError
from tilescope.spec.machine import Machine
from tilescope.spec.machine_files import FOLDER, format_machine, load_machine
from tilescope.spec.saving import save_text

MachineLike = str | os.PathLike[str] | Machine
_measured: dict[Path, Machine] = {}
_POOR_PERCENT = 25  # in every family of kernels, which only a disturbance explains


def get_machine(machine: MachineLike = "cpu", threads: int | None = None, measure: bool = True) -> Machine:
    """`threads` is for "cpu", and defaults to all. Without `measure`, "cpu" has only nominal rates."""
    if isinstance(machine, Machine):
        return machine
    if not isinstance(machine, str | os.PathLike):
        raise InputError(f"machine is {machine!r}; give a name, a TOML file or a Machine")
    if os.fspath(machine).strip().lower() != "cpu":
        return load_machine(machine)
    from tilescope.kernels.native import isa, thread_count  # only this CPU needs the compiled module

    threads = thread_count(threads)
    if not measure:
        return nominal_cpu(isa(), threads)
    if known := known_cpu(threads):
        return known
    from tilescope.sim.cpu import measure_cpu  # which uses the simulator, and so this module

    remember_cpu(measured := measure_cpu(threads))
    return measured


def known_cpu(threads: int) -> Machine | None:
    """This CPU at that number of threads, if it need not be measured first."""
    from tilescope.kernels.native import isa

    path = _remembered_at(isa(), threads)
    if path not in _measured:
        with suppress(InputError):  # not measured yet, or the file is damaged
            remembered = load_machine(path)
            if remembered.sources.get("clock_mhz") != WHILE_BUSY or is_busy():
                _measured[path] = remembered
    return _measured.get(path)


def remember_cpu(machine: Machine) -> None:
    """Makes a measurement the one that "cpu" means from now on, at its number of threads."""
    from tilescope.kernels.native import isa

    path = _remembered_at(isa(), machine.cores)
    # The load average lags, and misses a virtual machine's neighbours. A second poor fit stands.
    least_error = min((each.error for each in machine.accuracy.values()), default=0)
    if least_error > _POOR_PERCENT and not os.path.exists(path):
        machine = machine.replace(sources=machine.sources | {"clock_mhz": WHILE_BUSY})
    _measured[path] = machine
    with suppress(OSError, InputError):  # with nowhere to write, each process measures for itself
        path.parent.mkdir(parents=True, exist_ok=True)
        save_text(path, format_machine(machine))


@cache
def _remembered_at(isa: str, threads: int) -> Path:
    """Another CPU, build of the kernels or set of starting constants is measured anew."""
    native = find_spec("tilescope._native")
    assert native and native.origin
    identity = f"{cpu_name()} {platform.machine()}".encode() + (FOLDER / "cpu.toml").read_bytes()
    build = zlib.crc32(Path(native.origin).read_bytes(), zlib.crc32(identity))
    return user_cache_path("tilescope") / f"cpu-{isa}-{threads}-threads-{build:08x}.toml"
