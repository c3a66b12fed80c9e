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
ROUNDS = 3


def milliseconds(case, isa, counts):
    """The median on each number of cores. The calls take their threads from the cores that they may use."""
    seconds, turns = {threads: [] for threads in counts}, count()
    with ts.use_isa(isa):
        _, call = next(contenders(with_tilescope, case, None))
        for threads in counts * ROUNDS:
            os.sched_setaffinity(0, CORES[:threads])
            seconds[threads] += take_turn(call, case, turns)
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
        times, (kind, operations) = milliseconds(case, widest, COUNTS), case.operations
        least = 1e3 * max(case.memory_bytes / limits["memory"], operations / limits[kind])
        cells = [f"{took:.3f}" for took in times] + [
            f"{times[0] / times[-1]:.1f}x",
            f"{least / times[-1]:.0%}",
        ]
        cells += [f"{milliseconds(case, isa, COUNTS[-1:])[0] / times[-1]:.2f}x" for isa in narrower]
        print(f"{name:18}", *(f"{cell:>9}" for cell in cells), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", help="run just the cases whose names contain one of these")
    main(parser.parse_args().only)
