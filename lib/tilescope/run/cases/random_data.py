"""Seeded tensors. Each is made on demand from its own stream, so none has to be kept."""

import zlib
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tilescope.kernels.arrays import Array
from tilescope.spec.experiment import DataKind

_POOL = 1 << 18
_OUTLIER_SHARE = 32  # one channel in this many
_OUTLIER_SPREAD, _OUTLIER_MEAN = 4.0, 24.0  # like real keys: large, and of one sign along the tokens
# exp overflows float32 at a score of 88. A block of 32 such activations overflows a float16 sum.
_LARGE = {"q": 64.0, "x": 4096.0}


@dataclass(frozen=True)
class RandomData:
    kind: DataKind
    seed: int

    def rng(self, name: str, index: int = 0) -> np.random.Generator:
        return np.random.default_rng([self.seed, zlib.crc32(name.encode()), index])

    def tensor(self, name: str, index: int, shape: tuple[int, ...]) -> Array:
        """float32. `index` is the sequence, or the place in a matmul's batch."""
        values = _gaussian(self.rng(name, index), shape)
        if self.kind == "large" and name in _LARGE:
            values *= _LARGE[name]
        if self.kind == "outliers" and name in ("k", "x"):
            rng, width = self.rng("outliers"), shape[-1]  # the same channels in every sequence
            channels = rng.choice(width, max(1, width // _OUTLIER_SHARE), replace=False)
            means = rng.choice([-_OUTLIER_MEAN, _OUTLIER_MEAN], len(channels))
            values[..., channels] = values[..., channels] * _OUTLIER_SPREAD + means
        if name == "w":
            values *= shape[-1] ** -0.5
        return values


def _gaussian(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """A large tensor's rows are windows into one pool of draws, which is ten times as fast as drawing all.

    Windows that start at different places are uncorrelated, column by column.
    """
    rows, width = int(np.prod(shape[:-1])), shape[-1]
    pool = max(_POOL, 8 * rows) + width
    if rows * width <= pool:
        return rng.standard_normal(shape, np.float32)
    windows = sliding_window_view(rng.standard_normal(pool, np.float32), width)
    return np.asarray(windows[rng.choice(len(windows), rows, replace=False)]).reshape(shape)


def away_from_ties(values: Array, step: Array | float) -> Array:
    """Lifts values that lie within a thousandth of a step of halfway between two codes.

    There, float32 and float64 may round to different codes and both be right.
    """
    place = values / np.where(np.equal(step, 0), 1, step)
    from_tie = place - np.floor(place) - 0.5
    return np.where(np.abs(from_tie) < 1e-3, values + (1e-3 - from_tie) * step, values).astype(np.float32)
