"""Faults in the online softmax, most of them about minus infinity."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tilescope.check.faults.fault import Fault, Query, Settings, github
from tilescope.check.faults.fitting import revived_range
from tilescope.check.faults.host import Cut, Host
from tilescope.check.faults.trial import answer, by_hand, showcase
from tilescope.check.walk import Rows, State
from tilescope.kernels.arrays import Array

_FLOORS = 0.0, -1e3, -1e4, -5e4, -1e5  # one between each two levels of the probes


@dataclass(frozen=True, eq=False)
class FiniteStart(Host):
    start_at: float = -5e4

    def start(self, rows: Rows) -> State:
        state = super().start(rows)
        return state._replace(maximum=np.full_like(state.maximum, self.start_at))


@dataclass(frozen=True, eq=False)
class FiniteMask(FiniteStart):
    start_at: float = -np.inf  # a kernel may use its one constant for both
    floor: float = -1e4

    def hide(self, scores: Array, seen: Array) -> Array:
        return np.where(seen & (scores != -np.inf), scores, np.float32(self.floor))


class Unguarded(Host):
    def exp_below(self, scores: Array, maximum: Array) -> Array:
        return np.asarray(np.exp(scores - maximum))


def _mask_settings(query: Query) -> Settings:
    floors = *_FLOORS[1:], -1e30
    return [{"floor": floor, "start_at": start} for floor in floors for start in (-np.inf, floor)]


def _mask_cuts(query: Query, walk: Host) -> Iterator[Cut]:
    assert isinstance(walk, FiniteMask)
    yield query.exact_cut
    yield revived_range(query, walk.floor)


def _masked_tile_cuts(query: Query, walk: Host) -> Iterator[Cut]:
    yield query.exact_cut
    seen = np.flatnonzero(query.row[0] > -np.inf)
    if not len(seen):
        yield Cut((0, 1)) if query.kv_len else query.exact_cut
    elif seen[0] >= (query.tile_kv or 1):
        yield Cut((0, int(seen[0]), query.end))
    elif walk.rescale == "block" and query.end < query.kv_len:  # there, a later tile does it too
        yield Cut((0, query.end, query.kv_len))


_NEAR_ZERO = "Random inputs give scores near 0, far above any stand-in."

FAULTS = [
    Fault(
        name="finite-maximum",
        title="The running maximum starts at a finite number, not at minus infinity",
        step="start",
        story="When every real score lies far below the starting value, every exponential underflows to 0.",
        hidden_by=_NEAR_ZERO,
        fix="Start at −∞, and guard the subtraction while a row has seen no key.",
        reports=github("flashinfer-ai/flashinfer/pull/4401"),
        walk=FiniteStart,
        smallest_input="Scores [−60000, −60000], V = [1, 3], a maximum that starts at −50000.",
        smallest=lambda kind: answer(by_hand(kind, [1, 3], [-6e4, -6e4])),
        trial=showcase((45, 70, 23, 30), scores="low", q_len=9),
        ordinary={"scores": "normal"},
        settings=lambda query: [{"start_at": floor} for floor in _FLOORS],
    ),
    Fault(
        name="finite-mask",
        title="Hidden keys get a finite score, not minus infinity",
        step="hide",
        story="When the real scores lie below the stand-in, or a row sees no key, the hidden keys win.",
        hidden_by=_NEAR_ZERO,
        fix="Mask with −∞, and return 0 for a row that sees no key.",
        reports=github("flashinfer-ai/flashinfer/pull/4401", "microsoft/onnxruntime/pull/28958"),
        walk=FiniteMask,
        smallest_input="Scores [−60000, −60000], V = [1, 3], in a tile of 4 whose padding scores −10000.",
        smallest=lambda kind: answer(by_hand(kind, [1, 3], [-6e4, -6e4])),
        trial=showcase((45, 70, 23, 32), scores="low", q_len=9),
        ordinary={"scores": "normal"},
        settings=_mask_settings,
        cuts=_mask_cuts,
        assumes=2,
    ),
    Fault(
        name="masked-tile-nan",
        title="A wholly masked tile gives NaN",
        step="exp_below",
        story="If a row's first tile hides every key, its maximum is still −∞, and −∞ − (−∞) is NaN.",
        hidden_by="Under a plain causal mask every row sees key 0, so its first tile is never wholly masked.",
        fix="Subtract 0 in place of the maximum while that is −∞, here and in any merge.",
        reports=github("vllm-project/vllm/pull/4405", "pytorch/pytorch/pull/131060"),
        walk=Unguarded,
        smallest_input="Tiles of 2, a window of 2, queries at 2 and 3, equal scores, V = [0, 1, 2, 3].",
        smallest=lambda kind: answer(by_hand(kind, range(4), q_len=2, window=2, tile=2)),
        trial=showcase(window=12),
        ordinary={"window": None},
        settings=lambda query: [{}, {"rescale": "block"}],
        cuts=_masked_tile_cuts,
        assumes=2,
    ),
]
