"""A matmul made ready for C: its plan in waves, and calls that can be run again on the same arrays."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tilescope.kernels import native
from tilescope.kernels.arrays import (
    F32,
    FLOAT_FORMATS,
    Array,
    broadcast,
    check_size,
    contiguous,
)
from tilescope.kernels.grid_waves import GridWaves
from tilescope.kernels.native import BYTES, FLOATS, FORMAT_CODES, ffi, pointer
from tilescope.kernels.weights import PackedWeights, check_matrix, check_zero_point
from tilescope.plan.grid import plan_grid
from tilescope.spec.errors import InputError
from tilescope.spec.limits import MAX_SCRATCH_BYTES
from tilescope.spec.problem import Matmul
from tilescope.spec.schedule import Schedule

_INT8, _INT32 = np.dtype(np.int8), np.dtype(np.int32)
_SAFE_INPUTS = 131_000  # a sum of this many products of int8 values fits int32, even with a step's rounding
_FEW_EXPERT_ROWS = 32  # with more, planning anew costs little beside the call. No default tile is lower
_WAVE_WORK = 4e10  # multiply-adds for each thread between two chances to hear Ctrl-C

Shape = tuple[int, ...]
ExpertRows = tuple[int, ...] | None


class _Launch(NamedTuple):
    """A matmul plan made ready for C."""

    waves: GridWaves
    shape: tuple[int, int, int, int]  # of the result: splits, batch, M, N
    threads: int
    experts: Array | None = None  # those that have rows; the waves were planned for them alone
    heights: Array | None = None  # their rows, if the waves were planned for as many as the busiest has

    def run(self, kernel: Any, *arguments: Any) -> None:
        waves = self.waves if self.experts is None else self.waves.on_experts(self.experts, self.heights)
        native.run_waves(kernel, waves, *arguments)


def _launch(
    x_shape: Shape, w_shape: Shape, expert_rows: ExpertRows, schedule: Schedule | None, *settings: Any
) -> _Launch:
    """Each decode call routes anew, but one plan serves all with as many busy experts and as many rows."""
    if expert_rows is None:
        return _planned(x_shape, w_shape, None, schedule, *settings)
    if len(x_shape) != 2 or w_shape != (len(expert_rows), *w_shape[-2:-1], x_shape[-1]):
        raise InputError(
            f"x is {x_shape} and w is {w_shape}, but with {len(expert_rows)} expert_rows they must be "
            f"[M, K] and [{len(expert_rows)}, N, K]"
        )
    busy = [expert for expert, rows in enumerate(expert_rows) if rows] or [0]
    counts = tuple(filter(None, expert_rows)) or (0,)
    experts, w_shape, most = np.array(busy, np.int32), (len(busy), *w_shape[1:]), max(counts)
    is_few = most <= min(_FEW_EXPERT_ROWS, (schedule and schedule.tile_m) or most)
    if is_few and 0 < min(counts) < most and sum(counts) == x_shape[0]:
        even = _planned((len(busy) * most, x_shape[1]), w_shape, (most,) * len(busy), schedule, *settings)
        shape = (*even.shape[:2], x_shape[0], even.shape[3])
        return _Launch(even.waves, shape, even.threads, experts, np.array(counts, np.int32))
    waves, shape, threads, *_ = _planned(x_shape, w_shape, counts, schedule, *settings)
    return _Launch(waves, shape, threads, experts)


@lru_cache(maxsize=256)
def _planned(
    x_shape: Shape,
    w_shape: Shape,
    expert_rows: ExpertRows,
    schedule: Schedule | None,
    dtype: Any,
    threads: int,
    exact: bool,
    transposed: bool,
) -> _Launch:
    check_matrix("x", x_shape, "M, K")
    check_matrix("w", w_shape, "N, K")
    if expert_rows is None and (x_shape[-1] != w_shape[-1] or x_shape[:-2] != w_shape[:-2]):
        raise InputError(
            f"x is {x_shape} and w is {w_shape}, but they must be [M, K] and [N, K], with one batch"
        )
    batch, (m, k), n = x_shape[0] if len(x_shape) == 3 else 1, x_shape[-2:], w_shape[-2]
    problem = Matmul(m=m, n=n, k=k, batch=batch, dtype=dtype, transpose_w=transposed, expert_rows=expert_rows)
    plan = plan_grid(problem, schedule, threads)
    if exact and plan.tile[2] > _SAFE_INPUTS:
        plan = plan_grid(problem, plan.schedule.replace(split_k=1 << 16), threads)
    splits = plan.grid[2]
    size = 4 * splits * batch * m * n
    check_size("the result", size)
    if splits > 1:
        check_size("the partial results; use a larger split_k. They", size, MAX_SCRATCH_BYTES)

    rows = sum(max(count, 4) for count in expert_rows or (m,))  # under four, loading the weights is the cost
    used_threads = native.threads_worth(threads, batch * rows * n * k)
    fields = {
        "tile_k": plan.tile_k, "threads": used_threads, "n": n, "rows": batch * m,
        "batch_rows": 0 if expert_rows else m, "integer_x": problem.activation_bits == 8, "exact": exact,
    }  # fmt: skip
    wave_tasks = threads * max(4, int(_WAVE_WORK / math.prod(plan.tile)))
    return _Launch(GridWaves(plan, wave_tasks, "ts_matmul_plan", fields), (splits, batch, m, n), used_threads)


def as_int32(sums: Array) -> Array:
    if sums.min() < -(2**31) or sums.max() >= 2**31:
        raise InputError("a sum does not fit int32; give x_scale=1 to get float32 results")
    return sums.astype(np.int32)


def _joined(splits: Array) -> Array:
    if len(splits) == 1:
        return np.asarray(splits[0])
    return as_int32(splits.sum(axis=0, dtype=np.int64)) if splits.dtype == _INT32 else splits.sum(axis=0)


class PlainCall:
    """x times a float array. `run` reads `source`, which is x unless that had to be converted."""

    def __init__(
        self, x: Array, w: Array, schedule: Schedule | None, threads: int, expert_rows: ExpertRows = None
    ) -> None:
        dtype = w.dtype if w.dtype in FLOAT_FORMATS else F32
        if w.dtype != dtype or w.itemsize not in w.strides[-2:]:
            w = contiguous(w, dtype)
        transposed = w.ndim > 1 and w.strides[-1] != w.itemsize and w.shape[-1] > 1
        self._launch = _launch(
            x.shape, w.shape, expert_rows, schedule, FLOAT_FORMATS[dtype], threads, False, transposed
        )
        plane = ffi.new("ts_plane *")
        plane.codes, plane.format = pointer(w), FORMAT_CODES[FLOAT_FORMATS[dtype]]
        plane.head_stride, plane.row_stride = w.strides[0], w.strides[-1 if transposed else -2]
        self.source, self._w, self._out = contiguous(x), w, native.output(self._launch.shape, F32)
        self._kernel = native.build().float_matmul
        self._arguments = plane, transposed, _floats(self.source), x.shape[-1], _floats(self._out)

    def run(self) -> Array:
        """[batch, M, N]. The next run may overwrite it."""
        self._launch.run(self._kernel, *self._arguments)
        return _joined(self._out)


class PackedCall:
    """As PlainCall, for quantised weights. `scale` and `zero` are the activations'."""

    def __init__(
        self,
        x: Array,
        w: PackedWeights,
        schedule: Schedule | None,
        threads: int,
        activations: str | None = None,
        scale: Any = None,
        zero: Any = None,
        expert_rows: ExpertRows = None,
    ) -> None:
        are_codes = x.dtype == _INT8
        integer = are_codes or activations is not None
        exact = are_codes and w._plain_codes and scale is None and zero is None
        dtype = f"w{w.bits}a{8 if integer else 16}"
        self._launch = launch = _launch(x.shape, w.shape, expert_rows, schedule, dtype, threads, exact, False)
        row_shape, rows = x.shape[:-1], x.size // x.shape[-1]

        given = scale is not None
        if zero is not None:
            if not given and not are_codes:
                raise InputError(
                    "x_zero_point needs x_scale; use activations='int8-asymmetric' to compute both"
                )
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

        self._w, self._scale, self._zero, self._expert_rows = w, scale, zero, expert_rows
        self.source = contiguous(x, _INT8 if are_codes else F32)
        self._out = native.output(launch.shape, _INT32 if exact else F32)
        row_bytes = w._build.activation_row_bytes(w._native, integer)
        packed_x = ffi.from_buffer(BYTES, np.empty(rows * row_bytes, np.uint8))
        source = ffi.from_buffer(BYTES, self.source), FORMAT_CODES["int8" if are_codes else "f32"]
        self._packing = w._native, quantizer, *source, rows, packed_x, launch.threads
        self._arguments = w._native, packed_x, _floats(scale), ffi.from_buffer(self._out)

    def run(self) -> Array:
        kernels = self._w._build
        native.succeeded(kernels.pack_activations(*self._packing))
        self._launch.run(kernels.packed_matmul, *self._arguments)
        y = _joined(self._out)
        if self._zero is not None:
            offsets = self._zero if self._scale is None else self._zero * self._scale
            sums = self._w._row_sums
            if self._expert_rows:
                sums = sums[:, 0].repeat(self._expert_rows, axis=0)
            y -= offsets.reshape(len(y), -1, 1) * sums
        return y


def _floats(array: Array | None) -> Any:
    return ffi.NULL if array is None else ffi.from_buffer(FLOATS, array)
