"""Faults in splitting the keys, and in merging the splits."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tilescope.check.faults.fault import Fault, Query, github
from tilescope.check.faults.fitting import split_borders
from tilescope.check.faults.host import Cut, Host
from tilescope.check.faults.trial import answer, by_hand, showcase
from tilescope.check.walk import State
from tilescope.kernels.arrays import Array

Partial = tuple[Array, Array]  # a split's output and LSE
_LOG2_E = float(1 / np.log(2))
_FILLS_ANY_SPLITS = 1000  # keys
_SHORTEST_SPLIT = 48  # keys; NaN after fewer hidden keys than two of these is put down to a tile


class DividesByZero(Host):
    def finish(self, state: State) -> Partial:
        return state.output / state.total[:, None], state.maximum + np.log(state.total)


class UnguardedMerge(Host):
    def merge(self, first: Partial, second: Partial) -> Partial:
        lse = np.logaddexp(first[1], second[1])
        return np.exp(first[1] - lse)[:, None] * first[0] + np.exp(second[1] - lse)[:, None] * second[0], lse


class InfiniteLse(Host):
    def report_lse(self, lse: Array) -> Array:
        return np.where(lse == -np.inf, np.inf, lse)


@dataclass(frozen=True, eq=False)
class MixedBases(Host):
    factor: float = _LOG2_E  # its inverse is the opposite slip: a natural LSE under exp2

    def merge_splits(self, results: list[Partial]) -> Partial:
        return super().merge_splits([(out, lse * np.float32(self.factor)) for out, lse in results])


class Base2Lse(Host):
    def report_lse(self, lse: Array) -> Array:
        return lse * np.float32(_LOG2_E)


class SplitsByBatch(Host):
    def split_length(self) -> int:
        return self.split * self.plan.problem.batch  # a larger batch fills the cores with fewer splits


def _empty_split_cuts(query: Query, walk: Host) -> Iterator[Cut]:
    longest = query.call.kv_lens.max()
    # Beside a long sequence, one key leaves every split but the first empty. With a window none is as long.
    if query.kv_len > 1 or longest < _FILLS_ANY_SPLITS * (1 if query.call.problem.window else 4):
        yield query.exact_cut
    fills_all = query.kv_len == longest and query.end - query.begin >= _FILLS_ANY_SPLITS
    if query.split_kv != 0 and not (fills_all and query.begin == 0):
        yield Cut((*query.exact_cut.borders, query.end + 1), merged=True)


def _two_empty_cuts(query: Query, walk: Host) -> Iterator[Cut]:
    if query.kv_len:
        yield query.exact_cut
    if query.split_kv != 0 and (query.row[0][: 2 * (query.split_kv or _SHORTEST_SPLIT)] == -np.inf).all():
        yield Cut((0, 1, 2, max(query.end, 3)), merged=True)


def _mixed_cuts(query: Query, walk: Host) -> Iterator[Cut]:
    assert isinstance(walk, MixedBases)
    yield query.exact_cut
    yield from split_borders(query, walk.factor)


def _lse(walk: Host) -> list[float]:
    return [float(walk.attend_all()[1][0, 0])]


_EMPTY_REPORTS = github(
    "flashinfer-ai/flashinfer/issues/4051", "vllm-project/vllm/pull/39148", "sgl-project/sglang/pull/5875"
)
_BASE_REPORTS = github(
    "vllm-project/vllm/pull/52796", "vllm-project/vllm/pull/47079", "sgl-project/sglang/issues/40903"
)
_NO_EMPTIES = "Tests give every sequence some keys. Servers pad their batches with empty ones."

FAULTS = [
    Fault(
        name="empty-sequence",
        title="An empty sequence gives NaN, or a crash",
        step="finish",
        story="With no key the softmax's sum is 0, and the output is 0 / 0.",
        hidden_by=_NO_EMPTIES,
        fix="Return 0, with an LSE of −∞, where the sum is 0.",
        reports=github("deepseek-ai/FlashMLA/issues/11", "Dao-AILab/flash-attention/pull/978"),
        walk=DividesByZero,
        smallest_input="One sequence of length 0.",
        smallest=lambda kind: answer(by_hand(kind, [])),
        trial=showcase((45, 0, 23)),
        ordinary={"kv_len": (45, 32, 23)},
        assumes=0,
    ),
    Fault(
        name="empty-split",
        title="An empty split puts NaN into the merge",
        step="finish",
        story="A split with no visible key divides 0 by 0. The merge gives it no weight, but 0 × NaN is NaN.",
        hidden_by="With equal lengths and no window, every split holds keys.",
        fix="An empty split returns 0 and an LSE of −∞, or the merge skips it.",
        reports=_EMPTY_REPORTS,
        walk=DividesByZero,
        smallest_input="Splits of 1 key, a window of 1, V = [0, 5].",
        smallest=lambda kind: answer(by_hand(kind, [0, 5], window=1, split=1, tile=1)),
        trial=showcase((45, 70, 16), window=24, split=16),
        ordinary={"window": None, "kv_len": (64, 64, 64), "split": 32},
        cuts=_empty_split_cuts,
        assumes=4,
    ),
    Fault(
        name="empty-merge",
        title="Merging two empty splits gives NaN",
        step="merge",
        story="Both have an LSE of −∞, and the merge subtracts one from the other.",
        hidden_by="It takes two empty splits side by side, before any that holds keys.",
        fix="Subtract 0 in place of the larger LSE when that is −∞.",
        reports=_EMPTY_REPORTS,
        walk=UnguardedMerge,
        smallest_input="(output, LSE) of (0, −∞), (0, −∞) and (5, 0), merged in that order.",
        smallest=lambda kind: answer(by_hand(kind, [0, 0, 5], window=1, split=1, tile=1)),
        trial=showcase(window=12, split=16),
        ordinary={"window": None},
        cuts=_two_empty_cuts,
        assumes=3,
    ),
    Fault(
        name="empty-lse",
        title="An empty sequence reports an LSE of +inf or NaN",
        step="report_lse",
        story="The output is right, but whoever merges this result with another gives it all the weight.",
        hidden_by=_NO_EMPTIES,
        fix="The log of an empty sum is −∞.",
        reports=_EMPTY_REPORTS,
        walk=InfiniteLse,
        smallest_input="The LSE of one sequence of length 0.",
        smallest=lambda kind: _lse(by_hand(kind, [])),
        trial=showcase((45, 0, 23)),
        ordinary={"kv_len": (45, 32, 23)},
    ),
    Fault(
        name="merge-base-2",
        title="The merge mixes up base 2 and base e",
        step="merge_splits",
        story="GPUs have a fast exp2, so many kernels return their LSE in base 2. "
        "A merge that takes it for a natural log gives the heavier split too much weight.",
        hidden_by="Short tests are not split, and splits of nearly equal weight come out nearly right.",
        fix="Multiply a base-2 LSE by ln 2, or merge with exp2.",
        reports=_BASE_REPORTS,
        walk=MixedBases,
        smallest_input="Equal scores. One split has three keys with V = 0, the other one key with V = 1.",
        smallest=lambda kind: answer(by_hand(kind, [0, 0, 0, 1], split=3, tile=1)),
        trial=showcase(split=32),
        ordinary={"kv_len": (32, 32, 32)},
        settings=lambda query: [{}, {"factor": 1 / _LOG2_E}],
        cuts=_mixed_cuts,
    ),
    Fault(
        name="lse-base-2",
        title="The LSE is returned in base 2",
        step="report_lse",
        story="The output is right. Code that merges it with another kernel's result is not.",
        hidden_by="Tests compare the output, and drop the LSE.",
        fix="Multiply it by ln 2, here or in the caller.",
        reports=_BASE_REPORTS,
        walk=Base2Lse,
        smallest_input="The LSE of two keys that score 0.",
        smallest=lambda kind: _lse(by_hand(kind, [0, 0])),
        trial=showcase(),
    ),
    Fault(
        name="batch-dependent-bits",
        title="The result depends on the rest of the batch",
        step="split_length",
        story="The number of splits follows the batch size, so the order of summation does too. "
        "The same request gets other last bits on a busier server, and in time another token.",
        hidden_by="Both results lie within any tolerance. Only a comparison of bits shows it.",
        fix="Split by a fixed number of keys.",
        reports=github("deepseek-ai/FlashMLA/issues/212", "Dao-AILab/flash-attention/pull/2450"),
        walk=SplitsByBatch,
        smallest_input="Equal scores, V = [2²⁴, 1, 1, 1], in float32: alone, then in a batch of two.",
        smallest=lambda kind: [
            answer(by_hand(kind, [2**24, 1, 1, 1], split=2, tile=1, batch=batch))[0] for batch in (1, 2)
        ],
        trial=showcase(split=16),
        settings=None,
    ),
]
