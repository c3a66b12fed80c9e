"""Seeded draws of problems and schedules that together exercise every cost of the C kernels."""

from typing import Any

import numpy as np

from tilescope.spec.problem import Attention, Matmul, Problem, RowOp
from tilescope.spec.schedule import Schedule

_FORMATS = (("f32", "f16", "bf16"), ("w8a8", "w8a8", "w4a8"), ("w8a16", "w4a16"))
_SMALLEST_MACS = 2e4
_LOAD_MACS = 6  # streaming a stored value takes as long as about this many multiply-adds


def draw_probes(count: int, largest_macs: float, seed: int) -> tuple[list[Problem], list[Schedule]]:
    """`count` problems of each family of kernels. Half of them have tiles that are not the default."""
    rng = np.random.default_rng(seed)

    def pick(*options: Any) -> Any:
        return options[rng.integers(len(options))]

    problems: list[Problem] = []
    schedules = []
    for place in range(count):
        # One in five is tiny, and shows the cost of a call. The others span a factor of 30.
        macs = _SMALLEST_MACS * 5 ** rng.random() if place % 5 == 0 else largest_macs / 30 ** rng.random()
        tiled = place % 2 == 1
        for formats in _FORMATS:
            dtype, m = (
                formats[place % len(formats)],
                pick(1, 2, 4, 8, 16, 32, 64, 200) if place % 5 else pick(1, 4),
            )
            k = min(pick(512, 1024, 2048, 4096), max(64, 1 << int(np.log2(macs / (m + _LOAD_MACS) / 64))))
            n = max(int(macs / (m + _LOAD_MACS) / k) // 16, 1) * 16
            problems.append(
                Matmul(m=m, n=n, k=k, dtype=dtype, group=pick(32, 128) if "w4" in dtype else None)
            )
            tile = {
                "tile_m": pick(4, 16, 48, 128),
                "tile_n": pick(16, 32, 64, 256),
                "tile_k": pick(64, 256, 1024, 4096),
            }
            schedules.append(Schedule(**tile if tiled else {}))
        for style in ("decode", "prefill", "mla"):
            problems.append(_attention(style, macs, pick))
            tile = {
                "tile_q": pick(4, 16, 32, 64, 256),
                "tile_kv": pick(16, 32, 128, 512),
                "split_kv": pick(0, 256, 1024),
            }
            schedules.append(Schedule(**tile if tiled else {}))
        width = pick(256, 1024, 4096)
        problems.append(RowOp(rows=max(int(macs / 60 / width), 1), width=width, dtype=pick("f16", "f32")))
        schedules.append(Schedule())
    return problems, schedules


def _attention(style: str, macs: float, pick: Any) -> Attention:
    fields = {
        "dtype": pick("f16", "f16", "bf16", "f32", "int8", "fp8", "int4"),
        "page_size": pick(4, 16, 16, 64),
    }
    fields |= {"kv_heads": pick(1, 2, 4, 8), "head_dim": pick(64, 128, 128), "batch": pick(1, 2, 4)}
    group = pick(1, 2, 4, 4, 8)
    if style == "mla":
        fields |= {"kv_heads": 1, "head_dim": 576, "latent_dim": 512}
        group = pick(8, 16, 32, 128) if macs > 1e6 else 2
    for_each_key = 2 * fields["batch"] * fields["kv_heads"] * fields["head_dim"]
    if style == "prefill":
        q_len = kv_len = max(int((2 * macs / for_each_key / group) ** 0.5), 2)
    else:
        q_len, kv_len = 1, max(int(macs / for_each_key / (group + _LOAD_MACS)), 2)
    return Attention(heads=group * fields["kv_heads"], q_len=q_len, kv_len=kv_len, **fields)
