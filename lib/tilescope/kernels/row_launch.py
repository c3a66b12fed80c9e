"""One call of the row kernel: its operands as C sees them, and its plan's tasks."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from tilescope.kernels import native
from tilescope.kernels.arrays import F32, FLOAT_FORMATS, Array, check_size, contiguous, numbers
from tilescope.kernels.grid_waves import GridWaves
from tilescope.kernels.native import FORMAT_CODES, ffi, lib, pointer
from tilescope.plan.grid import plan_grid
from tilescope.plan.tiling import ceil_div
from tilescope.spec.errors import InputError
from tilescope.spec.limits import MAX_DIMENSION
from tilescope.spec.problem import RowOp
from tilescope.spec.schedule import Schedule

Shape = tuple[int, ...]

INT8, INT32 = np.dtype(np.int8), np.dtype(np.int32)
_CODES = {dtype: FORMAT_CODES[name] for dtype, name in FLOAT_FORMATS.items()}
_CODES |= {INT8: lib.TS_INT8, INT32: lib.TS_INT32}
_REDUCING = (lib.TS_RMS_NORM, lib.TS_LAYER_NORM, lib.TS_SOFTMAX)
_CALL = ffi.typeof("ts_row_call *")
_ELEMENT_WORK = 8  # one value takes about as long as this many multiply-adds
_WAVE_VALUES = 1 << 28  # between two chances to hear Ctrl-C


class _Launch:
    def __init__(self, shape: Shape, schedule: Schedule | None, threads: int) -> None:
        self.rows, width = math.prod(shape[:-1]), shape[-1] if shape else 0
        if not (1 <= self.rows <= MAX_DIMENSION and 1 <= width <= MAX_DIMENSION):
            raise InputError(f"x has shape {shape}, but needs from 1 to {MAX_DIMENSION:,} rows and columns")
        check_size("the result", 4 * self.rows * width)
        plan = plan_grid(RowOp(rows=self.rows, width=width), schedule, threads)
        self.cuts_rows = plan.grid[1] > 1
        self.threads = native.threads_worth(threads, self.rows * width * _ELEMENT_WORK)
        wave_tasks = max(threads, _WAVE_VALUES // math.prod(plan.tile))
        self.waves = GridWaves(plan, wave_tasks, "ts_row_plan", {"threads": self.threads})


_launch = lru_cache(maxsize=256)(_Launch)


@dataclass(frozen=True, eq=False)
class RowCall:
    """A validated call. Running it again reads and writes the same arrays, at almost no cost in Python."""

    kernel: Any
    launch: _Launch
    fields: Any  # the ts_row_call
    arrays: list[Array]  # that it reads and writes
    held: list[object]  # whatever else it points to

    def run(self) -> None:
        if self.fields.statistics:
            whole_rows = ffi.new("ts_row_plan *", [ffi.NULL, self.launch.rows, self.launch.threads])
            native.succeeded(self.kernel(whole_rows, self.fields, ffi.NULL))
        native.run_waves(self.kernel, self.launch.waves, self.fields)


_recorded: ContextVar[list[RowCall] | None] = ContextVar("row_calls", default=None)


@contextmanager
def record_row_calls() -> Iterator[list[RowCall]]:
    calls: list[RowCall] = []
    token = _recorded.set(calls)
    try:
        yield calls
    finally:
        _recorded.reset(token)


class RowKernel:
    """Takes the operands of a call on x [..., width], then runs it. `fields` are those of a ts_row_call."""

    def __init__(self, x: Array, schedule: Schedule | None, threads: int | None, **fields: Any) -> None:
        if schedule is not None and not isinstance(schedule, Schedule):
            raise InputError(f"schedule is a {type(schedule).__name__}; give a Schedule, or None")
        self._launch = _launch(x.shape, schedule, native.thread_count(threads))
        self.x, self.shape = x, x.shape
        self.fields = fields | {"width": x.shape[-1], "inner_rows": x.shape[-2] if x.ndim > 1 else 1}
        self._inputs: dict[str, tuple[str, Array, int, int]] = {"x": ("x", x, x.shape[-1], 1)}

    def read(self, field: str, name: str, given: Any, width: int | None = None, group: int = 1) -> None:
        """An operand that broadcasts to [..., width], or to [..., groups]. None leaves its stage out."""
        if given is not None:
            self._inputs[field] = name, numbers(name, given), width or self.shape[-1], group

    def run(self, out: Array, total: Array | None = None) -> bool:
        """Fills `out`, and `total` with x + residual. Returns whether a NaN was to become a code."""
        fields, held = self.fields, []
        for field, (name, array, width, group) in self._inputs.items():
            in_place = array is out and fields["kind"] != lib.TS_ROPE
            if field not in ("out_scale", "out_zero") and not in_place and np.may_share_memory(array, out):
                array = array.copy()
            array, fields[field] = self._operand(name, array, width, group)
            held.append(array)
        target, fields["out"] = self._operand("out", out, self.shape[-1], 1, fresh=True)
        if total is not None:
            fields["sum"] = self._operand("the sum", total, self.shape[-1], 1)[1]

        statistics = None
        if self._launch.cuts_rows and (fields["kind"] in _REDUCING or "dynamic" in fields):
            statistics = np.empty((self._launch.rows, 2), F32)
            fields["statistics"] = pointer(statistics)
        arguments, others = ffi.new(_CALL, fields), [statistics, total, fields.get("dynamic")]
        call = RowCall(native.build().rows, self._launch, arguments, [*held, target], others)
        call.run()
        if (recorded := _recorded.get()) is not None:
            recorded.append(call)
        if target is not out:
            out[...] = target
        return bool(arguments.found_nan)

    def _operand(self, name: str, array: Array, width: int, group: int, fresh: bool = False) -> Any:
        """The array that C uses, and its ts_operand. With `fresh`, a stand-in need not hold its values."""
        found = _layout(name, array.shape, array.strides, array.dtype, self.shape[:-1], width, group)
        if found is None:
            dtype = (
                array.dtype if array.dtype in _CODES and _is_per_column(array.shape, width, group) else F32
            )
            if fresh:
                array = np.empty(array.shape, dtype)
            elif array.ndim > 2:
                array = contiguous(np.broadcast_to(array, (*self.shape[:-1], array.shape[-1])), dtype)
            else:
                array = contiguous(array, dtype)
            found = _layout(name, array.shape, array.strides, array.dtype, self.shape[:-1], width, group)
        assert found is not None
        return array, (pointer(array), *found)


def _is_per_column(shape: Shape, width: int, group: int) -> bool:
    return width == 1 or (group == 1 and shape[-1:] == (width,))


@lru_cache(maxsize=1024)
def _layout(
    name: str, shape: Shape, strides: Shape, dtype: np.dtype[Any], lead: Shape, width: int, group: int
) -> tuple[int, int, int, int] | None:
    """All of a ts_operand but its address, or None if C needs a copy."""
    wanted = (*lead, ceil_div(width, group))
    sizes = (1,) * (len(wanted) - len(shape)) + shape
    if len(sizes) > len(wanted) or any(
        size not in (1, full) for size, full in zip(sizes, wanted, strict=True)
    ):
        raise InputError(f"{name} has shape {shape}, but must broadcast to {wanted}")
    padded = (0,) * (len(wanted) - len(shape)) + strides
    *steps, entry_step = (step * (size > 1) for size, step in zip(sizes, padded, strict=True))
    readable = dtype in _CODES if _is_per_column(shape, width, group) else dtype == F32
    if not readable or (sizes[-1] > 1 and entry_step != dtype.itemsize):
        return None

    outer = [(size, step) for size, step in zip(lead[:-1], steps[:-1], strict=True) if size > 1]
    if any(step != size * inner for (_, step), (size, inner) in pairwise(outer)):
        return None
    return (
        outer[-1][1] if outer else 0,
        steps[-1] if steps else 0,
        _CODES[dtype],
        group if sizes[-1] > 1 else width,
    )
