import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilescope as ts
from attention_cases import assert_close
from tilescope.check import reference

sizes = st.one_of(st.integers(1, 20), st.sampled_from([31, 32, 33, 47, 48, 49, 64, 65, 131]))
tiles = st.one_of(st.none(), sizes)
schedules = st.builds(
    ts.Schedule, tile_m=tiles, tile_n=tiles, tile_k=tiles, split_k=tiles,
    order=st.sampled_from(["rows", "columns"]), swizzle=st.integers(1, 3),
)  # fmt: skip
batches = st.sampled_from([(), (3,)])


@settings(max_examples=80)
@given(sizes, sizes, sizes, batches, st.sampled_from([4, 8]), tiles, schedules)
def test_integers_are_exact(m, n, k, batch, bits, group, schedule):
    rng, top = np.random.default_rng(0), 2 ** (bits - 1)
    x, codes = (
        rng.integers(-128, 128, (*batch, m, k), np.int8),
        rng.integers(-top, top, (*batch, n, k), np.int8),
    )
    w = ts.quantize(codes, bits, group)
    assert (w.codes() == codes).all()
    y = ts.matmul(x, w, schedule=schedule)
    assert y.dtype == np.int32
    assert (y == reference.matmul(x, codes)).all()


@settings(max_examples=100)
@given(sizes, sizes, sizes, batches, st.sampled_from([4, 8]), tiles, st.booleans(), schedules)
def test_quantised_weights(m, n, k, batch, bits, group, symmetric, schedule):
    rng = np.random.default_rng(0)
    x, weights = rng.normal(0.5, size=(*batch, m, k)).astype(np.float32), rng.normal(0.5, size=(*batch, n, k))
    w = ts.quantize(weights, bits, group, symmetric=symmetric)
    stored = w.dequantize()
    assert (np.abs(stored - weights) <= 0.5001 * w.scale.repeat(w.group, -1)[..., :k]).all()
    for activations in (None, "int8", "int8-asymmetric"):
        rounded = reference.int8_rows(x, activations == "int8") if activations else x
        assert_close(ts.matmul(x, w, activations, schedule), reference.matmul(rounded, stored))


@settings(max_examples=100)
@given(sizes, sizes, sizes, batches, st.sampled_from([np.float32, np.float16, ml_dtypes.bfloat16]), schedules)
def test_plain_weights_either_way_round(m, n, k, batch, dtype, schedule):
    rng = np.random.default_rng(0)
    x, w = rng.normal(0.5, size=(*batch, m, k)), rng.normal(0.5, size=(*batch, n, k)).astype(dtype)
    expected = reference.matmul(x, w)
    assert_close(ts.matmul(x, w, schedule=schedule), expected)
    x_turned, w_turned = x.swapaxes(-1, -2).copy(), w.swapaxes(-1, -2).copy()
    assert_close(
        ts.matmul(x_turned, w_turned, schedule=schedule, transpose_x=True, transpose_w=True), expected
    )


def test_strided_weights():
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(3, 20)), rng.normal(size=(18, 40)).astype(np.float16)
    for view in (w[::2, :20], w[::-1, 20:], w[:, ::2], np.broadcast_to(w[0, :20], (5, 20))):
        assert_close(ts.matmul(x, view), reference.matmul(x, view))


def test_static_quantisation_saturates():
    w = ts.quantize([[0.5, -100.0, 1.26]], scale=0.5, zero_point=3)
    assert w.codes().tolist() == [[4, -128, 6]]
    y = ts.matmul([[1.0, 0.0, 1000.0]], w, "int8", x_scale=0.25, x_zero_point=-1)
    assert_close(y, [[1 * 0.5 + 32 * 1.5]])


def test_codes_with_their_scales():
    rng = np.random.default_rng(0)
    x, codes = rng.integers(-128, 128, (5, 70), np.int8), rng.integers(-128, 128, (9, 70), np.int8)
    x_scale, w_scale = rng.random(5), rng.random(9)
    y = ts.matmul(x, ts.quantize(codes, scale=w_scale), x_scale=x_scale)
    assert_close(y, reference.matmul(x, codes) * x_scale[:, None] * w_scale, 1e-6)


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_bias_and_accumulate(dtype):
    x = np.ones((2, 3), np.int8 if dtype == np.int32 else np.float32)
    total = np.full((2, 2), 10, dtype)
    assert ts.matmul(x, np.ones((2, 3), np.int8), bias=[1, 2], accumulate=total) is total
    assert total.tolist() == [[14, 15]] * 2


def test_sums_past_int32_are_handled_or_refused():
    x = np.full((1, 140_000), -128, np.int8)
    cancelling = np.int8([[-128] * 135_000 + [127] * 5_000])
    assert ts.matmul(x, cancelling) == 128 * 128 * 135_000 - 128 * 127 * 5_000
    with pytest.raises(ts.InputError, match="int32"):
        ts.matmul(x, x)
    assert_close(ts.matmul(x, x, x_scale=1), [[128 * 128 * 140_000]])


@pytest.mark.parametrize("activations", [None, "int8", "int8-asymmetric"])
def test_nan_stays_in_its_row(activations):
    x = np.ones((2, 20))
    x[0, 3] = np.nan
    y = ts.matmul(x, ts.quantize(np.ones((4, 20))), activations)
    assert np.isnan(y[0]).all()
    assert_close(y[1], [20] * 4)


@pytest.mark.parametrize("w", [np.ones((50, 100), np.int8), np.ones((50, 100), np.float16)])
def test_the_trace_counts_k_tiles(w):
    with ts.record_trace() as traces:
        ts.matmul(np.ones((5, 100)), w, schedule=ts.Schedule(tile_m=5, tile_n=32, tile_k=24, split_k=64))
    assert traces[0].tiles.tolist() == [3, 2, 3, 2]
