"""Faults in which keys a query sees."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilescope.check.faults.fault import Fault, Query, Settings, github
from tilescope.check.faults.fitting import revived_range, window_length
from tilescope.check.faults.host import Host
from tilescope.check.faults.trial import answer, by_hand, showcase
from tilescope.check.walk import Rows
from tilescope.kernels.arrays import Array


@dataclass(frozen=True, eq=False)
class TopLeft(Host):
    window_too: bool = True

    def rows(self, task: Any, kv_head: int) -> Rows:
        rows = super().rows(task, kv_head)
        index = rows.token - self.call.token_range(rows.sequence).start
        begin = np.maximum(index + 1 - (self.plan.problem.window or np.inf), 0).astype(int)
        end = np.minimum(index + 1, rows.key_end)
        return replace(rows, key_begin=begin if self.window_too else rows.key_begin, key_end=end)


@dataclass(frozen=True, eq=False)
class WideWindow(Host):
    extra: int = 1

    def rows(self, task: Any, kv_head: int) -> Rows:
        rows, window = super().rows(task, kv_head), self.plan.problem.window
        if not window:
            return rows
        return replace(rows, key_begin=np.maximum(rows.key_end - window - self.extra, 0))


@dataclass(frozen=True, eq=False)
class NarrowWindow(WideWindow):
    extra: int = -1


@dataclass(frozen=True, eq=False)
class StrayWindow(Host):
    window: int = 4

    def rows(self, task: Any, kv_head: int) -> Rows:
        rows = super().rows(task, kv_head)
        return replace(rows, key_begin=np.maximum(rows.key_end - self.window, rows.key_begin))


class VisitsEverything(Host):
    def key_range(self, rows: Rows) -> tuple[int, int]:
        return 0, int(rows.key_end.max())


class CapsAfterMask(Host):
    def change_scores(self, rows: Rows, positions: Array, scores: Array) -> Array:
        scores = self.add_bias(rows, positions, self.scale(rows, scores))
        return self.cap(self.hide(scores, self.visible(rows, positions)))


def _with_window(query: Query) -> Settings:
    return [{}] if query.call.problem.window else []


_WINDOW_REPORTS = github("huggingface/transformers/issues/39408", "sgl-project/sglang/pull/26147")
_WINDOW_INPUT = "A window of 3, a query at position 4, equal scores, V = [0, 1, 2, 3, 4]."
_SHORT = "Test sequences are often shorter than the window, and then it hides nothing."

FAULTS = [
    Fault(
        name="causal-top-left",
        title="The causal mask is anchored at the top left",
        step="rows",
        story="New token i is allowed keys 0 to i, as if nothing were cached before it. "
        "Over a cache it stands at position kv_len − q_len + i.",
        hidden_by="With as many queries as keys, the two anchors give the same mask.",
        fix="Add kv_len − q_len to a query's index before comparing it with a key's.",
        reports=github("pytorch/pytorch/issues/108108", "microsoft/onnxruntime/issues/28904"),
        walk=TopLeft,
        smallest_input="Two new queries, five keys, equal scores, V = [0, 1, 2, 3, 4].",
        smallest=lambda kind: answer(by_hand(kind, range(5), q_len=2)),
        trial=showcase((45, 12, 23)),
        ordinary={"kv_len": (12, 12, 12)},
        settings=lambda query: [{}, {"window_too": False}] if query.call.problem.causal else [],
    ),
    Fault(
        name="window-too-wide",
        title="The window is one too wide",
        step="rows",
        story="Some APIs count the query's own token in the window, and some count only the "
        "keys to its left. "
        "Pass one's number to the other, and each query sees one key more.",
        hidden_by=_SHORT,
        fix="A query at i sees key j if i − j < window. FlashAttention's window_left is window − 1.",
        reports=_WINDOW_REPORTS,
        walk=WideWindow,
        smallest_input=_WINDOW_INPUT,
        smallest=lambda kind: answer(by_hand(kind, range(5), window=3)),
        trial=showcase(window=18),
        ordinary={"window": 128},
        settings=_with_window,
    ),
    Fault(
        name="window-too-narrow",
        title="The window is one too narrow",
        step="rows",
        story="The 1 that converts between the two ways of counting a window is subtracted twice.",
        hidden_by=_SHORT,
        fix="A query at i sees key j if i − j < window.",
        reports=_WINDOW_REPORTS,
        walk=NarrowWindow,
        smallest_input=_WINDOW_INPUT,
        smallest=lambda kind: answer(by_hand(kind, range(5), window=3)),
        trial=showcase(window=18),
        ordinary={"window": 128},
        settings=_with_window,
    ),
    Fault(
        name="stray-window",
        title="A window is applied, though the model has none",
        step="rows",
        story="The config holds a sliding_window, and also use_sliding_window = false, which nobody read.",
        hidden_by=_SHORT,
        fix="Read use_sliding_window and the layer's type before sliding_window.",
        reports=github("huggingface/transformers/issues/38002"),
        walk=StrayWindow,
        smallest_input="An unused sliding_window of 4, the last of six tokens, equal scores, V = [0, …, 5].",
        smallest=lambda kind: answer(by_hand(kind, range(6))),
        trial=showcase((45, 12, 23)),
        ordinary={"kv_len": (4, 4, 4), "q_len": 4},
        settings=lambda query: [] if query.call.problem.window else [{"window": window_length(query)}],
        assumes=3,
    ),
    Fault(
        name="masked-tiles-visited",
        title="Tiles outside the window are masked, but still visited",
        step="key_range",
        story="The loop starts at key 0 and lets the mask discard what lies before the window. "
        "Every number is right, and the time grows with the square of the length.",
        hidden_by="Tests compare outputs. Only a count of tiles, or a long sequence and a clock, shows it.",
        fix="Start the loop at the tile that holds the first key of the window.",
        reports=github("vllm-project/vllm/pull/50776", "sgl-project/sglang/pull/34462"),
        walk=VisitsEverything,
        smallest_input="Tiles visited for 8,192 causal tokens, with 64 × 64 tiles and a window of 64.",
        smallest=lambda kind: [by_hand(kind, [0] * 8192, q_len=8192, window=64, tile=64).tiles_visited()],
        trial=showcase((300, 200, 90), window=18),
        settings=None,
    ),
    Fault(
        name="cap-after-mask",
        title="The soft cap comes after the mask, and revives hidden keys",
        step="change_scores",
        story="tanh(−∞) is −1, so a hidden key's score becomes −cap, and it gets some weight.",
        hidden_by="With the usual cap of 50 and scores near 0, that weight is e⁻⁵⁰. "
        "It takes a small cap, or very negative scores.",
        fix="Cap first, then mask.",
        reports=github("ggml-org/llama.cpp/pull/29034"),
        walk=CapsAfterMask,
        smallest_input="Tiles of 4, five keys that score 0, V all 1, a cap of 1, padding of 0.",
        smallest=lambda kind: answer(by_hand(kind, [1] * 5, softcap=1.0)),
        trial=showcase((45, 64, 23), softcap=3.0),
        ordinary={"softcap": 50.0},
        settings=lambda query: [{}] if query.call.problem.softcap else [],
        cuts=lambda query, walk: [query.exact_cut, revived_range(query, -(query.call.problem.softcap or 0))],
    ),
]
