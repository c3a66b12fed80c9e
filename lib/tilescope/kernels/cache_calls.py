"""Writing to a cache and attending over it, as calls that run again on the same float32 arrays.

Only what changes from step to step is checked each time: slots, lengths and the block table.
"""

from typing import Any

import numpy as np

from tilescope.kernels import native
from tilescope.kernels.arrays import F32, Array, integers
from tilescope.kernels.attention import _remembered_launch
from tilescope.kernels.cache import KVCache, _store
from tilescope.kernels.native import FLOATS, INT32S, ffi
from tilescope.spec.problem import Attention
from tilescope.spec.schedule import Schedule


class RepeatedWrite:
    """`cache.write(slots, k, v)`, after one such call has succeeded."""

    def __init__(self, cache: KVCache, k: Array, v: Array) -> None:
        self.cache, self._slots = cache, np.empty(len(k), np.int64)
        self._rows = [(np.empty(given.shape, F32), given) for given in (k, v)]
        self._writes = [
            *cache._writes("k", self._slots, self._rows[0][0], cache._key_planes),
            *cache._writes("v", self._slots, self._rows[1][0], cache._value_planes),
        ]

    def run(self, slots: Any) -> None:
        self._slots[:] = self.cache._checked_slots(slots).reshape(self._slots.shape)
        for rows, given in self._rows:
            rows[...] = given
        _store(self._writes)


class RepeatedAttention:
    """`paged_attention` into `out`, after one such call has succeeded. It needs `serves`."""

    def __init__(
        self, problem: Attention, q: Array, cache: KVCache, out: Array, schedule: Schedule, threads: int
    ) -> None:
        self._shapes, self._how = (cache._shape, q.shape[:2]), (schedule, threads)
        self._options = problem.softmax_scale, problem.causal, problem.window, None, None, None, None, None
        self._kernel, self._q = native.build().attention, ffi.from_buffer(FLOATS, q)
        self._results = ffi.from_buffer(FLOATS, out), ffi.from_buffer(FLOATS, np.empty(out.shape[:2], F32))

    @staticmethod
    def serves(problem: Attention, q: Array) -> bool:
        return not (problem.softcap or problem.top_k) and q.dtype == F32 and q.flags.c_contiguous

    def reads(self, cache: KVCache) -> bool:
        return cache._shape == self._shapes[0] and cache._planes[0].channel_scale is None

    def run(self, cache: KVCache, block_table: Any, kv_lens: Any, q_lens: Any) -> None:
        """It must be a cache that the call `reads`."""
        table = integers("block_table", block_table, 2)
        lengths = (
            tuple(integers("kv_lens", kv_lens, 1).tolist()),
            tuple(integers("q_lens", q_lens, 1).tolist()),
        )
        launch = _remembered_launch((*self._shapes, table.shape), lengths, self._options, *self._how)
        checked = ffi.from_buffer(INT32S, launch.checked_table(table, cache.pages))
        native.run_waves(
            self._kernel,
            launch.waves(),
            cache._native,
            ffi.NULL,
            self._q,
            launch.scale,
            checked,
            table.shape[1],
            *self._results,
        )
