"""The last stage of a row operation when its result is quantised."""

from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

import numpy as np

from tilescope.kernels.arrays import F32, Array, numbers
from tilescope.kernels.native import ffi, lib, output, pointer
from tilescope.kernels.row_launch import INT8, RowKernel
from tilescope.kernels.weights import check_zero_point
from tilescope.plan.tiling import ceil_div
from tilescope.spec.errors import InputError
from tilescope.spec.problem import ScaleSharing

_LEAST_RANGE = 1e-35  # as in C: it keeps an all-zero tensor from giving 0 / 0


@dataclass(frozen=True, eq=False)
class Quantizer:
    """code = round(value * smoothing / scale) + zero_point, saturated. With a `scale` it is static."""

    bits: int = 8
    per: str = "row"  # what shares a computed scale: a row, a channel or the tensor
    group: int | None = None  # columns of a row that share a scale
    symmetric: bool = True
    scale: Any = None  # broadcasts to [..., width], or with `group` to [..., groups]
    zero_point: Any = None
    smoothing: Any = None  # [width]

    def __post_init__(self) -> None:
        if not isinstance(self.bits, int | np.integer) or not 2 <= self.bits <= 8:
            raise InputError(f"bits is {self.bits!r}; give a whole number from 2 to 8")
        if not isinstance(self.per, str) or self.per not in get_args(ScaleSharing):
            raise InputError(f"per is {self.per!r}; use one of {', '.join(get_args(ScaleSharing))}")
        if self.per != "row" and (self.per == "group") != (self.group is not None):
            raise InputError("group needs per='row' or 'group', and per='group' needs a group")
        if self.zero_point is not None and self.scale is None:
            raise InputError("zero_point needs scale; pass symmetric=False to have both computed")


class Codes(NamedTuple):
    """A value is (code - zero_point) * scale. `dequantize(*codes)` gives the values back."""

    codes: Array  # int8, one to a byte
    scale: Array  # broadcasts to [..., width], or with `group` to [..., groups]
    zero_point: Array | None
    group: int | None


def group_size(group: Any, width: int) -> int:
    if isinstance(group, bool) or not isinstance(group, int | np.integer) or group < 1:
        raise InputError(f"group is {group!r}; give a positive whole number, or None")
    return min(int(group), width)


def run_into_codes(kernel: RowKernel, how: Quantizer, total: Array | None) -> Codes:
    if not isinstance(how, Quantizer):
        raise InputError(f"quantize is a {type(how).__name__}; give a Quantizer, or None")
    width, highest = kernel.shape[-1], 2 ** (int(how.bits) - 1) - 1
    group = 1 if how.group is None else group_size(how.group, width)
    dynamic = how.scale is None and how.per in ("row", "group")
    if dynamic:
        group = width if how.group is None else group
        scale = np.empty((*kernel.shape[:-1], ceil_div(width, group)), F32)
        zero = None if how.symmetric else np.empty_like(scale)
        settings = [how.bits, zero is None, False, pointer(scale), pointer(zero)]
        kernel.fields |= {"dynamic": ffi.new("ts_quantizer *", settings), "group": group}
    elif how.scale is None:
        scale, zero = _across_rows(kernel, how, highest)
    else:
        scale, zero = _given(how, highest)
    kernel.fields["bits"] = how.bits
    kernel.read("smoothing", "smoothing", how.smoothing)
    kernel.read("out_scale", "scale", scale, group=group)
    kernel.read("out_zero", "zero_point", zero, group=group)
    codes = output(kernel.shape, INT8)
    if kernel.run(codes, total) and not dynamic:  # a row's own scale is NaN instead
        raise InputError("x holds NaN, which no code can stand for")
    return Codes(codes, scale, zero, how.group)


def _given(how: Quantizer, highest: int) -> tuple[Array, Array | None]:
    scale = numbers("scale", how.scale).astype(F32)
    if not ((scale > 0) & (scale < np.inf)).all():
        raise InputError("scale must be positive and finite")
    if how.zero_point is None:
        return scale, None
    return scale, check_zero_point("zero_point", numbers("zero_point", how.zero_point).astype(F32), highest)


def _across_rows(kernel: RowKernel, how: Quantizer, highest: int) -> tuple[Array, Array | None]:
    """Scales that depend on every row. No task sees them all, so they are found first."""
    if kernel.fields["kind"] != lib.TS_COPY:
        raise InputError(
            f"per={how.per!r} needs all rows at once; give a scale, or call quantize_rows afterwards"
        )
    values = np.empty(kernel.shape, F32)
    kernel.read("smoothing", "smoothing", how.smoothing)
    kernel.run(values)
    axes = None if how.per == "tensor" else tuple(range(values.ndim - 1))
    lowest, top = (np.asarray(end(values, axes, initial=0), np.float64) for end in (np.min, np.max))
    if not np.isfinite(top - lowest).all():
        raise InputError("x holds NaN or infinity, which no code can stand for")
    if how.symmetric:
        return np.asarray(np.maximum(-lowest, top).clip(_LEAST_RANGE) / highest, F32), None
    scale = np.asarray(((top - lowest) / (2 * highest + 1)).clip(_LEAST_RANGE), F32)
    return scale, np.asarray(-highest - 1 - np.rint(lowest / scale), F32)
