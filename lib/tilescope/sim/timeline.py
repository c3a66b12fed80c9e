"""A simulated timeline, as packed arrays, and its export to Perfetto."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilescope.sim.pipelines import STAGES

MAX_SLICES = 50_000
# What a slice can be: its name, the same in words, and the role that gives it its colour.
KINDS: dict[str, tuple[str, str]] = {
    "launch": ("launch the kernel", "overhead"),
    "prepare": ("prepare the new tokens", "load"),
    "merge": ("merge the splits", "vector"),
    "task": ("a task", "task"),
    "more": ("further tasks, not drawn singly", "task"),
    **STAGES,
    "step": ("compute", "task"),
    "latency": ("wait for a message to arrive", "overhead"),
    "send": ("send over the link", "link"),
}
KIND_NAMES = tuple(KINDS)
NONE = -1
SLICE = np.dtype(
    [
        ("lane", np.int32),
        ("start_us", np.float64),
        ("duration_us", np.float64),
        ("kind", np.uint8),  # place in KIND_NAMES
        ("operation", np.int16),  # place in the timeline's operations
        ("task", np.int32),  # place in the plan's tasks(), or NONE
        ("query_tile", np.int32),  # the task's `tile` in an attention plan, or NONE
        ("kv_tile", np.int32),  # the step's first key // tile_kv, or its first input // tile_k; or NONE
        ("critical", np.bool_),
        ("wait", np.int16),  # place in `reasons` of why the lane was idle just before, or NONE
    ]
)


class Lane(NamedTuple):
    core: int  # NONE for the whole chip
    slot: int  # among the tasks that share the core
    pipe: str  # "tasks" shows whole tasks

    @property
    def label(self) -> str:
        core = f"core {self.core}{f'.{self.slot}' * (self.slot > 0)} " * (self.core != NONE)
        return core + self.pipe


LINK_LANE = Lane(NONE, 0, "link")


class Operation(NamedTuple):
    name: str
    start_us: float
    end_us: float


@dataclass(frozen=True, eq=False)
class Timeline:
    """Slices of one lane never overlap. Each field of SLICE is also an attribute: a packed array."""

    machine: str
    slices: NDArray[Any]
    lanes: tuple[Lane, ...]  # by core
    reasons: tuple[str, ...]
    operations: tuple[Operation, ...]
    left_out: str  # what is not drawn, or ""
    stretch: float  # factor on the laid-out tasks that makes them end when the estimate does

    def __len__(self) -> int:
        return len(self.slices)

    def __getattr__(self, name: str) -> NDArray[Any]:
        if name not in (SLICE.names or ()):
            raise AttributeError(name)
        return np.ascontiguousarray(self.slices[name])

    @property
    def end_us(self) -> float:
        return max(operation.end_us for operation in self.operations)

    def to_perfetto(self) -> str:
        """JSON in Chrome's trace event format, which ui.perfetto.dev opens."""
        return json.dumps(self.perfetto_document())

    def perfetto_document(self) -> dict[str, Any]:
        """A core is a process, and a lane is a thread."""
        events: list[dict[str, Any]] = []
        digits = len(str(max((lane.core for lane in self.lanes), default=0)))  # Perfetto sorts names as text
        for core in dict.fromkeys(lane.core for lane in self.lanes):
            name = f"{self.machine if core == NONE else f'core {core:0{digits}}'}, simulated"
            events.append({"ph": "M", "name": "process_name", "pid": core + 2, "args": {"name": name}})
        for place, lane in enumerate(self.lanes):
            thread = {"ph": "M", "name": "thread_name", "pid": lane.core + 2, "tid": place + 100_000}
            events.append(thread | {"args": {"name": lane.pipe + f" {lane.slot}" * (lane.slot > 0)}})
        for lane_at, start, duration, kind, operation, *ids, critical, wait in self.slices.tolist():
            details = {
                key: at for key, at in zip(("task", "query tile", "KV tile"), ids, strict=True) if at != NONE
            }
            details |= {"operation": self.operations[operation].name, "critical": critical}
            if wait != NONE:
                details["idle before it"] = self.reasons[wait]
            words, role = KINDS[KIND_NAMES[kind]]
            # Both ends are rounded to Perfetto's nanoseconds, so that neighbours cannot come to overlap.
            begin = round(start, 3)
            times = {"ts": begin, "dur": round(round(start + duration, 3) - begin, 3)}
            place_of = {"pid": self.lanes[lane_at].core + 2, "tid": lane_at + 100_000}
            events.append({"ph": "X", "name": words, "cat": role, **times, **place_of, "args": details})
        notes = {"machine": self.machine, "times": "simulated", "left out": self.left_out}
        return {"traceEvents": events, "displayTimeUnit": "ns", "otherData": notes}


def join_timelines(timelines: Mapping[str, Timeline], starts: Mapping[str, float]) -> Timeline:
    """On shared lanes, each from its start."""
    parts = list(timelines.values())
    lanes = sorted(dict.fromkeys(lane for part in parts for lane in part.lanes), key=lambda lane: lane[:2])
    reasons = list(dict.fromkeys(reason for part in parts for reason in part.reasons))
    lane_places = {lane: place for place, lane in enumerate(lanes)}
    pieces, operations = [], []
    for place, (name, part) in enumerate(timelines.items()):
        piece = part.slices.copy()
        piece["lane"] = np.array([lane_places[lane] for lane in part.lanes])[piece["lane"]]
        piece["wait"] = np.array([*map(reasons.index, part.reasons), NONE])[piece["wait"]]
        piece["start_us"] += starts[name]
        piece["operation"] = place
        pieces.append(piece)
        operations.append(Operation(name, starts[name], starts[name] + part.end_us))
    left_out = " ".join(f"{name}: {part.left_out}" for name, part in timelines.items() if part.left_out)
    stretch = sum(part.stretch * part.end_us for part in parts) / sum(part.end_us for part in parts)
    return Timeline(
        parts[0].machine,
        np.concatenate(pieces),
        tuple(lanes),
        tuple(reasons),
        tuple(operations),
        left_out,
        stretch,
    )
