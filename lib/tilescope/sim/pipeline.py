"""A task as a pipeline: each step passes through stages on in-order pipes, holding finite buffers.

Those rules form a graph whose edges say "this stage waits for that one, so many steps back". One step
takes the graph's longest path. Further steps follow at the pace of its slowest cycle: a pipe's own work,
or a buffer's round trip divided by the number of buffers. Neither needs a loop over steps.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Stage:
    name: str
    pipe: str
    after: tuple[str, ...] = ()  # stages of the same step whose results it needs
    when: Literal["each", "first", "last"] = "each"  # which of a task's steps have it
    lag: int = 0  # round r of the loop issues this stage for step r - lag


@dataclass(frozen=True)
class Buffer:
    """`taken_by` waits until `freed_by` is done with the step that is depth + offset steps back."""

    name: str
    taken_by: str
    freed_by: str
    offset: int = 0


class Edge(NamedTuple):
    source: int
    target: int
    steps_back: int
    kind: Literal["data", "pipe", "buffer"]
    buffer: int = -1  # whose depth is added to steps_back


class Pace(NamedTuple):
    """Of each kind of task, in microseconds."""

    first_step: Floats  # from the task's start to its end, if it had one step
    period: Floats  # mean time between steps
    burst: Floats  # steps that go through in one round trip of the slowest cycle
    busiest: Floats  # the busiest pipe's work in a step, which spaces the steps of a burst

    def take(self, index: NDArray[np.int64]) -> "Pace":
        return Pace(*(column[index] for column in self))

    def span(self, steps: Floats) -> Floats:
        """Time of a task with this many steps."""
        further = np.maximum(steps - 1, 0)
        in_bursts = np.floor(further / self.burst) * self.burst
        return self.first_step + in_bursts * self.period + (further - in_bursts) * self.busiest


@dataclass(frozen=True, eq=False)
class Pipeline:
    stages: tuple[Stage, ...]  # in the order in which a round issues them
    buffers: tuple[Buffer, ...]

    @cached_property
    def places(self) -> dict[str, int]:
        return {stage.name: place for place, stage in enumerate(self.stages)}

    @cached_property
    def pipes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(stage.pipe for stage in self.stages))

    @cached_property
    def on_pipe(self) -> Floats:
        """[pipe, stage]"""
        return np.array([[stage.pipe == pipe for stage in self.stages] for pipe in self.pipes], float)

    @cached_property
    def each_step(self) -> NDArray[np.bool_]:
        """[stage, 1]"""
        return np.array([[stage.when == "each"] for stage in self.stages])

    @cached_property
    def edges(self) -> tuple[Edge, ...]:
        at = self.places
        edges = [Edge(at[name], at[stage.name], 0, "data") for stage in self.stages for name in stage.after]
        for pipe in self.pipes:
            queue = [stage for stage in self.stages if stage.pipe == pipe]
            for before, stage in zip([queue[-1], *queue], queue, strict=False):
                steps_back = before.lag - stage.lag + (stage is queue[0])
                edges.append(Edge(at[before.name], at[stage.name], steps_back, "pipe"))
        for place, buffer in enumerate(self.buffers):
            edges.append(Edge(at[buffer.freed_by], at[buffer.taken_by], buffer.offset, "buffer", place))
        return tuple(edges)

    def pace(self, busy: Floats, steady: Floats, latency: Floats, stream: Floats, depths: Floats) -> Pace:
        """All arguments are [stage, kind], but `depths`, which is [buffer, kind].

        `busy` is each stage's time on its pipe, and `steady` the same for a step in mid-task. A stage's
        result can be used `latency` after it ends; if it is made piece by piece, the next stage may
        overlap the share `stream` of the shorter of the two.
        """
        paths, cycles, cycle_steps, cycle_buffers = self._routes
        first_step = (paths @ self._terms(busy, latency, stream)).max(axis=0)
        steps_back = cycle_steps + cycle_buffers @ depths
        paces = cycles @ self._terms(steady, latency, stream) / steps_back
        slowest = (paces * (1 - 1e-9 * steps_back)).argmax(axis=0)  # a tie goes to the shortest
        kinds = np.arange(paces.shape[1])
        busiest = (self.on_pipe @ steady).max(axis=0)
        burst = steps_back[slowest, kinds]
        # Steps of a burst are spaced by the slowest cycle that holds one step only.
        spacing = np.where(steps_back == 1, paces, 0).max(axis=0)
        return Pace(first_step, paces[slowest, kinds], burst, np.maximum(busiest, spacing))

    def _terms(self, busy: Floats, latency: Floats, stream: Floats) -> Floats:
        """The time of each stage, then the delay on each data edge."""
        source, target = self._data_edges
        delay = latency[source] - stream[source] * np.minimum(busy[source], busy[target])
        return np.concatenate([busy, delay])

    @cached_property
    def _data_edges(self) -> NDArray[np.int64]:
        return np.array([(edge.source, edge.target) for edge in self.edges if edge.kind == "data"]).T

    @cached_property
    def _routes(self) -> tuple[Floats, Floats, Floats, Floats]:
        """Which terms lie on each path through a step and on each cycle; each cycle's steps and buffers."""
        count, edges = len(self.stages), self.edges
        leaving = [[place for place, edge in enumerate(edges) if edge.source == at] for at in range(count)]
        paths: list[tuple[list[int], list[int]]] = []
        cycles: list[tuple[list[int], list[int]]] = []

        def follow_step(stages: list[int], taken: list[int]) -> None:
            within = [place for place in leaving[stages[-1]] if self._within_step(edges[place])]
            if not within:
                paths.append((stages, taken))
            for place in within:
                follow_step([*stages, edges[place].target], [*taken, place])

        def follow_cycle(stages: list[int], taken: list[int]) -> None:
            for place in leaving[stages[-1]]:
                if (target := edges[place].target) == stages[0]:
                    cycles.append((stages, [*taken, place]))
                elif target > stages[0] and target not in stages:
                    follow_cycle([*stages, target], [*taken, place])

        for start in range(count):
            if not any(edge.target == start and self._within_step(edge) for edge in edges):
                follow_step([start], [])
            follow_cycle([start], [])

        def terms(routes: list[tuple[list[int], list[int]]]) -> Floats:
            table = np.zeros((len(routes), count + len(edges)))
            for row, (stages, taken) in zip(table, routes, strict=True):
                row[stages + [count + place for place in taken]] = 1
            return table

        used = count + self._data_edges.shape[1]  # data edges come first
        on_cycle = terms(cycles)
        steps = on_cycle[:, count:] @ np.array([[edge.steps_back] for edge in edges], float)
        buffers = on_cycle[:, count + len(edges) - len(self.buffers) :]  # and buffer edges last
        return terms(paths)[:, :used], on_cycle[:, :used], steps, buffers

    @staticmethod
    def _within_step(edge: Edge) -> bool:
        return edge.kind == "data" or (
            edge.kind == "pipe" and edge.steps_back <= 0 and edge.source < edge.target
        )
