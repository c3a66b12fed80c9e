"""Where each element of a KV cache lives, without allocating one."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import model_validator

from tilescope.spec.errors import InputError
from tilescope.spec.formats import FORMATS, FloatName, Format, FormatName
from tilescope.spec.limits import MAX_HEADS, MAX_LENGTH, MAX_WIDTH
from tilescope.spec.value import Value, knob

NZ_CHUNK_BYTES = 32
NZ_ROW_MULTIPLE = 16
SCALE_BYTES = 4  # scales and offsets are float32


@dataclass(frozen=True)
class PlaneLayout:
    """One array of a cache, stored as [page, head, chunk, row, chunk's columns].

    ND has a single chunk as wide as the row. NZ cuts each row into chunks of 32 bytes.
    """

    name: str  # "k", "v", or "latent" and "rope" when MLA keeps them apart
    format: Format
    width: int
    chunk: int  # columns
    heads: int
    page_size: int
    token_terms: int  # float32 values for each token and head: none, a scale, or a scale and an offset

    @property
    def chunks(self) -> int:
        return -(-self.width // self.chunk)

    @property
    def chunk_bytes(self) -> int:
        return self.format.bytes_for(self.chunk)

    @property
    def page_bytes(self) -> int:
        return self.heads * self.chunks * self.page_size * self.chunk_bytes

    @property
    def row_bytes(self) -> int:
        """Bytes of one token and head, with padding and scales."""
        return self.chunks * self.chunk_bytes + self.token_terms * SCALE_BYTES

    def byte_offset(self, slot: ArrayLike, head: ArrayLike, column: ArrayLike) -> NDArray[np.int64]:
        """From the start of the plane. An odd int4 column is the high half of its byte."""
        page, row = np.divmod(np.asarray(slot, np.int64), self.page_size)
        chunk, within = np.divmod(np.asarray(column, np.int64), self.chunk)
        piece = (np.asarray(head, np.int64) * self.chunks + chunk) * self.page_size + row
        return np.asarray(page * self.page_bytes + piece * self.chunk_bytes + within * self.format.bits // 8)

    def scale_offset(self, slot: ArrayLike, head: ArrayLike) -> NDArray[np.int64]:
        """Byte of a token's scale in the plane's [page, head, row, term] array. Its offset comes next."""
        page, row = np.divmod(np.asarray(slot, np.int64), self.page_size)
        token = (page * self.heads + np.asarray(head, np.int64)) * self.page_size + row
        return np.asarray(token * self.token_terms * SCALE_BYTES)


class CacheSpec(Value):
    """The shape and format of a KV cache's pages. An attention Problem has all of these fields."""

    kv_heads: int = knob(2, "KV heads; 1 for MQA and MLA", ge=1, le=MAX_HEADS)
    head_dim: int = knob(64, "Width of a query and a key; latent plus rope for MLA", ge=1, le=MAX_WIDTH)
    v_dim: int | None = knob(None, "Width of a value, if not that of a key", ge=1, le=MAX_WIDTH)
    latent_dim: int | None = knob(None, "MLA: a value is this many leading columns of its key", ge=1)
    page_size: int = knob(16, "Tokens in a page", unit="tokens", ge=1, le=MAX_LENGTH)
    dtype: FormatName = knob("f16", "Number format of the cache")
    layout: Literal["nd", "nz"] = knob("nd", "nd keeps a row together; nz cuts it into 32-byte chunks")
    rope_dtype: FloatName | None = knob(None, "MLA: keep the rope columns apart, in this format")
    scaling: Literal["token", "channel", "key-channel"] = knob(
        "token", "A quantised cache has a scale per token, per channel, or per channel for keys only"
    )
    offset: bool = knob(False, "int8 has an offset beside each scale; int4 always has")

    @model_validator(mode="after")
    def _check_cache(self) -> Self:
        if self.latent_dim is not None:
            if self.latent_dim > self.head_dim:
                raise InputError(
                    f"latent_dim {self.latent_dim} is wider than head_dim {self.head_dim}, "
                    "which must be the latent plus the rope width"
                )
            if self.v_dim not in (None, self.latent_dim):
                raise InputError("v_dim cannot differ from latent_dim: MLA's value is the latent; omit v_dim")
        if self.rope_dtype and (self.latent_dim or self.head_dim) == self.head_dim:
            raise InputError("rope_dtype needs an MLA cache with rope columns: set latent_dim below head_dim")
        if self.offset and self.dtype not in ("int8", "int4"):
            raise InputError(f"offset needs an int8 or int4 cache, not {self.dtype}")
        if self.scaling != "token" and not FORMATS[self.dtype].quantised:
            raise InputError(f"per-channel scaling needs an fp8, int8 or int4 cache, not {self.dtype}")
        return self

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.v_dim or self.head_dim

    @property
    def has_offset(self) -> bool:
        return self.offset or self.dtype == "int4"

    @property
    def planes(self) -> tuple[PlaneLayout, ...]:
        if self.latent_dim and self.rope_dtype:
            rope = self._plane("rope", self.rope_dtype, self.head_dim - self.latent_dim)
            return self._plane("latent", self.dtype, self.latent_dim), rope
        keys = self._plane("k", self.dtype, self.head_dim)
        return (keys,) if self.latent_dim else (keys, self._plane("v", self.dtype, self.value_dim))

    @property
    def bytes_per_token(self) -> int:
        """In one layer, over all KV heads, with padding and scales."""
        return self.kv_heads * sum(plane.row_bytes for plane in self.planes)

    def _plane(self, name: str, dtype: str, width: int) -> PlaneLayout:
        stored = FORMATS[dtype]
        per_token = self.scaling == "token" or (self.scaling == "key-channel" and name == "v")
        terms = 1 + self.has_offset if stored.quantised and per_token else 0
        chunk = NZ_CHUNK_BYTES * 8 // stored.bits if self.layout == "nz" else width
        return PlaneLayout(name, stored, width, chunk, self.kv_heads, self.page_size, terms)


def to_nz(matrix: NDArray[Any]) -> NDArray[Any]:
    """[..., m, n] -> [..., ceil(n / C0), m rounded up to 16, C0], zero padded. C0 columns are 32 bytes."""
    matrix = np.asarray(matrix)
    if matrix.ndim < 2:
        raise InputError(f"matrix has shape {matrix.shape}, but needs at least two axes")
    *batch, m, n = matrix.shape
    chunk = NZ_CHUNK_BYTES // matrix.itemsize
    rows, chunks = m + -m % NZ_ROW_MULTIPLE, -(-n // chunk)
    padded = np.zeros((*batch, rows, chunks * chunk), matrix.dtype)
    padded[..., :m, :n] = matrix
    return np.ascontiguousarray(padded.reshape(*batch, rows, chunks, chunk).swapaxes(-2, -3))


def from_nz(blocks: NDArray[Any], m: int, n: int) -> NDArray[Any]:
    """The inverse of `to_nz`, cropped to [..., m, n]."""
    blocks = np.asarray(blocks)
    if blocks.ndim < 3 or not (0 <= m <= blocks.shape[-2] and 0 <= n <= blocks.shape[-3] * blocks.shape[-1]):
        raise InputError(f"blocks of shape {blocks.shape} do not hold a {m} x {n} matrix in NZ layout")
    *batch, chunks, rows, chunk = blocks.shape
    return np.ascontiguousarray(blocks.swapaxes(-2, -3).reshape(*batch, rows, chunks * chunk)[..., :m, :n])
