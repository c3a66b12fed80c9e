"""Measures this CPU with the C kernels themselves.

A core's constants come from one thread, timed by that thread's own clock, which stops while another program
has the core. A few calls on all threads then show what the cores lose by running together.
"""

import time
from collections.abc import Callable, Sequence

import numpy as np

from tilescope.kernels.native import isa
from tilescope.sim.calibration import FITTED, fit_kernel, percentage_error, with_kernel
from tilescope.sim.cpu_facts import WHILE_BUSY, is_busy, nominal_cpu
from tilescope.sim.cpu_probes import draw_probes
from tilescope.sim.cpu_timing import time_on_cpu
from tilescope.sim.timings import Timings
from tilescope.spec.machine import Accuracy, Machine
from tilescope.spec.problem import Matmul, Problem
from tilescope.spec.schedule import Schedule

# The first use fits only what differs most between CPUs. The rest keeps its proportions.
_MAIN = ("launch_us", "matrix_efficiency", "narrow_efficiency", "decode_efficiency", "vector_efficiency")
_PER_CORE_TIMES = ("task_us", "step_us", "warp_us", "row_us")
_MOST_STREAMED_MIB = 512
_WIDTH = 2048


def measure_cpu(
    threads: int, thorough: bool = False, progress: Callable[[str, float], None] = lambda stage, share: None
) -> Machine:
    """Takes a few seconds, or about a minute if `thorough`."""
    busy = is_busy()
    count, checks, largest = (120, 40, 3e8) if thorough else (12, 6, 6e7)
    progress("Measuring one core", 0.0)
    fitted = time_on_cpu(*draw_probes(count, largest, seed=1), 1, clock=time.thread_time)
    checked = time_on_cpu(*draw_probes(checks, largest, seed=2), 1, clock=time.thread_time)
    core = _with_memory(_with_clock(nominal_cpu(isa(), 1), fitted))
    families, check_families, accuracy = fitted.predict(core).family, checked.predict(core).family, {}
    for index, family in enumerate(core.kernels):
        progress("Fitting the simulator to it", 0.4 + 0.4 * index / len(core.kernels))
        core = fit_kernel(fitted.take(families == family), core, family, FITTED if thorough else _MAIN)
        mine = checked.take(check_families == family)
        error = round(percentage_error(mine.predict(core).predicted_us, mine.measured_us), 1)
        accuracy[family] = Accuracy(error=error, rows=len(mine), source="this CPU, on one thread")
    core = core.replace(accuracy=accuracy)
    progress("Measuring the threads together", 0.8)
    machine = _with_threads(core, threads) if threads > 1 else core
    return machine.replace(sources=machine.sources | {"clock_mhz": WHILE_BUSY}) if busy else machine


def _measured(machine: Machine, **constants: float) -> Machine:
    rounded = {name: float(f"{value:.4g}") for name, value in constants.items()}
    return machine.replace(**rounded, sources=machine.sources | dict.fromkeys(constants, "measured"))


def _slowdown(timings: Timings, machine: Machine) -> float:
    return float(np.median(timings.measured_us / timings.predict(machine).predicted_us))


def _with_clock(core: Machine, timings: Timings) -> Machine:
    """The clock at which the nominal core would be as fast as this one."""
    slowdown = _slowdown(timings.take(timings.measured_us > np.median(timings.measured_us)), core)
    for family, kernel in core.kernels.items():
        times = {name: float(f"{getattr(kernel, name) * slowdown:.4g}") for name in _PER_CORE_TIMES}
        core = with_kernel(core, family, kernel.replace(**times))
    return _measured(core, clock_mhz=core.clock_mhz / slowdown)


def _time_busy_threads(problems: Sequence[Problem], threads: int) -> Timings:
    """For calls that keep every thread busy: their time, less any share that other programs took."""
    schedules = [Schedule()] * len(problems)
    return time_on_cpu(problems, schedules, threads, 5, lambda: time.process_time() / threads)


def _with_memory(machine: Machine) -> Machine:
    """Streams weights that are several times the size of the shared cache."""
    rows = int(min(max(4 * machine.l2_mib, 64), _MOST_STREAMED_MIB) * 2**20) // (4 * _WIDTH)
    timings = _time_busy_threads([Matmul(m=1, n=rows, k=_WIDTH, dtype="f32")], machine.cores)
    for _ in range(3):  # since part of the time is not memory's
        machine = _measured(machine, memory_gbs=machine.memory_gbs / _slowdown(timings, machine))
    return machine


def _with_threads(core: Machine, threads: int) -> Machine:
    """Threads may share a core's units, or lower its clock; and they take time to wake."""
    machine = core.replace(cores=threads, description=nominal_cpu(isa(), threads).description)
    machine = _measured(machine, l2_gbs=core.l2_gbs * threads, memory_gbs=core.memory_gbs * threads)
    alone, together = (
        _slowdown(
            _time_busy_threads([Matmul(m=128, n=256 * size.cores, k=_WIDTH, dtype="f16")], size.cores), size
        )
        for size in (core, machine)
    )
    machine = _with_memory(_measured(machine, clock_mhz=core.clock_mhz * min(alone / together, 1)))
    small = time_on_cpu([Matmul(m=4, n=64 * threads, k=1024, dtype="f32")], [Schedule()], threads, 40)
    waking = float(np.clip(small.measured_us - small.predict(machine).predicted_us, 0, 10 + threads)[0])
    for family, kernel in machine.kernels.items():
        machine = with_kernel(machine, family, kernel.replace(launch_us=round(kernel.launch_us + waking, 2)))
    return machine
