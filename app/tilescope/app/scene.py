"""One experiment as the views see it. Nothing is computed until a visible view asks for it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal

from tilescope.app.blocks import Block, choice
from tilescope.app.jobs import Job, Jobs
from tilescope.layers.step import Step, edges
from tilescope.plan.attention import plan_attention
from tilescope.plan.buffers import BufferReport, check_buffers
from tilescope.plan.grid import plan_grid
from tilescope.plan.tile_map import Place, Plan, Tile, leading_tasks, locate
from tilescope.run.execution import Execution, execute
from tilescope.run.layer import step_experiment, steps_of
from tilescope.sim import Simulation, Simulations, get_machine, resolve, simulate
from tilescope.sim.links import on_links
from tilescope.spec.errors import InputError
from tilescope.spec.experiment import Experiment
from tilescope.spec.layers import Layer, operation_of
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
    simulations: dict[object, Simulation] = field(default_factory=dict)  # of the newest Scene's operations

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


class Scene:
    """The whole experiment: one problem, or a layer."""

    def __init__(self, experiment: Experiment, desk: Desk, nominal: bool = False) -> None:
        """A `nominal` one never waits for this CPU to be measured. It is for controls, which show no time."""
        self.experiment, self.desk, self._nominal = experiment, desk, nominal
        self.is_layer = isinstance(experiment.problem, Layer)
        self._earlier, desk.simulations = desk.simulations, {}
        self._simulations = desk.simulations

    def simulate(self, step: Step) -> Simulation:
        """A layer's chunks are mostly equal, and a control changes few of its operations."""
        key = step.problem, step.schedule, self.machine
        if key not in self._simulations:
            self._simulations[key] = self._earlier.get(key) or simulate(*key)
        return self._simulations[key]

    @cached_property
    def machine(self) -> Machine:
        return get_machine(self.experiment.machine, self.experiment.threads, measure=not self._nominal)

    @cached_property
    def parts(self) -> dict[str, "Part"]:
        return {name: Part(self, step) for name, step in steps_of(self.experiment).items()}

    @property
    def part(self) -> "Part":
        """The operation that the visitor has chosen; at first a layer's main one."""
        first = min(self.parts.values(), key=lambda part: (not part.is_main, on_links(part.problem)))
        return self.parts.get(self.desk.options.get("part", ""), first)

    @cached_property
    def simulation(self) -> Simulation | Simulations | None:
        """None if a tile cannot run on the machine."""
        steps = {name: part.simulation for name, part in self.parts.items() if part.simulation}
        if len(steps) < len(self.parts):
            return None
        links = edges({name: part.step for name, part in self.parts.items()})
        return Simulations(steps, self.machine, links) if self.is_layer else self.part.simulation

    @property
    def telling_part(self) -> "Part":
        """The first that cannot run, or else the one that the explanation names."""
        if isinstance(self.simulation, Simulations):
            return self.parts[self.simulation.slowest]
        return next((part for part in self.parts.values() if not part.simulation), self.part)

    @property
    def run(self) -> Job[Execution]:
        return self.desk.jobs.ask(execute, self.experiment)


class Part:
    """One operation of a Scene."""

    def __init__(self, scene: Scene, step: Step) -> None:
        self.scene, self.step, self.desk = scene, step, scene.desk
        self.name, self.problem, self.machine = step.name, step.problem, scene.machine
        whole = scene.experiment.problem
        self.is_main = not isinstance(whole, Layer) or operation_of(step.name) in whole.MAIN

    @cached_property
    def experiment(self) -> Experiment:
        """In a layer, it has random data of its own."""
        whole = self.scene.experiment
        return step_experiment(whole, self.name) if self.scene.is_layer else whole

    def flat_name(self, field: str) -> str:
        """What the whole experiment calls a field of this operation's schedule."""
        own = f"{operation_of(self.name)}.{field}"
        return field if self.is_main and own not in self.scene.experiment.flat() else own

    def change_schedule(self, **fields: Any) -> None:
        self.desk.change(**{self.flat_name(name): value for name, value in fields.items()})

    @cached_property
    def _simulated(self) -> Simulation | str:
        try:
            return self.scene.simulate(self.step)
        except InputError as error:
            return f"{self.name}: {error}" if self.scene.is_layer else str(error)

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
            return resolve(self.problem, self.step.schedule, self.machine)
        except InputError:
            return self.step.schedule

    @cached_property
    def buffers(self) -> BufferReport:
        if self.simulation:
            return self.simulation.buffers
        return check_buffers(self.problem, self.step.schedule, self.machine)

    @property
    def nearest_fit(self) -> dict[str, Any]:
        """The changes that would let the tile run. None will, if the trouble is not its size."""
        try:
            return self.buffers.changes
        except InputError:
            return {}

    @cached_property
    def plan(self) -> Plan:
        return _plan(self.problem, self.schedule, self.machine.cores)

    @cached_property
    def tasks(self) -> Any:
        return leading_tasks(self.plan)

    @property
    def tile(self) -> Tile | None:
        return locate(self.plan, self.desk.place)

    @property
    def run(self) -> Job[Execution]:
        """In a layer, its share of the layer's run, on the inputs that it really got."""
        whole = self.scene.run
        if whole.value is None or not self.scene.is_layer:
            return whole
        done = whole.value.steps.get(self.name)
        absent = "The C kernels do not need this step"
        if self.step.compute:
            absent = "This step runs in NumPy, and is checked as a part of the whole"
        return replace(whole, value=done, error="" if done else absent)


def plan_followed(done: Execution) -> Plan:
    """By the C kernel. It is a sample's if the problem is too large."""
    assert not isinstance(done.problem, Layer)
    return _plan(done.problem, done.schedule, done.threads)


def _plan(problem: Problem, schedule: Schedule, threads: int) -> Plan:
    if isinstance(problem, Attention):
        return plan_attention(problem, schedule, threads)
    return plan_grid(problem, schedule, threads)
