"""Races the kernels against torch, OpenVINO and ONNX Runtime, which it installs apart from the project.

uv run python tests/benchmarks/kernels.py [--only WORD ...] [--random N] [--seed S] [--threads N]
"""

import argparse
import sys
from pathlib import Path
from statistics import median

sys.path.append(str(Path(__file__).parents[1]))

from kernel_race.cases import NAMED, random_cases
from kernel_race.limits import measure_limits
from kernel_race.race import Library, race

import peers
import tilescope as ts
from tilescope.plan.defaults import available_threads

PEERS = ("torch", "openvino", "onnxruntime")


def compare(libraries, limits, entry, rounds):
    """(ratio over target, a line of the table), or None if no peer got the case right."""
    _, case, against, target = entry
    times = race(libraries, case, rounds)
    ours = times.pop("tilescope")
    rivals = {name: seconds for name, seconds in times.items() if against in name}
    if not rivals:
        print(f"{case}: no correct peer")
        return None
    rival = min(rivals, key=lambda name: min(rivals[name]))
    ratio, usual = min(rivals[rival]) / min(ours), median(rivals[rival]) / median(ours)
    kind, operations = case.operations
    limit = max(case.memory_bytes / limits["memory"], operations / limits[kind])
    share = "" if case.hot else f"{limit / min(ours):.0%}"
    line = (
        f"{case!s:54} {min(ours) * 1e3:8.3f} {rival:19} {min(rivals[rival]) * 1e3:8.3f} "
        f"{ratio:5.2f} {usual:7.2f} {target:6.2f} {share:>5} {'' if ratio >= target else 'MISSED'}"
    )
    print(line, flush=True)
    return ratio / target, line


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", help="run just the cases whose names contain one of these")
    parser.add_argument("--random", type=int, default=24, help="random shapes, after the named ones")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=available_threads())
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    options = parser.parse_args()

    folder, limits = peers.install(*options.peers), measure_limits(options.threads)
    print(f"{ts.isa()}, {options.threads} threads. Measured limits, in GB/s and GOP/s:")
    print(", ".join(f"{name} {rate / 1e9:.0f}" for name, rate in limits.items()))
    print("Times are measured, in ms, and the best of interleaved runs; 'medians' is the ratio of medians.")
    print(f"{'':54} {'ours':>8} {'fastest correct peer':28} ratio medians target limit")
    entries = [*NAMED, *random_cases(options.random, options.seed)]
    entries = [entry for entry in entries if any(word in entry[0] for word in options.only or [""])]
    libraries = [Library(name, folder, options.threads) for name in ("tilescope", *options.peers)]
    try:
        results = [compare(libraries, limits, entry, options.rounds) for entry in entries]
    finally:
        for library in libraries:
            library.process.kill()
    if len(results) > 10:
        print(
            "\nWorst against their targets:",
            *(line for _, line in sorted(filter(None, results))[:5]),
            sep="\n",
        )


if __name__ == "__main__":
    main()
