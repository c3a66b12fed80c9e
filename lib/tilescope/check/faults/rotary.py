"""RoPE on the queries of an attention problem: on MLA's rope columns, or else on all."""

from typing import Literal

import numpy as np

from tilescope.kernels.arrays import Array
from tilescope.spec.attention import Attention
from tilescope.spec.rope import rope_tables

Pairs = Literal["half", "interleaved"]


def tables_for(positions: Array, problem: Attention) -> tuple[Array, Array]:
    """cos and sin, [token, pair]."""
    width = (problem.head_dim - (problem.latent_dim or 0)) // 2 * 2
    return rope_tables(positions, width) if width else (np.ones((len(positions), 0)),) * 2


def turned(query: Array, tables: tuple[Array, Array], pairs: Pairs) -> Array:
    """`query` is [token, ..., head_dim], and its last columns are turned."""
    result, count = query.astype(np.float32), tables[0].shape[1]
    cos, sin = (table.reshape(len(query), *[1] * (query.ndim - 2), count) for table in tables)
    part = result[..., query.shape[-1] - 2 * count :]
    x, y = np.split(part, 2, axis=-1) if pairs == "half" else (part[..., ::2], part[..., 1::2])
    x[...], y[...] = x * cos - y * sin, y * cos + x * sin
    return result
