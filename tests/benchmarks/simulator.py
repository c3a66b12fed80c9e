"""Prints the simulator's targets beside what it reaches.

    TILESCOPE_REFERENCE_DATA=FOLDER python tests/benchmarks/simulator.py [--threads N]

Run it on an idle machine: the CPU's rows and the speeds are measured.
"""

import argparse
import os
import subprocess
import sys
import time
from itertools import product
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from sim import accuracy, oracle, published
from tilescope.sim import estimate, get_machine, simulate
from tilescope.sim.calibration import percentage_error
from tilescope.sim.cpu_timing import time_on_cpu
from tilescope.spec.problem import Attention, Matmul
from tilescope.spec.schedule import Schedule

# Real layers' shapes. The measurement of this CPU uses none of them, and none this large.
_GQA = {"heads": 32, "kv_heads": 8, "head_dim": 128}
_MLA = {"kv_heads": 1, "head_dim": 576, "latent_dim": 512, "dtype": "bf16", "page_size": 64}
CPU_PROBLEMS = [
    Attention(batch=8, kv_len=2048, **_GQA),
    Attention(batch=3, kv_len=(6000, 300, 1500), dtype="int8", **_GQA),
    Attention(batch=4, kv_len=2048, heads=16, **_MLA),
    Attention(batch=2, kv_len=1024, heads=128, **_MLA),
    Attention(q_len=384, kv_len=384, **_GQA),
    Attention(q_len=128, kv_len=2048, heads=12, kv_heads=12, head_dim=64, window=1024),
    Matmul(m=1, n=7168, k=8192, dtype="w8a8"),
    Matmul(m=96, n=3072, k=1536, dtype="w8a8"),
    Matmul(m=4, n=4096, k=4096, dtype="w4a16", group=32),
    Matmul(m=40, n=2560, k=2048, dtype="w4a16", group=128),
    Matmul(m=2, n=5120, k=4096, dtype="bf16"),
    Matmul(m=128, n=1536, k=1536, dtype="f16"),
]
CPU_TILES = {
    "attention": [
        Schedule(tile_q=rows, tile_kv=keys, split_kv=split)
        for rows, keys, split in product((8, 32, 256), (16, 64, 256), (0, 512))
    ],
    "matmul": [
        Schedule(tile_m=rows, tile_n=columns, tile_k=depth)
        for rows, columns, depth in product((12, 128), (32, 128, 512), (128, 512, 2048))
    ],
}


def public_tables(folder):
    errors, choices = accuracy.untiled_errors(folder), accuracy.tile_choices(folder)
    shapes, first, of_three = np.array(list(choices.values())).T
    yield (
        f"Mean error over the {len(errors)} untiled tables",
        "11% or less",
        f"{np.mean(list(errors.values())):.1f}%",
    )
    for name, error in errors.items():
        yield f"- {name}", "6% or less" * (name == "h100_matmul"), f"{error:.1f}%"
    reached = f"{np.average(first, weights=shapes):.1f}%; {np.average(of_three, weights=shapes):.1f}%"
    yield "Speed of the predicted-best tile; best of three", "97%; 99%", reached
    for name, (count, one, three) in choices.items():
        yield f"- {name}, {count} shapes", "", f"{one:.1f}%; {three:.1f}%"


def published_cases():
    gemms = [(published.gemm(size), time, shares) for size, time, shares in published.GEMMS]
    worst_time = max(abs(found.predicted_us / time - 1) for found, time, _ in gemms)
    worst_share = max(
        abs(100 * found.breakdown.pipe_busy[pipe] - share)
        for found, _, shares in gemms
        for pipe, share in zip(published.GEMM_PIPES, shares, strict=True)
    )
    yield (
        "Ascend GEMMs (fitted): worst time; worst busy share",
        "10%; 10 points",
        f"{worst_time:.1%}; {worst_share:.1f} points",
    )
    right = sum(
        (after < before) == (then < first) for before, after, first, then in published.predicted_pairs()
    )
    yield "Ascend before-and-after pairs (fitted), in order", "5 of 5", f"{right} of 5"
    times = published.predicted_ablation()
    order = "in order" if (np.diff(times) > 0).all() else "out of order"
    yield (
        "FlashAttention-3's ablation (fitted)",
        "3.54, 4.02, 4.11 ms",
        f"{', '.join(f'{time / 1e3:.2f}' for time in times)} ms, {order}",
    )


def this_cpu(threads):
    machine = get_machine("cpu", threads)
    # One thread can be timed by its own clock, which other programs do not disturb.
    clock = time.thread_time if machine.cores == 1 else time.perf_counter
    for op, tiles in CPU_TILES.items():
        shapes, predicted, measured = [], [], []
        for place, problem in enumerate(CPU_PROBLEMS):
            if problem.op == op:
                timings = time_on_cpu([problem] * len(tiles), tiles, machine.cores, 5, clock)
                shapes += [place] * len(tiles)
                predicted += timings.predict(machine).predicted_us.tolist()
                measured += timings.measured_us.tolist()
        shapes, predicted, measured = map(np.array, (shapes, predicted, measured))
        choice = accuracy.choice_quality(shapes, predicted, measured)
        error = percentage_error(predicted, measured)
        yield f"This CPU's {op}: predicted-best tile; mean error", "95%; 15%", f"{choice:.1f}%; {error:.1f}%"


def seconds(call, repeats=3):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def speeds(folder):
    problem = Matmul(m=2048, n=2048, k=2048, dtype="bf16")
    sizes = (32, 64, 128, 256)
    tiles = [
        Schedule(tile_m=m, tile_n=n, tile_k=k, stages=stages, warps=warps)
        for m, n, k, stages, warps in product(sizes, sizes, (32, 64), (2, 3, 4), (4, 8))
    ]
    ours = len(tiles) / seconds(lambda: estimate(problem, tiles, "a100"))
    usual = simulate(problem, Schedule(tile_m=128, tile_n=128, tile_k=64, stages=3), "a100")
    theirs = 1 / seconds(lambda: oracle.simulated_us(usual))
    yield (
        "Estimates a second, against SimPy",
        "100x",
        f"{ours:,.0f} against {theirs:.1f}: {ours / theirs:,.0f}x",
    )
    prefill = Attention(q_len=1 << 17, kv_len=1 << 17, **_GQA)
    yield (
        "A 128K-token prefill, simulated",
        "interactive",
        f"{seconds(lambda: simulate(prefill, None, 'h100')) * 1e3:.1f} ms",
    )
    table = folder / "measured" / "a100_tiles_bf16.csv"
    command = [Path(sys.executable).with_name("tilescope"), "predict", table, "--machine", "a100"]
    took = seconds(lambda: subprocess.run(command, check=True, capture_output=True))
    yield "`tilescope predict` on 4,312 rows", "seconds", f"{took:.1f} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int)
    threads = parser.parse_args().threads
    if not (folder := os.environ.get("TILESCOPE_REFERENCE_DATA")):
        sys.exit("set TILESCOPE_REFERENCE_DATA to the folder of public timings")
    print(f"On {get_machine('cpu', threads).description}\n\n| | Target | Reached |\n|---|---|---|")
    for rows in (public_tables(Path(folder)), published_cases(), this_cpu(threads), speeds(Path(folder))):
        for row in rows:
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
