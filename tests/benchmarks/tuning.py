"""The tuner against an exhaustive search and Optuna's TPE, on the C kernels. It takes about five minutes.

    python tests/benchmarks/tuning.py [--repeats 10] [NAME ...]

All three use one worker that already holds the data, and check each candidate before they time it. The
exhaustive search and TPE take the median of five samples; the exhaustive search then times its best twelve
again. TPE's trials are replayed from it, with the time that each took there plus Optuna's own.
"""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import optuna

import tilescope as ts
from tilescope.run.progress import quiet
from tilescope.tune.bench import ProcessBench
from tilescope.tune.search import Search
from tilescope.tune.store import Store
from tilescope.tune.tuner import Tuner

LLAMA, QWEN = {"heads": 32, "kv_heads": 8, "head_dim": 128}, {"heads": 28, "kv_heads": 4, "head_dim": 128}
MLA = {"heads": 16, "kv_heads": 1, "head_dim": 576, "latent_dim": 512, "scale": 0.07}
PROBLEMS = {
    "decode": LLAMA | {"batch": 4, "kv_len": 1024},
    "decode-long": QWEN | {"kv_len": 6000, "dtype": "int8"},
    "decode-ragged": QWEN | {"batch": 12, "kv_len": "lognormal(400, 0.8)", "dtype": "int4"},
    "mla": MLA | {"batch": 2, "kv_len": 1500},
    "prefill": {"heads": 4, "kv_heads": 1, "head_dim": 64, "kv_len": 380, "q_len": 380},
    "chunk": {"heads": 8, "kv_heads": 2, "head_dim": 128, "kv_len": 1000, "q_len": 32},
    "window": {"heads": 2, "kv_heads": 1, "head_dim": 64, "kv_len": 1000, "q_len": 1000, "window": 128},
    "w8a8": {"m": 96, "n": 1536, "k": 1024},
    "w4a16": {"m": 4, "n": 4096, "k": 4096, "dtype": "w4a16", "group": 128},
    "bf16": {"m": 60, "n": 1000, "k": 1024, "dtype": "bf16"},
    "f32": {"m": 200, "n": 400, "k": 640, "dtype": "f32"},
    "w8a16": {"m": 24, "n": 2048, "k": 2048, "dtype": "w8a16"},
}
SAMPLES, TPE_SEEDS, TPE_TRIALS, CLOSE = 5, 3, 100, 0.03


class Watched(ProcessBench):
    def __init__(self):
        super().__init__(None, 60)
        self.log = []

    def forget_checks(self, experiment):
        self._experiment = None
        self._set_up(experiment, quiet)

    def sample(self, experiment, schedule, parameters, progress):
        found = super().sample(experiment, schedule, parameters, progress)
        self.log.append((time.perf_counter(), schedule, found.time_us))
        return found


def interleaved(bench, experiment, schedules, rounds):
    """Each schedule's time against the first's, and the seconds that were spent on it."""
    times, seconds = np.zeros((len(schedules), rounds)), defaultdict(float)
    for repeat in range(rounds):
        order = np.random.default_rng(repeat).permutation(len(schedules))
        for place in order:
            start = time.perf_counter()
            times[place, repeat] = bench.sample(experiment, schedules[place], {}, quiet).time_us
            seconds[schedules[place]] += time.perf_counter() - start
    # Against the rest of its round, since the computer's speed drifts.
    paces = np.median(times / np.median(times, axis=0), axis=1)
    return dict(zip(schedules, paces / paces[0], strict=True)), seconds


def tune_afresh(bench, experiment):
    """The tuning, its seconds, and (seconds, schedule, time) for each sample."""
    with tempfile.TemporaryDirectory() as folder, Store(Path(folder) / "samples.sqlite") as store:
        bench.log, start = [], time.perf_counter()
        tuning = Tuner(experiment, Search(), store, benches=bench).run()
        return tuning, time.perf_counter() - start, [(at - start, *rest) for at, *rest in bench.log]


def tpe_log(space, times, seconds, seed):
    study, log, spent = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed)), [], 0.0
    seen = set()
    for _ in range(TPE_TRIALS):
        start, trial = time.perf_counter(), study.ask()
        row = [
            values[trial.suggest_int(name, 0, len(values) - 1)]
            if isinstance(values[0], int)
            else trial.suggest_categorical(name, values)
            for name, values in space.values.items()
        ]
        schedule = space.schedule(row)
        study.tell(trial, times[schedule])
        spent += time.perf_counter() - start + seconds[schedule] * (schedule not in seen)
        seen.add(schedule)
        log.append((spent, schedule, times[schedule]))
    return log


def first_within(log, losses, limit):
    """When the fastest so far was first truly that close; or else the end, which flatters the search."""
    best = (float("inf"), None)
    for at, schedule, time_us in log:
        best = min(best, (time_us, schedule), key=lambda pair: pair[0])
        if losses[best[1]] <= limit:
            return at
    return log[-1][0]


def race(name, repeats):
    experiment, bench = ts.make_experiment(**PROBLEMS[name]), Watched()
    try:
        bench.sample(experiment, ts.Schedule(), {}, quiet)
        runs = []
        for _ in range(1 + repeats):
            runs.append(tune_afresh(bench, experiment))
            if len(runs) == 1:
                bench.close()  # so that the repeats meet another process, with its data placed anew
            bench.forget_checks(experiment)
        first = runs[0][0].main
        everyone = [first.current, *map(first.ranking.schedule, range(first.ranking.legal))]
        times, seconds = interleaved(bench, experiment, everyone, SAMPLES)
        leaders, more = interleaved(bench, experiment, sorted(times, key=times.get)[:12], 15)
        # The choices are judged by fresh samples, since the best of many noisy ones is flattered.
        choices = [min(leaders, key=leaders.get), first.current, *(run[0].best for run in runs), *leaders]
        exact, _ = interleaved(bench, experiment, list(dict.fromkeys(choices)), 21)
    finally:
        bench.close()
    losses = {each: max(exact.get(each, times[each] * exact[first.current]) - 1, 0) for each in times}
    loss = statistics.median(losses[run[0].best] for run in runs)
    ours = statistics.median(run[1] for run in runs)
    tpe = [tpe_log(first.ranking.space, times, seconds, seed) for seed in range(TPE_SEEDS)]
    return {
        "schedules": len(everyone),
        "default loss %": 100 * losses[first.current],
        "loss %": 100 * loss,
        "worst loss %": 100 * max(losses[run[0].best] for run in runs),
        "seconds": ours,
        "of exhaustive": ours / (sum(seconds.values()) + sum(more.values())),
        "to 3%: ours s": statistics.median(first_within(run[2], losses, CLOSE) for run in runs),
        "TPE s": statistics.median(first_within(log, losses, CLOSE) for log in tpe),
        "TPE as close s": statistics.median(first_within(log, losses, loss) for log in tpe),
        "in ties": sum(run[0].best in first.ties for run in runs[1:]),
    }


def main(names, repeats):
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    rows = []
    for name in names or PROBLEMS:
        rows.append(race(name, repeats))
        if len(rows) == 1:
            print(" " * 14, *rows[0], sep="  ")
        print(
            name.ljust(14),
            *(f"{value:{len(key)}.3g}" for key, value in rows[-1].items()),
            sep="  ",
            flush=True,
        )
    total = {key: sum(row[key] for row in rows) for key in rows[0]}
    print(f"Within 3% of the best: {sum(row['loss %'] <= 100 * CLOSE for row in rows)} of {len(rows)}")
    print(f"Share of the exhaustive time: {total['of exhaustive'] / len(rows):.3f} (target 0.1)")
    print(f"Time to first be within 3%, over TPE's: {total['to 3%: ours s'] / total['TPE s']:.2f} (<= 0.5)")
    print(f"Whole search, over TPE's time to get as close: {total['seconds'] / total['TPE as close s']:.2f}")
    print(f"Winners in the first run's ties: {total['in ties']} of {repeats * len(rows)} (target 90%)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", help=", ".join(PROBLEMS))
    parser.add_argument("--repeats", type=int, default=10)
    main(**vars(parser.parse_args()))
