"""Reads the arrays of a .npz or .safetensors file. Nothing is unpickled."""

import io
import zipfile
import zlib
from tokenize import TokenError
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
from numpy.typing import NDArray

from tilescope.spec.errors import InputError
from tilescope.spec.reading import FilePath, about, check_size, read_bytes

_UNTYPED: dict[str, Any] = {"|V2": ml_dtypes.bfloat16, "|V1": ml_dtypes.float8_e4m3fn}  # as NumPy saves them
_SAFETENSORS_TYPES: dict[str, Any] = {
    "BOOL": np.bool_, "BF16": ml_dtypes.bfloat16, "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2, "F16": "<f2", "F32": "<f4", "F64": "<f8",
    "I8": "i1", "I16": "<i2", "I32": "<i4", "I64": "<i8",
    "U8": "u1", "U16": "<u2", "U32": "<u4", "U64": "<u8",
}  # fmt: skip
_DAMAGED = (  # what the two libraries raise for a file that is cut short or is something else
    ValueError, KeyError, EOFError, OSError, MemoryError, OverflowError, RuntimeError, SyntaxError,
    TokenError, zipfile.BadZipFile, zlib.error, safetensors.SafetensorError,
)  # fmt: skip
_HOW_TO_SAVE = "save named arrays with numpy.savez or safetensors' save_file"


def read_arrays(path: FilePath, limit: int) -> dict[str, NDArray[Any]]:
    """Every array in the file, by name, of `limit` bytes in all. The content says which format it is."""
    content = read_bytes(path, limit)
    with about(path):
        if content.startswith(np.lib.format.MAGIC_PREFIX):
            raise InputError(f"it is a .npy file, whose one array has no name; {_HOW_TO_SAVE}")
        try:
            return _read_npz(content, limit) if content.startswith(b"PK") else _read_safetensors(content)
        except InputError:
            raise
        except _DAMAGED:
            raise InputError(
                f"it is not a whole .npz or .safetensors file of number arrays; {_HOW_TO_SAVE}"
            ) from None


def _read_npz(content: bytes, limit: int) -> dict[str, NDArray[Any]]:
    with np.load(io.BytesIO(content), allow_pickle=False) as archive:
        if any(name.endswith(".pkl") for name in archive.files):
            raise InputError(f"it is a pickle, as torch.save writes, and none is ever loaded; {_HOW_TO_SAVE}")
        check_size(sum(entry.file_size for entry in archive.zip.infolist()), limit)
        arrays = {name: np.asarray(archive[name]) for name in archive.files}
    if any(array.dtype.kind not in "biuf" and array.dtype.str not in _UNTYPED for array in arrays.values()):
        raise ValueError("not numbers")
    return {name: _as_numbers(array) for name, array in arrays.items()}


def _as_numbers(array: NDArray[Any]) -> NDArray[Any]:
    """In this computer's byte order, and with the types that NumPy saves as plain bytes given back."""
    if array.dtype.str in _UNTYPED:
        return np.asarray(array.view(_UNTYPED[array.dtype.str]))
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _read_safetensors(content: bytes) -> dict[str, NDArray[Any]]:
    return {
        name: np.frombuffer(entry["data"], _SAFETENSORS_TYPES[entry["dtype"]]).reshape(entry["shape"])
        for name, entry in safetensors.deserialize(content)  # type: ignore[no-untyped-call]
    }
