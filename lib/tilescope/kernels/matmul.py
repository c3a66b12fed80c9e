"""Matmul on plain or quantised weights: the public call."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from tilescope.kernels import native
from tilescope.kernels.arrays import (
    F32,
    FLOAT_FORMATS,
    Array,
    as_array,
    broadcast,
    check_size,
    contiguous,
    is_float,
    numbers,
)
from tilescope.kernels.native import BYTES, FLOATS, FORMAT_CODES, Wave, ffi, pointer
from tilescope.kernels.weights import PackedWeights, check_matrix, check_zero_point, quantize
from tilescope.plan.grid import plan_grid
from tilescope.spec.dispatch import DispatchTable, dispatched
from tilescope.spec.errors import InputError
from tilescope.spec.limits import MAX_SCRATCH_BYTES
from tilescope.spec.problem import Matmul
from tilescope.spec.schedule import Schedule

_INT8, _INT32 = np.dtype(np.int8), np.dtype(np.int32)
_ACTIVATIONS = (None, "int8", "int8-asymmetric")
_SAFE_INPUTS = 131_000  # a sum of this many products of int8 values fits int32, even with a step's rounding
_WAVE_WORK = 4e10  # multiply-adds for each thread between two chances to hear Ctrl-C
_WAVE_TASKS = 1 << 18


class _Launch:
    """A matmul plan made ready for C."""

    def __init__(self, problem: Matmul, schedule: Schedule | None, threads: int, exact: bool) -> None:
        self.plan = plan = plan_grid(problem, schedule, threads)
        if exact and plan.tile[2] > _SAFE_INPUTS:
            self.plan = plan = plan_grid(problem, plan.schedule.replace(split_k=1 << 16), threads)
        self.shape = plan.grid[2], problem.batch, problem.m, problem.n
        size = 4 * plan.grid[2] * problem.batch * problem.m * problem.n
        check_size("the result", size)
        if plan.grid[2] > 1:
            check_size("the partial results; use a larger split_k. They", size, MAX_SCRATCH_BYTES)
        # Under four rows, loading the weights is the cost.
        self.threads = native.threads_worth(
            threads, problem.batch * max(problem.m, 4) * problem.n * problem.k
        )
        self._fields = {
            "tile_k": plan.tile_k, "threads": self.threads, "m": problem.m, "n": problem.n,
            "batch": problem.batch, "integer_x": problem.activation_bits == 8, "exact": exact,
        }  # fmt: skip
        task_work = plan.tile[0] * plan.tile[1] * plan.tile[2]
        self._wave_tasks = min(_WAVE_TASKS, threads * max(4, int(_WAVE_WORK / task_work)))
        self._only_wave = tuple(self._expand()) if plan.task_count <= self._wave_tasks else None

    def waves(self) -> Iterable[Wave]:
        return self._only_wave or self._expand()

    def _expand(self) -> Iterator[Wave]:
        for begin in range(0, self.plan.task_count, self._wave_tasks):
            tasks = self.plan.tasks(begin, begin + self._wave_tasks)
            fields = self._fields | {"tasks": pointer(tasks), "task_count": len(tasks)}
            yield Wave(tasks, ffi.new("ts_matmul_plan *", fields))


@lru_cache(maxsize=256)
def _launch(
    x_shape: tuple[int, ...],
    w_shape: tuple[int, ...],
    dtype: Any,
    schedule: Schedule | None,
    threads: int,
    exact: bool = False,
    transposed: bool = False,
) -> _Launch:
    check_matrix("x", x_shape, "M, K")
    check_matrix("w", w_shape, "N, K")
    if x_shape[-1] != w_shape[-1] or x_shape[:-2] != w_shape[:-2]:
        raise InputError(
            f"x is {x_shape} and w is {w_shape}, but they must be [M, K] and [N, K], with one batch"
        )
    batch = x_shape[0] if len(x_shape) == 3 else 1
    *_, m, k = x_shape
    problem = Matmul(m=m, n=w_shape[-2], k=k, batch=batch, dtype=dtype, transpose_w=transposed)
    return _Launch(problem, schedule, threads, exact)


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
) -> Array:
    """x [M, K] times w [N, K] transposed, or one such product for each entry of a leading batch axis.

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

    if isinstance(w, PackedWeights):
        y = _packed(x, w, activations, x_scale, x_zero_point, schedule, threads)
    else:
        y = _plain(x, w, schedule, threads)
    y = y.reshape(*x.shape[:-1], -1)
    if bias is not None:
        bias = numbers("bias", bias)
        if bias.shape not in (y.shape[-1:], (*y.shape[:-2], y.shape[-1])):
            raise InputError(f"bias has shape {bias.shape}, but must be [N] = [{y.shape[-1]}], or [batch, N]")
        _add("bias", y, bias[..., None, :])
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
        total[...] = _exact(total + more.astype(np.float64))  # float64 holds every int32, and cannot wrap


def _exact(sums: Array) -> Array:
    if sums.min() < -(2**31) or sums.max() >= 2**31:
        raise InputError("a sum does not fit int32; give x_scale=1 to get float32 results")
    return sums.astype(np.int32)


def _joined(splits: Array) -> Array:
    if len(splits) == 1:
        return np.asarray(splits[0])
    return _exact(splits.sum(axis=0, dtype=np.int64)) if splits.dtype == _INT32 else splits.sum(axis=0)


def _plain(x: Array, w: Array, schedule: Schedule | None, threads: int) -> Array:
    dtype = w.dtype if w.dtype in FLOAT_FORMATS else F32
    if w.dtype != dtype or w.itemsize not in w.strides[-2:]:
        w = contiguous(w, dtype)
    transposed = w.ndim > 1 and w.strides[-1] != w.itemsize and w.shape[-1] > 1
    launch = _launch(x.shape, w.shape, FLOAT_FORMATS[dtype], schedule, threads, transposed=transposed)
    plane = ffi.new("ts_plane *")
    plane.codes, plane.format = pointer(w), FORMAT_CODES[FLOAT_FORMATS[dtype]]
    plane.head_stride, plane.row_stride = w.strides[0], w.strides[-1 if transposed else -2]
    out = native.output(launch.shape, F32)
    native.run_waves(
        native.build().float_matmul, launch.waves(), plane, transposed,
        ffi.from_buffer(FLOATS, contiguous(x)), x.shape[-1], ffi.from_buffer(FLOATS, out),
    )  # fmt: skip
    return _joined(out)


def _packed(
    x: Array,
    w: PackedWeights,
    activations: str | None,
    scale: Any,
    zero: Any,
    schedule: Schedule | None,
    threads: int,
) -> Array:
    are_codes = x.dtype == _INT8
    integer = are_codes or activations is not None
    exact = are_codes and w._plain_codes and scale is None and zero is None
    launch = _launch(x.shape, w.shape, f"w{w.bits}a{8 if integer else 16}", schedule, threads, exact)
    row_shape, rows = x.shape[:-1], x.size // x.shape[-1]

    given = scale is not None
    if zero is not None:
        if not given and not are_codes:
            raise InputError("x_zero_point needs x_scale; use activations='int8-asymmetric' to compute both")
        zero = check_zero_point("x_zero_point", broadcast("x_zero_point", zero, row_shape, "M"), 127)
    if given:
        scale = broadcast("x_scale", scale, row_shape, "M")
    quantizer = ffi.NULL
    if integer and not are_codes:
        if given and not ((scale > 0).all() and np.isfinite(x).all()):
            raise InputError("static quantisation needs a positive x_scale and a finite x")
        if not given:
            scale = np.empty(row_shape, F32)
            zero = np.empty(row_shape, F32) if activations == "int8-asymmetric" else None
        quantizer = ffi.new("ts_quantizer *", [8, zero is None, given, _floats(scale), _floats(zero)])

    kernels = w._build
    source = contiguous(x, _INT8 if are_codes else F32)
    packed_x = ffi.from_buffer(
        BYTES, np.empty(rows * kernels.activation_row_bytes(w._native, integer), np.uint8)
    )
    native.succeeded(
        kernels.pack_activations(
            w._native, quantizer, ffi.from_buffer(BYTES, source),
            FORMAT_CODES["int8" if are_codes else "f32"], rows, packed_x, launch.threads,
        )
    )  # fmt: skip
    out = native.output(launch.shape, _INT32 if exact else F32)
    native.run_waves(
        kernels.packed_matmul, launch.waves(), w._native, packed_x, _floats(scale), ffi.from_buffer(out)
    )
    y = _joined(out)
    if zero is not None:
        y -= (zero if scale is None else zero * scale).reshape(len(y), -1, 1) * w._row_sums
    return y


def _floats(array: Array | None) -> Any:
    return ffi.NULL if array is None else ffi.from_buffer(FLOATS, array)
