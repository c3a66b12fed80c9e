from dataclasses import replace

import pytest

import tilescope as ts
from tilescope.serving.cache_error import attention_error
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
