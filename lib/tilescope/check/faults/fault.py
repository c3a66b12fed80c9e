"""What is known about one fault, and what it needs to know about a kernel that may have it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from tilescope.check import reference
from tilescope.check.call import AttentionCall
from tilescope.check.faults.host import Cut, Host
from tilescope.check.faults.trial import Trial
from tilescope.kernels.arrays import Array

Settings = Iterable[dict[str, Any]]


@dataclass(frozen=True, eq=False)
class Query:
    """One query token, and what the kernel under diagnosis returned for it."""

    call: AttentionCall
    sequence: int
    token: int  # the row of q
    begin: int  # the keys that causality, window and chunk leave
    end: int
    got: Array  # [head, column]
    head: int  # the one that is most wrong
    tile_kv: int | None = None  # the kernel's, where the user has said
    split_kv: int | None = None

    @property
    def kv_len(self) -> int:
        return int(self.call.kv_lens[self.sequence])

    @cached_property
    def row(self) -> tuple[Array, Array]:
        """For `head`: the right scores [key], and the values [key, column]. Unused rows count as zeros."""
        call, kv_head = self.call, self.head // self.call.problem.group
        keys, values = (
            np.nan_to_num(part[:, [kv_head]]) for part in call.cache.read(call.slots(self.sequence))
        )
        tokens = call.token_range(self.sequence)
        options = call.reference_options(self.sequence, slice(self.head, self.head + 1))
        queries = call.q[tokens, self.head, None]
        score = reference.scores(queries, keys, tokens=[self.token - tokens.start], **options)
        return score[0, 0], values[:, 0].astype(np.float64)

    @property
    def exact_cut(self) -> Cut:
        """Just the keys that it sees, in one tile."""
        return Cut((self.begin, self.end) if self.begin < self.end else (0,))


@dataclass(frozen=True, eq=False)
class Fault:
    name: str
    title: str  # a sentence that says what is wrong, with no full stop
    step: str  # the method of the walk that it replaces
    story: str
    hidden_by: str  # why an ordinary random test misses it
    fix: str
    reports: tuple[str, ...]
    walk: type[Host]
    smallest_input: str
    smallest: Callable[[type[Host]], Any]  # what a walk gives for that input
    trial: Trial  # a larger input that shows its mark
    ordinary: Mapping[str, Any] = field(default_factory=dict)  # changes to `trial` that hide it
    # For diagnosis: values for the walk's own fields, of which one must hold for the whole kernel. There are
    # none where the fault cannot apply, and the function is None if outputs cannot reveal it.
    settings: Callable[[Query], Settings] | None = lambda query: [{}]
    # The ways in which a kernel's tiling may have cut this token's keys. None is the host's own.
    cuts: Callable[[Query, Host], Iterable[Cut | None]] = lambda query, walk: [None]
    assumes: int = 1  # of faults that give the same output, the one that assumes least is named first


def github(*threads: str) -> tuple[str, ...]:
    return tuple(f"https://github.com/{thread}" for thread in threads)
