import ml_dtypes
import numpy as np
import pytest

import tilescope as ts
from attention_cases import assert_close, make_case

NARROW = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "fp8": ml_dtypes.float8_e4m3fn}
FORMATS = ["f32", "f16", "bf16", "fp8", "int8", "int4"]


def every_value(dtype):
    size = np.dtype(dtype).itemsize
    return np.arange(256**size, dtype=f"u{size}").view(dtype)


@pytest.mark.parametrize("dtype", NARROW)
def test_every_code_decodes_as_numpy_does(dtype):
    pages = every_value(NARROW[dtype]).reshape(1, -1, 1, 64)
    found = ts.KVCache.from_arrays(pages, pages).read(np.arange(pages.shape[1]))[0]
    np.testing.assert_array_equal(found.ravel(), pages.ravel().astype(np.float32))


@pytest.mark.parametrize("dtype", NARROW)
def test_rounding_at_and_beside_every_tie(dtype):
    values = every_value(NARROW[dtype]).astype(np.float32)
    values = np.sort(values[np.isfinite(values)])
    ties = values[:-1] / 2 + values[1:] / 2
    rows = np.concatenate([values, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), [np.nan]])
    rows = np.resize(rows.astype(np.float32), (len(rows) // 50 + 1, 1, 50))
    cache = ts.KVCache(1, len(rows), 1, 50, dtype, **({"k_scale": 1, "v_scale": 1} if dtype == "fp8" else {}))
    cache.write(np.arange(len(rows)), rows, rows)
    np.testing.assert_array_equal(
        cache.read(np.arange(len(rows)))[0], rows.astype(NARROW[dtype]).astype(np.float32)
    )


def test_int4_is_stored_as_documented():
    k = np.random.default_rng(0).normal(size=(1, 1, 34)).astype(np.float32)
    cache = ts.KVCache(1, 1, 1, 34, "int4")
    cache.write([0], k, k)
    scale = (k.max() - k.min()) / 15
    codes = np.rint((k.ravel() - k.min()) / scale).astype(np.uint8)
    assert (cache.planes["k"].codes.ravel() == codes[0::2] | codes[1::2] << 4).all()
    assert_close(cache.planes["k"].token_terms.ravel(), [scale, k.min()], 1e-6)


@pytest.mark.parametrize(
    ("options", "share"),
    [({"dtype": "int8"}, 1 / 254), ({"dtype": "int8", "offset": True}, 1 / 255), ({"dtype": "fp8"}, 1 / 28)],
)
def test_each_token_has_its_own_scale(options, share):
    k = np.random.default_rng(0).normal(size=(6, 2, 37)) * np.logspace(-6, 6, 6)[:, None, None]
    cache = ts.KVCache(2, 4, 2, 37, **options)
    cache.write(np.arange(6), k, -k)
    for found, written in zip(cache.read(np.arange(6)), (k, -k), strict=True):
        assert (np.abs(found - written).max(-1) <= 1.001 * share * np.abs(written).max(-1)).all()


@pytest.mark.parametrize("layout", ["nd", "nz"])
@pytest.mark.parametrize("dtype", FORMATS)
def test_the_layout_finds_each_element(dtype, layout):
    cache = ts.KVCache(3, 5, 2, 70, dtype, layout)
    k = np.zeros((1, 2, 70))
    k[0, 1, 67] = 1.1
    cache.write([13], k, k)
    plane = cache.planes["k"]
    raw = plane.codes.ravel().view(np.uint8)
    assert np.flatnonzero(raw)[0] == plane.layout.byte_offset(13, 1, 67)
    assert cache.nbytes == 15 * cache.spec.bytes_per_token
    if plane.token_terms is not None:
        assert plane.token_terms.argmax() * 4 == plane.layout.scale_offset(13, 1)


@pytest.mark.parametrize("dtype", FORMATS)
def test_copying_pages_and_changing_layout_keep_the_values(dtype):
    cache = make_case([40], dtype=dtype, head_dim=70).cache
    slots = np.arange(cache.pages * 5)
    before = np.array(cache.read(slots))
    nz = cache.to_layout("nz")
    for copy in (nz, nz.to_layout("nd")):
        np.testing.assert_array_equal(copy.read(slots), before)
    cache.copy_pages([0, 1], [1, 0])
    np.testing.assert_array_equal(cache.read(slots[:10]), np.roll(before[:, :10], 5, axis=1))


def test_nz_matrices():
    matrix = np.random.default_rng(0).normal(size=(8, 100, 30)).astype(np.float16)
    blocks = ts.to_nz(matrix)
    assert blocks.shape == (8, 2, 112, 16)
    assert blocks[3, 1, 99, 5] == matrix[3, 99, 21]
    assert (ts.from_nz(blocks, 100, 30) == matrix).all()


def test_the_last_write_to_a_slot_wins():
    cache = ts.KVCache(4, 4, 2, 64)
    rows = np.arange(2000.0)[:, None, None] * np.ones((2, 64))
    cache.write(np.arange(2000) % 16, rows, rows)
    assert (cache.read(np.arange(16))[0] == rows[-16:]).all()


def test_write_keys_leaves_the_values():
    cache = ts.KVCache(1, 1, 1, 2)
    cache.write([0], [[[1, 2]]], [[[3, 4]]])
    cache.write_keys([0], [[[5, 6]]])
    assert np.ravel(cache.read([0])).tolist() == [5, 6, 3, 4]


@pytest.mark.parametrize(
    "dtype", [np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.int8]
)
def test_foreign_axis_orders_are_wrapped_without_copying(dtype):
    case = make_case([23, 9], [5, 1], head_dim=32)
    both = (np.random.default_rng(0).normal(size=(2, case.cache.pages, 5, 2, 32)) * 2).astype(dtype)
    scales = {"k_scale": 0.5, "v_scale": 0.25} if both.itemsize == 1 else {}
    k, v = both
    x = 16 // both.itemsize
    old_k = k.reshape(-1, 5, 2, 32 // x, x).transpose(0, 2, 3, 1, 4).copy()
    forms = [
        (k, v, "NHD"),
        (k.swapaxes(1, 2).copy(), v.swapaxes(1, 2).copy(), "HND"),
        (both, None, "vllm"),
        (old_k, v.transpose(0, 2, 3, 1).copy(), "vllm"),
        (both.swapaxes(0, 1).copy(), None, "flashinfer"),
        (both.transpose(1, 0, 3, 2, 4).copy(), None, "flashinfer-HND"),
    ]
    for keys, values, order in forms:
        case.cache = ts.KVCache.from_arrays(keys, values, order, **scales)
        assert np.shares_memory(case.cache.planes["k"].blocks, keys)
        found = case.cache.read(np.arange(len(k) * 5))
        assert (found[0].ravel() == k.astype(np.float32).ravel() * scales.get("k_scale", 1)).all()
        assert (found[1].ravel() == v.astype(np.float32).ravel() * scales.get("v_scale", 1)).all()
        case.check()


def test_torch_tensors(need_module):
    torch = need_module("torch")
    pages = torch.zeros(2, 4, 24, dtype=torch.bfloat16)
    cache = ts.KVCache.from_arrays(pages, latent_dim=16)
    cache.write(torch.tensor([5]), torch.full((1, 1, 24), 2.0, requires_grad=True))
    assert (pages[1, 1] == 2).all()
    q = torch.zeros(1, 3, 24, dtype=torch.bfloat16)
    assert (ts.paged_attention(q, cache, torch.tensor([[1]]), torch.tensor([2]), scale=1.0) == 1).all()
