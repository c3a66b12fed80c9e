from dataclasses import replace

import pytest

import tilescope as ts
from tilescope.run.progress import quiet
from tilescope.serving.cache_error import attention_error
from tilescope.serving.pricing import cache_as_priced, pricer_for
from tilescope.serving.sweep_point import must_miss, point_of, try_replay
from tilescope.sim import get_machine
from tilescope.spec.models import load_model

LLAMA = ts.make_scenario("llama-3.1-8b", "h100")
CHAT = ts.make_trace("chat", LLAMA, ts.Workload(requests=150, rate=40, output_tokens=32, prefix_tokens=0))
TARGET = ts.Target(ttft_ms=150, tpot_ms=20, sweep_requests=150)


def meets(scenario, **settings):
    found = ts.summarise(ts.replay(CHAT, scenario.change(**settings)))
    return found["ttft_ms_p90"] <= TARGET.ttft_ms and found["tpot_ms_p90"] <= TARGET.tpot_ms


def test_the_load_found_is_the_highest_that_meets_the_target():
    swept = ts.sweep_serving(CHAT, LLAMA, TARGET, [16], ["bf16"], [1, 64])
    wide, narrow = swept.points
    assert (wide.max_seqs, wide.meets, narrow.meets) == (64, True, True)
    assert wide.cost_per_million_tokens < narrow.cost_per_million_tokens / 3
    assert wide.replicas == 1 < narrow.replicas
    assert meets(LLAMA, max_seqs=64, load=wide.load) and not meets(LLAMA, max_seqs=64, load=1.1 * wide.load)


def test_the_recommended_replicas_carry_the_trace():
    busy = LLAMA.change(load=8, tensor_parallel=2)
    best = ts.sweep_serving(CHAT, busy, TARGET, [16], ["bf16"], [64]).best
    assert best.meets and best.devices == 2 * best.replicas > 2
    assert meets(busy, max_seqs=64, replicas=best.replicas)
    assert not meets(busy, max_seqs=64, replicas=best.replicas // 2)


def test_a_short_trace_does_not_hide_a_growing_queue():
    short = ts.make_trace("chat", LLAMA, ts.Workload(requests=60, rate=50, prefix_tokens=0))
    swept = ts.sweep_serving(short, LLAMA, ts.Target(tpot_ms=20, sweep_requests=60), [16], ["bf16"], [256])
    assert (swept.points[0].replicas, swept.best.replicas, swept.best.meets) == (1, 2, True)


def test_requests_that_arrive_together_are_shared_among_replicas():
    """Logs often round their times, and no slower playing parts such requests."""
    bunched = replace(CHAT, arrivals=CHAT.arrivals // 1 * 60)
    best = ts.sweep_serving(bunched, LLAMA, TARGET, [16], ["bf16"], [64]).best
    first_tokens = [
        ts.summarise(ts.replay(bunched, LLAMA.change(replicas=replicas)))["ttft_ms_p90"]
        for replicas in (best.replicas, best.replicas // 2)
    ]
    assert first_tokens[0] <= TARGET.ttft_ms < first_tokens[1]


@pytest.mark.parametrize(
    ("pages", "max_error", "chosen"), [(None, 20, "bf16"), (120, 5, "int8"), (120, 20, "int4")]
)
def test_accuracy_is_given_up_only_to_save_a_device_and_within_the_limit(pages, max_error, chosen):
    target, formats = TARGET.replace(max_error=max_error), ["int4", "fp8", "int8", "bf16"]
    swept = ts.sweep_serving(CHAT, LLAMA.change(pages=pages), target, [16], formats, [64])
    assert swept.best.cache_dtype == chosen
    assert [point.cache_dtype for point in swept.best_of_each_format()] == formats[::-1]
    if pages:  # a pool that is sized by hand keeps its bytes
        assert swept.best.cache_bytes == pytest.approx(pages * 16 * 131072, rel=0.01)


@pytest.mark.parametrize("model", ["llama-3.1-8b", "deepseek-v3"])
def test_a_format_s_error_follows_its_step(model):
    errors = {dtype: attention_error(load_model(model).kind(), dtype) for dtype in ("f32", "int8", "int4")}
    assert errors["f32"] == 0
    assert errors["int4"] / errors["int8"] == pytest.approx(255 / 15, rel=0.2)
    # A Gaussian row spans about 5.5 deviations, rounding errs by a step over root 12, and K and V both do.
    assert errors["int4"] == pytest.approx(5.5 / 15 / 12**0.5 * 2**0.5, rel=0.15)


@pytest.mark.parametrize("percentile", [50, 90, 100])
@pytest.mark.parametrize("name", ["ttft_ms", "tpot_ms"])
def test_a_replay_is_given_up_only_when_it_would_miss(name, percentile):
    busy, loose = LLAMA.change(load=4, max_seqs=8), ts.Target(ttft_ms=1e9, tpot_ms=1e9, percentile=percentile)
    whole, _ = try_replay(CHAT, busy, None, quiet)
    reached = getattr(point_of(whole, loose), name)
    assert try_replay(CHAT, busy, loose.replace(**{name: reached}), quiet)[1]
    assert not must_miss(whole.outcomes, loose.replace(**{name: reached}))
    ended, is_whole = try_replay(CHAT, busy, loose.replace(**{name: reached / 10}), quiet)
    assert not is_whole and ended.replicas[0].steps < whole.replicas[0].steps


def test_a_batch_limit_above_one_that_is_never_reached_is_not_tried():
    long = ts.make_trace("chat", LLAMA, ts.Workload(requests=40, rate=2, prompt_tokens=2000, output_tokens=4))
    swept = ts.sweep_serving(long, LLAMA, TARGET.replace(sweep_requests=40), [64], ["bf16"], [256, 1, 16])
    assert sorted(point.max_seqs for point in swept.points) == [1, 16]


def test_a_later_format_finds_its_own_batch_limit():
    """The pool holds few 16-bit sequences, so only the smaller format gains from the higher limit."""
    small, target = LLAMA.change(pages=150), TARGET.replace(max_error=20)
    together = ts.sweep_serving(CHAT, small, target, [16], ["bf16", "int4"], [8, 64]).best_of_each_format()
    alone = ts.sweep_serving(CHAT, small, target, [16], ["int4"], [8, 64]).points[0]
    assert [point.max_seqs for point in together] == [8, 64]
    assert together[1].load == pytest.approx(alone.load, rel=0.05)


@pytest.mark.parametrize("machine", ["h100", "ascend910b", "ascend310p"])
def test_formats_share_their_replays_only_if_they_are_priced_alike(machine):
    def priced(dtype):
        served = LLAMA.change(cache_dtype=dtype).served(LLAMA.model)
        step = pricer_for(served, get_machine(machine)).mixed([700] * 8, [(256, 900, 1)])
        return cache_as_priced(served, get_machine(machine)), step

    (int8, fp8), others = map(priced, ["int8", "fp8"]), map(priced, ["bf16", "int4"])
    assert int8 == fp8
    assert all(told != int8[0] for told, _ in others)


def test_another_format_wins_if_the_first_needs_more_replicas_on_the_longer_trace():
    short = ts.make_trace("chat", LLAMA, ts.Workload(requests=60, rate=50, prefix_tokens=0))
    target = ts.Target(tpot_ms=20, sweep_requests=60)
    swept = ts.sweep_serving(short, LLAMA.change(load=0.8), target, [16], ["bf16", "int8"], [256])
    assert [(point.cache_dtype, point.replicas) for point in swept.points] == [("int8", 1), ("bf16", 1)]
    assert (swept.best.cache_dtype, swept.best.replicas, swept.best.meets) == ("int8", 1, True)
