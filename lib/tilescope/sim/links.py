"""The links between devices: what a collective costs, and what can run beside it."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tilescope.plan.links import plan_links
from tilescope.sim.timeline import KIND_NAMES, LINK_LANE, NONE, SLICE, Operation, Timeline
from tilescope.spec.errors import InputError
from tilescope.spec.machine import Machine
from tilescope.spec.problem import Problem, Transfer


def on_links(problem: Problem) -> bool:
    return isinstance(problem, Transfer) and problem.collective is not None


def link_us(machine: Machine, rounds: Any, size: Any) -> Any:
    """Of rounds of messages that together take `size` bytes through the busiest link."""
    if machine.link_gbs is None:
        raise InputError(f"{machine.name} has no links to other devices; add link_gbs to its machine file")
    return rounds * machine.link_latency_us + size / (machine.link_gbs * 1e3)


def step_spans(
    steps: Mapping[str, tuple[Problem, float]], edges: Iterable[tuple[str, str]] | None
) -> dict[str, tuple[float, float]]:
    """The start and end of each (problem, microseconds). The cores take their steps in order, and so do the
    links; a step also waits for those whose results it reads. Without `edges`, it waits for all before it.
    """
    makers: dict[str, list[str]] = {}
    for maker, reader in edges or ():
        makers.setdefault(reader, []).append(maker)
    free, found = [0.0, 0.0], dict[str, tuple[float, float]]()
    for name, (problem, time) in steps.items():
        lane = edges is not None and on_links(problem)
        start = max([free[lane], *(found[maker][1] for maker in makers.get(name, ()))])
        free[lane] = start + time
        found[name] = start, start + time
    return found


def lay_out_links(problem: Transfer, machine: Machine, launch_us: float, total_us: float) -> Timeline:
    """Each round's latency, then its bytes. They are stretched if the device's own memory is slower."""
    sending = link_us(machine, 0, plan_links(problem).round_bytes)
    stretch = (total_us - launch_us - len(sending) * machine.link_latency_us) / max(sending.sum(), 1e-12)
    rounds = np.stack([0 * sending + machine.link_latency_us, sending * stretch], axis=1)
    times = np.append(launch_us, rounds)
    slices = np.zeros(len(times), SLICE)
    slices["start_us"], slices["duration_us"], slices["critical"] = times.cumsum() - times, times, True
    slices["kind"] = [KIND_NAMES.index(kind) for kind in ["launch", *["latency", "send"] * len(sending)]]
    slices["task"] = slices["query_tile"] = slices["kv_tile"] = slices["wait"] = NONE
    operations = (Operation(str(problem.collective), 0.0, total_us),)
    return Timeline(machine.name, slices[times > 0], (LINK_LANE,), (), operations, "", 1.0)
