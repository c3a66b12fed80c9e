"""Attention inputs that hide nothing: shuffled pages, NaN in unused slots, and ragged lengths."""

from dataclasses import dataclass

import numpy as np

import tilescope as ts
from tilescope.check import reference

PER_TOKEN = ("mask", "bias", "indices", "logn", "q_scale")


def assert_close(found, expected, tolerance=1e-5):
    """Relative to the largest expected value. NaN fails; equal infinities pass."""
    expected = np.asarray(expected, np.float64)
    assert found.shape == expected.shape
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * largest, equal_nan=False)


@dataclass
class Case:
    q: np.ndarray
    cache: ts.KVCache
    table: np.ndarray
    kv_lens: list
    q_lens: list

    def run(self, **options):
        options.setdefault("scale", self.q.shape[-1] ** -0.5)
        return ts.paged_attention(
            self.q, self.cache, self.table, self.kv_lens, self.q_lens, return_lse=True, **options
        )

    def stored(self, sequence):
        return self.cache.read(self.cache.slots(self.table[sequence], np.arange(self.kv_lens[sequence])))

    def expected(self, **options):
        for name in ("schedule", "threads", "shared_prefix"):
            options.pop(name, None)
        results, first = [], 0
        for sequence, count in enumerate(self.q_lens):
            rows, first = slice(first, first + count), first + count
            own = {name: given[rows] if name in PER_TOKEN else given for name, given in options.items()}
            if "active" in own:
                own["active"] = own["active"][sequence]
            results.append(reference.attention(self.q[rows], *self.stored(sequence), **own))
        return [np.concatenate(part) for part in zip(*results, strict=True)]

    def check(self, tolerance=1e-5, **options):
        for found, expected in zip(self.run(**options), self.expected(**options), strict=True):
            assert_close(found, expected, tolerance)


def make_case(kv_lens, q_lens=None, heads=6, kv_heads=2, head_dim=40, page_size=5, seed=0, **cache_options):
    rng = np.random.default_rng(seed)
    q_lens = q_lens or [1] * len(kv_lens)
    counts = [-(-length // page_size) for length in kv_lens]
    cache = ts.KVCache(sum(counts) + 3, page_size, kv_heads, head_dim, **cache_options)
    cache.fill_nan()
    free = rng.permutation(cache.pages).tolist()
    table = np.full((len(kv_lens), max(counts) + 1), -1, np.int32)
    for sequence, length in enumerate(kv_lens):
        table[sequence, : counts[sequence]] = [free.pop() for _ in range(counts[sequence])]
        k = rng.normal(0.3, size=(length, kv_heads, head_dim))
        v = None if cache.spec.latent_dim else rng.normal(0.3, size=(length, kv_heads, cache.spec.value_dim))
        cache.write(cache.slots(table[sequence], np.arange(length)), k, v)
    q = rng.normal(size=(sum(q_lens), heads, head_dim)).astype(np.float32)
    return Case(q, cache, table, list(kv_lens), list(q_lens))


def scalar_case(scores, values, page_size=4, q_len=1, dtype="f32"):
    """One head of width 1, in which key j scores scores[j]."""
    case = make_case(
        [len(scores)], [q_len], heads=1, kv_heads=1, head_dim=1, page_size=page_size, dtype=dtype
    )
    slots = case.cache.slots(case.table[0], np.arange(len(scores)))
    case.cache.write(slots, np.reshape(scores, (-1, 1, 1)), np.reshape(values, (-1, 1, 1)))
    case.q[:] = 1
    return case
