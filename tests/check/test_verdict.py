"""The verdict must pass right kernels on hard data, and fail subtly wrong ones."""

import dataclasses

import numpy as np
import pytest

from experiments import kernel_verdict, make
from tilescope.check.diff import error_map, judge, tile_map_row
from tilescope.check.walk import Walk
from tilescope.run.execution import execute
from tilescope.run.prepared import prepare
from tilescope.run.request import make_experiment

DATA = ["gaussian", "outliers", "large"]
CACHES = ["f32", "f16", "bf16", "fp8", "int8", "int4"]
MATMULS = ["f32", "f16", "bf16", "w8a8", "w8a16", "w4a16", "w4a8"]
SHAPE = {"kv_len": "2000, 333", "q_len": 2, "heads": 16, "head_dim": 128, "window": 1500}


class DropsOneKey(Walk):
    def visible(self, rows, positions):
        return super().visible(rows, positions) & (positions != rows.position[:, None] - 7)


class ScaleOffByATenthOfAPercent(Walk):
    def scale(self, rows, scores):
        return super().scale(rows, scores) * 1.001


class SumMissesItsRescale(Walk):
    def update(self, state, scores, values):
        weights, old, new, after = super().update(state, scores, values)
        return weights, old, new, after._replace(total=after.total + 0.001 * (1 - old) * state.total)


class MergesInBaseTwo(Walk):
    def merge(self, first, second):
        out, lse = super().merge(*((out, lse / np.log(2)) for out, lse in (first, second)))
        return out, lse * np.log(2)


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("dtype", CACHES)
def test_right_attention_passes_and_wrong_attention_fails(dtype, data):
    experiment = make(dtype=dtype, data=data, tile_kv=256, split_kv=700, **SHAPE)
    verdict = kernel_verdict(experiment)
    assert verdict.ok and verdict.kernel_excess < 0.6, verdict
    prepared = prepare(experiment)
    call = prepared.case.call
    # With large scores nearly every key has no weight, so dropping one changes nothing, and the
    # scale may show only in the LSE.
    faults = [ScaleOffByATenthOfAPercent, SumMissesItsRescale, MergesInBaseTwo] + [DropsOneKey] * (
        data != "large"
    )
    for fault in faults:
        output, lse = fault(call, call.plan(experiment.schedule)).run()
        assert not judge(output, prepared.expected(), lse if data == "large" else None).ok, fault


@pytest.mark.parametrize("data", DATA)
def test_the_longest_chain_of_sums_passes(data):
    assert kernel_verdict(make(kv_len=30000, heads=4, kv_heads=1, data=data, tile_kv=1, split_kv=0)).ok


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("dtype", MATMULS)
def test_right_matmul_passes_and_one_that_drops_an_input_fails(dtype, data):
    experiment = make(m=5, n=64, k=4099, dtype=dtype, data=data)
    verdict = kernel_verdict(experiment)
    assert verdict.ok and verdict.kernel_excess < 0.6, verdict
    prepared = prepare(experiment)
    call = prepared.case.call
    last_term = call.stored_x(np.arange(5))[..., -1:] * call.stored_w()[..., -1]
    assert not judge(call.run()[0] - last_term, prepared.expected()).ok


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_nothing_that_is_not_finite_passes(poison):
    prepared = prepare(make())
    (output, lse), expected = prepared.case.call.run(), prepared.expected()
    assert not judge(output, expected, lse + poison).ok
    output[0, 7, 0] = poison
    assert "1 of 512 outputs" in judge(output, expected, lse).summary
    arrays = {name: getattr(expected, name)[:1] for name in ("rows", "exact", "stored", "tolerance")}
    assert not judge(output, dataclasses.replace(expected, **arrays)).ok


def test_an_outlier_channel_in_int4_is_reported_as_format_loss(tmp_path):
    path = tmp_path / "outlier.npz"
    np.savez(path, q=[[0.0, 1, 0, 0]], k=[[70.0, 3, 0, 0], [70, -3, 0, 0]], v=[[1.0], [0]], scale=1.0)
    experiment = make_experiment(tensors=path, dtype="int4")
    verdict = execute(experiment).verdict
    assert verdict.ok and verdict.kernel_error < 1e-5
    assert verdict.output_size == pytest.approx(0.9975, abs=1e-4)
    # The second score is -3 exactly, and the first becomes 70 / 15.
    assert verdict.storage_error == pytest.approx(1 / (1 + np.exp(-3 - 70 / 15)) - 0.99753, abs=1e-4)
    assert execute(experiment.change(scaling="key-channel")).verdict.storage_error < 1e-6


def test_outliers_that_flatten_int4_keys_lose_half_the_output_and_still_pass(tmp_path):
    path = tmp_path / "outlier.npz"
    np.savez(path, q=[[0.0, 1, 0, 0]], k=[[70.0, 3, 0, -80], [70, -3, 0, -80]], v=[[1.0], [0]], scale=1.0)
    verdict = execute(make_experiment(tensors=path, dtype="int4")).verdict
    assert verdict.ok and verdict.kernel_error < 1e-5
    assert verdict.storage_error == pytest.approx(0.9975 - 0.5, abs=1e-4)


@pytest.mark.parametrize("dtype", CACHES)
def test_a_broken_encoder_cannot_hide_as_format_loss(dtype):
    case = prepare(make(dtype=dtype, seed=11)).case
    cache, slots = case.call.cache, case.call.slots(0)
    k, v = case.originals(0)
    lost = np.abs(cache.read(slots)[0] - k).max()
    cache.write(slots, k + np.float32(max(2 * lost, 1e-6)), v)
    output, lse = case.call.run()
    verdict = judge(output, case.expect(), lse)
    cache.write(slots, k, v)
    assert not verdict.ok and verdict.kernel_excess <= 1 and "storing changed" in verdict.summary


def test_a_tolerance_too_wide_to_mean_much_says_so(tmp_path):
    k = np.full((2, 4), 1e4)
    np.savez(tmp_path / "tied.npz", q=k[:1], k=k, v=np.eye(2))
    assert "almost anything" in kernel_verdict(make_experiment(tensors=tmp_path / "tied.npz")).summary
    assert "almost anything" not in kernel_verdict(make(data="large")).summary


def test_an_error_shows_in_its_own_tile_of_the_map():
    experiment = make(q_len="3, 5", kv_len=40, tile_q=8)
    prepared = prepare(experiment)
    plan, (output, _) = prepared.case.call.plan(experiment.schedule), prepared.case.call.run()
    output[3 + 2, 5, 9] += 1  # sequence 1, token 2, and the second head of KV head 1: row 9 of that head
    drawn = error_map(output, prepared.expected(), plan)
    assert drawn.row_borders.tolist() == [0, 8, 12, 20, 24, 32, 40, 44, 52, 60]
    assert np.argwhere(drawn.excess > 1).tolist() == [[44 + 9, 9]]
    assert tile_map_row(plan, 3, 1) == 52
    assert judge(output, prepared.expected()).worst == (5, 5, 9)


def test_a_large_map_keeps_its_worst_element():
    experiment = make(m=300, n=200, k=8, batch=2, tile_m=128, tile_n=64)
    prepared = prepare(experiment)
    output, _ = prepared.case.call.run()
    output[1, 100, 151] = np.nan
    drawn = error_map(output, prepared.expected(), prepared.case.call.plan(experiment.schedule))
    assert drawn.cell == (3, 2) and np.argwhere(drawn.kernel > 1e-3).tolist() == [[400 // 3, 151 // 2]]
    assert drawn.row_borders.tolist() == [0, 128, 256, 300, 428, 556]
    assert drawn.column_borders.tolist() == [0, 64, 128, 192]
