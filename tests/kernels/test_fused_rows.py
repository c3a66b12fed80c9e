"""ATB's fused operators, composed as docs/rows.md shows, against their formulas."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import tilescope as ts
from tilescope.check import row_reference as reference

rng = np.random.default_rng(1)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def assert_nearest_codes(codes, wanted, scale, zero_point=0):
    assert (np.abs(codes - (wanted / scale + zero_point).clip(-128, 127)) < 0.501).all()


def test_swiglu_quant():
    x = normal(5, 2 * 37)
    wanted = x[:, :37] / (1 + np.exp(-x[:, :37].astype(np.float64))) * x[:, 37:]
    codes, scale, *_ = ts.swiglu(x, quantize=ts.Quantizer())
    assert_allclose(scale, np.abs(wanted).max(axis=1, keepdims=True) / 127, rtol=1e-6)
    assert_nearest_codes(codes, wanted, scale)


def test_gather_pre_rms_norm():
    x, residuals, gamma, indices = normal(4, 24), normal(9, 24), normal(24), [7, 0, 7, 3]
    y, total = ts.rms_norm(x, gamma, residual=residuals[indices], return_sum=True)
    assert_array_equal(total, x + residuals[indices])
    assert_allclose(y, reference.rms_norm(total, 1e-5) * gamma, atol=2e-6)


def test_rope_q_concat():
    nope, turning, (cos, sin) = normal(3, 4, 20), normal(3, 4, 8), ts.rope_tables([5, 6, 90], 8)
    q = np.full((3, 4, 28), np.nan, np.float32)
    ts.cast(nope, out=q[..., :20])
    ts.rope(turning, cos, sin, out=q[..., 20:])
    wanted = np.concatenate([nope, reference.rope(turning, cos[:, None], sin[:, None], "half")], axis=-1)
    assert_allclose(q, wanted, atol=1e-6)


def test_norm_rope_reshape():
    kv, gamma, (cos, sin) = normal(3, 1, 28), normal(20), ts.rope_tables([5, 6, 90], 8)
    cache, k = ts.KVCache(2, 4, 1, 28, "f32", latent_dim=20), np.empty_like(kv)
    ts.rms_norm(kv[..., :20], gamma, out=k[..., :20])
    ts.rope(kv[..., 20:], cos, sin, out=k[..., 20:])
    cache.write([6, 1, 3], k)
    parts = reference.rms_norm(kv[:, 0, :20], 1e-5) * gamma, reference.rope(kv[:, 0, 20:], cos, sin, "half")
    assert_allclose(cache.read([6, 1, 3])[0][:, 0], np.hstack(parts), atol=2e-6)


def test_mla_preprocess_in_both_of_its_modes():
    x, (gamma, beta), channel_scale = normal(3, 64), normal(2, 64), normal(40) / 100
    w = rng.integers(-128, 128, (40, 64), np.int8)
    y = reference.rms_norm(x, 1e-5) * gamma + beta

    per_tensor = ts.rms_norm(x, gamma, beta=beta, quantize=ts.Quantizer(scale=0.02, zero_point=-7))
    assert_nearest_codes(per_tensor.codes, y, 0.02, -7)
    per_token = ts.rms_norm(x, gamma, beta=beta, dtype="f16", quantize=ts.Quantizer())
    rounded = reference.rounded(y, "f16")
    assert_nearest_codes(per_token.codes, rounded, np.abs(rounded).max(axis=1, keepdims=True) / 127)

    for codes, scale, zero_point, _ in (per_tensor, per_token):
        bias = None if zero_point is None else -int(zero_point) * w.sum(axis=1, dtype=np.int32)
        down = ts.dequantize(ts.matmul(codes, w, bias=bias), scale, channel_scale=channel_scale)
        values = (codes - np.float64(0 if zero_point is None else zero_point)) * scale
        assert_allclose(down, values @ w.T * channel_scale, rtol=1e-6)


def test_fault_15_a_rotation_saves_4_bit_keys_and_is_undone():
    hadamard = np.float32([[1, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]]) / 2

    def attend(q, k, v, dtype):
        cache = ts.KVCache(1, 4, 1, 4, dtype)
        cache.write(np.arange(len(k)), k[:, None], v[:, None])
        return ts.paged_attention(q[None], cache, [[0]], [len(k)], scale=1)[0]

    def four_bits(rows):
        return ts.dequantize(*ts.quantize_rows(rows, bits=4))

    q, k, v = (
        np.float32([[0, 1, 0, 0]]),
        np.float32([[70, 3, 0, 0], [70, -3, 0, 0]]),
        np.float32([[1] * 4, [0] * 4]),
    )
    assert_allclose(attend(q, k, v, "f32"), 0.9975, atol=1e-4)
    assert_allclose(attend(q, four_bits(k), v, "f32"), 0.5)  # format loss: the step is 10
    assert_allclose(attend(ts.matmul(q, hadamard), ts.matmul(k, hadamard), v, "int4"), 0.9975, atol=1e-3)

    rotated = attend(q, k[:1], ts.matmul(np.float32([[1, 2, 3, 4]]), hadamard), "f16")
    assert_array_equal(rotated, [[5, -1, -2, 0]])
    assert_array_equal(ts.matmul(rotated, hadamard, transpose_w=True), [[1, 2, 3, 4]])
