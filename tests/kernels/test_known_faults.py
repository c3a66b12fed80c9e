"""Faults reported against real attention and matmul kernels, each with the smallest input that shows it."""

import numpy as np
import pytest

import tilescope as ts
from attention_cases import Case, assert_close, make_case, scalar_case


def output(case, **options):
    return case.run(**options)[0].ravel()


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16", "fp8", "int8", "int4"])
def test_unused_slots_do_not_poison_the_output(dtype):
    assert_close(output(scalar_case([0, 0], [1, 3], dtype=dtype)), [2])


def test_no_finite_number_stands_in_for_minus_infinity():
    for score in (-60000, -1e30):
        for schedule in (None, ts.Schedule(split_kv=1)):
            out, lse = scalar_case([score, score], [1, 3]).run(schedule=schedule)
            assert_close(out.ravel(), [2])
            assert_close(lse.ravel(), [score + np.log(2)], 1e-7)


def test_a_wholly_masked_tile_or_row():
    case, schedule = scalar_case([0] * 4, range(4), q_len=4), ts.Schedule(tile_kv=2)
    assert_close(output(case, window=2, schedule=schedule), [0, 0.5, 1.5, 2.5])
    out, lse = case.run(mask=np.tri(4, k=-1, dtype=bool), schedule=schedule)
    assert (out[0].item(), lse[0].item()) == (0, -np.inf)


def test_soft_cap_does_not_revive_the_padding():
    assert_close(output(scalar_case([0] * 5, [1] * 5), softcap=1.0, schedule=ts.Schedule(tile_kv=4)), [1])
    assert_close(output(scalar_case([0, 0], [1, 3], q_len=2), softcap=1.0), [1, 2])


def test_empty_splits_and_sequences():
    out, lse = ts.merge_states([[[0.0]], [[np.nan]], [[5.0]]], [[-np.inf], [-np.inf], [0.0]])
    assert (out.item(), lse.item()) == (5, 0)
    out, lse = ts.merge_states([[[0.0]]] * 2, [[-np.inf]] * 2)
    assert (out.item(), lse.item()) == (0, -np.inf)
    one = scalar_case([0], [7])
    out, lse = Case(np.ones((2, 1, 1)), one.cache, np.vstack([[-1, -1], one.table]), [0, 1], [1, 1]).run()
    assert (out.ravel().tolist(), lse.ravel().tolist()) == ([0, 7], [-np.inf, 0])


def test_lse_is_a_natural_log():
    states = scalar_case([0] * 3, [0] * 3).run(), scalar_case([0], [1]).run()
    assert_close(ts.merge_states(*zip(*states, strict=True))[0].ravel(), [0.25])
    assert_close(output(scalar_case([0] * 4, [0, 0, 0, 1]), schedule=ts.Schedule(split_kv=3)), [0.25])


@pytest.mark.parametrize("schedule", [None, ts.Schedule(split_kv=100)])
def test_bits_depend_on_neither_batch_mates_nor_threads(schedule):
    case = make_case(
        [2500, 1, 700, 1300, 90], [1, 1, 100, 3, 90], heads=8, kv_heads=4, head_dim=16, page_size=16
    )
    together, first = case.run(threads=1, schedule=schedule), 0
    for sequence, count in enumerate(case.q_lens):
        rows, first = slice(first, first + count), first + count
        alone = Case(case.q[rows], case.cache, case.table[[sequence]], [case.kv_lens[sequence]], [count])
        for threads in (1, 2, 7):
            for found, expected in zip(alone.run(threads=threads, schedule=schedule), together, strict=True):
                assert found.tobytes() == expected[rows].tobytes()


def test_the_causal_mask_is_anchored_at_the_last_key():
    assert_close(output(scalar_case([0] * 5, range(5), q_len=2)), [1.5, 2])


def test_the_window_counts_the_query_itself():
    assert_close(output(scalar_case([0] * 5, range(5)), window=3), [3])


def test_tiles_outside_the_window_are_not_visited():
    case = make_case([8192], [8192], heads=1, kv_heads=1, head_dim=1, page_size=64)
    with ts.record_trace() as traces:
        case.run(window=64, schedule=ts.Schedule(tile_q=64, tile_kv=64))
    assert traces[0].tiles.sum() == 255


def test_page_offsets_pass_32_bits():
    cache = ts.KVCache(131073, 16, 8, 128, latent_dim=128)  # only the touched pages take memory
    assert cache.spec.planes[0].byte_offset(131072 * 16, 0, 0) == 2 * 2147483648
    cache.write([131072 * 16], np.full((1, 8, 128), 3.0))
    assert (cache.planes["k"].codes[131072, :, 0] == 3).all()
    assert (ts.paged_attention(np.ones((1, 8, 128)), cache, [[131072]], [1], scale=1.0) == 3).all()


def test_slot_minus_one_does_not_wrap():
    cache = ts.KVCache(2, 4, 1, 1)
    cache.write([7], [[[9]]], [[[9]]])
    cache.write([0, -1], [[[5]], [[0]]], [[[5]], [[0]]])
    assert cache.read([0, 7])[1].ravel().tolist() == [5, 9]


@pytest.mark.parametrize("dtype", ["fp8", "int8", "int4"])
def test_an_all_zero_token_decodes_to_zeros(dtype):
    cache = ts.KVCache(1, 4, 1, 4, dtype)
    cache.write([0], *np.zeros((2, 1, 1, 4)))
    assert (np.array(cache.read([0])) == 0).all()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("activations", [None, "int8", "int8-asymmetric"])
def test_an_all_zero_group_decodes_to_zeros(bits, activations):
    for symmetric in (True, False):
        w = ts.quantize(np.zeros((2, 4)), bits, symmetric=symmetric)
        assert (w.dequantize() == 0).all()
        assert (ts.matmul([[0.0] * 4, [1.0] * 4], w, activations) == 0).all()


def test_int8_dot_products_do_not_saturate():
    w = ts.quantize(np.int8([[100, 100]]))
    assert ts.matmul(np.int8([[122, 122]]), w, x_zero_point=-128).item() == 50000  # unsigned 250
    for x, weight in [(-128, -128), (127, -128), (-128, 127), (127, 127)]:
        found = ts.matmul(np.full((7, 1000), x, np.int8), ts.quantize(np.full((3, 1000), weight, np.int8)))
        assert (found == 1000 * x * weight).all()
    assert (
        ts.matmul(np.full((1, 1000), -128, np.int8), ts.quantize(np.full((1, 1000), 7, np.int8), 4))
        == -896000
    )


@pytest.mark.parametrize("bits", [4, 8])
def test_block_sums_do_not_overflow_float16(bits):
    w = ts.quantize(np.ones((1, 32)), bits, group=32)
    assert_close(ts.matmul(np.full((1, 32), 4096, np.float16), w, "int8"), [[131072]])


@pytest.mark.parametrize("group", [32, 512, 3])
@pytest.mark.parametrize("activations", [None, "int8"])
def test_int4_with_a_ragged_group(group, activations):
    w = ts.quantize(np.int8([[1] * 40, [2] * 40]), bits=4, group=group)
    assert_close(ts.matmul(np.ones((1, 40)), w, activations), [[40, 80]])


@pytest.mark.parametrize("w", [np.ones((1, 2), np.float32), np.ones((1, 2), np.int8)])
def test_tail_columns_keep_the_row_stride(w):
    y = ts.matmul(np.arange(1.0, 13).reshape(6, 2), w, schedule=ts.Schedule(tile_m=6))
    assert y.ravel().tolist() == [3, 7, 11, 15, 19, 23]
