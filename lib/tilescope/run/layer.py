"""An experiment whose problem is a layer: its steps, and each of them as an experiment of its own."""

from tilescope.layers.schedules import scheduled_steps
from tilescope.layers.step import Step
from tilescope.sim import get_machine
from tilescope.spec.errors import InputError, suggest
from tilescope.spec.experiment import Experiment
from tilescope.spec.layers import Layer
from tilescope.spec.schedule import Schedule


def steps_of(experiment: Experiment) -> dict[str, Step]:
    """By name and in order, as its machine performs them. A single problem is a list of one."""
    problem = experiment.problem
    if not isinstance(problem, Layer):
        return {problem.op: Step(problem.op, "", "", problem, {}, experiment.schedule)}
    schedules = dict(experiment.tiles or ())
    schedules |= {name: schedules.get(name, Schedule()).over(experiment.schedule) for name in problem.MAIN}
    kind = get_machine(experiment.machine, measure=False).kind
    return scheduled_steps(problem, schedules, kind, experiment.seed)


def step_experiment(experiment: Experiment, name: str) -> Experiment:
    """One operation with its tile, on random data of its own. Every view of a single problem takes it."""
    steps = steps_of(experiment)
    if name not in steps:
        raise InputError(f"this layer has no operation {name!r}: {suggest(name, steps)}")
    return experiment.replace(problem=steps[name].problem, schedule=steps[name].schedule, tiles=None)
