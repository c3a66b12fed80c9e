"""Holds what a cache stored against its format's own bound.

The kernel is compared with a reference that reads the same cache, so a broken encoder or decoder would
otherwise pass as format loss. Steps are worked out here from the originals, never read from the cache.
"""

from typing import Any

import numpy as np

from tilescope.check.tolerance import storage_bound, storage_excess
from tilescope.kernels.arrays import Array
from tilescope.kernels.cache import KVCache
from tilescope.spec.formats import FORMATS, Format
from tilescope.spec.layouts import CacheSpec
from tilescope.spec.problem import Matmul

_BLOCK = 1 << 17  # elements compared at once, so that the temporaries stay in L2


def by_plane(spec: CacheSpec, k: Array, v: Array) -> list[Array]:
    """The columns of k and v that each of `spec.planes` holds."""
    columns = {"k": k, "v": v, "latent": v, "rope": k[..., spec.latent_dim :]}
    return [columns[plane.name] for plane in spec.planes]


def step_for(lowest: Any, highest: Any, stored_as: Format, offset: bool) -> Array:
    """The scale that just covers a range of values."""
    if offset:
        return np.asarray(np.maximum((highest - lowest) / (stored_as.highest - stored_as.lowest), 1e-10))
    return np.asarray(np.maximum(-lowest, highest) / stored_as.highest)


def cache_excess(cache: KVCache, given: tuple[Array, Array], held: tuple[Array, Array], live: Array) -> float:
    """`held` was read back from the last tokens of `given`. `live` [token] marks those that have a slot."""
    spec, worst = cache.spec, 0.0
    for plane, original, stored in zip(
        spec.planes, by_plane(spec, *given), by_plane(spec, *held), strict=True
    ):
        original = original[len(original) - len(stored) :]
        if not live.all():
            original, stored = original[live], stored[live]
        rows = max(1, _BLOCK // (plane.heads * plane.width))
        for begin in range(0, len(stored), rows):
            block = original[begin : begin + rows]
            step: Any = 1.0
            if plane.token_terms:
                span = block.min(axis=-1, keepdims=True), block.max(axis=-1, keepdims=True)
                step = step_for(*span, plane.format, spec.has_offset)
            elif plane.format.quantised:
                step = cache.planes[plane.name].channel_scale  # an input: the caller chose it
            bound = storage_bound(block, plane.format, step)
            worst = max(worst, storage_excess(block, stored[begin : begin + rows], bound))
    return worst


def offset_sizes(cache: KVCache, kv_heads: slice, k: Array, v: Array) -> tuple[Array, Array]:
    """Shaped like the k and v of those heads: how much larger a sum's terms are with their offsets apart."""
    spec, key_offsets = cache.spec, np.zeros_like(k)
    value_offsets = key_offsets[..., : spec.latent_dim] if spec.latent_dim else np.zeros_like(v)
    planes = zip(spec.planes, by_plane(spec, k, v), by_plane(spec, key_offsets, value_offsets), strict=True)
    for plane, values, offsets in planes:
        if plane.token_terms == 2:
            offsets[:] = np.abs(values).max(axis=-1, keepdims=True)
        elif (by_channel := cache.planes[plane.name].channel_offset) is not None:
            offsets[:] = 2 * np.abs(by_channel[kv_heads])
    return key_offsets, value_offsets


def weights_excess(problem: Matmul, original: Array, stored: Array) -> float:
    """Of some rows [n, k] of a matmul's weights."""
    if (bits := problem.weight_bits) > 8:
        return storage_excess(original, stored, storage_bound(original, FORMATS[problem.dtype]))
    starts = np.arange(0, problem.k, min(problem.group or problem.k, problem.k))
    lowest = np.minimum(np.minimum.reduceat(original, starts, axis=1), 0)
    highest = np.maximum(np.maximum.reduceat(original, starts, axis=1), 0)
    if problem.symmetric:
        step = np.maximum(-lowest, highest) / (2 ** (bits - 1) - 1)
    else:
        step = (highest - lowest) / (2**bits - 1)
    steps = step.repeat(np.diff([*starts, problem.k]), axis=1)
    return storage_excess(original, stored, storage_bound(original, FORMATS[f"int{bits}"], steps))
