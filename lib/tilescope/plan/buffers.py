"""How full a schedule leaves each on-chip buffer, which rules it breaks, and the nearest tile that fits."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tilescope.plan.accelerators import choose_kernels, fill_defaults
from tilescope.plan.capacity import KIB, Demand, Rule, demands, rules
from tilescope.plan.columns import Columns, gather, schedule_at
from tilescope.plan.defaults import cpu_schedule
from tilescope.spec.field_text import to_text
from tilescope.spec.machine import KERNEL_NAMES, Machine
from tilescope.spec.problem import Attention, Problem
from tilescope.spec.schedule import Schedule

_SIZES = ("tile_q", "tile_kv", "tile_m", "tile_n", "tile_k", "stages", "l0", "c1", "c2", "v1", "v2")
_MOST_CHANGES = 16


@dataclass(frozen=True)
class Fill:
    buffer: str
    holds: str
    field: str  # the Schedule field that sizes it
    used: int  # bytes
    capacity: int

    @property
    def share(self) -> float:
        return self.used / self.capacity

    @property
    def excess(self) -> int:
        return max(self.used - self.capacity, 0)


@dataclass(frozen=True)
class BufferReport:
    fills: tuple[Fill, ...]  # a buffer that stages use in turn appears once for each
    violations: tuple[str, ...]  # why the schedule cannot run
    warnings: tuple[str, ...]  # why it may be slow
    nearest: Schedule | None  # with violations: the given schedule, changed as little as makes it fit
    changes: dict[str, Any]  # the fields in which `nearest` differs

    @property
    def legal(self) -> bool:
        return not self.violations

    @property
    def message(self) -> str:
        """The violations and the fix, or "" if there are none."""
        if self.legal:
            return ""
        fix = (
            f"The nearest tile that fits has {format_fields(self.changes)}"
            if self.nearest
            else "No tile fits"
        )
        return f"{'; '.join(self.violations)}. {fix}."


def format_fields(fields: dict[str, Any]) -> str:
    return " and ".join(f"{name}={to_text(value)}" for name, value in fields.items())


def format_bytes(size: float) -> str:
    return f"{size:.0f} bytes" if size < KIB else f"{round(size / KIB, 1):,g} KiB"


def check_buffers(problem: Problem, schedule: Schedule | None, machine: Machine) -> BufferReport:
    """Open fields take a rule's defaults. To see a library's own matmul tile, pass `sim.resolve`'s result."""
    schedule = schedule or Schedule()
    columns, wanted, kept = _examine(problem, [schedule], machine)
    fills: list[Fill] = []
    violations: list[str] = []
    warnings: list[str] = []
    for demand in wanted:
        fill = Fill(demand.buffer, demand.holds, demand.field, int(demand.used[0]), int(demand.capacity))
        fills.append(fill)
        amounts = f"{format_bytes(fill.used)} for {fill.holds}, and it holds {format_bytes(fill.capacity)}"
        if fill.excess:
            found = violations if demand.hard else warnings
            found.append(f"{fill.buffer} is {format_bytes(fill.excess)} over: it needs {amounts}")
        elif demand.doubles and fill.share > 0.5:
            warnings.append(f"{fill.buffer} cannot double-buffer: it needs {amounts}")
    for rule in kept:
        if rule.broken[0]:
            value = getattr(columns, rule.field)[0].tolist()
            named = format_fields({rule.field: tuple(value) if isinstance(value, list) else value})
            (violations if rule.hard else warnings).append(f"{named}: {rule.text}")
    nearest = _nearest_fit(problem, schedule, schedule_at(columns, 0), machine) if violations else None
    changes = {name: value for name, value in nearest or () if value != getattr(schedule, name)}
    return BufferReport(tuple(fills), tuple(violations), tuple(warnings), nearest, changes)


def _examine(
    problem: Problem, schedules: list[Schedule], machine: Machine
) -> tuple[Columns, list[Demand], list[Rule]]:
    op = "row" if problem.op == "transfer" else problem.op
    if machine.kind == "cpu":
        defaults = cpu_schedule(
            problem.as_stored() if isinstance(problem, Attention) else problem, machine.cores
        )
        schedules = [schedule.over(defaults) for schedule in schedules]
    columns, sequences = gather([problem] * len(schedules), schedules)
    kernel = machine.kernel(KERNEL_NAMES[choose_kernels(op, columns, machine)[0]])
    if machine.kind != "cpu":
        fill_defaults(op, columns, sequences, machine, kernel)
    return columns, demands(op, columns, machine, kernel), rules(op, columns, machine)


def _nearest_fit(
    problem: Problem, schedule: Schedule, resolved: Schedule, machine: Machine
) -> Schedule | None:
    """Makes the smallest change that ends the trouble, or else the one that lessens it most, and so on."""
    sizes = {name: getattr(schedule, name) for name in _SIZES if getattr(schedule, name) is not None}
    sizes = sizes or {name: getattr(resolved, name) for name in _SIZES[:5] if getattr(resolved, name)}
    for _ in range(_MOST_CHANGES):
        moves = [(name, *move) for name, size in sizes.items() for move in _moves(size)]
        tried = [schedule.model_copy(update={name: size}) for name, size, _ in moves]
        _, wanted, kept = _examine(problem, [schedule, *tried], machine)
        trouble = np.zeros(1 + len(tried))
        for demand in (demand for demand in wanted if demand.hard):
            trouble += np.log2(np.maximum(demand.used / demand.capacity, 1))
        for rule in (rule for rule in kept if rule.hard):
            trouble += rule.broken
        distance = np.array([distance for _, _, distance in moves])
        gain = trouble[0] - trouble[1:]
        if (fits := trouble[1:] == 0).any():
            return tried[int(np.where(fits, distance, np.inf).argmin())]
        if gain.max(initial=0) <= 0:
            return None
        best = int((gain / (distance + 0.1)).argmax())
        schedule, sizes[moves[best][0]] = tried[best], moves[best][1]
    return None


def _moves(size: Any) -> list[tuple[Any, float]]:
    """Nearby values of a field, each with how far it is from the present one."""
    if isinstance(size, int):
        shrunk = {size * eighths // 8 for eighths in range(1, 8)} | {size >> shift for shift in range(20)}
        aligned = {value // step * step for value in shrunk for step in (8, 16, 32) if step > 8 or value < 64}
        options = (
            aligned
            | {size + -size % 16, size + -size % 32}
            | {value for value in (*shrunk, size - 1) if value < 8}
        )
        return [(value, abs(np.log2(value / size))) for value in sorted(options - {0, size})]
    found = []
    for place, extent in enumerate(size):
        for value, distance in _moves(extent):
            found.append(((*size[:place], value, *size[place + 1 :]), distance))
            if len(size) == 6 and place % 2 == 0:  # a cube tile's L1 size follows its L0 size
                outer = max(size[place + 1] // value, 1) * value
                farther = abs(np.log2(outer / size[place + 1]))
                found.append(((*size[:place], value, outer, *size[place + 2 :]), distance + farther))
    if len(size) == 6:
        whole = tuple(max(size[at] // size[at & ~1], 1) * size[at & ~1] for at in range(6))
        found.append((whole, float(np.abs(np.log2(np.divide(whole, size))).sum())))
    return found
