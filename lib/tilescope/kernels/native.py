"""The compiled module: which build of it runs, on how many threads, and what its tasks did."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import count, takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilescope._native import ffi, lib
from tilescope.plan.defaults import available_threads
from tilescope.spec.errors import InputError
from tilescope.spec.limits import MAX_THREADS

__all__ = ["ffi", "lib"]

FORMAT_CODES = {
    name: getattr(lib, f"TS_{name.upper()}") for name in ["f32", "f16", "bf16", "fp8", "int8", "int4"]
}
FLOATS, INT32S, INT64S, BYTES = (
    ffi.typeof(f"{item}[]") for item in ["float", "int32_t", "int64_t", "uint8_t"]
)
_TRACE = np.dtype([(name, np.int64) for name in ("thread", "start_ns", "end_ns", "tiles")])

_BUILDS = {
    ffi.string(build.name).decode(): build for build in takewhile(bool, map(lib.ts_supported, count()))
}
_isa = ContextVar("isa", default=os.environ.get("TILESCOPE_ISA") or next(iter(_BUILDS)))
_traces: ContextVar[list["Trace"] | None] = ContextVar("traces", default=None)
_poisoned = ContextVar("poisoned", default=False)


def isas() -> tuple[str, ...]:
    """The instruction sets that this CPU can run, fastest first."""
    return tuple(_BUILDS)


def isa() -> str:
    """The instruction set in use."""
    return _isa.get()


@contextmanager
def use_isa(name: str) -> Iterator[None]:
    """Runs the kernels in the block on another of `isas()`. Packed weights keep the one that packed them."""
    build(name)
    token = _isa.set(name)
    try:
        yield
    finally:
        _isa.reset(token)


def build(name: str | None = None) -> Any:
    """The ts_kernels table of an instruction set."""
    name = name or _isa.get()
    if name not in _BUILDS:
        raise InputError(f"this CPU cannot run instruction set {name!r}; use one of {', '.join(_BUILDS)}")
    return _BUILDS[name]


def thread_count(threads: int | None) -> int:
    if threads is None:
        return min(available_threads(), MAX_THREADS)
    if (
        isinstance(threads, bool)
        or not isinstance(threads, int | np.integer)
        or not 1 <= threads <= MAX_THREADS
    ):
        raise InputError(f"threads is {threads!r}; give a whole number from 1 to {MAX_THREADS}, or None")
    return int(threads)


def threads_worth(threads: int | None, work: float) -> int:
    """Fewer threads for a small call. `work` is in multiply-adds; a thread's wake-up costs about 2^18."""
    worth = int(work) >> 18
    return 1 if worth < 2 else min(worth, threads or thread_count(None))


def pointer(array: NDArray[Any] | None, to: str = "void") -> Any:
    """The address of an array of any dtype and strides. The caller keeps the array alive."""
    return ffi.NULL if array is None else ffi.cast(f"{to} *", array.ctypes.data)


def output(shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    """An array for C to fill. The allocator may hand back the last call's result, so see `poison_outputs`."""
    array = np.empty(shape, dtype)
    if _poisoned.get():
        array.fill(np.iinfo(array.dtype).min if array.dtype.kind == "i" else np.nan)
    return array


@contextmanager
def poison_outputs() -> Iterator[None]:
    """In the block, each result starts as NaN, so that a part which a kernel leaves unwritten shows."""
    token = _poisoned.set(True)
    try:
        yield
    finally:
        _poisoned.reset(token)


def succeeded(status: int) -> None:
    if status:
        raise MemoryError("the kernel could not get its scratch space; use smaller tiles or fewer splits")


@dataclass(frozen=True, eq=False)
class Trace:
    """What each task of one kernel call did. Times are measured, from the first task's start."""

    tasks: NDArray[Any]  # the plan's
    thread: NDArray[np.int64]
    start_us: NDArray[np.float64]
    end_us: NDArray[np.float64]
    tiles: NDArray[np.int64]  # KV tiles or K tiles walked


@contextmanager
def record_trace() -> Iterator[list[Trace]]:
    """Collects a Trace for each kernel call in the block."""
    traces: list[Trace] = []
    token = _traces.set(traces)
    try:
        yield traces
    finally:
        _traces.reset(token)


@dataclass(frozen=True, eq=False)
class Wave:
    """Tasks that C runs in one go. A long call is several waves, so that Ctrl-C is heard between them."""

    tasks: NDArray[Any]
    plan: Any  # the C struct
    held: Sequence[object] = ()  # other arrays that it points to


def run_waves(kernel: Any, waves: Any, *arguments: Any) -> None:
    """Calls kernel(wave's plan, *arguments, trace) for each wave."""
    traces = _traces.get()
    if traces is None:
        for wave in waves:
            succeeded(kernel(wave.plan, *arguments, ffi.NULL))
        return
    tasks, records = [], []
    for wave in waves:
        tasks.append(wave.tasks)
        records.append(np.zeros(len(wave.tasks), _TRACE))
        succeeded(kernel(wave.plan, *arguments, pointer(records[-1])))
    record = np.concatenate(records)
    start = record["start_ns"].min() if len(record) else 0
    start_us, end_us = (record["start_ns"] - start) / 1e3, (record["end_ns"] - start) / 1e3
    traces.append(Trace(np.concatenate(tasks), record["thread"], start_us, end_us, record["tiles"]))
