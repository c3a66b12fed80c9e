"""A Schedule: how a Problem is cut into tiles and tasks. A field left as None is chosen for the user."""

from typing import Annotated, Any, Literal

from pydantic import Field

from tilescope.spec.limits import MAX_DIMENSION, MAX_HEADS, MAX_LENGTH, MAX_TILE
from tilescope.spec.value import Value, knob

Extent = Annotated[int, Field(ge=1, le=MAX_DIMENSION)]
CubeTile = tuple[Extent, Extent, Extent, Extent, Extent, Extent]  # mL0, mL1, kL0, kL1, nL0, nL1
VectorTile = tuple[Extent, Extent]  # rows, columns

AttentionOrder = Literal["heads", "queries", "splits", "longest"]
MatmulOrder = Literal["rows", "columns"]

_ATTENTION, _MATMUL, _ROWS = ("attention",), ("matmul",), ("matmul", "row", "transfer")


def _ascend(description: str, ops: tuple[str, ...] = (), **bounds: Any) -> Any:
    return knob(None, description, ops=ops, kinds=("ascend",), **bounds)


class Schedule(Value):
    tile_q: int | None = knob(
        None,
        "Query tile: the heads that share a KV head, times tokens",
        unit="rows",
        ops=_ATTENTION,
        ge=1,
        le=MAX_TILE,
    )
    tile_kv: int | None = knob(
        None, "KV tile; smaller or larger than a page", unit="keys", ops=_ATTENTION, ge=1, le=MAX_TILE
    )
    split_kv: int | None = knob(
        None, "Keys in a split; 0 does not split", unit="keys", ops=_ATTENTION, ge=0, le=MAX_LENGTH
    )
    task_heads: int | None = knob(None, "KV heads that one task covers", ops=_ATTENTION, ge=1, le=MAX_HEADS)
    order: AttentionOrder | MatmulOrder | None = knob(
        None, "The outermost loop over tasks, or the longest task first", ops=("attention", "matmul")
    )

    tile_m: int | None = knob(None, "Rows of a tile", unit="rows", ops=_ROWS, ge=1, le=MAX_TILE)
    tile_n: int | None = knob(None, "Columns of a tile", unit="columns", ops=_ROWS, ge=1, le=MAX_DIMENSION)
    tile_k: int | None = knob(None, "Inputs summed in one step", ops=_MATMUL, ge=1, le=MAX_DIMENSION)
    split_k: int | None = knob(None, "Inputs in a split; 0 does not split", ops=_MATMUL, ge=0)
    swizzle: int | None = knob(
        None, "Tiles of the outer loop that advance together", ops=_MATMUL, ge=1, le=MAX_TILE
    )

    # C ignores everything from here on.
    stages: int | None = knob(
        None, "Buffers for each loaded tile; 2 is double buffering", kinds=("ascend", "gpu"), ge=1, le=16
    )
    warps: int | None = knob(None, "Warps in a thread block", kinds=("gpu",), ge=1, le=32)
    overlap: bool | None = knob(
        None, "One tile's softmax runs beside the next tile's matmul", ops=_ATTENTION, kinds=("gpu",)
    )
    producer: bool | None = knob(
        None, "Warps of their own issue the loads", ops=("attention", "matmul"), kinds=("gpu",)
    )
    kernel: Literal["library", "custom"] | None = knob(
        None,
        "Whose kernel is priced: the vendor's, or your own (Triton, Ascend C), as it is when a tile is given",
        ops=("attention", "matmul"),
        kinds=("ascend", "gpu"),
    )
    fused: bool | None = knob(
        None, "Runs inside the launch of the operation before it", kinds=("ascend", "gpu")
    )

    c1: CubeTile | None = _ascend("Cube tile of Q.K: mL0, mL1, kL0, kL1, nL0, nL1", _ATTENTION)
    v1: VectorTile | None = _ascend("Vector tile of the softmax: rows, keys", _ATTENTION)
    c2: CubeTile | None = _ascend("Cube tile of P.V: mL0, mL1, kL0, kL1, nL0, nL1", _ATTENTION)
    v2: VectorTile | None = _ascend("Vector tile of the output update: rows, columns", _ATTENTION)
    l0: tuple[Extent, Extent, Extent] | None = _ascend("L0 tile: m, n, k; tile_m, n and k are L1's", _MATMUL)
    pipeline: Literal["dispatched", "skewed"] | None = _ascend(
        "Each tile (in attention, its C1, V1, C2 and V2) as a task of its own, or skewed in one loop"
    )
    l1_reuse: int | None = _ascend("Cube tasks merged so that a tile they share loads once", ge=1, le=1024)
    n_buffer: int | None = _ascend("Like cube tasks merged so that loads overlap arithmetic", ge=1, le=1024)
    copy_in_bound: int | None = _ascend("Most that a merged task may copy into L1", unit="bytes", ge=1)
    parallel_floor: int | None = _ascend("Merging leaves at least this many tasks", ge=1)
    combine_axis: bool | None = _ascend("Widen a column to one 32-byte block, not to the whole tile")
    unroll: int | None = _ascend("KV tiles unrolled together, and so open to merging", _ATTENTION, ge=1)

    def over(self, defaults: "Schedule") -> "Schedule":
        """This schedule, with its open fields taken from `defaults`."""
        return defaults.model_copy(update={name: given for name, given in self if given is not None})
