"""Times `tilescope replay` as a user runs it, and holds its figures against a real server's.

TILESCOPE_REFERENCE_DATA=FOLDER uv run python tests/benchmarks/serving_replay.py [--times 10] [--week]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

sys.path.append(str(Path(__file__).parents[1]))

from servers import TILESCOPE
from tilescope.serving.trace_files import read_trace
from vllm_run import vllm_run

SPEED_TARGET, GROWTH_TARGET, REUSABLE = 500, 1.2, 39_852_661
ERROR_TARGETS = {"tpot_ms_mean": 0.10, "ttft_ms_mean": 0.15}


def replay(trace, *flags):
    """Its JSON, the seconds that the whole command took, and its peak memory in MiB."""
    start = time.perf_counter()
    with subprocess.Popen([*TILESCOPE, "replay", trace, "--json", *flags], stdout=subprocess.PIPE) as command:
        found, usage = json.load(command.stdout), os.wait4(command.pid, 0)[2]
    return (
        found,
        time.perf_counter() - start,
        usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10),
    )


def write_repeated(source, times, path):
    trace = read_trace(source)
    with path.open("w") as file:
        print("arrival_s,input_tokens,output_tokens", file=file)
        for turn in range(times):
            rows = zip(
                trace.arrivals + turn * trace.arrivals.max(), trace.prompts, trace.outputs, strict=True
            )
            file.writelines(f"{arrival:.6f},{prompt},{output}\n" for arrival, prompt, output in rows)


def write_week(source, path, hourly=162_500):
    """As many requests as Azure's week of 2024 has, in its spelling, with lengths drawn from the source."""
    hour, random = pl.read_csv(source), np.random.default_rng(0)
    with path.open("wb") as file:
        for number in range(168):
            offsets = np.sort(random.integers(3_600_000_000, size=hourly)).astype("timedelta64[us]")
            times = np.datetime64("2024-05-12T00") + np.timedelta64(number, "h") + offsets
            rows = hour.sample(hourly, with_replacement=True, seed=number).with_columns(TIMESTAMP=times)
            rows.write_csv(file, include_header=not number, datetime_format="%Y-%m-%d %H:%M:%S%.6f+00:00")


def report(title, trace, *flags):
    found, seconds, memory = replay(trace, *flags)
    print(f"{title}: {seconds:.1f} s, {memory:,.0f} MiB", flush=True)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--times", type=int, default=10, help="hours in the long trace; 168 is a week")
    parser.add_argument("--machine", default="h100")
    parser.add_argument(
        "--week", action="store_true", help="also sweep 27 million requests, in a 1.1 GB file"
    )
    options, data, met = parser.parse_args(), Path(os.environ["TILESCOPE_REFERENCE_DATA"]), []

    workload, settings, real = vllm_run(data)
    found = replay(
        workload,
        "--machine=rtx4090",
        *(f"--{name.replace('_', '-')}={value}" for name, value in settings.items()),
    )[0]
    for name, target in ERROR_TARGETS.items():
        error = found[name] / real[name] - 1
        print(f"RTX 4090 {name}: simulated {found[name]:,.1f}, vLLM {real[name]:,.1f} ({error:+.1%})")
        met.append(abs(error) <= target)

    hour = data / "traces" / "azure_2023_conv.csv"
    _, once, memory = replay(hour, "--machine", options.machine)
    speed = read_trace(hour).arrivals.max() / once
    print(f"Azure hour on {options.machine}: {once:.2f} s, {speed:,.0f} times real time, {memory:.0f} MiB")
    with tempfile.TemporaryDirectory() as folder:
        write_repeated(hour, options.times, longer := Path(folder) / "longer.csv")
        _, seconds, memory = replay(longer, "--machine", options.machine)
    print(
        f"{options.times} times the trace: {seconds:.1f} s, {seconds / once:.1f} times as long, "
        f"{memory:.0f} MiB"
    )
    met += [speed >= SPEED_TARGET, seconds / once <= GROWTH_TARGET * options.times]

    machine = f"--machine={options.machine}"
    found = report("mooncake_synthetic", data / "traces" / "mooncake_synthetic.jsonl", machine)
    report("A sweep of the Azure hour", hour, machine, "--sweep")
    if options.week:
        with tempfile.TemporaryDirectory() as folder:
            write_week(hour, week := Path(folder) / "week.csv")
            report("A sweep of a week of 27 million requests", week, machine, "--sweep")
    return 0 if all(met) and found["reusable_prompt_tokens"] == REUSABLE else 1


if __name__ == "__main__":
    sys.exit(main())
