"""Turns what users pass into NumPy arrays that C can read, or says why not."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilescope.spec.errors import InputError
from tilescope.spec.formats import FORMATS
from tilescope.spec.limits import MAX_BYTES

Array = NDArray[Any]
F32 = FORMATS["f32"].storage
FLOAT_FORMATS = {FORMATS[name].storage: name for name in ("f32", "f16", "bf16")}
_TORCH_ONLY = {"torch.bfloat16": FORMATS["bf16"], "torch.float8_e4m3fn": FORMATS["fp8"]}
_PAGE_BYTES = 4096


def as_array(name: str, given: Any) -> Array:
    """Does not copy an array or a PyTorch CPU tensor."""
    if type(given) is np.ndarray:
        return given
    try:
        if not hasattr(given, "detach"):
            return np.asarray(given)
        tensor = given.detach() if getattr(given, "requires_grad", True) else given
        if stored := _TORCH_ONLY.get(str(tensor.dtype)):
            torch = sys.modules["torch"]
            bits = tensor.view(torch.int16 if stored.bits == 16 else torch.int8)
            return np.asarray(bits.numpy().view(stored.storage))
        return np.asarray(tensor.numpy())
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be a regular array or a CPU tensor: {error}") from None


def is_float(array: Array) -> bool:
    return array.dtype.kind == "f" or "float" in array.dtype.type.__name__  # the latter for ml_dtypes


def numbers(name: str, given: Any) -> Array:
    array = as_array(name, given)
    if array.dtype.kind not in "fiu" and not is_float(array):
        raise InputError(f"{name} has dtype {array.dtype}, but must hold real numbers")
    return array


def integers(name: str, given: Any, axes: int) -> Array:
    array = as_array(name, given)
    if array.dtype.kind not in "iu" and array.size:
        raise InputError(f"{name} has dtype {array.dtype}, but must hold integers")
    if array.ndim != axes:
        raise InputError(
            f"{name} has shape {array.shape}, but must have {axes} ax{'is' if axes == 1 else 'es'}"
        )
    return array if array.size else array.astype(np.int64)


def first_outside(values: Array, lowest: int, end: int) -> int | None:
    """The index of the first of some integers that is not in [lowest, end)."""
    if len(values) == 0:
        return None
    if (
        lowest <= values.item(values.argmin()) and values.item(values.argmax()) < end
    ):  # quicker than min and max
        return None
    return next(index for index, value in enumerate(values.tolist()) if not lowest <= value < end)


def check_size(name: str, size_bytes: int, limit: int = MAX_BYTES) -> None:
    if size_bytes > limit:
        raise InputError(
            f"{name} would take {size_bytes / 2**30:,.1f} GiB, and the limit is {limit >> 30} GiB"
        )


def contiguous(array: Array, dtype: np.dtype[Any] = F32) -> Array:
    flags = array.flags
    if array.dtype == dtype and flags.c_contiguous and flags.aligned:
        return array
    check_size(f"a copy of an array of shape {array.shape}", array.size * dtype.itemsize)
    return np.array(array, dtype, order="C")


def contiguous_floats(array: Array) -> tuple[Array, str]:
    """In a format that C decodes, and that format's name."""
    dtype = array.dtype if array.dtype in FLOAT_FORMATS else F32
    return contiguous(array, dtype), FLOAT_FORMATS[dtype]


def broadcast(name: str, given: Any, shape: tuple[int, ...], axes: str, finite: bool = True) -> Array:
    """A fresh float32 array of `shape`, whose `axes` the message names."""
    array = numbers(name, given)
    try:
        result = np.array(np.broadcast_to(array, shape), F32, order="C")
    except ValueError:
        raise InputError(f"{name} has shape {array.shape}, but must fit [{axes}] = {list(shape)}") from None
    if finite and not np.isfinite(result).all():
        raise InputError(f"{name} must be finite")
    return result


def aligned_zeros(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Starts on a memory page, so that rows do not straddle cache lines. Untouched pages take no memory."""
    size = int(np.prod(shape, dtype=object)) * dtype.itemsize
    check_size(name, size)
    try:
        block = np.zeros(size + _PAGE_BYTES, np.uint8)
    except MemoryError:
        raise InputError(f"{name} would take {size / 2**30:,.1f} GiB, more than this machine has") from None
    start = -block.ctypes.data % _PAGE_BYTES
    return block[start : start + size].view(dtype).reshape(shape)
