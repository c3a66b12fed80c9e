"""Times launches that the simulator has not seen. A worker imports this, so it holds no drawing."""

from tilescope.run.progress import Progress, quiet
from tilescope.sim.cpu_probes import draw_probes
from tilescope.sim.cpu_timing import time_on_cpu
from tilescope.sim.timings import Timings

_EACH_FAMILY, _LARGEST_MACS = 6, 6e7
_SEED = 3  # measuring this CPU takes 1 and 2


def time_probes(threads: int, progress: Progress = quiet) -> Timings:
    progress("Timing launches on this CPU", 0.1)
    return time_on_cpu(*draw_probes(_EACH_FAMILY, _LARGEST_MACS, _SEED), threads)
