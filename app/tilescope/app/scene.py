"""One experiment as the views see it. Nothing is computed until a visible view asks for it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal

from tilescope.app.blocks import Block, choice
from tilescope.app.jobs import Job, Jobs
from tilescope.plan.attention import plan_attention
from tilescope.plan.buffers import BufferReport, check_buffers
from tilescope.plan.grid import plan_grid
from tilescope.plan.tile_map import Place, Plan, Tile, leading_tasks, locate
from tilescope.run.execution import Execution, execute
from tilescope.run.result import machine_of, simulate_experiment
from tilescope.sim import Simulation, resolve
from tilescope.spec.errors import InputError
from tilescope.spec.experiment import Experiment
from tilescope.spec.machine import Machine
from tilescope.spec.problem import Attention, Problem
from tilescope.spec.schedule import Schedule


@dataclass
class Desk:
    """What a visitor has chosen in the views. It outlives any one experiment."""

    jobs: Jobs
    change: Callable[..., None]  # takes fields of the experiment, when a view offers to set them
    start_from: Callable[[dict[str, Any]], None]  # takes all the fields of another problem and schedule
    place: Place = field(default_factory=Place)  # names the selected tile
    options: dict[str, Any] = field(default_factory=dict)

    def select(self, place: Place) -> None:
        self.place = place

    def option(
        self,
        key: str,
        label: str,
        labels: Mapping[str, str],
        hint: str = "",
        style: Literal["select", "segments", "tabs"] = "select",
    ) -> tuple[Any, Block]:
        """A view's own setting, by default the first, and its control."""
        value = self.options[key] if self.options.get(key) in labels else next(iter(labels))
        keep = partial(self.options.__setitem__, key)
        return value, choice(key, label, labels, value, keep, hint=hint, style=style)


def plan_of(problem: Problem, schedule: Schedule, threads: int) -> Plan:
    if isinstance(problem, Attention):
        return plan_attention(problem, schedule, threads)
    return plan_grid(problem, schedule, threads)


class Scene:
    def __init__(self, experiment: Experiment, desk: Desk) -> None:
        self.experiment, self.desk = experiment, desk

    @property
    def problem(self) -> Problem:
        return self.experiment.problem

    @property
    def given(self) -> Schedule:
        """The schedule as the visitor gave it."""
        return self.experiment.schedule

    @cached_property
    def machine(self) -> Machine:
        return machine_of(self.experiment)

    @cached_property
    def _simulated(self) -> Simulation | str:
        try:
            return simulate_experiment(self.experiment)
        except InputError as error:
            return str(error)

    @property
    def simulation(self) -> Simulation | None:
        return None if isinstance(self._simulated, str) else self._simulated

    @property
    def refusal(self) -> str:
        """Why there is no simulation."""
        return self._simulated if isinstance(self._simulated, str) else ""

    @cached_property
    def schedule(self) -> Schedule:
        """With its open fields filled."""
        if self.simulation:
            return self.simulation.schedule
        try:
            return resolve(self.problem, self.experiment.schedule, self.machine)
        except InputError:
            return self.experiment.schedule

    @cached_property
    def buffers(self) -> BufferReport:
        if self.simulation:
            return self.simulation.buffers
        return check_buffers(self.problem, self.experiment.schedule, self.machine)

    @cached_property
    def plan(self) -> Plan:
        return plan_of(self.problem, self.schedule, self.machine.cores)

    @cached_property
    def tasks(self) -> Any:
        return leading_tasks(self.plan)

    @property
    def tile(self) -> Tile | None:
        return locate(self.plan, self.desk.place)

    @property
    def run(self) -> Job[Execution]:
        return self.desk.jobs.ask(execute, self.experiment)

    def plan_run(self, done: Execution) -> Plan:
        """The plan that the C kernel followed, which is a sample's if the problem is too large."""
        return plan_of(done.problem, done.schedule, done.threads)
