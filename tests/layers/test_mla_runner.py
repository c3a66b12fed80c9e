import gc
import weakref

import numpy as np
import pytest

import tilescope as ts
from tilescope.run.cases.mla import random_weights

LAYER = ts.MlaLayer(heads=3, hidden=40, q_lora_rank=24, kv_lora_rank=32, rope_dim=8, page_size=4)
WEIGHTS = random_weights(LAYER, 0).named
TABLE = np.array([[5, 2, 0], [1, 7, 3]])
X = np.ones((2, 40), np.float32)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"pairing": "interleaved"},
        {"int8_query": True, "int8_output": True, "cache_dtype": "int4"},
        {"heads": 1},
    ],
    ids=str,
)
def test_a_replayed_step_has_the_bits_of_a_fresh_one(fields):
    layer, rng = LAYER.replace(**fields), np.random.default_rng(0)
    weights, schedules = (
        random_weights(layer, 0).named,
        {"q_norm": ts.Schedule(tile_n=5), "o": ts.Schedule(split_k=8)},
    )
    runner = ts.MlaRunner(layer, weights, schedules=schedules)
    caches, outputs, wanted = [runner.new_cache(8) for _ in range(4)], [], []
    for step in range(20):
        x, kv_lens, own = rng.normal(size=(2, 40)), [step // 2 + 1] * 2, step % 2
        outputs.append(runner(x, caches[own], TABLE, kv_lens))
        wanted.append(ts.MlaRunner(layer, weights, schedules=schedules)(x, caches[2 + own], TABLE, kv_lens))
    assert np.isfinite(outputs).all() and np.array_equal(outputs, wanted)


def test_a_prefill_equals_its_tokens_one_by_one():
    runner, x = (
        ts.MlaRunner(LAYER.replace(dtype="f32"), WEIGHTS),
        np.random.default_rng(1).normal(size=(9, 40)),
    )
    whole = runner(x, runner.new_cache(8), TABLE, [9, 0], [9, 0])
    cache = runner.new_cache(8)
    singly = [runner(x[[token]], cache, TABLE[:1], [token + 1])[0] for token in range(9)]
    np.testing.assert_allclose(singly, whole, atol=1e-5)


def test_the_runner_does_not_keep_a_cache_alive():
    runner = ts.MlaRunner(LAYER, WEIGHTS)
    cache = runner.new_cache(8)
    for length in (1, 2):
        runner(X, cache, TABLE, [length] * 2)
    alive = weakref.ref(cache)
    del cache
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": X[:, 1:]}, "x is"),
        ({"x": X[:1]}, "add up to 2"),
        ({"cache": ts.KVCache(8, 4, 1, 40)}, "latent_dim"),
        ({"kv_lens": [1, 13]}, "12 slots"),
        ({"kv_lens": [0, 1]}, "include the new tokens"),
        ({"kv_lens": [1]}, "a length for each"),
        ({"block_table": [[1], [-1]]}, "slot of its own"),
        ({"block_table": [[1], [1]]}, "slot of its own"),
        ({"cos": X}, "both or neither"),
        ({"cos": X, "sin": X}, "cos has shape"),
        ({"indices": [[0], [0]]}, "top_k"),
    ],
)
def test_bad_calls_are_named(changes, message):
    runner = ts.MlaRunner(LAYER, WEIGHTS)
    with pytest.raises(ts.InputError, match=message):
        runner(**{"x": X, "cache": runner.new_cache(8), "block_table": TABLE, "kv_lens": [1, 1]} | changes)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (WEIGHTS | {"o_proj.bias": X[0]}, "no weight 'o_proj.bias'"),
        (WEIGHTS | {"o_proj.weight": X}, "o_proj.weight has shape"),
        (WEIGHTS | {"o_proj.weight": WEIGHTS["o_proj.weight"].astype(np.int8)}, "int8 projection"),
        ({}, "is missing"),
    ],
)
def test_bad_weights_are_named(weights, message):
    with pytest.raises(ts.InputError, match=message):
        ts.MlaRunner(LAYER, weights)
