"""Quantised weights, packed once for the matmul kernel."""

from functools import cached_property
from typing import Any

import numpy as np

from tilescope.kernels import native
from tilescope.kernels.arrays import (
    F32,
    Array,
    aligned_zeros,
    broadcast,
    contiguous,
    contiguous_floats,
    is_float,
    numbers,
)
from tilescope.kernels.native import FORMAT_CODES, ffi, pointer
from tilescope.plan.tiling import ceil_div
from tilescope.spec.errors import InputError
from tilescope.spec.limits import MAX_BATCH, MAX_DIMENSION

_INT8 = np.dtype(np.int8)
_PACK_WORK = 16  # packing one weight takes about as long as this many multiply-adds


class PackedWeights:
    """A weight is (code - zero_point) * scale. Made by `quantize`."""

    def __init__(
        self, weights: Array, bits: int, group: int, scale: Array, zero: Array | None, given: bool
    ) -> None:
        self._shape, self._bits, self._group = weights.shape, bits, group
        self._build = native.build()
        *_, n, k = weights.shape
        self._batch = weights.size // (n * k)
        self._native = ffi.new("ts_packed *", {"bits": bits, "n": n, "k": k, "group": group})
        size = self._batch * self._build.packed_bytes(self._native)
        self._codes = aligned_zeros("the packed weights", (size,), np.dtype(np.uint8))
        self._native.codes = pointer(self._codes)

        source, dtype = (
            (contiguous(weights, _INT8), "int8") if weights.dtype == _INT8 else contiguous_floats(weights)
        )
        how = ffi.new("ts_quantizer *", [bits, zero is None, given, pointer(scale), pointer(zero)])
        threads = native.threads_worth(None, weights.size * _PACK_WORK)
        native.succeeded(
            self._build.pack_weights(
                self._native, how, pointer(source), FORMAT_CODES[dtype], self._batch, threads
            )
        )
        self._scale = self._by_panel(scale)
        self._zero = None if zero is None else self._by_panel(zero)
        self._native.scale, self._native.zero = pointer(self._scale), pointer(self._zero)
        self._plain_codes = dtype == "int8" and zero is None and not given

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def bits(self) -> int:
        return self._bits

    @property
    def group(self) -> int:
        """Inputs that share a scale."""
        return self._group

    @property
    def scale(self) -> Array:
        """[..., N, groups]"""
        return self._by_row(self._scale)

    @property
    def zero_point(self) -> Array | None:
        return None if self._zero is None else self._by_row(self._zero)

    @property
    def nbytes(self) -> int:
        return self._codes.nbytes + self._scale.nbytes * (1 if self._zero is None else 2)

    def __repr__(self) -> str:
        return f"PackedWeights(shape={self._shape}, bits={self._bits}, group={self._group})"

    def codes(self) -> Array:
        codes = np.empty(self._shape, np.int8)
        native.succeeded(self._build.unpack_weights(self._native, self._batch, pointer(codes)))
        return codes

    def dequantize(self) -> Array:
        """The stored weights as float32."""
        weights, k = self.codes().astype(F32), self._shape[-1]
        if (zero := self.zero_point) is not None:
            weights -= zero.repeat(self._group, axis=-1)[..., :k]
        weights *= self.scale.repeat(self._group, axis=-1)[..., :k]
        return weights

    @cached_property
    def _row_sums(self) -> Array:
        """[batch, 1, N]: what an activation's zero point is multiplied by."""
        return np.asarray(self.dequantize().sum(axis=-1, dtype=np.float64).reshape(self._batch, 1, -1), F32)

    def _by_panel(self, terms: Array) -> Array:
        """[..., N, groups] -> [batch, panel, group, column of the panel]"""
        n, groups = terms.shape[-2:]
        panel = self._build.panel
        padded = np.pad(terms.reshape(-1, n, groups), [(0, 0), (0, -n % panel), (0, 0)])
        packed = aligned_zeros("the scales", (self._batch, ceil_div(n, panel), groups, panel), F32)
        packed[:] = padded.reshape(self._batch, -1, panel, groups).swapaxes(2, 3)
        return packed

    def _by_row(self, packed: Array) -> Array:
        rows = packed.swapaxes(2, 3).reshape(self._batch, -1, packed.shape[2])[:, : self._shape[-2]]
        return rows.reshape(*self._shape[:-1], -1).copy()


def quantize(
    weights: Any,
    bits: int = 8,
    group: int | None = None,
    *,
    symmetric: bool = True,
    scale: Any = None,
    zero_point: Any = None,
) -> PackedWeights:
    """Quantises and packs [N, K] or [batch, N, K] weights, with a scale for each row or each `group` of it.

    int8 input is taken as codes, with scale 1 unless one is given.
    """
    weights = numbers("weights", weights)
    check_matrix("weights", weights.shape, "N, K")
    if not isinstance(bits, int | np.integer) or bits not in (4, 8):
        raise InputError(f"bits is {bits!r}; use 4 or 8")
    if group is not None and (
        isinstance(group, bool) or not isinstance(group, int | np.integer) or group < 1
    ):
        raise InputError(f"group is {group!r}; give a positive whole number, or None for a scale per row")
    highest = 2 ** (int(bits) - 1) - 1
    are_codes = weights.dtype == _INT8
    if not are_codes and not is_float(weights):
        raise InputError(f"weights has dtype {weights.dtype}; give floats, or int8 codes")
    if are_codes and bits == 4 and not (weights.min() >= -8 and weights.max() <= 7):
        raise InputError("weights holds int8 codes outside -8 to 7, which need bits=8")
    if zero_point is not None and scale is None and not are_codes:
        raise InputError("zero_point needs scale; pass symmetric=False to have both computed")

    group = min(int(group or MAX_DIMENSION), weights.shape[-1])
    shape = (*weights.shape[:-1], ceil_div(weights.shape[-1], group))
    scales = np.ones(shape, F32) if scale is None else _per_group("scale", scale, shape)
    zeros = None if symmetric or are_codes or scale is not None else np.zeros(shape, F32)
    if zero_point is not None:
        zeros = check_zero_point("zero_point", _per_group("zero_point", zero_point, shape), highest)
    if scale is not None and not are_codes and not (scales > 0).all():
        raise InputError("scale must be positive")
    packed = PackedWeights(weights, int(bits), group, scales, zeros, given=scale is not None)
    if not np.isfinite(scales).all() or (
        scale is not None and not are_codes and not np.isfinite(weights).all()
    ):
        raise InputError("weights holds NaN or infinity, which no code can stand for")
    return packed


def check_matrix(name: str, shape: tuple[int, ...], axes: str) -> None:
    if len(shape) not in (2, 3) or min(shape) < 1:
        raise InputError(f"{name} has shape {shape}, but must be [{axes}] or [batch, {axes}], and not empty")
    if max(shape[-2:]) > MAX_DIMENSION or (len(shape) == 3 and shape[0] > MAX_BATCH):
        raise InputError(
            f"{name} has shape {shape}; the limits are {MAX_BATCH:,} for batch and {MAX_DIMENSION:,}"
        )


def check_zero_point(name: str, zeros: Array, highest: int) -> Array:
    if (zeros != zeros.round().clip(-highest - 1, highest)).any():
        raise InputError(f"{name} must be a whole number from {-highest - 1} to {highest}")
    return zeros


def _per_group(name: str, given: Any, shape: tuple[int, ...]) -> Array:
    terms = numbers(name, given)
    return broadcast(name, terms[..., None] if terms.ndim < len(shape) else terms, shape, "N, groups")
