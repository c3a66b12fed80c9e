"""What the operating system says about this CPU. Where it says nothing, nominal figures stand."""

import os
import platform
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from tilescope.spec.machine import Machine
from tilescope.spec.machine_files import load_machine

WHILE_BUSY = "measured while other programs ran"


def _sysctl(name: str) -> str:
    return subprocess.run(["sysctl", "-n", name], capture_output=True, text=True, check=False).stdout.strip()


@cache
def cpu_name() -> str:
    with suppress(OSError):
        if sys.platform == "darwin":
            return _sysctl("machdep.cpu.brand_string")
        with Path("/proc/cpuinfo").open() as lines:
            return next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), "")
    return platform.processor()


def is_busy() -> bool:
    """Whether other programs have lately wanted most of the cores. They evict a timed kernel's data."""
    with suppress(OSError):
        return os.getloadavg()[0] > 0.75 * (os.cpu_count() or 1)
    return False


def _cache_kib() -> list[float]:
    """Of the data caches, from L1 outwards."""
    with suppress(OSError, ValueError):
        if sys.platform == "darwin":
            return [
                int(size) / 1024 for level in ("1d", "2", "3") if (size := _sysctl(f"hw.l{level}cachesize"))
            ]
        caches = sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"))
        data = [cache for cache in caches if (cache / "type").read_text().strip() != "Instruction"]
        return [float((cache / "size").read_text().strip().removesuffix("K")) for cache in data]
    return []


@cache
def nominal_cpu(isa: str, threads: int) -> Machine:
    """This CPU's sizes, with rates that have not been measured."""
    from tilescope.kernels.native import build  # only this CPU needs the compiled module

    nominal, lanes = load_machine("cpu"), build(isa).panel // 2  # a panel is two vectors of floats
    facts: dict[str, float] = {"cores": threads, "panel_rows": 2 * lanes}
    facts |= {
        name: getattr(nominal, name) * lanes / 8 for name in ("matrix_macs", "vector_lanes", "exp_lanes")
    }
    if len(sizes := [size for size in _cache_kib() if size > 0]) >= 2:
        facts |= {"l1_kib": sizes[0], "private_l2_kib": sizes[1], "l2_mib": sizes[-1] / 1024}
    with suppress(ValueError, OSError):
        facts["memory_gib"] = round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30, 1)
    sources = nominal.sources | dict.fromkeys(facts, "the operating system and the instruction set")
    description = f"{cpu_name() or platform.machine()}, {isa}, {threads} thread{'s' * (threads > 1)}"
    return nominal.replace(**facts, sources=sources, description=description)
