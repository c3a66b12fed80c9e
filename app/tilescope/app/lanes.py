"""Packs a simulated timeline, or a kernel's measured trace, for static/timeline.js.

A block's `on` gets the [operation, task, step] of the slice that was clicked, and its `mark` names the same.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilescope.app.blocks import Block, Handler
from tilescope.kernels.native import Trace
from tilescope.sim import Timeline
from tilescope.sim.timeline import KINDS, MAX_SLICES, NONE, SLICE

_KINDS = {name: (words, "partial" if name == "more" else role) for name, (words, role) in KINDS.items()}
_KINDS["hidden"] = "not drawn", "empty"
_LEGEND = {
    "task": "task", "load": "load", "feed": "feed operands", "matrix": "matrix maths",
    "vector": "vector maths", "store": "store", "link": "link", "overhead": "overhead",
    "partial": "more tasks", "empty": "not drawn",
}  # fmt: skip
_SENT = ("lane", "start_us", "duration_us", "kv_tile", "kind", "critical", "task", "wait", "operation")
_NOT_PIPES = ("tasks", "chip", "cores", "link")


def timeline_block(
    key: str,
    drawn: Timeline,
    height: int,
    *,
    tasks_only: bool = False,
    only_critical: bool = False,
    mark: dict[str, int] | None = None,
    on: Handler | None = None,
    **look: Any,
) -> Block:
    kept = np.array([not tasks_only or lane.pipe in _NOT_PIPES for lane in drawn.lanes])
    if only_critical:  # it may run through any core
        cores = np.array([lane.core for lane in drawn.lanes])
        kept &= np.isin(cores, cores[drawn.lane[drawn.critical]])
    hidden = _hidden_slices(drawn)
    slices = {name: np.concatenate([drawn.slices[name], hidden[name]]) for name in _SENT}
    if not kept.all():
        shown = kept[slices["lane"]]
        slices = {name: column[shown] for name, column in slices.items()}
        slices["lane"] = (kept.cumsum() - 1)[slices["lane"]]
    lanes = [
        (lane.pipe, "")
        if lane.core == NONE
        else (f"core {lane.core}{f'.{lane.slot}' * (lane.slot > 0)}", "" if tasks_only else lane.pipe)
        for lane, keep in zip(drawn.lanes, kept, strict=True)
        if keep
    ]
    several = len(drawn.operations) > 1
    fields = {
        "clock": "simulated",
        "span": drawn.end_us,
        "detail": float(hidden["start_us"].min()) if len(hidden) and not several else None,
        "height": height,
        "thinnest": 2 if tasks_only else 15,
        "reasons": drawn.reasons,
        "operations": drawn.operations if several else [],
        "onlyCritical": only_critical,
        "mark": mark,
    }
    return Block("timeline", key, _packed(slices, lanes) | fields | look, on)


def trace_block(key: str, trace: Trace, marked_task: int | None = None, on: Handler | None = None) -> Block:
    """Of its first MAX_SLICES tasks."""
    shown = slice(MAX_SLICES)
    threads, lane = np.unique(trace.thread[shown], return_inverse=True)
    slices = _slices("task", lane, trace.start_us[shown], trace.end_us[shown])
    slices["task"] = np.arange(len(slices))
    fields = {
        "clock": "measured",
        "span": float(trace.end_us.max(initial=1e-3)),
        "height": 200,
        "thinnest": 4,
        "reasons": [],
        "operations": [],
        "mark": None if marked_task is None else {"operation": 0, "task": marked_task},
    }
    return Block(
        "timeline", key, _packed(slices, [(f"thread {thread}", "") for thread in threads]) | fields, on
    )


def _slices(kind: str, lane: Any, start: Any, end: Any) -> NDArray[Any]:
    slices = np.zeros(len(lane), SLICE)
    slices["kind"], slices["lane"] = list(_KINDS).index(kind), lane
    slices["start_us"], slices["duration_us"] = start, end - start
    slices["task"] = slices["kv_tile"] = slices["wait"] = NONE
    return slices


def _hidden_slices(drawn: Timeline) -> NDArray[Any]:
    """Where a long timeline leaves a slot's pipes out, they must not look idle."""
    if not drawn.left_out:
        return drawn.slices[:0]
    slots: dict[tuple[int, int], int] = {}
    slot_of_lane = np.array([slots.setdefault((lane.core, lane.slot), len(slots)) for lane in drawn.lanes])
    is_pipe = np.array([lane.pipe not in _NOT_PIPES for lane in drawn.lanes])
    shape = slot_of_lane.max() + 1, len(drawn.operations)
    begins, ends = np.full(shape, np.inf), np.zeros((2, *shape))  # the ends of tasks, then of pipes
    where = slot_of_lane[drawn.lane] * shape[1] + drawn.operation  # flat, for which `at` has a fast path
    np.minimum.at(begins.ravel(), where, drawn.start_us)
    np.maximum.at(ends.ravel(), where + is_pipe[drawn.lane] * begins.size, drawn.start_us + drawn.duration_us)
    start, end = np.maximum(ends[1], begins)[slot_of_lane], ends[0][slot_of_lane]  # [lane, operation]
    lane, operation = np.nonzero(is_pipe[:, None] & (end - start > drawn.end_us / 500))
    slices = _slices("hidden", lane, start[lane, operation], end[lane, operation])
    slices["operation"] = operation
    return slices


def _packed(given: Any, lanes: list[tuple[str, str]]) -> dict[str, Any]:
    """`given` has a column for each of _SENT. NumPy moves columns many times as fast as whole records."""
    order = np.lexsort((given["start_us"], given["lane"]))
    slices = {name: given[name][order] for name in _SENT}
    kinds = list(_KINDS.values())
    present = {kinds[kind][1] for kind in np.flatnonzero(np.bincount(slices["kind"]))}
    return {
        "lanes": lanes,
        "laneStarts": np.searchsorted(slices["lane"], np.arange(len(lanes) + 1)).astype(np.int32),
        "start": slices["start_us"],
        "duration": slices["duration_us"].astype(np.float32),
        "step": slices["kv_tile"],
        **{name: slices[name] for name in ("kind", "critical", "task", "wait", "operation")},
        "kinds": kinds,
        "legend": [(words, role) for role, words in _LEGEND.items() if role in present],
    }
