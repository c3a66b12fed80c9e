import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilescope as ts
from attention_cases import assert_close, make_case
from tilescope.plan.attention import plan_attention

FORMATS = ["f32", "f16", "bf16", "fp8", "int8", "int4"]


def edges(tile):
    return [0, 1, tile - 1, tile, tile + 1, 2 * tile + 1]


@pytest.mark.parametrize("layout", ["nd", "nz"])
@pytest.mark.parametrize("dtype", FORMATS)
def test_every_width_in_every_format(dtype, layout):
    for width in [1, 3, 4, 7, 8, 9, 15, 16, 17, 33, 64, 71, 96]:
        case = make_case([19, 23], [1, 7], head_dim=width, v_dim=width + 3, dtype=dtype, layout=layout)
        case.check()


@pytest.mark.parametrize("group", [1, 2, 3, 4, 5, 7, 8, 12, 13, 16, 17, 33, 49])
def test_every_panel_shape(group):
    make_case(edges(64), heads=2 * group, page_size=16).check()


@pytest.mark.parametrize(("tile_kv", "page_size"), [(1, 4), (3, 16), (16, 16), (24, 16), (40, 1), (16, 256)])
def test_tiles_smaller_and_larger_than_a_page(tile_kv, page_size):
    case = make_case(edges(tile_kv), page_size=page_size)
    for split in (0, 1, tile_kv, tile_kv + 1):
        case.check(schedule=ts.Schedule(tile_kv=tile_kv, split_kv=split))


@pytest.mark.parametrize("tile_q", [1, 2, 5, 16, 20, 64])
@pytest.mark.parametrize("order", ["heads", "queries", "splits", "longest"])
def test_prefill_over_a_cached_prefix(tile_q, order):
    case = make_case([50, 21, 9, 30], [17, 21, 1, 0])
    case.check(schedule=ts.Schedule(tile_q=tile_q, tile_kv=8, split_kv=20, order=order, task_heads=2))


@pytest.mark.parametrize("rope_dtype", [None, "f16", "bf16"])
@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("layout", ["nd", "nz"])
def test_mla(dtype, rope_dtype, layout):
    for latent, heads in [(64, 16), (37, 3), (3, 20)]:
        shape = {"heads": heads, "kv_heads": 1, "head_dim": latent + 10, "latent_dim": latent}
        make_case([70, 9], [1, 2], **shape, dtype=dtype, rope_dtype=rope_dtype, layout=layout).check()


@pytest.mark.parametrize(
    "terms",
    [
        {"dtype": "int8", "offset": True},
        {"dtype": "int8", "k_scale": 0.03, "v_scale": np.linspace(0.02, 0.04, 40)},
        {"dtype": "int8", "k_scale": [[0.03], [0.02]], "k_offset": 0.4, "v_scale": 0.03, "v_offset": -0.2},
        {"dtype": "int4", "k_scale": np.linspace(0.3, 0.5, 40)},
        {"dtype": "fp8", "k_scale": 0.5, "v_scale": 0.25},
        {"dtype": "int8", "latent_dim": 32, "rope_dtype": "f16", "k_scale": 0.03, "k_offset": 0.1},
    ],
)
def test_scales_and_offsets(terms):
    case = make_case([0, 33, 40], [1, 1, 9], **terms)
    case.check(softcap=3.0, sinks=np.linspace(-1, 3, 6))
    case.check(schedule=ts.Schedule(split_kv=7))


@settings(max_examples=60)
@given(st.data())
def test_random_options_against_the_reference(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    kv_lens = data.draw(st.lists(st.integers(0, 70), min_size=1, max_size=3))
    q_lens = [data.draw(st.integers(0, min(length, 12) or 1)) for length in kv_lens]
    heads = 2 * pick(1, 3, 8)
    case = make_case(
        kv_lens, q_lens, heads, head_dim=pick(5, 24, 64), page_size=pick(1, 7, 16), dtype=pick(*FORMATS)
    )
    rng, tokens = np.random.default_rng(1), sum(q_lens)
    choices = [
        {"causal": False}, {"window": pick(1, 9)}, {"chunk": pick(1, 16)}, {"softcap": pick(0.5, 50.0)},
        {"clamp": (-0.5, 1.0)}, {"alibi": pick("linear", "sqrt", "left")}, {"sinks": rng.normal(size=heads)},
        {"logn": rng.uniform(1, 2, tokens)}, {"mask": rng.random((tokens, 70)) < 0.3},
        {"bias": rng.normal(size=(tokens, heads, 70))}, {"active": rng.random(len(kv_lens)) < 0.6},
    ]  # fmt: skip
    options = {
        name: value for choice in choices if data.draw(st.booleans()) for name, value in choice.items()
    }
    if "window" in options or "chunk" in options:
        options.pop("causal", None)
    schedule = ts.Schedule(tile_q=pick(None, 3, 20), tile_kv=pick(None, 1, 12), split_kv=pick(None, 5, 32))
    case.check(schedule=schedule, **options)


def test_a_key_that_the_mask_hides_may_hold_nan():
    case = make_case([20], [3])
    mask = np.ones((3, 20), bool)
    mask[:, 6] = False
    expected = case.expected(mask=mask)[0]
    case.cache.write(case.cache.slots(case.table[0], [6]), *np.full((2, 1, 2, 40), np.nan))
    assert_close(case.run(mask=mask)[0], expected)


def test_draft_tree():
    parents = [-1, 0, 0, 1, 2]
    mask = ts.tree_mask(parents, [9, 30])
    assert mask[4, :9].tolist() == [True] * 4 + [True, False, True, False, True]
    make_case([9, 30], [5, 5]).check(mask=mask)


@pytest.mark.parametrize("heads", [2, 40])
def test_top_k(heads):
    case = make_case([60, 30], [3, 1], heads=heads)
    rng = np.random.default_rng(0)
    indices = np.array([rng.permutation(length)[:20] for length in (60, 60, 60, 30)])
    indices[0, :3], indices[1, 5:], indices[3] = [59, 58, 57], -1, -1
    indices[0, 3:] = rng.permutation(57)[:17]
    case.check(indices=indices, alibi="linear")
    case.check(indices=indices, window=25, schedule=ts.Schedule(tile_kv=3, split_kv=7, tile_q=16))


def test_block_sparse_skips_hidden_tiles():
    sparse = ts.BlockSparse(image_tokens=40, q_images=2, kv_images=3, before=8, after=16, block=8)
    case = make_case([127], [85], heads=2)
    schedule = ts.Schedule(tile_q=8, tile_kv=8)
    with ts.record_trace() as traces:
        case.check(causal=False, sparse=sparse, schedule=schedule)
    # For each of 2 heads: 2 images of query tiles see 9 tiles of 3 images and 5 of text; the text sees 16.
    assert traces[0].tiles.sum() == 2 * (2 * (3 * 9 + 5) + 16)


@pytest.mark.parametrize("sinks", [{}, {"sinks": np.arange(6.0)}])
def test_a_shared_prefix_is_read_once(sinks):
    case = make_case([43, 50, 47, 61, 12], [1, 2, 1, 3, 1])
    case.table[2, :8], case.table[3, :4] = case.table[0, :8], case.table[1, :4]
    with ts.record_trace() as traces:
        case.check(shared_prefix=[40, 20, 40, 20, 0], schedule=ts.Schedule(task_heads=2), **sinks)
    tasks = traces[0].tasks
    assert (tasks["key_end"] - tasks["key_begin"]).sum() == sum(case.kv_lens) - 40 - 20


def test_a_ring_holds_only_the_window():
    rng, window, page_size = np.random.default_rng(0), 10, 4
    k, v = rng.normal(size=(2, 41, 2, 40))
    whole = make_case([41], [3], page_size=page_size)
    whole.cache.write(whole.cache.slots(whole.table[0], np.arange(41)), k, v)
    ring, table = ts.KVCache(3, page_size, 2, 40), np.arange(11)[None] % 3
    ring.write(ring.slots(table[0], np.arange(41)), k, v)
    assert_close(
        ts.paged_attention(whole.q, ring, table, [41], [3], window=window), whole.expected(window=window)[0]
    )


def test_pages_before_the_window_may_be_freed():
    case = make_case([43], [2])
    expected = case.expected(window=7)[0]
    case.table[0, :7] = -1
    assert_close(case.run(window=7)[0], expected)


def test_int8_queries():
    case = make_case([30], [4], dtype="int8")
    case.check(q_dtype="int8")
    case.q = np.rint(case.q * 30).astype(np.int8)
    case.check(q_scale=np.full((4, 6), 1 / 30))


@pytest.mark.parametrize("options", [{}, {"window": 21}, {"chunk": 32}, {"causal": False}])
def test_the_trace_matches_the_plan(options):
    case = make_case([100, 0, 77], [40, 1, 3])
    schedule = ts.Schedule(tile_q=20, tile_kv=12, split_kv=30, task_heads=1)
    with ts.record_trace() as traces:
        case.run(schedule=schedule, **options)
    problem = ts.Attention(batch=3, kv_len=case.kv_lens, q_len=case.q_lens, heads=6, kv_heads=2, **options)
    plan = plan_attention(problem, schedule)
    (trace,), tasks = traces, plan.tasks()
    assert (trace.tasks == tasks).all()
    assert (trace.tiles == np.bincount(plan.kv_tiles(tasks)[0], minlength=len(tasks))).all()
    assert (trace.end_us >= trace.start_us).all()


def test_many_splits_of_a_prefill_run_in_bounded_waves(monkeypatch):
    monkeypatch.setattr("tilescope.kernels.attention_launch._WAVE_PARTIAL_BYTES", 1 << 14)
    make_case([90], [90]).check(schedule=ts.Schedule(tile_q=9, split_kv=4))


def test_memory_does_not_grow_with_queries_times_keys():
    case = make_case([1500], [1500], heads=1, kv_heads=1, head_dim=4, page_size=64)
    tracemalloc.start()
    case.run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1500 * 1500 / 4


def test_a_long_sequence_stays_accurate():
    make_case([40_000], heads=2, kv_heads=1, head_dim=16, page_size=256).check(
        schedule=ts.Schedule(split_kv=0)
    )
