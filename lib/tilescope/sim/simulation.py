"""One problem, simulated on a machine."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from tilescope.plan.buffers import BufferReport, check_buffers
from tilescope.plan.columns import schedule_at
from tilescope.sim.breakdown import Breakdown, break_down
from tilescope.sim.cost import Priced, price
from tilescope.sim.explain import (
    Change,
    describe_error,
    explain,
    explain_links,
    link_changes,
    single_changes,
)
from tilescope.sim.layout import lay_out
from tilescope.sim.links import lay_out_links, on_links
from tilescope.sim.lowering import NO_SCHEDULE, lower, resolve_all
from tilescope.sim.machines import MachineLike, get_machine
from tilescope.sim.timeline import MAX_SLICES, Timeline
from tilescope.spec.errors import InputError
from tilescope.spec.machine import KernelName, Machine
from tilescope.spec.problem import Attention, Matmul, Problem, Transfer
from tilescope.spec.schedule import Schedule


@dataclass(frozen=True)
class Roofline:
    flops: float  # that the problem needs, without padding
    bytes: float  # each input and output once
    peak_gflops: float  # of the pipe that does the arithmetic, in this number format
    memory_gbs: float

    @property
    def intensity(self) -> float:
        return self.flops / max(self.bytes, 1)

    @property
    def ridge(self) -> float:
        return self.peak_gflops / self.memory_gbs

    @property
    def limit_us(self) -> float:
        return max(self.flops / self.peak_gflops, self.bytes / self.memory_gbs) / 1e3

    def gflops(self, time_us: float) -> float:
        return self.flops / time_us / 1e3


@dataclass(frozen=True, eq=False)
class Simulation:
    """Every time in it is simulated. The explanation and the timeline are built when first asked for."""

    problem: Problem
    given: Schedule
    schedule: Schedule  # with its open fields filled
    machine: Machine
    priced: Priced = field(repr=False)
    _drawn: dict[int, Timeline] = field(default_factory=dict, init=False, repr=False)  # by its most slices

    @property
    def predicted_us(self) -> float:
        return float(self.priced.total[0])

    @property
    def family(self) -> KernelName:
        return self.priced.work.family

    @property
    def flops(self) -> float:
        return float(self.priced.work.problems.flops[0])

    @property
    def memory_bytes(self) -> float:
        """To and from main memory."""
        return float(self.priced.prices.memory_bytes[0])

    @property
    def loaded_bytes(self) -> float:
        """Into the cores, from main memory or the shared cache."""
        return float(self.priced.prices.loaded_bytes[0])

    @property
    def link_bytes(self) -> float:
        """Of a collective: what each round takes through its busiest link, summed over the rounds."""
        return float(self.priced.work.problems.link_bytes[0]) if on_links(self.problem) else 0.0

    @cached_property
    def breakdown(self) -> Breakdown:
        return break_down(self.priced, self.machine)

    @property
    def bound(self) -> str:
        return self.breakdown.bound

    @cached_property
    def roofline(self) -> Roofline:
        machine, problem = self.machine, self.problem
        per_core = machine.vector_lanes * machine.clock_mhz
        if isinstance(problem, Matmul):
            per_core = 2 * machine.macs_per_us(problem.activation_bits)
        elif isinstance(problem, Attention):
            per_core = 2 * machine.macs_per_us(32 if problem.dtype == "f32" else 16)
        least = float(self.priced.work.problems.least_bytes[0])
        return Roofline(self.flops, least, per_core * machine.cores / 1e3, machine.memory_gbs)

    @cached_property
    def buffers(self) -> BufferReport:
        report = check_buffers(self.problem, self.schedule, self.machine)
        needed, held = self.roofline.bytes / 2**30, self.machine.memory_gib
        if needed <= held:
            return report
        warning = f"its data takes at least {needed:,.1f} GiB, and main memory holds {held:g} GiB"
        return replace(report, warnings=(warning, *report.warnings))

    @cached_property
    def changes(self) -> list[Change]:
        """Of one field each, the fastest first: the schedule's, or a collective's own if links bound it."""
        if isinstance(self.problem, Transfer) and self.bound == "link":
            return link_changes(self.problem, self.given, self.machine, self.predicted_us)
        return single_changes(self.problem, self.given, self.schedule, self.machine, self.predicted_us)

    @cached_property
    def explanation(self) -> str:
        if isinstance(self.problem, Transfer) and self.bound == "link":
            return explain_links(self.problem, self.changes, self.machine, self.predicted_us)
        return explain(self.breakdown, self.changes)

    @property
    def error_percent(self) -> float | None:
        """The mean error found for this machine and family of kernels; None if nothing was measured."""
        found = self.machine.accuracy.get(self.family)
        return found.error if found and not found.borrowed_from and not self._unmeasured else None

    @property
    def _unmeasured(self) -> str:
        """What the timings of this family of kernels leave out, if this run depends on it."""
        if on_links(self.problem):
            return "the links"
        if isinstance(self.problem, Matmul) and self.problem.expert_rows:
            return "a grouped matmul"
        dispatched = self.machine.kind == "ascend" and self.schedule.pipeline == "dispatched"
        return "dispatched tasks" if dispatched else ""

    @property
    def error_note(self) -> str:
        if self._unmeasured:
            return f"There is no measurement of {self._unmeasured} to check this time against."
        # A library's error was found with the library's own tiles.
        tiled = (self.given.tile_q or self.given.tile_kv) is not None
        return describe_error(self.machine, self.family, tiled and self.schedule.kernel == "library")

    @property
    def timeline(self) -> Timeline:
        return self.draw()

    def draw(self, max_slices: int = MAX_SLICES) -> Timeline:
        if max_slices not in self._drawn:
            self._drawn[max_slices] = self._lay_out(max_slices)
        return self._drawn[max_slices]

    def _lay_out(self, max_slices: int) -> Timeline:
        if isinstance(self.problem, Transfer) and self.problem.collective:
            return lay_out_links(self.problem, self.machine, float(self.priced.launch[0]), self.predicted_us)
        return lay_out(self.problem, self.schedule, self.machine, self.priced, max_slices)


def simulate(problem: Problem, schedule: Schedule | None = None, machine: MachineLike = "cpu") -> Simulation:
    """A tile that cannot run raises InputError, naming the buffer, the excess and the nearest that fits."""
    machine, given = get_machine(machine), schedule or NO_SCHEDULE
    (group,) = resolve_all([problem], [given], machine)
    if not group.legal[0]:
        raise InputError(
            f"this tile cannot run on {machine.name}: {check_buffers(problem, given, machine).message}"
        )
    ((_, work),) = lower(group, [problem], machine)
    return Simulation(problem, given, schedule_at(group.columns, 0), machine, price(work, machine))
