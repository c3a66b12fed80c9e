"""A paged KV cache, in any format and layout."""

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import numpy as np

from tilescope.kernels import native
from tilescope.kernels.arrays import (
    Array,
    broadcast,
    check_size,
    contiguous_floats,
    first_outside,
    integers,
    numbers,
)
from tilescope.kernels.foreign import foreign_blocks, foreign_format
from tilescope.kernels.native import BYTES, FORMAT_CODES, INT64S, ffi, pointer
from tilescope.kernels.planes import Plane
from tilescope.spec.errors import InputError
from tilescope.spec.formats import FORMATS
from tilescope.spec.layouts import CacheSpec

_MAX_PAGES = 2**31 - 1
_OVERFLOWED = 2  # overflows_cache's status
_COPY_WORK = 8  # copying one value takes about as long as this many multiply-adds

Terms = tuple[Any, Any]  # a per-channel scale and offset, either of which may be None
Write = tuple[
    str, tuple[Any, ...]
]  # the name of what the user gave, and write_cache's arguments for one plane


class KVCache:
    """`pages` pages of `page_size` tokens. A token's slot is page * page_size + row.

    docs/api.md describes the formats, layouts and scales.
    """

    def __init__(
        self,
        pages: int,
        page_size: int,
        kv_heads: int,
        head_dim: int,
        dtype: str = "f16",
        layout: str = "nd",
        *,
        v_dim: int | None = None,
        latent_dim: int | None = None,
        rope_dtype: str | None = None,
        offset: bool = False,
        k_scale: Any = None,
        k_offset: Any = None,
        v_scale: Any = None,
        v_offset: Any = None,
    ) -> None:
        if isinstance(pages, bool) or not isinstance(pages, int | np.integer) or not 1 <= pages <= _MAX_PAGES:
            raise InputError(f"pages is {pages!r}; give a whole number from 1 to {_MAX_PAGES:,}")
        terms = (k_scale, k_offset), (v_scale, v_offset)
        spec = _spec(
            terms, kv_heads=kv_heads, head_dim=head_dim, v_dim=v_dim, latent_dim=latent_dim,
            page_size=page_size, dtype=dtype, layout=layout, rope_dtype=rope_dtype, offset=offset,
        )  # fmt: skip
        self._adopt(spec, _with_terms([Plane.allocate(part, int(pages)) for part in spec.planes], terms))

    @classmethod
    def from_arrays(
        cls,
        k: Any,
        v: Any = None,
        order: str = "NHD",
        *,
        latent_dim: int | None = None,
        dtype: str | None = None,
        k_scale: Any = None,
        k_offset: Any = None,
        v_scale: Any = None,
        v_offset: Any = None,
    ) -> "KVCache":
        """Wraps pages without copying. `order` is NHD, HND, vllm, flashinfer or flashinfer-HND."""
        blocks = foreign_blocks(k, v, order, latent=latent_dim is not None)
        stored = FORMATS[foreign_format(blocks, dtype)]
        shapes = [(pages, heads, rows) for pages, heads, _, rows, _ in (part.shape for part in blocks)]
        if shapes[0] != shapes[-1] or not 1 <= shapes[0][0] <= _MAX_PAGES:
            raise InputError(
                f"k and v must have the same (pages, kv_heads, page_size), with at least one page, "
                f"but in order {order!r} they have {shapes[0]} and {shapes[-1]}"
            )
        if stored.quantised:
            k_scale = 1.0 if k_scale is None else k_scale
            v_scale = 1.0 if v_scale is None and latent_dim is None else v_scale
        terms = (k_scale, k_offset), (v_scale, v_offset)
        widths = [part.shape[2] * part.shape[4] for part in blocks]
        spec = _spec(
            terms, kv_heads=shapes[0][1], head_dim=widths[0], v_dim=None if latent_dim else widths[-1],
            latent_dim=latent_dim, page_size=shapes[0][2], dtype=stored.name,
        )  # fmt: skip
        planes = [
            Plane(replace(layout, chunk=part.shape[4]), part.view(stored.storage))
            for layout, part in zip(spec.planes, blocks, strict=True)
        ]
        return cls.__new__(cls)._adopt(spec, _with_terms(planes, terms))

    def _adopt(self, spec: CacheSpec, planes: list[Plane]) -> "KVCache":
        self._spec, self._planes = spec, tuple(planes)
        keys = planes[0].fields()
        parts = {"keys": keys, "values": keys | {"width": spec.latent_dim}, "values_are_keys": 1}
        if spec.rope_dtype:
            parts["rope"] = planes[1].fields()
        elif not spec.latent_dim:
            parts |= {"values": planes[1].fields(), "values_are_keys": 0}
        self._native = ffi.new("ts_cache *", parts)
        self._key_planes = [ffi.addressof(self._native, part) for part in ("keys", "rope") if part in parts]
        self._value_planes = [ffi.addressof(self._native, "values")]
        self._writable = all(plane.blocks.flags.writeable for plane in planes)
        # All that a plan depends on, in a form that hashes quickly.
        self._shape = (spec.kv_heads, spec.head_dim, spec.value_dim, spec.page_size)
        return self

    @property
    def spec(self) -> CacheSpec:
        return self._spec

    @property
    def planes(self) -> Mapping[str, Plane]:
        return MappingProxyType({plane.layout.name: plane for plane in self._planes})

    @property
    def pages(self) -> int:
        return len(self._planes[0].blocks)

    @property
    def page_size(self) -> int:
        return self._spec.page_size

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for plane in self._planes for array in plane.arrays)

    def __repr__(self) -> str:
        return f"KVCache(pages={self.pages}, spec={self._spec!r})"

    def slots(self, table_row: Any, positions: Any) -> Array:
        """The slots of `positions` in the sequence whose pages are `table_row`."""
        pages, positions = integers("table_row", table_row, 1), integers("positions", positions, 1)
        _check_range("positions", positions, 0, len(pages) * self.page_size, "the table holds no more")
        entry, row = np.divmod(positions.astype(np.int64), self.page_size)
        _check_range("table_row", pages[entry], 0, self.pages, "allocate a page for each position first")
        return np.asarray(pages[entry].astype(np.int64) * self.page_size + row)

    def write(self, slots: Any, k: Any, v: Any = None) -> None:
        """Stores k and v [tokens, kv_heads, width]. Slot -1 is skipped. MLA takes no v."""
        spec, slots = self._spec, self._checked_slots(slots)
        self._check_writable()
        if spec.latent_dim and v is not None:
            raise InputError("v must be omitted for an MLA cache: its values are part of k")
        if not spec.latent_dim and v is None:
            raise InputError("v is missing; only an MLA cache (latent_dim) or write_keys stores k alone")
        writes = self._writes("k", slots, k, self._key_planes)
        _store(writes if v is None else writes + self._writes("v", slots, v, self._value_planes))

    def write_keys(self, slots: Any, k: Any) -> None:
        """As `write`, but leaves the values as they are."""
        slots = self._checked_slots(slots)
        self._check_writable()
        _store(self._writes("k", slots, k, self._key_planes))

    def read(self, slots: Any) -> tuple[Array, Array]:
        """The stored (k, v) as float32 [tokens, kv_heads, width]. Slot -1 gives zeros."""
        spec, slots = self._spec, self._checked_slots(slots)
        keys = self._load(slots, self._key_planes)
        if spec.latent_dim:
            return keys, keys[..., : spec.latent_dim]
        return keys, self._load(slots, self._value_planes)

    def copy_pages(self, source: Any, target: Any) -> None:
        """Page source[i] is copied to target[i], with its scales. All are read before any is written."""
        source, target = integers("source", source, 1), integers("target", target, 1)
        self._check_writable()
        if len(source) != len(target) or len(np.unique(target)) != len(target):
            raise InputError("target must name one different page for each page in source")
        for name, pages in (("source", source), ("target", target)):
            _check_range(name, pages, 0, self.pages, "the cache has no other pages")
        for plane in self._planes:
            for array in plane.arrays:
                array[target] = array[source]

    def to_layout(self, layout: str) -> "KVCache":
        """A copy in "nd" or "nz" layout, with the same codes."""
        spec = self._spec.replace(layout=layout)
        planes = [plane.relaid(part) for plane, part in zip(self._planes, spec.planes, strict=True)]
        return KVCache.__new__(KVCache)._adopt(spec, planes)

    def fill_nan(self) -> None:
        """Poisons every slot, so that reading one that was never written shows."""
        self._check_writable()
        for plane in self._planes:
            plane.fill_nan()

    def _check_writable(self) -> None:
        if not self._writable:
            raise InputError("this cache wraps read-only arrays; wrap writable ones to change it")

    def _checked_slots(self, given: Any) -> Array:
        slots = integers("slots", given, 1).copy()  # so that no other thread changes them once checked
        _check_range("slots", slots, -1, self.pages * self.page_size, "a slot is page * page_size + row")
        return slots.astype(np.int64, copy=False)

    def _rows(self, name: str, given: Any, tokens: int, width: int) -> tuple[Array, str]:
        rows, shape = numbers(name, given), (tokens, self._spec.kv_heads, width)
        if rows.shape != shape:
            raise InputError(f"{name} has shape {rows.shape}, but must be [slots, kv_heads, width] = {shape}")
        if rows.dtype == np.float64 and self._spec.dtype == "f16" and not self._spec.rope_dtype:
            try:  # going through float32 would round twice
                with np.errstate(over="raise"):
                    rows = rows.astype(np.float16)
            except FloatingPointError:
                pass  # C refuses it, unless the value is in a skipped slot
        return contiguous_floats(rows)

    def _writes(self, name: str, slots: Array, given: Any, planes: list[Any]) -> list[Write]:
        rows, dtype = self._rows(name, given, len(slots), sum(plane.width for plane in planes))
        places, flat = ffi.from_buffer(INT64S, slots), rows.reshape(-1).view(np.uint8)
        layout, writes = (FORMAT_CODES[dtype], rows.shape[2] * rows.itemsize, _copy_threads(rows.size)), []
        for plane in planes:
            writes.append((name, (plane, places, len(slots), ffi.from_buffer(BYTES, flat), *layout)))
            flat = flat[plane.width * rows.itemsize :]
        return writes

    def _load(self, slots: Array, planes: list[Any]) -> Array:
        width = sum(plane.width for plane in planes)
        check_size("the result", len(slots) * self._spec.kv_heads * width * 4)
        rows = np.empty((len(slots), self._spec.kv_heads, width), np.float32)
        threads, column = _copy_threads(rows.size), 0
        for plane in planes:
            status = native.build().read_cache(
                plane, ffi.from_buffer(INT64S, slots), len(slots), pointer(rows[..., column:]),
                width * 4, threads,
            )  # fmt: skip
            native.succeeded(status)
            column += plane.width
        return rows


def _store(writes: list[Write]) -> None:
    """A refused write leaves the cache as it was."""
    build = native.build()
    for name, arguments in writes:
        if (status := build.overflows_cache(*arguments)) == _OVERFLOWED:
            raise InputError(f"{name} has values past 65504, which f16 stores as infinity; use bf16 or f32")
        native.succeeded(status)
    for _, arguments in writes:
        native.succeeded(build.write_cache(*arguments))


def _copy_threads(values: int) -> int:
    return native.threads_worth(None, values * _COPY_WORK)


def _check_range(name: str, values: Array, lowest: int, end: int, hint: str) -> None:
    if (place := first_outside(values, lowest, end)) is not None:
        raise InputError(f"{name} holds {values[place]}, outside {lowest} to {end - 1}; {hint}")


def _spec(terms: tuple[Terms, Terms], **fields: Any) -> CacheSpec:
    """The per-channel terms that were given decide the cache's scaling."""
    (k_scale, k_offset), (v_scale, v_offset) = terms
    for part, (scale, offset) in zip("kv", terms, strict=True):
        if scale is None and offset is not None:
            raise InputError(f"{part}_offset needs {part}_scale")
    if v_scale is not None and (k_scale is None or fields["latent_dim"]):
        raise InputError("v_scale needs k_scale, and an MLA cache takes k_scale alone")
    if k_scale is not None:
        fields["scaling"] = "channel" if v_scale is not None or fields["latent_dim"] else "key-channel"
    if k_offset is not None or v_offset is not None:
        fields["offset"] = True
    return CacheSpec(**fields)


def _with_terms(planes: list[Plane], terms: tuple[Terms, Terms]) -> list[Plane]:
    for index, (part, (scale, offset)) in enumerate(zip("kv", terms, strict=True)):
        if scale is None:
            continue
        layout = planes[index].layout
        shape = layout.heads, layout.width
        scale = broadcast(f"{part}_scale", scale, shape, "kv_heads, width")
        if (scale <= 0).any():
            raise InputError(f"{part}_scale must be positive; give 1 for a channel that is always 0")
        if offset is not None:
            offset = broadcast(f"{part}_offset", offset, shape, "kv_heads, width")
        elif layout.format.name == "int4":
            offset = -8 * scale
        planes[index] = replace(planes[index], channel_scale=scale, channel_offset=offset)
    return planes
