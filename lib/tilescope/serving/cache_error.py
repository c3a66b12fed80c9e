"""What a cache format does to attention, for a model whose weights are not at hand."""

from functools import lru_cache

import numpy as np

from tilescope.kernels.attention import paged_attention
from tilescope.kernels.cache import KVCache
from tilescope.spec.formats import FormatName
from tilescope.spec.models import LayerKind

_KEYS, _QUERIES = 512, 64


@lru_cache(maxsize=64)
def attention_error(kind: LayerKind, cache_dtype: FormatName) -> float:
    """The root-mean-square change in attention's output, as a share of that output with an f32 cache.

    It is measured on the kernels, with one head of the model's width. The data is Gaussian, and the scores
    have unit variance. A real model's keys have outliers, so this ranks formats but does not bound them.
    """
    random, problem = np.random.default_rng(0), kind.attention()
    width, latent = problem.head_dim, problem.latent_dim
    q = random.normal(size=(1, _QUERIES, width))
    stored = [
        random.normal(size=(_KEYS, 1, size)) for size in (width, problem.value_dim)[: 1 if latent else 2]
    ]

    def attend(dtype: FormatName) -> np.ndarray:
        cache = KVCache(
            1, _KEYS, 1, width, dtype, latent_dim=latent, v_dim=None if latent else problem.value_dim
        )
        cache.write(np.arange(_KEYS), *stored)
        return np.asarray(paged_attention(q, cache, [[0]], [_KEYS], scale=width**-0.5))

    exact = attend("f32")
    return float(np.linalg.norm(attend(cache_dtype) - exact) / np.linalg.norm(exact))
