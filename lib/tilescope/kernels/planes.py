"""One array of a KV cache, with its scales, as C sees it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilescope.kernels.arrays import F32, Array, aligned_zeros
from tilescope.kernels.native import FORMAT_CODES, pointer
from tilescope.spec.layouts import PlaneLayout


@dataclass(frozen=True, eq=False)
class Plane:
    layout: PlaneLayout
    blocks: Array  # [page, head, chunk, row, chunk's items], with any strides but the last
    token_terms: Array | None = None  # [page, head, row, scale and perhaps offset]
    channel_scale: Array | None = None  # [head, width]
    channel_offset: Array | None = None

    @staticmethod
    def allocate(layout: PlaneLayout, pages: int) -> "Plane":
        storage = layout.format.storage
        shape = pages, layout.heads, layout.chunks, layout.page_size, layout.chunk_bytes // storage.itemsize
        blocks = aligned_zeros("the cache", shape, storage)
        if not layout.token_terms:
            return Plane(layout, blocks)
        terms = aligned_zeros("the cache", (pages, layout.heads, layout.page_size, layout.token_terms), F32)
        return Plane(layout, blocks, terms)

    @property
    def codes(self) -> Array:
        """[page, head, row, column] for ND, and [page, head, chunk, row, column] for NZ."""
        return self.blocks[:, :, 0] if self.layout.chunk == self.layout.width else self.blocks

    @property
    def arrays(self) -> list[Array]:
        """Those that have an entry for each page."""
        return [self.blocks] if self.token_terms is None else [self.blocks, self.token_terms]

    def relaid(self, layout: PlaneLayout) -> "Plane":
        """A copy with the same codes in another layout."""
        pages, heads, _, rows, _ = self.blocks.shape
        copy = Plane.allocate(layout, pages)
        joined = self.blocks.swapaxes(2, 3).reshape(pages, heads, rows, -1)
        items = copy.blocks.shape[-1]
        for chunk in range(layout.chunks):
            piece = joined[..., chunk * items : (chunk + 1) * items]
            copy.blocks[:, :, chunk, :, : piece.shape[-1]] = piece
        if copy.token_terms is not None:
            copy.token_terms[:] = self.token_terms
        return replace(copy, channel_scale=self.channel_scale, channel_offset=self.channel_offset)

    def fields(self) -> dict[str, Any]:
        """Those of a ts_plane."""
        layout = self.layout
        page_stride, head_stride, chunk_stride, row_stride, _ = self.blocks.strides
        return {
            "codes": pointer(self.blocks),
            "page_stride": page_stride,
            "head_stride": head_stride,
            "row_stride": row_stride,
            "chunk_stride": chunk_stride,
            "format": FORMAT_CODES[layout.format.name],
            "width": layout.width,
            "chunk": layout.chunk,
            "heads": layout.heads,
            "page_size": layout.page_size,
            "terms": layout.token_terms,
            "token_terms": pointer(self.token_terms),
            "channel_scale": pointer(self.channel_scale),
            "channel_offset": pointer(self.channel_offset),
        }

    def fill_nan(self) -> None:
        if self.layout.format.name in ("int8", "int4"):
            self.blocks.fill(0x7F)  # no code means NaN, so use a large one
        else:
            self.blocks.fill(np.nan)
        if self.token_terms is not None:
            self.token_terms.fill(np.nan)
