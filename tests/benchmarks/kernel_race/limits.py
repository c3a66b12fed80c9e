"""Measures this machine's limits: memory bandwidth, and float and exact integer arithmetic."""

import ctypes
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import tilescope as ts

HERE = Path(__file__).parent


def measure_limits(threads):
    """Bytes or operations a second, under "memory", "f32", "int8" and "int4"."""
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O2", "-march=native", "-shared", "-fPIC", f"-DTS_{ts.isa().upper()}"]
        source = [f"-I{HERE.parents[2] / 'kernels_c'}", HERE / "limits.c"]
        subprocess.run(["cc", *flags, *source, "-o", f"{folder}/limits.so"], check=True)
        native = ctypes.CDLL(f"{folder}/limits.so")
    memory = np.ones((threads, (512 << 20) // threads), np.uint8)

    def best_rate(name, arguments=lambda thread: ()):
        function, rates = getattr(native, name), []
        function.restype = ctypes.c_double
        with ThreadPoolExecutor(threads) as pool:
            for _ in range(20):
                start = time.perf_counter()
                done = sum(pool.map(lambda thread: function(*arguments(thread)), range(threads)))
                rates.append(done / (time.perf_counter() - start))
        return max(rates)

    def bandwidth(streams):
        size = ctypes.c_int64(memory.shape[1])
        return best_rate(
            "read_memory", lambda thread: (ctypes.c_void_p(memory[thread].ctypes.data), size, streams)
        )

    return {"memory": max(map(bandwidth, (1, 2, 4, 8)))} | {
        name: best_rate(name) for name in ("f32", "int8", "int4")
    }
