import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilescope as ts
from tilescope.check import row_reference as reference
from tilescope.plan.grid import plan_grid

rng = np.random.default_rng(0)
WIDTHS = [1, 3, 4, 15, 16, 17, 33, 1027]
PAIRINGS = ["half", "quarter", "interleaved", "deinterleave"]


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def close(got, wanted, tolerance=3e-6):
    assert_allclose(got, wanted, rtol=tolerance, atol=tolerance, equal_nan=False)


@pytest.mark.parametrize("width", WIDTHS)
def test_norms(width):
    x, residual, add, gamma, beta = *normal(3, 2, 5, width), *normal(2, width)
    close(ts.rms_norm(x, gamma), reference.rms_norm(x, 1e-5) * gamma)
    close(ts.rms_norm(x, gamma, 1e-2, gemma=True), reference.rms_norm(x, 1e-2) * (1 + gamma))
    y, total = ts.rms_norm(x, gamma, beta=beta, residual=residual, add=add, return_sum=True)
    assert_array_equal(total, x + residual)
    close(y, reference.rms_norm(total, 1e-5) * gamma + beta + add)
    close(ts.layer_norm(x + 3, gamma, 0.1, beta=beta), reference.layer_norm(x + 3, 0.1) * gamma + beta, 2e-5)


def test_cohere_has_a_gamma_for_each_head():
    x, gamma = normal(2, 3, 4, 24), normal(4, 24)
    close(ts.layer_norm(x, gamma), reference.layer_norm(x, 1e-5) * gamma)


@pytest.mark.parametrize("width", WIDTHS)
def test_softmax(width):
    x = normal(4, width) * 30 - 60000
    x[0, 1:] = x[1] = -np.inf
    weights = np.exp(x[2:].astype(np.float64) - x[2:].max(axis=1, keepdims=True))
    y = ts.softmax(x)
    assert_array_equal(y[:2], [np.arange(width) == 0, np.zeros(width)])
    close(y[2:], weights / weights.sum(axis=1, keepdims=True))


@pytest.mark.parametrize("function", ["relu", "gelu", "gelu_tanh", "gelu_fast", "swish", "sigmoid"])
def test_activations(function):
    x = np.float32([*np.linspace(-12, 12, 4001), -1e4, 1e4, 0, 1e-20])
    close(ts.activation(x, function), reference.activation(x, function), 1e-6)
    assert np.isnan(ts.activation([np.nan], function)).all()


@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize(("width", "rotated"), [(4, 4), (64, 64), (45, 36)])
def test_rope(pairing, width, rotated):
    x = normal(2, 3, 5, width)
    cos, sin = ts.rope_tables(rng.integers(1, 1 << 20, (2, 3)), rotated)
    wanted = reference.rope(x, cos[:, :, None], sin[:, :, None], pairing)
    close(ts.rope(x, cos, sin, pairing, rotated), wanted)


def test_fault_20_each_pairing_has_its_own_partner():
    cos, sin = ts.rope_tables([1], 4)
    for pairing, wanted in (("half", [0.5403, 0, 0.8415, 0]), ("interleaved", [0.5403, 0.8415, 0, 0])):
        close(ts.rope([[1.0, 0, 0, 0]], cos, sin, pairing), [wanted], 1e-4)


def test_the_originals_rope_takes_tables_that_are_no_rotation():
    x, cos, sin = normal(3, 8), normal(3, 8), normal(3, 8)
    even, odd = x[:, 0::2], x[:, 1::2]
    wanted = np.hstack([even * cos[:, :4] - odd * sin[:, :4], odd * cos[:, 4:] + even * sin[:, 4:]])
    close(ts.rope(x, cos, sin, "deinterleave"), wanted)


@pytest.mark.parametrize(("name", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_rounding_is_to_nearest_even(name, dtype):
    x = np.float32([*normal(999) * 10.0 ** rng.integers(-9, 4, 999), 1 + 2**-11, 1 + 2**-8, 1 + 3 * 2**-8])
    wanted = x.astype(dtype)
    assert ts.cast(x, dtype=name).tobytes() == wanted.tobytes()
    assert_array_equal(ts.cast(x, dtype=name, out=x), wanted.astype(np.float32))
    assert ts.rms_norm(wanted).dtype == dtype


def test_the_originals_quantiser_bit_for_bit():
    x, smoothing = normal(9, 1536), normal(1536)
    gain = np.float32(127) / np.abs(x * smoothing).max(axis=1, keepdims=True)
    codes = ts.quantize_rows(x, smoothing=smoothing)
    assert_array_equal(codes.codes, np.rint(x * smoothing * gain))
    assert_array_equal(codes.scale, 1 / gain)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("per", "group"), [("row", None), ("group", 32), ("channel", None), ("tensor", None)]
)
def test_dynamic_quantisation(per, group, bits, symmetric):
    x = normal(7, 40) + 1
    codes = ts.quantize_rows(x, bits=bits, per=per, group=group, symmetric=symmetric)
    scale, zero = reference.quantisation(x.astype(np.float64), bits, per, group, symmetric)
    close(codes.scale.ravel(), scale.ravel())
    assert_array_equal(np.ravel(0 * scale if symmetric else codes.zero_point), zero.ravel())
    assert (np.abs(ts.dequantize(*codes) - x) <= 0.5001 * reference.by_group(scale, group, 40)).all()
    zeros = ts.quantize_rows(0 * x, bits=bits, per=per, group=group, symmetric=symmetric)
    assert_array_equal(ts.dequantize(*zeros), 0 * x)


@pytest.mark.parametrize("shape", [(), (19,), (5, 1)])
def test_static_quantisation_saturates(shape):
    x, scale, zero = (
        normal(5, 19),
        rng.uniform(0.005, 0.02, shape).astype(np.float32),
        rng.integers(-9, 9, shape),
    )
    x[0, :2] = np.inf, -1e30
    codes = ts.quantize_rows(x, scale=scale, zero_point=zero).codes
    assert_array_equal(codes, (np.rint(x / scale) + zero).clip(-128, 127))


def test_nan_never_becomes_a_plain_number():
    x = normal(2, 21)
    x[0, 20] = np.nan
    for y in (ts.rms_norm(x), ts.layer_norm(x), ts.softmax(x), ts.dequantize(*ts.quantize_rows(x))):
        assert np.isnan(y[0]).all() and np.isfinite(y[1]).all()
    for settings in ({"scale": 1}, {"per": "tensor"}):
        with pytest.raises(ts.InputError, match="NaN"):
            ts.quantize_rows(x, **settings)


def test_dequantising_a_matmuls_sums():
    sums, token, channel = rng.integers(-(2**30), 2**30, (3, 21), np.int32), normal(3, 1), normal(21)
    assert_array_equal(
        ts.dequantize(sums, token, channel_scale=channel), sums.astype(np.float32) * token * channel
    )


@pytest.mark.parametrize("tile", [(1, 1), (2, 3), (4, 17), (64, 4096)])
def test_tiles_change_no_bit_and_the_trace_follows_the_plan(tile):
    x, gamma, tables = normal(5, 3, 44), normal(44), ts.rope_tables(np.arange(5), 36)
    calls = [
        lambda **how: ts.rms_norm(x, gamma, residual=x[::-1], **how),
        lambda **how: ts.layer_norm(x, gamma, **how),
        lambda **how: ts.softmax(x, **how),
        lambda **how: ts.rms_norm(x, quantize=ts.Quantizer(group=8, symmetric=False), **how).codes,
        *(lambda pairing=pairing, **how: ts.rope(x, *tables, pairing, 36, **how) for pairing in PAIRINGS),
    ]
    schedule = ts.Schedule(tile_m=tile[0], tile_n=tile[1])
    for call in calls:
        with ts.record_trace() as traces:
            tiled = call(schedule=schedule)
        assert_array_equal(tiled, call())
        assert_array_equal(traces[0].tasks, plan_grid(ts.RowOp(rows=15, width=44), schedule).tasks())


def test_threads_change_no_bit():
    x = normal(300, 2000)
    assert_array_equal(ts.layer_norm(x, threads=1), ts.layer_norm(x, threads=3))


def test_any_view_reads_and_writes_as_its_copy_would():
    base = normal(4, 6, 5, 20)
    views = [
        base[::2, ::-1, 1:],
        base.transpose(2, 0, 1, 3),
        base.swapaxes(2, 3),
        base[..., ::2],
        base[0, 0, 0],
    ]
    views += [np.broadcast_to(base[:, :1], base.shape), base.astype(">f4"), base.astype(np.float64)]
    for view in views:
        wanted = ts.rms_norm(np.array(view, np.float32, order="C"))
        assert_array_equal(ts.rms_norm(view), wanted)
        out = np.full(view.shape[::-1], np.nan, np.float32).T
        assert_array_equal(ts.rms_norm(view, out=out), wanted)


def test_out_may_overlap_an_input():
    x, tables, small = normal(9, 16), ts.rope_tables(np.arange(9), 16), ts.Schedule(tile_m=1, tile_n=2)
    wanted = ts.rope(x, *tables)
    assert_array_equal(ts.rope(x, *tables, out=x, schedule=small), wanted)
    wanted = ts.softmax(x[:-1])
    assert_array_equal(ts.softmax(x[:-1], out=x[1:], schedule=small), wanted)


X = np.ones((2, 8), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ts.rms_norm(X, np.ones(7)), "gamma has shape"),
        (lambda: ts.rms_norm(X, residual=np.ones((3, 8))), "residual has shape"),
        (lambda: ts.rms_norm(X, eps=np.nan), "eps"),
        (lambda: ts.rms_norm(X[:0]), "x has shape"),
        (lambda: ts.softmax(3.0), "x has shape"),
        (lambda: ts.softmax(np.broadcast_to(X[0, 0], (1 << 24, 1 << 24))), "limit"),
        (lambda: ts.softmax(["a"]), "real numbers"),
        (lambda: ts.softmax(X, out=X[:1]), "out must be"),
        (lambda: ts.softmax(X, dtype="int8"), "dtype"),
        (lambda: ts.softmax(X, thread=1), "threads"),
        (lambda: ts.softmax(X, schedule={}), "Schedule"),
        (lambda: ts.softmax(X, quantize=ts.Quantizer(per="tensor")), "all rows"),
        (lambda: ts.rope(X, X, X, rotary_dim=10), "rotary_dim"),
        (lambda: ts.rope(X, X, X, "quarter", 6), "multiple of 4"),
        (lambda: ts.rope(X, X[:, :3], X), "cos has shape"),
        (lambda: ts.rope(X, X, X, "interleave"), "interleaved"),
        (lambda: ts.swiglu(X[:, :7]), "halves"),
        (lambda: ts.quantize_rows(X, scale=0), "positive"),
        (lambda: ts.quantize_rows(X, scale=1, zero_point=300), "zero_point"),
        (lambda: ts.quantize_rows(X, scale=np.ones(3), group=4), "scale has shape"),
        (lambda: ts.quantize_rows(X, group=0), "group"),
        (lambda: ts.quantize_rows(X, bits=9), "bits"),
        (lambda: ts.dequantize(X, 1), "integers"),
        (lambda: ts.rope_tables([1], 7), "dim"),
        (lambda: ts.rope_tables([1], 8, scaling="yarn"), "original_max_position_embeddings"),
        (lambda: ts.rope_tables([1], 8, scaling="linear", beta_fast=1), "beta_fast"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ts.InputError, match=message):
        call()
