import numpy as np
import pytest

import tilescope as ts
from experiments import kernel_verdict, make
from tilescope.check import reference


def attend(q, heads):
    """Each KV head is a sequence of its own, here with pages of one token."""
    cache = ts.KVCache(len(heads.k), 1, 1, heads.k.shape[-1], "f32")
    cache.write(np.arange(len(heads.k)), heads.k, heads.v)
    positions, starts = np.arange(heads.kv_lens.max()), heads.kv_lens.cumsum() - heads.kv_lens
    table = np.where(positions < heads.kv_lens[:, None], starts[:, None] + positions, -1)
    grouped = q.reshape(len(heads.kv_lens), -1, q.shape[-1])
    return ts.paged_attention(grouped, cache, table, heads.kv_lens, bias=heads.bias).reshape(q.shape)


def test_keeping_the_last_tokens_is_a_window_for_each_head():
    rng = np.random.default_rng(0)
    q, (k, v) = rng.normal(size=(1, 4, 8)), rng.normal(size=(2, 20, 2, 8))
    out = attend(q, ts.keep_last_tokens(k, v, [5, 99]))
    np.testing.assert_allclose(out[:, :2], reference.attention(q, k, v, window=5)[0][:, :2], atol=1e-5)
    np.testing.assert_allclose(out[:, 2:], reference.attention(q, k, v)[0][:, 2:], atol=1e-5)


def test_collapsing_equal_keys_loses_nothing():
    rng = np.random.default_rng(0)
    q, (k, v) = rng.normal(size=(1, 4, 8)), rng.normal(size=(2, 20, 2, 8))
    k[3:15, 0] = k[3, 0]
    heads = ts.collapse_tokens(k, v, offset=[3, -1], count=12)
    assert heads.kv_lens.tolist() == [9, 20]
    np.testing.assert_allclose(attend(q, heads), reference.attention(q, k, v)[0], atol=1e-5)


def test_bad_counts_are_refused():
    k = np.zeros((20, 2, 8))
    with pytest.raises(ts.InputError, match="past its 20 tokens"):
        ts.collapse_tokens(k, k, offset=10, count=11)
    with pytest.raises(ts.InputError, match="each of 2 heads"):
        ts.keep_last_tokens(k, k, [1, 2, 3])


def test_dropped_tokens_count_as_storage_loss():
    verdict = kernel_verdict(make(dtype="f32", head_keep=[16, 256]))
    assert verdict.ok and verdict.storage_error > 0.1
    assert kernel_verdict(make(dtype="f32", head_keep=[256, 256])).storage_error < 1e-12
