"""The tiles that the original operator fixes in its source, and its two published cases."""

from dataclasses import replace
from typing import Any

from tilescope.layers.mla import ORIGINAL_HEAD_TILE
from tilescope.layers.step import Step
from tilescope.plan.tiling import round_up
from tilescope.spec.limits import MAX_TILE
from tilescope.spec.mla import MlaLayer
from tilescope.spec.schedule import Schedule

_MIB = 1 << 20
_MERGING = {  # the options of its compiler passes
    "prolog": Schedule(l1_reuse=4, copy_in_bound=2 * _MIB, parallel_floor=2),
    "attention": Schedule(l1_reuse=1, n_buffer=2, copy_in_bound=_MIB, parallel_floor=2, unroll=1),
    "post": Schedule(n_buffer=4, copy_in_bound=_MIB, parallel_floor=20),
}

_PUBLISHED = {
    "op": "mla", "machine": "ascend910b", "hidden": 7168, "q_lora_rank": 1536, "kv_lora_rank": 512,
    "nope_dim": 128, "rope_dim": 64, "v_head_dim": 128, "dtype": "f16", "eps": 1e-5, "scale": 1 / 24,
    "layout": "nz", "rope_apart": True, "int8_output": True, "original_tiles": True,
}  # fmt: skip
PRESETS: dict[str, dict[str, Any]] = {  # as fields of an Experiment
    "mla-low-latency": _PUBLISHED | {
        "batch": 4, "heads": 32, "kv_len": 256, "page_size": 256,
        "c1": (32, 32, 64, 64, 128, 128), "v1": (32, 64), "c2": (32, 32, 64, 64, 128, 128), "v2": (32, 64),
    },
    "mla-high-throughput": _PUBLISHED | {
        "batch": 32, "heads": 128, "kv_len": 4096, "page_size": 4096,
        "c1": (128, 128, 128, 256, 128, 256), "v1": (16, 256),
        "c2": (128, 128, 256, 256, 128, 128), "v2": (16, 256),
    },
}  # fmt: skip


def with_original_tiles(layer: MlaLayer, steps: dict[str, Step]) -> dict[str, Step]:
    """The steps in one launch, with the open fields of their schedules filled as the original fills them."""
    filled: dict[str, Step] = {}
    for name, step in steps.items():
        given = step.schedule
        original = _original_schedule(layer, name, step.stage).replace(fused=bool(filled))
        if given.tile_m or given.tile_n or given.tile_k:
            original = original.replace(l0=None)  # which may not divide the given tile
        filled[name] = replace(step, schedule=given.over(original))
    return filled


def _original_schedule(layer: MlaLayer, name: str, stage: str) -> Schedule:
    """An operation whose tile is not published keeps an open one."""
    m = min(32, layer.tokens)
    padded = round_up(m, 16)

    def cube(rows: int, k: int, n: int, k_l0: int | None = None) -> Schedule:
        return Schedule(tile_m=rows, tile_k=k, tile_n=n, l0=(rows, n, k_l0 or k)).over(_MERGING[stage])

    def vector(rows: int, columns: int) -> Schedule:
        return Schedule(tile_m=rows, tile_n=columns)

    if name == "k_join":  # a page is joined in one go: its many small tiles are not dispatched one by one
        return Schedule(pipeline="skewed")
    if name == "attention":
        page = min(layer.attention.as_stored().page_size, MAX_TILE)
        heads = min(layer.heads, ORIGINAL_HEAD_TILE)
        tile = Schedule(tile_q=heads, tile_kv=page, split_kv=0).over(_MERGING[stage])
    else:
        tiles = {
            "q_down": cube(padded, 256, 64),
            "q_norm": vector(min(8, layer.tokens), layer.q_lora_rank or 1),
            "q_up": cube(padded, 256, 256 if layer.int8_query else 64),
            "q_dequant": vector(m, 64),
            "absorb": cube(padded, 256, 128),
            "kv_down": cube(padded, 256, 64),
            "kv_norm": vector(2, 512),
            "scatter": vector(1, layer.kv_lora_rank + layer.rope_dim),
            "v_up": cube(m, 512, 128, k_l0=256),
            "o_quant": vector(1, layer.heads * layer.v_head_dim),
            "o": cube(m, 512, 64),
            "o_dequant": vector(m, 32),
        }
        tile = tiles.get(name, Schedule())
    return tile.replace(pipeline="dispatched", combine_axis=stage == "attention")
