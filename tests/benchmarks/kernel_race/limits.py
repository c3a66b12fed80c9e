"""Measures this machine's limits: memory bandwidth, and float and exact integer arithmetic."""

import ctypes
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import tilescope as ts

HERE = Path(__file__).parent


class Limits:
    """Each rate is from one short trial, in bytes or operations a second."""

    def __init__(self, threads):
        with tempfile.TemporaryDirectory() as folder:
            flags = ["-O2", "-march=native", "-shared", "-fPIC", f"-DTS_{ts.isa().upper()}"]
            source = [f"-I{HERE.parents[2] / 'kernels_c'}", HERE / "limits.c"]
            subprocess.run(["cc", *flags, *source, "-o", f"{folder}/limits.so"], check=True)
            self._native = ctypes.CDLL(f"{folder}/limits.so")
        self._memory = np.ones((threads, (512 << 20) // threads), np.uint8)
        self._pool = ThreadPoolExecutor(threads)

    def memory(self):
        """With the best number of streams."""
        size = ctypes.c_int64(self._memory.shape[1])
        return max(self.rate("read_memory", size, streams) for streams in (1, 2, 4, 8))

    def rate(self, name, *arguments):
        function = getattr(self._native, name)
        function.restype = ctypes.c_double
        start = time.perf_counter()
        done = self._pool.map(
            lambda own: function(ctypes.c_void_p(own.ctypes.data), *arguments), self._memory
        )
        return sum(done) / (time.perf_counter() - start)


def measure_limits(threads):
    """The best of 20 trials, under "memory", "f32", "int8" and "int4"."""
    limits = Limits(threads)
    trials = {"memory": limits.memory} | {
        name: partial(limits.rate, name) for name in ("f32", "int8", "int4")
    }
    return {name: max(trial() for _ in range(20)) for name, trial in trials.items()}
