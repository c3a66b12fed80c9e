"""Wrong kernels are rejected, noise is not crowned, and few measurements find the best."""

import math
from collections import Counter

import numpy as np
import pytest

import tilescope as ts
from tilescope.kernels import native
from tilescope.sim import estimate
from tilescope.sim.timings import read_timings
from tilescope.tune import wording
from tilescope.tune.ties import is_slower
from tilescope.tune.trial import BuiltInTrial

SMALL = {"m": 4, "n": 6, "k": 40, "dtype": "f32", "machine": "h100"}
LARGE = {"m": 300, "n": 2000, "k": 2000, "dtype": "bf16", "machine": "h100"}
A, B, C = (ts.Schedule(tile_m=size, tile_n=32) for size in (16, 32, 64))


def tune(fields, function, **options):
    return ts.tune_experiment(ts.make_experiment(**fields), function=function, **options)


def reasons(tuning):
    return {schedule.tile_m: record.reason for schedule, record in tuning.main.records.items()}


def test_a_candidate_that_writes_half_of_the_output_is_rejected():
    def kernel(problem, schedule, tensors):
        rows = 2 if schedule.tile_m == 32 else 4
        tensors["out"][:rows] = (tensors["x"] @ tensors["w"].T)[:rows]
        tensors["x"][:] = 0  # and spoiling the inputs harms no other
        return rows

    tuning = tune(SMALL, kernel, candidates=[A, B, C])
    assert reasons(tuning) == {16: "", 32: "Wrong: 12 of 24 outputs are NaN or infinite", 64: ""}
    assert {each.tile_m for each in tuning.ties} == {16, 64}
    assert tuning.summary()["rejected"][0]["schedule"]["tile_m"] == 32


@pytest.mark.parametrize("fields", [{"m": 40, "n": 70, "k": 50}, {"kv_len": (5, 70)}])
def test_our_kernels_are_checked_into_a_poisoned_buffer(fields, monkeypatch):
    trial = BuiltInTrial(ts.make_experiment(**fields))
    kept, empty = {}, np.empty

    def reused(shape, dtype=float):  # as an allocator may
        return kept.setdefault((shape, dtype), empty(shape, dtype))

    monkeypatch.setattr(native, "np", type("np", (), vars(np) | {"empty": staticmethod(reused)}))
    assert trial.sample(ts.Schedule(), {}).time_us > 0
    monkeypatch.setattr(native, "run_waves", lambda *arguments: None)
    assert "NaN" in trial.sample(ts.Schedule(stages=2), {}).reason


def test_an_accumulating_kernel_starts_from_the_same_values_each_time():
    starts = []

    def kernel(problem, schedule, tensors):
        starts.append(tensors["out"].copy())
        product = tensors["x"] @ tensors["w"].T
        tensors["out"] += product * (2 if schedule.tile_m == 32 else 1)
        return 5.0

    tuning = tune(SMALL | {"accumulate": True}, kernel, candidates=[A, B])
    assert len(starts) > 5 and all(np.array_equal(start, starts[0]) for start in starts)
    assert tuning.best.tile_m == 16 and reasons(tuning)[32].startswith("Wrong")


def test_a_kernel_that_goes_wrong_only_later_does_not_win():
    calls = Counter()

    def kernel(problem, schedule, tensors):
        calls[schedule.tile_m] += 1
        spoiled = schedule.tile_m == 16 and calls[16] > 5
        return schedule.tile_m, tensors["x"] @ tensors["w"].T + spoiled

    assert tune(SMALL, kernel, candidates=[A, B, C]).best.tile_m == 32


def test_when_the_finalists_fail_the_next_in_line_beats_the_current_config():
    sizes, calls = [16, 32, 48, 64, 96], Counter()

    def kernel(problem, schedule):
        calls[schedule.tile_m] += 1
        if schedule.tile_m < 64 and calls[schedule.tile_m] == 5:
            raise RuntimeError("a race")
        return 100 + schedule.tile_m / 4

    def run(sizes):
        listed = [ts.Schedule(tile_m=size, tile_n=32) for size in sizes]
        return tune(LARGE | {"tile_m": 256, "tile_n": 32}, kernel, candidates=listed, kernel_version="1")

    first = run(sizes)
    assert first.best.tile_m == 64 and (first.best_us, first.default_us) == (116, 164)
    again = run(sizes)
    assert (again.ties, again.new_samples) == (first.ties, 0)
    assert run([*sizes, 80]).best.tile_m == 64  # though the others would now get through a final


def test_a_budget_of_one_always_buys_a_rival():
    options = {"profile": "triton-matmul", "budget": 1, "knobs": {"stages": 4, "warps": 4}}
    first = tune(LARGE, lambda problem, schedule: 9, **options).main.ranking.schedule(0)
    tuning = tune(LARGE | first.model_dump(exclude_none=True), lambda problem, schedule: 9, **options)
    assert tuning.main.current == tuning.main.ranking.schedule(0) and tuning.measured == 2


def test_a_current_config_that_fails_is_said_to():
    tuning = tune(LARGE | {"tile_m": 16}, lambda problem, schedule: 9 / (schedule.tile_m != 16), budget=1)
    assert tuning.best_us == 9 and wording.headline(tuning).endswith("The current config was rejected.")
    assert "bound by" in wording.why(tuning)


@pytest.mark.parametrize("dtype", ["f16", "bf16", "w8a16"])
def test_rounding_to_16_bits_passes_and_a_dropped_input_does_not(dtype):
    def kernel(problem, schedule, tensors):
        x, w = tensors["x"], tensors["w"].astype(np.float32)
        if "w_scale" in tensors:
            w = (w * tensors["w_scale"]).astype(x.dtype).astype(np.float32)
        inputs = slice(1 if schedule.tile_m == 32 else 0, None)
        return 5.0, (x.astype(np.float32)[:, inputs] @ w[:, inputs].T).astype(x.dtype)

    found = reasons(tune(SMALL | {"dtype": dtype, "n": 300, "k": 2000}, kernel, candidates=[A, B]))
    assert not found[16] and found[32].startswith("Wrong")


@pytest.mark.parametrize("given", [math.nan, math.inf, 0, -1, None, "fast", True])
def test_only_a_positive_time_is_a_time(given):
    tuning = tune(SMALL, lambda problem, schedule: given if schedule.tile_m == 16 else 9, candidates=[A, B])
    assert tuning.best.tile_m == 32 and "positive time" in reasons(tuning)[16]


def noisy(truth, seed, spread=0.05):
    """With jitter, a slow drift, and now and then another program."""
    rng, calls = np.random.default_rng(seed), Counter()

    def kernel(problem, schedule):
        calls[schedule] += 1
        disturbance = 1.2 + 0.2 * math.sin(calls.total() / 40) + 2 * (rng.random() < 0.03)
        return truth(problem, schedule) * disturbance * rng.lognormal(0, spread)

    return kernel, calls


def test_the_same_config_twice_is_a_tie():
    assert len(tune(SMALL, noisy(lambda *_: 10, 0)[0], candidates=[A, A]).ties) == 2
    alike = [A, A.replace(stages=2), B]  # this kernel ignores stages
    tied = 0
    for seed in range(40):
        kernel, _ = noisy(lambda problem, schedule: 10 if schedule.tile_m == 16 else 13, seed, spread=0.1)
        tied += [each.tile_m for each in tune(SMALL, kernel, candidates=alike).ties] == [16, 16]
    assert tied >= 38  # a test at 1% is sometimes wrong


def test_the_rank_tests_keep_their_error_rate_and_see_a_real_gap():
    rng = np.random.default_rng(0)
    for paired in (False, True):
        draws = rng.lognormal(0, 0.1, (1000, 2, 11))
        assert sum(is_slower(first, second, paired, margin=0) for first, second in draws) <= 20
        assert sum(is_slower(1.3 * first, second, paired) for first, second in draws) >= 950


def test_the_search_corrects_the_simulator_and_its_winner_is_stable():
    known = {}

    def truth(problem, schedule):  # a kernel that likes 8 warps and short steps more than the model says
        if schedule not in known:
            simulated = estimate(problem, schedule, "h100").predicted_us[0]
            known[schedule] = simulated * (0.85 if schedule.warps == 8 else 1) * schedule.tile_k**0.1
        return known[schedule]

    runs = [noisy(truth, seed, spread=0.02) for seed in range(8)]
    tunings = [tune(LARGE, kernel, profile="triton-matmul") for kernel, _ in runs]
    first = tunings[0].main
    leaders = map(first.ranking.schedule, range(400))
    best = min(truth(first.problem, each) for each in leaders)
    assert truth(first.problem, first.ranking.schedule(0)) > 1.05 * best
    assert np.median([truth(first.problem, each.best) for each in tunings]) <= 1.03 * best
    assert sum(each.best in first.ties for each in tunings) >= 6
    calls = runs[0][1]
    assert calls.total() < first.ranking.legal / 4
    assert min(calls.values()) == 1 and calls[first.best] >= 6  # losers dropped out early


def test_repeats_are_interleaved_and_the_reported_time_is_the_finals():
    order = []

    def kernel(problem, schedule):
        order.append(schedule.tile_m)
        return schedule.tile_m / 16 + 10 + 100 * (len(order) > 6)

    tuning = tune(SMALL, kernel, candidates=[A, B, C])
    rounds = [tuple(order[at : at + 3]) for at in range(len(order) - 15, len(order), 3)]
    assert all(sorted(each) == [16, 32, 64] for each in rounds) and len(set(rounds)) > 1
    assert tuning.best_us == 111 and "also ran in 11 us" in wording.disturbance(tuning)


def test_one_disturbed_sample_does_not_lose_the_best():
    sizes, calls = (16, 32, 48, 64, 96, 128, 192, 256), Counter()
    for best in sizes:
        calls.clear()

        def kernel(problem, schedule, best=best):
            calls[schedule.tile_m] += 1
            return 10.0 if schedule.tile_m != best else 9.0 if calls[best] > 1 else 25.0

        listed = [ts.Schedule(tile_m=size, tile_n=32) for size in sizes]
        assert tune(LARGE, kernel, candidates=listed, fresh=True).best.tile_m == best


def test_noisy_timings_get_more_rounds_and_equals_are_all_ties():
    listed, counts = [ts.Schedule(tile_m=16 * size, tile_n=32) for size in range(1, 9)], []
    for spread in 0.002, 0.08:
        rng, calls = np.random.default_rng(0), Counter()

        def kernel(problem, schedule, rng=rng, calls=calls, spread=spread):
            calls[schedule.tile_m] += 1
            return (10 if schedule.tile_m <= 96 else 15) * rng.lognormal(0, spread)

        tuning = tune(LARGE, kernel, candidates=listed, fresh=True)
        assert {each.tile_m for each in tuning.ties} == set(range(16, 97, 16))
        counts.append(calls.total())
    assert counts[0] < counts[1]


def test_the_current_config_stays_unless_it_is_beaten():
    fields = LARGE | {"tile_m": 16}
    level = tune(fields, lambda problem, schedule: 10.0, profile="triton-matmul")
    assert level.best == level.main.current and level.best_us == level.default_us
    beaten = tune(fields, lambda problem, schedule: 9.0 + (schedule.tile_m == 16), profile="triton-matmul")
    assert (beaten.best_us, beaten.default_us) == (9, 10)


def test_three_measurements_of_a_published_sweep(reference_data):
    timings, sweeps, shares = read_timings(reference_data / "measured" / "h100_tiles_bf16.csv"), {}, []
    for problem, schedule, time in zip(timings.problems, timings.schedules, timings.measured_us, strict=True):
        sweeps.setdefault(problem, {})[schedule.replace(kernel="custom")] = time
    for problem, sweep in sweeps.items():
        tuning = ts.tune_experiment(
            ts.Experiment(problem=problem, machine="h100"),
            function=lambda problem, schedule: sweeps[problem][schedule], candidates=list(sweep), budget=3,
        )  # fmt: skip
        assert len(tuning.main.records) == 3
        shares.append(min(sweep.values()) / tuning.best_us)
    assert np.mean(shares) >= 0.99
