"""Joins attention results that were computed over separate sets of keys."""

from typing import Any

import numpy as np

from tilescope.kernels.arrays import Array, numbers
from tilescope.spec.errors import InputError


def merge_states(outs: Any, lses: Any) -> tuple[Array, Array]:
    """outs[i] is [..., width] and lses[i] is [...], in natural log. An LSE of -inf marks an empty state."""
    try:
        parts = [numbers("outs", out) for out in outs]
        logs = [numbers("lses", lse).astype(np.float64) for lse in lses]
    except TypeError:
        raise InputError("outs and lses must each be a sequence of arrays") from None
    if not parts or len(parts) != len(logs):
        raise InputError(f"outs has {len(parts)} states and lses has {len(logs)}; give one or more of each")
    for index, (out, lse) in enumerate(zip(parts, logs, strict=True)):
        if out.shape != parts[0].shape or out.ndim == 0 or lse.shape != out.shape[:-1]:
            raise InputError(
                f"outs[{index}] has shape {out.shape} and lses[{index}] has {lse.shape}; "
                f"every out must be shaped like the first, and every lse like it without the last axis"
            )
    stacked = np.array(logs)
    if np.isposinf(stacked).any():
        raise InputError("lses holds +inf; an empty state has an LSE of -inf")
    largest = stacked.max(axis=0)
    weights = np.exp(stacked - np.where(np.isneginf(largest), 0, largest))
    total = weights.sum(axis=0)
    weights = (weights / np.where(total == 0, 1, total)).astype(np.float32)[..., None]
    merged = np.zeros(parts[0].shape, np.float32)
    for out, weight in zip(parts, weights, strict=True):
        merged += weight * np.where(weight == 0, 0, out.astype(np.float32, copy=False))  # empty may hold NaN
    with np.errstate(divide="ignore"):
        return merged, np.asarray(largest + np.log(total), np.float32)
