"""Measurements that others published, as problems and schedules. docs/simulator.md credits each."""

from tilescope.sim import estimate, simulate
from tilescope.spec.problem import Attention, Matmul
from tilescope.spec.schedule import Schedule

# PTO-ISA's GEMM on an Atlas A3: M = N = K, microseconds, and each pipe's busy share in per cent.
GEMM_PIPES = ("cube", "MTE1", "MTE2", "fixpipe")
GEMMS = [
    (1536, 38.8, (54.5, 42.2, 72.2, 7.7)),
    (3072, 206.7, (79.0, 62.0, 90.9, 5.8)),
    (6144, 1506.0, (86.7, 68.1, 95.2, 3.1)),
    (7680, 3168.0, (80.6, 63.0, 98.4, 2.4)),
]
GEMM_SCHEDULE = Schedule(tile_m=128, tile_n=256, tile_k=256, l0=(128, 256, 64), stages=2, swizzle=4)


def gemm(size, machine="ascend910c"):
    return simulate(Matmul(m=size, n=size, k=size, dtype="f16", out_dtype="f32"), GEMM_SCHEDULE, machine)


def _catlass(m, n, k, swizzle=3):
    return Schedule(tile_m=m, tile_n=n, tile_k=k, l0=(m, n, k // 4), swizzle=swizzle)


_WIDE = {"m": 20, "n": 6144, "k": 16384, "dtype": "f16"}
# CATLASS's tuning guide: the problem, the chip with that many cores, and (schedule, microseconds) twice.
PAIRS = [
    (Matmul(m=1024, n=576, k=6144, dtype="f16"), "ascend910b3",
     (_catlass(128, 256, 256), 72.5), (_catlass(256, 128, 256), 48.6)),
    (Matmul(**_WIDE, layout="nz"), "ascend910b3",
     (_catlass(128, 256, 256), 181.4), (_catlass(32, 320, 128), 139.6)),
    (Matmul(**_WIDE, transpose_w=True), "ascend910b3",
     (_catlass(128, 256, 256), 238.8), (_catlass(32, 320, 128), 252.4)),
    (Matmul(m=1, n=768, k=5120, dtype="f32", out_dtype="f32"), "ascend910b2",
     (_catlass(128, 128, 256), 36.3), (_catlass(16, 32, 1024), 15.5)),
    (Matmul(m=160, n=6144, k=2048, dtype="f16", layout="nz"), "ascend910b3",
     (_catlass(128, 256, 256), 40.6), (_catlass(128, 256, 256, swizzle=4), 35.3)),
]  # fmt: skip

# FlashAttention-3's ablation on an H100: in full, without overlap, and without producer warps.
ABLATION_PROBLEM = Attention(
    batch=4, q_len=8448, kv_len=8448, heads=16, kv_heads=16, head_dim=128, causal=False, cache="contiguous"
)
_FULL = Schedule(tile_q=128, tile_kv=176, stages=2, warps=8, overlap=True, producer=True, split_kv=0)
ABLATION = [(_FULL, 3538.0), (_FULL.replace(overlap=False), 4021.0), (_FULL.replace(producer=False), 4105.0)]


def predicted_pairs():
    """(predicted before, predicted after, measured before, measured after) for each pair."""
    return [
        (*estimate(problem, [before[0], after[0]], machine).predicted_us, before[1], after[1])
        for problem, machine, before, after in PAIRS
    ]


def predicted_ablation():
    return estimate(ABLATION_PROBLEM, [schedule for schedule, _ in ABLATION], "h100").predicted_us
