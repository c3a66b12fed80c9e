"""The kernels' speed by instruction set and by thread count, on the named shapes of the race. Linux only.

python tests/benchmarks/scaling.py [--only WORD ...]
"""

import argparse
import os
import sys
from itertools import count
from pathlib import Path
from statistics import median

sys.path.append(str(Path(__file__).parents[1]))

from kernel_race import with_tilescope
from kernel_race.cases import NAMED
from kernel_race.limits import measure_limits
from kernel_race.race import contenders, take_turn

import tilescope as ts

CORES = sorted(os.sched_getaffinity(0))
COUNTS = sorted({len(CORES)} | {4**power for power in range(4) if 4**power < len(CORES)})
ROUNDS = 7


def milliseconds(case, settings):
    """The median of each (instruction set, cores). They take turns, since a shared host's speed drifts."""
    seconds, calls, turns = {setting: [] for setting in settings}, {}, count()
    for isa, threads in settings * ROUNDS:
        os.sched_setaffinity(0, CORES[:threads])  # a call takes its threads from the cores that it may use
        with ts.use_isa(isa):
            if isa not in calls:
                _, calls[isa] = next(contenders(with_tilescope, case, None))
            seconds[isa, threads] += take_turn(calls[isa], case, turns)
    return [1e3 * median(times) for times in seconds.values()]


def main(only):
    limits, widest, narrower = measure_limits(len(CORES)), ts.isa(), ts.isas()[1:-1]
    print(f"{widest} on {len(CORES)} threads. Measured limits, in GB/s and GOP/s:")
    print(", ".join(f"{name} {rate / 1e9:.0f}" for name, rate in limits.items()))
    columns = (
        [f"{threads} thr" for threads in COUNTS] + ["gain", "limit"] + [f"over {isa}" for isa in narrower]
    )
    print(f"{'Measured ms':18}", *(f"{name:>9}" for name in columns))
    for name, case, *_ in NAMED:
        if not any(word in name for word in only or [""]):
            continue
        settings = [(widest, threads) for threads in COUNTS] + [(isa, len(CORES)) for isa in narrower]
        found, (kind, operations) = milliseconds(case, settings), case.operations
        times = found[: len(COUNTS)]
        least = 1e3 * max(case.memory_bytes / limits["memory"], operations / limits[kind])
        cells = [f"{took:.3f}" for took in times] + [
            f"{times[0] / times[-1]:.1f}x",
            f"{least / times[-1]:.0%}",
        ]
        cells += [f"{took / times[-1]:.2f}x" for took in found[len(COUNTS) :]]
        print(f"{name:18}", *(f"{cell:>9}" for cell in cells), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", help="run just the cases whose names contain one of these")
    main(parser.parse_args().only)
