"""Times the C kernels on this CPU, for calibration: shapes and formats only, on throw-away data."""

import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from tilescope.check.call import empty_cache
from tilescope.kernels.attention import paged_attention
from tilescope.kernels.matmul import matmul
from tilescope.kernels.rows import rms_norm
from tilescope.kernels.weights import quantize
from tilescope.plan.tiling import ceil_div
from tilescope.sim.timings import Timings
from tilescope.spec.formats import FORMATS
from tilescope.spec.problem import Attention, Matmul, Problem, RowOp
from tilescope.spec.schedule import Schedule

_Kernel = Callable[..., object]  # takes schedule and threads


def time_on_cpu(
    problems: Sequence[Problem],
    schedules: Sequence[Schedule],
    threads: int,
    rounds: int = 3,
    clock: Callable[[], float] = time.perf_counter,
) -> Timings:
    """Each call is timed after a warm-up, once in every round, so that a burst of noise spoils only one."""
    kernel_for = cache(_kernel)
    seconds = np.zeros((rounds, len(problems)))
    for turn in range(rounds):
        for place, (problem, schedule) in enumerate(zip(problems, schedules, strict=True)):
            call = partial(kernel_for(problem), schedule=schedule, threads=threads)
            times = [clock()]
            while len(times) < 3 or (len(times) < 7 and times[-1] - times[0] < 1e-3):
                call()
                times.append(clock())
            seconds[turn, place] = np.diff(times[1:]).min()
    return Timings(list(problems), list(schedules), np.quantile(seconds, 0.25, axis=0).clip(1e-6) * 1e6)


def _filled(*shape: int, dtype: str = "f32") -> Any:
    """Ordinary values in pages of their own. A short random run, repeated, is much quicker to make."""
    run = np.random.default_rng(0).uniform(-4, 4, 4099).astype(FORMATS[dtype].storage)
    return np.resize(run, shape)


def _kernel(problem: Problem) -> _Kernel:
    if isinstance(problem, Attention):
        return _attention(problem)
    if isinstance(problem, Matmul):
        x = _filled(problem.m, problem.k)
        if problem.weight_bits > 8:
            return partial(matmul, x, _filled(problem.n, problem.k, dtype=problem.dtype))
        weights = quantize(_filled(problem.n, problem.k, dtype="int8"), problem.weight_bits, problem.group)
        return partial(matmul, x, weights, "int8" if problem.activation_bits == 8 else None)
    assert isinstance(problem, RowOp)
    x = _filled(problem.rows, problem.width, dtype=problem.dtype)
    return partial(rms_norm, x, _filled(problem.width))


def _attention(problem: Attention) -> _Kernel:
    pages = ceil_div(int(problem.kv_lens.max()), problem.page_size)
    cache = empty_cache(problem, problem.batch * pages)
    keys = _filled(problem.page_size, problem.kv_heads, problem.head_dim)
    cache.write(np.arange(problem.page_size), keys, None if problem.latent_dim else keys)
    others = np.arange(1, cache.pages)
    cache.copy_pages(0 * others, others)
    table = np.random.default_rng(0).permutation(cache.pages).astype(np.int32).reshape(problem.batch, pages)
    q = _filled(int(problem.q_lens.sum()), problem.heads, problem.head_dim)
    lengths = problem.kv_lens, problem.q_lens
    return partial(
        paged_attention, q, cache, table, *lengths, scale=0.1 / problem.head_dim**0.5, window=problem.window
    )
