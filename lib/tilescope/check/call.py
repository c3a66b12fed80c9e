"""The arguments of one kernel call, held together so that they can be run, walked and checked."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tilescope.check.reference import int8_rows
from tilescope.kernels.arrays import Array
from tilescope.kernels.attention import paged_attention
from tilescope.kernels.cache import KVCache
from tilescope.kernels.matmul import matmul
from tilescope.kernels.weights import PackedWeights
from tilescope.plan.attention import AttentionPlan, plan_attention
from tilescope.plan.grid import GridPlan, plan_grid
from tilescope.spec.layouts import CacheSpec
from tilescope.spec.problem import Attention, Matmul
from tilescope.spec.schedule import Schedule

# Fields of an Attention that the kernel and the reference both take under the same name.
_SETTINGS = ("causal", "window", "chunk", "sparse", "softcap", "clamp", "alibi", "q_dtype")


@dataclass(frozen=True, eq=False)
class AttentionCall:
    problem: Attention  # as stored
    q: Array  # [token, head, head_dim]
    cache: KVCache
    block_table: Array  # [sequence, page]
    mask: Array | None = None  # [token, key]
    bias: Array | None = None  # [token, key]
    indices: Array | None = None  # [token, top_k]
    logn: Array | None = None  # [token]
    sinks: Array | None = None  # [head]
    alibi_slopes: Array | None = None  # [sequence, head]

    def run(self, schedule: Schedule | None = None, threads: int | None = None) -> tuple[Array, Array]:
        """The C kernel's out and lse."""
        problem = self.problem
        result: tuple[Array, Array] = paged_attention(
            self.q, self.cache, self.block_table,
            schedule=schedule, threads=threads, return_lse=True, scale=problem.softmax_scale,
            **self._kernel_options,
        )  # fmt: skip
        return result

    def plan(self, schedule: Schedule | None = None, threads: int | None = None) -> AttentionPlan:
        seen = self.mask
        if self.bias is not None:
            seen = (self.bias != -np.inf) & (True if seen is None else seen)
        return plan_attention(self.problem, schedule, threads, seen=seen)

    def token_range(self, sequence: int) -> slice:
        return slice(*self._token_starts[sequence : sequence + 2])

    def slots(self, sequence: int) -> Array:
        """The slot of each position, or -1 where the cache no longer holds it."""
        tokens = self.token_range(sequence)
        return held_slots(
            self.problem, self.block_table[sequence], self.kv_lens[sequence], tokens.stop - tokens.start
        )

    def reference_options(self, sequence: int, heads: slice, dropped: int = 0) -> dict[str, Any]:
        """For `reference.scores`, as if `dropped` more keys stood before those that were kept."""
        problem, tokens = self.problem, self.token_range(sequence)
        options = {name: getattr(problem, name) for name in _SETTINGS}
        options |= {"scale": problem.softmax_scale, "active": sequence not in problem.inactive}
        for name, filler in (("mask", True), ("bias", 0.0)):
            if (array := getattr(self, name)) is not None:
                options[name] = np.pad(array[tokens], ((0, 0), (dropped, 0)), constant_values=filler)
        if self.indices is not None:
            options["indices"] = np.where(self.indices[tokens] < 0, -1, self.indices[tokens] + dropped)
        if self.logn is not None:
            options["logn"] = self.logn[tokens]
        if self.alibi_slopes is not None:
            options["alibi_slopes"] = self.alibi_slopes[sequence, heads]
        return options

    @cached_property
    def kv_lens(self) -> Array:
        return self.problem.kv_lens

    @cached_property
    def _token_starts(self) -> list[int]:
        return [0, *self.problem.q_lens.cumsum().tolist()]

    @cached_property
    def _kernel_options(self) -> dict[str, Any]:
        problem = self.problem
        options = {name: getattr(problem, name) for name in _SETTINGS}
        options |= {"kv_lens": problem.kv_lens, "q_lens": problem.q_lens}
        for name in ("mask", "bias", "indices", "logn", "sinks", "alibi_slopes"):
            options[name] = getattr(self, name)
        if problem.inactive:
            options["active"] = ~np.isin(np.arange(problem.batch), problem.inactive)
        if problem.shared_prefix:
            options["shared_prefix"] = problem.prefix_lens
        return options


def empty_cache(spec: CacheSpec, pages: int, **channel_terms: Any) -> KVCache:
    """A cache of the shape and format that a problem describes. `channel_terms` are its fixed scales."""
    return KVCache(
        pages, spec.page_size, spec.kv_heads, spec.head_dim, spec.dtype, spec.layout, v_dim=spec.v_dim,
        latent_dim=spec.latent_dim, rope_dtype=spec.rope_dtype, offset=spec.offset, **channel_terms,
    )  # fmt: skip


def held_slots(problem: Attention, table_row: Array, kv_len: int, q_len: int) -> Array:
    """The slot of each position of a sequence. It is -1 for a freed page, and where a ring has moved on."""
    page, row = np.divmod(np.arange(kv_len), problem.page_size)
    pages = table_row[page].astype(np.int64)
    slots = np.where(pages < 0, -1, pages * problem.page_size + row)
    if problem.cache == "ring" and problem.window:
        slots[: max(0, kv_len - q_len - problem.window + 1)] = -1
    return slots


@dataclass(frozen=True, eq=False)
class MatmulCall:
    problem: Matmul
    x: Array  # [batch, m, k], or [batch, k, m] with transpose_x
    w: Array | PackedWeights  # [batch, n, k]; a plain one is [batch, k, n] with transpose_w
    x_scale: float | None = None  # of static quantisation
    x_zero_point: int | None = None
    bias: Array | None = None  # [n]
    start: Array | None = None  # [batch, m, n]: what y holds before it is added to

    def run(self, schedule: Schedule | None = None, threads: int | None = None) -> tuple[Array, None]:
        """The C kernel's y. It has no LSE."""
        problem = self.problem
        activations = None
        if problem.activation_bits == 8:
            activations = "int8" if problem.symmetric else "int8-asymmetric"
        own = 0 if problem.expert_rows else ...  # the experts share one x, which has no batch axis
        y: Array = matmul(
            self.x[own], self.w, activations, schedule, threads,
            x_scale=self.x_scale, x_zero_point=self.x_zero_point, bias=self.bias,
            accumulate=None if self.start is None else self.start[own].copy(),  # or repeats would add up
            transpose_x=problem.transpose_x, expert_rows=problem.expert_rows,
            transpose_w=problem.transpose_w and not isinstance(self.w, PackedWeights),
        )  # fmt: skip
        return y, None

    def plan(self, schedule: Schedule | None = None, threads: int | None = None) -> GridPlan:
        return plan_grid(self.problem, schedule, threads)

    def stored_x(self, rows: Array) -> Array:
        """float64 [batch, row, k]: what is left of x once the kernel has quantised it, if it does."""
        x = (self.x.swapaxes(1, 2) if self.problem.transpose_x else self.x)[:, rows].astype(np.float64)
        if self.x_scale is not None:
            zero = self.x_zero_point or 0
            return np.asarray(np.rint(x / self.x_scale).clip(-128 - zero, 127 - zero) * self.x_scale)
        return int8_rows(x, self.problem.symmetric) if self.problem.activation_bits == 8 else x

    def stored_w(self) -> Array:
        """float32 [batch, n, k]."""
        if isinstance(self.w, PackedWeights):
            return np.asarray(self.w.dequantize())
        return (self.w.swapaxes(1, 2) if self.problem.transpose_w else self.w).astype(np.float32, copy=False)
