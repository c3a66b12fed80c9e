"""Reads the named arrays of a .npz or .safetensors file. Nothing is unpickled."""

import io
import zipfile
import zlib
from collections.abc import Mapping
from tokenize import TokenError
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
from numpy.typing import NDArray

from tilescope.spec.errors import InputError
from tilescope.spec.reading import FilePath, about, check_size, plain_name, read_bytes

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


def by_known_names(given: Mapping[str, Any], aliases: Mapping[str, str]) -> tuple[dict[str, Any], list[str]]:
    """The arrays whose plain names are in `aliases`, under what those stand for; and the others' names."""
    known: dict[str, Any] = {}
    for name, array in given.items():
        if array is not None and (ours := aliases.get(plain_name(name))):
            if ours in known:
                raise InputError(f"{name[:60]} and another array both give {ours}; keep one")
            known[ours] = array
    return known, [name for name in given if plain_name(name) not in aliases]


def check_not_bits(name: str, array: NDArray[Any], types: tuple[str, ...]) -> None:
    """NumPy has no bf16 or fp8, so people save their bits as integers, which would be read as values."""
    if array.dtype.name in types:
        raise InputError(
            f"{name} is {array.dtype.name}, which may hold the bits of bf16 or fp8 values; "
            "save it as float32, or in its own type with safetensors"
        )


def _read_npz(content: bytes, limit: int) -> dict[str, NDArray[Any]]:
    with np.load(io.BytesIO(content), allow_pickle=False) as archive:
        if any(name.endswith(".pkl") for name in archive.files):
            raise InputError(f"it is a pickle, as torch.save writes, and none is ever loaded; {_HOW_TO_SAVE}")
        check_size(sum(entry.file_size for entry in archive.zip.infolist()), limit)
        arrays = {}
        for name in archive.files:
            try:
                array = np.asarray(archive[name])
            except ValueError as error:
                if "allow_pickle" not in str(error):
                    raise
                raise InputError(
                    f"{name[:60]!r} is a pickled object, and none is ever loaded; leave it out"
                ) from None
            if array.dtype.kind not in "biuf" and array.dtype.str not in _UNTYPED:
                raise InputError(f"{name[:60]!r} does not hold real numbers; leave it out")
            arrays[name] = _as_numbers(array)
    return arrays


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
