"""Matmul on plain or quantised weights: the public call."""

from typing import Any

import numpy as np

from tilescope.kernels import native
from tilescope.kernels.arrays import (
    F32,
    Array,
    as_array,
    integers,
    is_float,
    numbers,
)
from tilescope.kernels.matmul_call import PackedCall, PlainCall, as_int32
from tilescope.kernels.weights import PackedWeights, quantize
from tilescope.spec.dispatch import DispatchTable, dispatched
from tilescope.spec.errors import InputError
from tilescope.spec.schedule import Schedule

_INT8 = np.dtype(np.int8)
_ACTIVATIONS = (None, "int8", "int8-asymmetric")


def matmul(
    x: Any,
    w: Any,
    activations: str | None = None,
    schedule: Schedule | DispatchTable | None = None,
    threads: int | None = None,
    *,
    x_scale: Any = None,
    x_zero_point: Any = None,
    bias: Any = None,
    accumulate: Any = None,
    transpose_x: bool = False,
    transpose_w: bool = False,
    expert_rows: Any = None,
) -> Array:
    """x [M, K] times w [N, K] transposed, or one such product for each entry of a leading batch axis.

    With `expert_rows`, w is [experts, N, K], and each expert multiplies that many rows of x, in turn.
    `w` comes from `quantize`, or is a plain array. Float x gives float32, and stays float unless
    `activations` is "int8". int8 x with int8 codes gives exact int32. docs/api.md describes the options.
    """
    if not isinstance(activations, str | None) or activations not in _ACTIVATIONS:
        raise InputError(f"activations is {activations!r}; use None, 'int8' or 'int8-asymmetric'")
    x = _operand("x", x, transpose_x)
    if schedule is not None and not isinstance(schedule, Schedule):
        schedule = dispatched(schedule, "matmul", x.shape[-2] if x.ndim > 1 else 1)
    if not isinstance(w, PackedWeights):
        w = _operand("w", w, transpose_w)
        w = quantize(w) if w.dtype == _INT8 else w
    elif transpose_w:
        raise InputError("transpose_w is for a plain array; transpose weights before quantize packs them")
    integer = activations is not None or x.dtype == _INT8
    if integer and not isinstance(w, PackedWeights):
        raise InputError("int8 activations need quantised weights; pass w through quantize")
    if not integer and (x_scale is not None or x_zero_point is not None):
        raise InputError("x_scale and x_zero_point need int8 x, or activations='int8'")
    threads = native.thread_count(threads)
    groups = None if expert_rows is None else tuple(integers("expert_rows", expert_rows, 1).tolist())

    if isinstance(w, PackedWeights):
        y = PackedCall(x, w, schedule, threads, activations, x_scale, x_zero_point, groups).run()
    else:
        y = PlainCall(x, w, schedule, threads, groups).run()
    y = y.reshape(*x.shape[:-1], -1)
    if bias is not None:
        bias = numbers("bias", bias)
        if bias.shape not in (y.shape[-1:], (*w.shape[:-2], y.shape[-1])):
            raise InputError(f"bias has shape {bias.shape}, but must be [N] = [{y.shape[-1]}], or [batch, N]")
        _add("bias", y, bias.repeat(groups, axis=0) if groups and bias.ndim == 2 else bias[..., None, :])
    if accumulate is None:
        return y
    total = as_array("accumulate", accumulate)
    if total.shape != y.shape or total.dtype != y.dtype or not total.flags.writeable:
        raise InputError(f"accumulate must be a writable {y.dtype} array of shape {y.shape}")
    _add("the product", total, y)
    return total


def _operand(name: str, given: Any, transposed: bool) -> Array:
    array = numbers(name, given)
    if array.dtype != _INT8 and not is_float(array):
        raise InputError(f"{name} has dtype {array.dtype}; give floats, or int8 codes")
    return array.swapaxes(-1, -2) if transposed and array.ndim > 1 else array


def _add(name: str, total: Array, more: Array) -> None:
    if total.dtype == F32:
        total += more.astype(F32, copy=False)
    elif is_float(more):
        raise InputError(f"{name} is {more.dtype}, but the result is exact int32; give integers, or x_scale")
    else:
        total[...] = as_int32(total + more.astype(np.float64))  # float64 holds every int32, and cannot wrap
