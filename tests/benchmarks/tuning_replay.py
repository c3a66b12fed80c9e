"""Replays published GPU tile sweeps as a user's kernel: how near the best do three measurements come?

TILESCOPE_REFERENCE_DATA=FOLDER python tests/benchmarks/tuning_replay.py
"""

import os
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import tilescope as ts
from tilescope.sim.timings import read_timings

KNOBS = ("tile_m", "tile_n", "tile_k", "stages", "warps")


def share_of_best(problem, sweep, machine, store):
    """The speed of the tuner's choice, as a share of the best in the sweep."""
    times, asked = {tuple(getattr(each, name) for name in KNOBS): us for each, us in sweep.items()}, set()

    def replay(problem, schedule):
        asked.add(tile := tuple(getattr(schedule, name) for name in KNOBS))
        return times[tile]

    experiment = ts.Experiment(problem=problem, machine=machine)
    tuning = ts.tune_experiment(experiment, function=replay, candidates=list(sweep), budget=3, store=store)
    assert len(asked) <= 3
    return min(sweep.values()) / tuning.best_us


def main(store):
    for table in sorted(Path(os.environ["TILESCOPE_REFERENCE_DATA"]).glob("measured/*_tiles_*.csv")):
        timings, sweeps = read_timings(table), defaultdict(dict)
        for problem, schedule, us in zip(
            timings.problems, timings.schedules, timings.measured_us, strict=True
        ):
            sweeps[problem][schedule] = us
        shares = [share_of_best(problem, sweep, table.stem[:4], store) for problem, sweep in sweeps.items()]
        print(
            f"{table.stem}: {statistics.mean(shares):.2%} of the best speed, over {len(shares)} shapes; "
            f"{sum(share >= 0.99 for share in shares)} reach 99%, and the worst {min(shares):.1%}"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder) / "samples.sqlite")
