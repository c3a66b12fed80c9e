"""The simulated time of a serving step.

A step's time decides who is in the next one, so steps cannot be priced together, and a call of the simulator
takes milliseconds. So the simulator prices ladders of step sizes, a ladder in a call and only where a replay
goes, and a step is read off between the rungs. `price_parts` prices one step as it is.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from tilescope.plan.columns import gather
from tilescope.serving.step import Part, ServedModel, phase, reach
from tilescope.sim import estimate, estimate_batches
from tilescope.sim.pipeline import Floats
from tilescope.spec.errors import InputError
from tilescope.spec.limits import MAX_LENGTH
from tilescope.spec.machine import Machine
from tilescope.spec.models import LayerKind
from tilescope.spec.problem import Attention
from tilescope.spec.schedule import Schedule

_RAGGED = 0.6  # a ladder's sequences differ by up to this share of their mean length, as a batch's do
_RAGGED_LENGTHS = 16


def _rungs(per_doubling: int) -> list[int]:
    """Sizes from 1 to MAX_LENGTH, with this many in each doubling."""
    rungs = list(range(1, 2 * per_doubling))
    while rungs[-1] < MAX_LENGTH:
        rungs.append(2 * rungs[-per_doubling])
    return rungs


_COUNTS, _QUERIES, _PASTS = _rungs(4), _rungs(2), [0, *_rungs(2)[7:]]


def _between(rungs: list[int], value: float) -> tuple[int, float]:
    """The rung at or below a value, and how far it is towards the next."""
    place = bisect_right(rungs, value, 0, len(rungs) - 1) - 1
    return place, (value - rungs[place]) / (rungs[place + 1] - rungs[place])


def price_parts(parts: Sequence[Part], machine: Machine) -> Floats:
    """Microseconds of each part, in all its layers."""
    times = estimate([part.problem for part in parts], machine=machine).predicted_us
    if (illegal := np.flatnonzero(~np.isfinite(times))).size:
        raise InputError(f"{machine.name} has no tile that can run this model's {parts[illegal[0]].name}")
    return np.asarray(times * [part.times for part in parts])


def _row_rungs(top: int) -> list[int]:
    """Row counts in the doubling that ends at `top`. Cost jumps past a tile's edge, so both sides count."""
    if top == 16:
        return [1, 2, 4, 8, 16]
    spacing = top // 16 if top > 512 else min(max(top // 4, 16), 64)
    edges = range(top // 2, top + 1, spacing)
    return sorted([*edges[1:], *(edge + 1 for edge in edges[:-1])])


class _RowLadder(dict[int, float]):
    """Microseconds by the number of rows, priced a doubling at a time."""

    def __init__(self, parts_for: Callable[[int], list[Part]], machine: Machine) -> None:
        super().__init__({0: 0.0})
        self._parts_for, self._machine = parts_for, machine
        self._doublings: dict[int, tuple[list[int], Floats]] = {}

    def __missing__(self, rows: int) -> float:
        top = max(16, 1 << (rows - 1).bit_length())
        if top not in self._doublings:
            rungs = _row_rungs(top)
            lists = [self._parts_for(rung) for rung in rungs]
            owner = np.repeat(np.arange(len(rungs)), [len(parts) for parts in lists])
            times = price_parts([part for parts in lists for part in parts], self._machine)
            self._doublings[top] = rungs, np.bincount(owner, times, len(rungs)).astype(np.float64)
        self[rows] = found = float(np.interp(rows, *self._doublings[top]))
        return found


class _AttentionLadder:
    """One kind of layer: microseconds by the number of sequences, their new tokens, and those before."""

    def __init__(self, kind: LayerKind, problem: Attention, machine: Machine) -> None:
        self._kind, self._problem, self._machine = kind, problem, machine
        self._reach = reach(kind)
        self._lines: dict[tuple[int, int], list[float]] = {}  # by sequences and new tokens, over _PASTS

    def price(self, q_lens: list[int] | None, pasts: list[int], ahead: int = 0) -> float:
        """Of one kernel's sequences, `ahead` steps from now. Without `q_lens` each has one new token."""
        count = len(pasts)
        if window := self._reach:
            pasts = [
                (past + ahead) % window if self._kind.chunk else min(past + ahead, window) for past in pasts
            ]
            ahead = 0
        if q_lens is None:
            return self._read(count, 1, sum(pasts) / count + ahead)
        # Equal sequences with as many new tokens, and as many pairs of a query and a key.
        tokens, pairs = sum(q_lens), 0.0
        for place, q_len in enumerate(q_lens):
            pairs += q_len * (pasts[place] + q_len / 2)
        past = max(pairs / tokens - tokens / count / 2, 0)
        place, share = _between(_QUERIES, tokens / count)
        low = self._read(count, _QUERIES[place], past)
        return low + share * (self._read(count, _QUERIES[place + 1], past) - low) if share else low

    def _read(self, count: int, q_len: int, past: float) -> float:
        place, share = _between(_PASTS, past)
        line = self._lines.get((count, q_len))
        if line is None or len(line) < place + 2:
            line = self._line(count, q_len, place + 2)
        return line[place] + share * (line[place + 1] - line[place])

    def _line(self, count: int, q_len: int, rungs: int) -> list[float]:
        """The times at the first `rungs` of _PASTS, or more."""
        if len(line := self._lines.get((count, q_len), [])) >= rungs:
            return line
        place, share = _between(_COUNTS, count)
        if share:
            low, high = (self._line(_COUNTS[place + side], q_len, rungs) for side in (0, 1))
            line = [first + share * (second - first) for first, second in zip(low, high, strict=False)]
        else:
            line = self._simulate(count, q_len, np.array(_PASTS[: max(rungs + 4, 20)]))
        self._lines[count, q_len] = line
        return line

    def _simulate(self, count: int, q_len: int, pasts: Floats) -> list[float]:
        lengths = min(count, _RAGGED_LENGTHS)
        copies = np.bincount(np.arange(count) * lengths // count)
        offsets = np.linspace(-1, 1, lengths) * _RAGGED * (lengths > 1 and not self._reach)
        factors = 1 + offsets - np.average(offsets, weights=copies)
        kv_lens = np.minimum(np.rint(pasts[:, None] * factors) + q_len, MAX_LENGTH).ravel()
        sizes, copies = [lengths] * len(pasts), np.tile(copies, len(pasts))
        times = estimate_batches(
            self._problem, sizes, q_len, kv_lens, None, self._machine, copies
        ).predicted_us
        if not np.isfinite(times).all():
            raise InputError(f"{self._machine.name} has no tile that can run this model's attention")
        return list((times * len(self._kind.layers)).tolist())


class Pricer:
    """The microseconds of one model's steps on one machine, read off the ladders."""

    def __init__(self, served: ServedModel, machine: Machine) -> None:
        self._tokens, self._head = _row_ladders(
            ServedModel(served.whole, served.weights, devices=served.devices), machine
        )
        self._attention = [
            _AttentionLadder(kind, served.attention(kind), machine) for kind in served.model.kinds
        ]

    def decode(self, pasts: list[int], ahead: int = 0) -> float:
        """A step of one new token for each sequence, `ahead` such steps from now."""
        total = self._tokens[len(pasts)] + self._head[len(pasts)]
        for ladder in self._attention:
            total += ladder.price(None, pasts, ahead)
        return total

    def mixed(self, pasts: list[int], chunks: Sequence[tuple[int, int, int]]) -> float:
        """A step in which other sequences, each with its `Lengths`, run beside those that decode."""
        tokens = sampled = len(pasts)
        phases: dict[str, tuple[list[int], list[int]]] = {}
        for q_len, kv_len, rows in chunks:
            tokens, sampled = tokens + q_len, sampled + rows
            if q_len == 1:
                pasts = [*pasts, kv_len - 1]
            else:
                q_lens, before = phases.setdefault(phase(q_len, rows), ([], []))
                q_lens.append(q_len)
                before.append(kv_len - q_len)
        total = self._tokens[tokens] + self._head[sampled]
        for ladder in self._attention:
            total += ladder.price(None, pasts) if pasts else 0
            for q_lens, before in phases.values():
                total += ladder.price(q_lens, before)
        return total


def cache_as_priced(served: ServedModel, machine: Machine) -> str:
    """All that the simulator is told of a cache. Two formats for which it is equal have equal prices."""
    columns = vars(
        gather(
            [served.attention(kind) for kind in served.model.kinds], [Schedule()] * len(served.model.kinds)
        )[0]
    )
    ignored = () if machine.kind == "cpu" else ("decode_operations",)  # free on an accelerator
    return repr({name: column.tolist() for name, column in columns.items() if name not in ignored})


@lru_cache(maxsize=16)
def _row_ladders(served: ServedModel, machine: Machine) -> tuple[_RowLadder, _RowLadder]:
    """They do not depend on the cache, so a sweep over pages and formats shares them."""
    return _RowLadder(served.token_parts, machine), _RowLadder(served.head_parts, machine)


pricer_for = lru_cache(maxsize=64)(Pricer)
