"""A list of named problems, simulated on a machine."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache

from tilescope.sim.explain import (
    format_us,
)
from tilescope.sim.links import on_links, step_spans
from tilescope.sim.machines import MachineLike, get_machine
from tilescope.sim.simulation import Simulation, simulate
from tilescope.sim.timeline import MAX_SLICES, Timeline, join_timelines
from tilescope.spec.errors import InputError
from tilescope.spec.layers import operation_of
from tilescope.spec.machine import Machine
from tilescope.spec.problem import Attention, Problem
from tilescope.spec.schedule import Schedule

# A slider on one step of a layer leaves the others as they were. Attention is not kept from one list to the
# next, since its arrays grow with its tiles.
_remembered = lru_cache(maxsize=64)(simulate)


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

    @cached_property
    def _dearest(self) -> dict[str, float]:
        """The steps' times, of the operation that takes longest. It has several if it runs in chunks."""
        operations: dict[str, dict[str, float]] = {}
        for name, step in self.steps.items():
            operations.setdefault(operation_of(name), {})[name] = step.predicted_us
        return max(operations.values(), key=lambda times: sum(times.values()))

    @property
    def slowest(self) -> str:
        """The longest step of the operation that takes longest."""
        return max(self._dearest, key=self._dearest.__getitem__)

    @property
    def bound(self) -> str:
        return self.steps[self.slowest].bound

    @cached_property
    def explanation(self) -> str:
        step, more = self.steps[self.slowest], len(self._dearest) - 1
        subject = f"{self.slowest}, with {more} more like it," if more else self.slowest
        share = sum(self._dearest.values()) / self.predicted_us
        words = f"{subject} takes {share:.0%} of the time, and is b{step.explanation[1:]}"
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
        starts = {name: start for name, (start, _) in self.spans.items()}
        return join_timelines({name: step.draw(each) for name, step in self.steps.items()}, starts)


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
            done[name] = (once if isinstance(problem, Attention) else _remembered)(problem, schedule, machine)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
    if not done:
        raise InputError("there are no steps to simulate")
    return Simulations(done, machine, edges)
