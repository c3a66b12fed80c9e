"""Experiments to start from. The first is the one that the Workbench opens on."""

from functools import cache
from typing import Any

from tilescope.layers.original import PRESETS
from tilescope.run.request import make_experiment
from tilescope.spec.experiment import Experiment

EXAMPLES: dict[str, dict[str, Any]] = {
    "A small prefill": {
        "kv_len": (320, 202),
        "q_len": 128,
        "heads": 2,
        "kv_heads": 1,
        "head_dim": 32,
        "tile_q": 64,
        "tile_kv": 32,
    },
    "A sliding window": {
        "kv_len": 1024,
        "q_len": 1024,
        "heads": 2,
        "kv_heads": 1,
        "window": 256,
        "tile_q": 128,
    },
    "Llama 3.1 8B decode, int8 cache": {
        "model": "llama-3.1-8b",
        "batch": 8,
        "kv_len": "lognormal(1500, 0.6)",
        "dtype": "int8",
    },
    "DeepSeek-V3 decode on Ascend": {
        "model": "deepseek-v3",
        "batch": 24,
        "kv_len": "uniform(256, 2k)",
        "page_size": 128,
        "machine": "ascend910b",
    },
    "A 128K prefill on an H100": {
        "model": "llama-3.1-8b",
        "kv_len": "128k",
        "q_len": "128k",
        "machine": "h100",
    },
    "A W8A8 matmul": {
        "op": "matmul",
        "m": 200,
        "n": 1000,
        "k": 1024,
        "tile_m": 48,
        "tile_n": 128,
        "tile_k": 256,
    },
    "4-bit weights on an A100": {
        "op": "matmul",
        "m": 16,
        "n": 4096,
        "k": 4096,
        "dtype": "w4a16",
        "group": 128,
        "machine": "a100",
    },
    "An RMS norm": {"op": "row", "rows": 256, "width": 4096},
    "Skewed experts on an H100": {
        "model": "qwen3-30b-a3b",
        "layer": "experts",
        "tokens": 256,
        "skew": 0.5,
        "machine": "h100",
    },
    "DeepSeek-V3's experts on 8 devices": {
        "model": "deepseek-v3",
        "layer": "experts",
        "tokens": 512,
        "devices": 8,
        "machine": "h200",
    },
    "A tensor-parallel Llama block": {
        "model": "llama-3.1-8b",
        "layer": "devices",
        "tokens": 2048,
        "machine": "a100",
    },
    "A matmul beside its all-reduce": {
        "op": "devices",
        "scheme": "matmul_all_reduce",
        "tokens": 8192,
        "hidden": 16384,
        "inner": 8192,
        "chunks": 4,
        "machine": "h100",
    },
    "Ring attention": {
        "model": "llama-3.1-8b",
        "layer": "devices",
        "scheme": "ring",
        "tokens": 16384,
        "machine": "h100",
    },
    **PRESETS,
}


@cache
def example(name: str = next(iter(EXAMPLES))) -> Experiment:
    return make_experiment(**EXAMPLES[name])
