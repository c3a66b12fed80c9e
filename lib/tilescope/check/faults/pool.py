"""Pages as plain arrays, in the [page, row, KV head, column] order that vLLM and FlashInfer share."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilescope.check.call import held_slots
from tilescope.kernels.arrays import Array
from tilescope.kernels.cache import KVCache
from tilescope.spec.attention import Attention
from tilescope.spec.formats import FORMATS

# Of K and V. They differ, and are not 1, so that a kernel that swaps or forgets one is found out.
_SCALES = {"fp8": (2.0**-4, 2.0**-5), "int8": (2.0**-3, 2.0**-4)}


def exact_in_16_bits(values: Array) -> Array:
    """float32 values that neither f16 nor bf16 changes."""
    rounded = values.astype(FORMATS["bf16"].storage).astype(np.float32)
    return np.where(np.abs(rounded) < 2.0**-14, np.float32(0), rounded)


@dataclass(frozen=True, eq=False)
class Pool:
    k: Array
    v: Array | None  # MLA has none
    table: Array
    latent_dim: int | None
    k_scale: float | None  # of an fp8 or int8 cache
    v_scale: float | None

    @staticmethod
    def holding(
        problem: Attention,
        table: Array,
        k: Sequence[Array],
        v: Sequence[Array],
        unused: float,
        exact: bool = False,
    ) -> "Pool":
        """`k` and `v` have each sequence's rows. Unless `exact`, they are first made to fit 16 bits."""
        stored, pages = FORMATS[problem.dtype], max(int(table.max()) + 1, int((table >= 0).sum()) + 2)
        k_scale, v_scale = _SCALES.get(problem.dtype, (None, None))

        def plane(sequences: Sequence[Array], scale: float | None) -> Array:
            filler = stored.highest if stored.name == "int8" and np.isnan(unused) else unused
            slots = np.full((pages * problem.page_size, *sequences[0].shape[1:]), filler, stored.storage)
            for row, rows in zip(table, sequences, strict=True):
                codes = (rows if exact else exact_in_16_bits(rows)) / (scale or 1)
                codes = np.rint(codes) if stored.name == "int8" else codes
                slots[held_slots(problem, row, len(rows), 0)] = codes.clip(stored.lowest, stored.highest)
            return slots.reshape(pages, problem.page_size, *slots.shape[1:])

        if problem.latent_dim:
            return Pool(plane(k, k_scale), None, table, problem.latent_dim, k_scale, None)
        return Pool(plane(k, k_scale), plane(v, v_scale), table, None, k_scale, v_scale)

    def cache(self) -> KVCache:
        return KVCache.from_arrays(
            self.k, self.v, latent_dim=self.latent_dim, k_scale=self.k_scale, v_scale=self.v_scale
        )
