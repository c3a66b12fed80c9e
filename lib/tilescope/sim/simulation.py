"""One problem, or a list of named ones, simulated on a machine."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

from tilescope.plan.buffers import BufferReport, check_buffers, format_fields
from tilescope.plan.columns import schedule_at
from tilescope.sim.breakdown import PARTS, Breakdown, break_down
from tilescope.sim.cost import Priced, price
from tilescope.sim.explain import (
    WORTH_SAYING,
    Change,
    describe_error,
    describe_resource,
    explain,
    format_us,
    single_changes,
)
from tilescope.sim.layout import lay_out
from tilescope.sim.links import lay_out_links, on_links, step_spans
from tilescope.sim.lowering import NO_SCHEDULE, lower, resolve_all
from tilescope.sim.machines import MachineLike, get_machine
from tilescope.sim.timeline import MAX_SLICES, Timeline, join_timelines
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
        """That the busiest device sends or receives, in a collective."""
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
        return single_changes(self.problem, self.given, self.schedule, self.machine, self.predicted_us)

    @cached_property
    def explanation(self) -> str:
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

    @cached_property
    def timeline(self) -> Timeline:
        return self.draw()

    def draw(self, max_slices: int = MAX_SLICES) -> Timeline:
        if isinstance(self.problem, Transfer) and self.problem.collective:
            return lay_out_links(self.problem, self.machine, float(self.priced.launch[0]), self.predicted_us)
        return lay_out(self.problem, self.schedule, self.machine, self.priced, max_slices)


@dataclass(frozen=True, eq=False)
class Simulations:
    """Named problems that run one after another. Given `edges`, collectives run beside the others."""

    steps: dict[str, Simulation]
    machine: Machine
    edges: Sequence[tuple[str, str]] | None = None  # (maker, reader) of each result

    @cached_property
    def spans(self) -> dict[str, tuple[float, float]]:
        """When each step starts and ends."""
        times = {name: (step.problem, step.predicted_us) for name, step in self.steps.items()}
        return step_spans(times, self.edges)

    @property
    def predicted_us(self) -> float:
        return max(end for _, end in self.spans.values())

    @property
    def link_us(self) -> float:
        return sum(step.predicted_us for step in self.steps.values() if on_links(step.problem))

    @property
    def hidden_us(self) -> float:
        """The time during which the cores and the links both work."""
        return max(sum(step.predicted_us for step in self.steps.values()) - self.predicted_us, 0)

    @property
    def flops(self) -> float:
        return sum(step.flops for step in self.steps.values())

    @property
    def memory_bytes(self) -> float:
        return sum(step.memory_bytes for step in self.steps.values())

    @property
    def slowest(self) -> str:
        return max(self.steps, key=lambda name: self.steps[name].predicted_us)

    @property
    def bound(self) -> str:
        return self.steps[self.slowest].bound

    @cached_property
    def explanation(self) -> str:
        step = self.steps[self.slowest]
        share = step.predicted_us / self.predicted_us
        words = f"{self.slowest} takes {share:.0%} of the time, and is b{step.explanation[1:]}"
        if self.link_us:
            hidden = self.hidden_us / self.link_us
            words += f" The links take {format_us(self.link_us)}, and {hidden:.0%} of that is hidden."
        return words

    @property
    def error_percent(self) -> float | None:
        """The steps' errors, weighted by time; None unless measured ones take most of it."""
        known = [(step.predicted_us, step.error_percent) for step in self.steps.values()]
        time = sum(time for time, error in known if error is not None)
        weighted = sum(time * error for time, error in known if error is not None)
        return weighted / time if time > self.predicted_us / 2 and not self.link_us else None

    @property
    def error_note(self) -> str:
        if self.link_us:
            return "There is no measurement of several devices to check this time against."
        if (error := self.error_percent) is None:
            return f"There is no measurement on {self.machine.name} to check most of this time against."
        return f"The simulator's mean error is {error:.0f}% on these kernels singly; no sum was measured."

    @cached_property
    def timeline(self) -> Timeline:
        each = MAX_SLICES // len(self.steps)
        draw = cache(lambda step: step.draw(each))  # equal chunks share a Simulation
        starts = {name: start for name, (start, _) in self.spans.items()}
        return join_timelines({name: draw(step) for name, step in self.steps.items()}, starts)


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


def simulate_all(
    steps: Mapping[str, Problem] | Iterable[tuple[str, Problem, Schedule | None]],
    machine: MachineLike = "cpu",
    edges: Sequence[tuple[str, str]] | None = None,
) -> Simulations:
    """`steps` is (name, problem, schedule) for each, in order; or problems by name, for default schedules."""
    machine = get_machine(machine)
    listed = (
        [(name, problem, None) for name, problem in steps.items()] if isinstance(steps, Mapping) else steps
    )
    done: dict[str, Simulation] = {}
    once = cache(simulate)
    for name, problem, schedule in listed:
        if name in done:
            raise InputError(f"two steps are called {name!r}; give each its own name")
        try:
            done[name] = once(problem, schedule, machine)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
    if not done:
        raise InputError("there are no steps to simulate")
    return Simulations(done, machine, edges)


@dataclass(frozen=True)
class Comparison:
    speedup: float  # of the second over the first
    differences: dict[str, float]  # microseconds that the second takes more, by part or by step; they add up
    beyond_error: bool | None  # whether the gap exceeds the simulator's error; None if that is unknown
    sentence: str


def compare(first: Simulation | Simulations, second: Simulation | Simulations) -> Comparison:
    """Where the difference between two simulated times comes from."""
    subject, words = "The second", dict(PARTS)
    if isinstance(first, Simulation) and isinstance(second, Simulation):
        before, after = first.breakdown.parts, second.breakdown.parts
        resources = dict.fromkeys(describe_resource(side.breakdown.resource) for side in (first, second))
        words["work"] = f"work on the busiest resource ({', then '.join(resources)})"
        changed = {name: value for name, value in second.schedule if value != getattr(first.schedule, name)}
        if 0 < len(changed) <= 3 and None not in changed.values():
            subject = f"With {format_fields(changed)}, the second"
    else:
        before, after = (_step_times(side) for side in (first, second))
    differences = {name: after.get(name, 0) - before.get(name, 0) for name in before | after}
    gap = second.predicted_us - first.predicted_us
    errors = [side.error_percent for side in (first, second) if side.error_percent is not None]
    beyond = abs(gap) / first.predicted_us * 100 > max(errors) if len(errors) == 2 else None
    sentence = f"The two are within {WORTH_SAYING:.0%} of each other."
    if abs(gap) >= WORTH_SAYING * first.predicted_us:
        largest = sorted(differences, key=lambda name: -abs(differences[name]))[:3]
        causes = []
        for name in largest:
            if abs(change := differences[name]) >= 0.1 * abs(gap):
                direction = "more" if change > 0 else "less"
                causes.append(f"{format_us(abs(change))} {direction} in {words.get(name, name)}")
        size = f"{abs(gap) / first.predicted_us:.0%} {'more' if gap > 0 else 'less'} time"
        sentence = f"{subject} takes {size}: {'; '.join(causes)}."
        sentence += " That is within the simulator's error." * (beyond is False)
    return Comparison(first.predicted_us / second.predicted_us, differences, beyond, sentence)


def _step_times(side: Simulation | Simulations) -> dict[str, float]:
    steps = side.steps if isinstance(side, Simulations) else {side.problem.op: side}
    hidden = {"overlap": -side.hidden_us} if isinstance(side, Simulations) and side.link_us else {}
    return {name: step.predicted_us for name, step in steps.items()} | hidden
