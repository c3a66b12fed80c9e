"""A trace: when each request arrives, how long it is, and what its prompt shares with others."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tilescope.plan.tiling import unroll
from tilescope.spec.errors import InputError

MAX_REQUESTS = 1 << 26  # a week of Azure's has 27 million
MAX_BLOCK_IDS = 1 << 27
MAX_SECONDS = 1e9  # from the first arrival to the last; a float64 clock still resolves microseconds here
_ROUND_OFFSET = 0x2545F4914F6CDD1D  # large and odd, so that no two rounds of a trace share an id
_PER_REQUEST = ("arrivals", "prompts", "outputs", "lines", "classes")


@dataclass(frozen=True, eq=False)
class Trace:
    """Arrays over requests, in order of arrival."""

    name: str
    format: str
    arrivals: NDArray[np.float64]  # seconds from the first
    prompts: NDArray[np.int32]  # tokens
    outputs: NDArray[np.int32]
    lines: NDArray[np.int32]  # of the file; in a generated trace, each request's number
    classes: NDArray[np.int16]  # places in `class_names`
    class_names: tuple[str, ...]
    blocks: NDArray[np.int64]  # ids of each prompt's leading blocks, one request after another
    block_ends: NDArray[np.int64]  # where each request's ids end; empty if the trace has none
    block_tokens: int = 1
    failed: int = 0  # rows of the file that record a failed request, and were left out

    def __len__(self) -> int:
        return len(self.arrivals)

    @property
    def seconds(self) -> float:
        """From the first arrival to the last."""
        return float(self.arrivals[-1])

    def blocks_of(self, request: int) -> NDArray[np.int64]:
        if not len(self.block_ends):
            return self.blocks
        return self.blocks[self.block_ends[request - 1] if request else 0 : self.block_ends[request]]

    def take(self, chosen: slice | NDArray[np.intp]) -> "Trace":
        """A trace of these requests, with time counted from the first of them."""
        arrays = {name: getattr(self, name)[chosen] for name in _PER_REQUEST}
        arrays["arrivals"] = arrays["arrivals"] - arrays["arrivals"][0]
        if len(self.block_ends):
            counts = np.diff(self.block_ends, prepend=0)[chosen]
            owner, place = unroll(counts)
            starts = self.block_ends[chosen] - counts
            arrays |= {"blocks": self.blocks[starts[owner] + place], "block_ends": counts.cumsum()}
        return replace(self, **arrays)

    def between(self, start: float, duration: float | None = None) -> "Trace":
        """The requests that arrive in `duration` seconds from `start`, or from there to the end."""
        first, last = self.arrivals.searchsorted([start, start + (duration or np.inf)])
        if first == last:
            raise InputError(
                f"no request of {self.name} arrives in that stretch; it lasts {self.seconds:,.1f} s, so "
                "lower start or raise duration"
            )
        return self if last - first == len(self) else self.take(slice(first, last))

    def busiest(self, count: int) -> "Trace":
        """The `count` requests in a row that bring the most tokens in a second."""
        if count >= len(self):
            return self
        tokens = np.ones(len(self) + 1)  # in place from here on, since a week's array is large
        tokens[1:] += self.prompts
        tokens[1:] += self.outputs
        tokens = tokens.cumsum(out=tokens)[count:] - tokens[:-count]
        spans = self.arrivals[count - 1 :] - self.arrivals[: len(self) - count + 1]
        first = int(np.divide(spans, tokens, out=spans).argmin())
        return self.take(slice(first, first + count))

    def repeated(self, count: int) -> "Trace":
        """Played over and over at its own rate, up to `count` requests."""
        if count <= len(self):
            return self
        if len(self.blocks) * count > MAX_BLOCK_IDS * len(self):
            raise InputError(
                f"{count:,} such requests would have over {MAX_BLOCK_IDS:,} hash_ids; ask for fewer"
            )
        rounds, chosen = np.divmod(np.arange(count), len(self))
        return self._in_rounds(chosen, rounds)

    def dealt(self, replicas: int) -> "Trace":
        """What each of these replicas would get, one after another, so that one can stand for them all."""
        turns = np.arange(len(self)) % replicas
        chosen = turns.argsort(kind="stable")
        return self._in_rounds(chosen, turns[chosen] * max(1, replicas // len(self)))

    def _in_rounds(self, chosen: NDArray[np.intp], rounds: NDArray[np.intp]) -> "Trace":
        """Each chosen request comes that many playings of the trace later. Rounds share no blocks."""
        taken, period = self.take(chosen), self.seconds * len(self) / (len(self) - 1)
        if len(self.blocks):
            offsets = rounds.repeat(np.diff(taken.block_ends, prepend=0)) * _ROUND_OFFSET
            taken = replace(taken, blocks=taken.blocks + offsets)
        return replace(taken, arrivals=taken.arrivals + rounds * period)

    def recurring_blocks(self) -> NDArray[np.int64]:
        """For each request, how many of its leading blocks have an id that the trace holds twice or more."""
        if not len(self.blocks):
            return np.zeros(len(self), np.int64)
        _, which, times = np.unique(self.blocks, return_inverse=True, return_counts=True)
        lone = np.append(np.flatnonzero((times == 1)[which]), len(self.blocks))
        starts = np.append(0, self.block_ends[:-1])
        return np.asarray(np.minimum(lone[lone.searchsorted(starts)], self.block_ends) - starts)

    def reusable_tokens(self) -> int:
        """Prompt tokens in leading blocks that an earlier line had: the most that a cache could reuse."""
        if not len(self.blocks):
            return 0
        counts = np.diff(self.block_ends, prepend=0)
        owner, place = unroll(counts)
        ids, which = np.unique(self.blocks, return_inverse=True)
        lines, first_lines = self.lines[owner], np.full(len(ids), self.lines.max())
        np.minimum.at(first_lines, which, lines)
        new = first_lines[which] == lines
        leading = counts.copy()
        np.minimum.at(leading, owner[new], place[new])
        return int(np.minimum(leading * self.block_tokens, self.prompts).sum())
