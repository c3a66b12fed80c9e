"""A trace: when each request arrives, how long it is, and what its prompt shares with others."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tilescope.plan.tiling import unroll


@dataclass(frozen=True, eq=False)
class Trace:
    """Arrays over requests, in the order of the file."""

    name: str
    format: str
    arrivals: NDArray[np.float64]  # seconds from the first
    prompts: NDArray[np.int32]  # tokens
    outputs: NDArray[np.int32]
    lines: NDArray[np.int32]  # of the file
    classes: NDArray[np.int16]  # places in `class_names`
    class_names: tuple[str, ...]
    blocks: NDArray[np.int64]  # ids of each prompt's leading blocks, one request after another
    block_ends: NDArray[np.int64]  # where each request's ids end; empty if the trace has none
    block_tokens: int = 1
    failed: int = 0  # rows that record a failed request, and were left out

    def __len__(self) -> int:
        return len(self.arrivals)

    def blocks_of(self, request: int) -> NDArray[np.int64]:
        if not len(self.block_ends):
            return self.blocks
        return self.blocks[self.block_ends[request - 1] if request else 0 : self.block_ends[request]]

    def head(self, count: int) -> "Trace":
        arrays = ("arrivals", "prompts", "outputs", "lines", "classes", "block_ends")
        cut = replace(self, **{name: getattr(self, name)[:count] for name in arrays})
        return replace(cut, blocks=self.blocks[: cut.block_ends.max(initial=0)])

    def reusable_tokens(self) -> int:
        """Prompt tokens in leading blocks that an earlier request had: the most that a cache could reuse."""
        if not len(self.blocks):
            return 0
        counts = np.diff(self.block_ends, prepend=0)
        owner, place = unroll(counts)
        _, first, which = np.unique(self.blocks, return_index=True, return_inverse=True)
        new = owner[first][which] == owner
        leading = counts.copy()
        np.minimum.at(leading, owner[new], place[new])
        return int(np.minimum(leading * self.block_tokens, self.prompts).sum())
