"""Reads the axis orders in which vLLM and FlashInfer keep their pages."""

from typing import Any

from tilescope.kernels.arrays import Array, as_array
from tilescope.spec.errors import InputError, suggest
from tilescope.spec.formats import FORMATS, FormatName

# For each order: whether tokens come before heads, and the axis on which one array holds both K and V.
_ORDERS = {
    "nhd": (True, None),
    "hnd": (False, None),
    "vllm": (True, 0),
    "flashinfer": (True, 1),
    "flashinfer-hnd": (False, 1),
}


def foreign_blocks(k: Any, v: Any, order: str, latent: bool) -> list[Array]:
    """Views of K, and of V unless `latent`, as [page, head, chunk, row, chunk's columns]."""
    if str(order).lower() not in _ORDERS:
        raise InputError(f"order is {order!r}; {suggest(order, _ORDERS)}")
    tokens_first, pair_axis = _ORDERS[order.lower()]
    keys = as_array("k", k)
    if latent:
        if v is not None:
            raise InputError("v must be omitted with latent_dim: MLA's values are part of its keys")
        if keys.ndim == 3:
            keys = keys[:, :, None] if tokens_first else keys[:, None]
        return [_blocks("k", keys, tokens_first)]
    if v is not None:
        values = as_array("v", v)
    elif pair_axis is not None and keys.ndim == 5 and keys.shape[pair_axis] == 2:
        keys, values = keys.swapaxes(0, pair_axis)
    else:
        raise InputError(f"v is missing, and k of shape {keys.shape} does not hold both in order {order!r}")
    if order.lower() == "vllm" and keys.ndim == 5 and values.ndim == 4:
        return [_unit_stride("k", keys), _blocks("v", values.swapaxes(2, 3), tokens_first=False)]
    return [_blocks("k", keys, tokens_first), _blocks("v", values, tokens_first)]


def foreign_format(blocks: list[Array], dtype: str | None) -> FormatName:
    stored = blocks[0].dtype
    if blocks[-1].dtype != stored:
        raise InputError(f"k is {stored} but v is {blocks[-1].dtype}; they must have one dtype")
    if dtype == "fp8" and stored == FORMATS["int4"].storage:  # bytes
        return "fp8"
    for known in FORMATS.values():
        if known.name != "int4" and known.storage == stored and dtype in (None, known.name):
            return known.name
    raise InputError(
        f"k has dtype {stored}, which cannot be wrapped{f' as {dtype}' if dtype else ''}; "
        "use float32, float16, bfloat16, float8_e4m3fn, int8, or uint8 with dtype='fp8'"
    )


def _blocks(name: str, pages: Array, tokens_first: bool) -> Array:
    if pages.ndim != 4:
        axes = "pages, page_size, kv_heads" if tokens_first else "pages, kv_heads, page_size"
        raise InputError(f"{name} has shape {pages.shape}, but must be [{axes}, width]")
    by_head = pages.swapaxes(1, 2) if tokens_first else pages
    if pages.strides[-1] == pages.itemsize:
        return by_head[:, :, None]
    return by_head.swapaxes(2, 3)[..., None]  # scattered columns: each is a chunk of its own


def _unit_stride(name: str, blocks: Array) -> Array:
    if blocks.shape[-1] > 1 and blocks.strides[-1] != blocks.itemsize:
        raise InputError(f"{name}'s last axis must be contiguous")
    return blocks
