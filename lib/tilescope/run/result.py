"""The whole job for one experiment: simulate it on its machine, and run and check it here."""

import math
from dataclasses import dataclass
from typing import Any

from tilescope.layers.step import edges
from tilescope.run.execution import Execution, execute
from tilescope.run.layer import steps_of
from tilescope.run.perfetto import both_timelines
from tilescope.run.progress import Progress, quiet
from tilescope.sim import Simulation, Simulations, get_machine, simulate, simulate_all
from tilescope.spec.errors import check_type
from tilescope.spec.experiment import Experiment
from tilescope.spec.layers import Layer
from tilescope.spec.machine import Machine


@dataclass(frozen=True, eq=False)
class Result:
    experiment: Experiment
    execution: Execution  # on this CPU
    simulation: Simulation | Simulations  # on the experiment's machine, always of the whole problem

    @property
    def ok(self) -> bool:
        return self.execution.verdict.ok

    @property
    def measured_us(self) -> float | None:
        """None if only a sample was run."""
        return self.execution.measured_us

    @property
    def predicted_us(self) -> float:
        return self.simulation.predicted_us

    @property
    def warnings(self) -> list[str]:
        """Why a tile may be slow on the simulated machine."""
        if isinstance(self.simulation, Simulation):
            return list(self.simulation.buffers.warnings)
        steps = self.simulation.steps.items()
        return [f"{name}: {warning}" for name, step in steps for warning in step.buffers.warnings]

    def step_summaries(self) -> list[dict[str, Any]]:
        """One for each operation of a layer. One that only an accelerator needs is only simulated."""
        if isinstance(self.simulation, Simulation):
            return []
        found = []
        for name, step in steps_of(self.experiment).items():
            done, simulated = self.execution.steps.get(name), self.simulation.steps[name]
            found.append(
                {
                    "name": name,
                    "stage": step.stage,
                    "ok": done and done.verdict.ok,
                    "max_error": done and _finite(done.verdict.kernel_error),
                    "storage_error": done and _finite(done.verdict.storage_error),
                    "measured_us": done and done.measured_us,
                    "predicted_us": simulated.predicted_us,
                    "predicted_start_us": self.simulation.spans[name][0],
                    "link_bytes": simulated.link_bytes,
                    "bytes": simulated.roofline.bytes,
                    "bound": simulated.bound,
                    "problem": step.problem.model_dump(),
                    "schedule": simulated.schedule.model_dump(exclude_none=True),
                }
            )
        return found

    def to_perfetto(self) -> str:
        """The simulated timeline, with the kernel's measured threads as one more process."""
        return both_timelines(self.simulation.timeline, self.execution)

    def summary(self) -> dict[str, Any]:
        """Plain values for JSON, which has no infinity: an error that is not finite is None."""
        done, verdict = self.execution, self.execution.verdict
        errors = {
            "max_error": verdict.kernel_error,
            "storage_error": verdict.storage_error,
            "total_error": verdict.total_error,
            "kernel_excess": verdict.kernel_excess,
            "storage_excess": verdict.storage_excess,
        }
        return {
            "ok": self.ok,
            "verdict": verdict.summary,
            **{name: _finite(error) for name, error in errors.items()},
            "checked_rows": verdict.checked_rows,
            "rows": verdict.rows,
            "measured_us": self.measured_us,
            "repeats": done.timing.repeats,
            "isa": done.isa,
            "threads": done.threads,
            "threads_used": done.threads_used,
            "sample": done.sample or None,
            "sample_us": done.timing.median_us if done.sample else None,
            "predicted_us": self.predicted_us,
            "machine": self.simulation.machine.name,
            "bound": self.simulation.bound,
            "simulator_error_percent": self.simulation.error_percent,
            "warnings": self.warnings,
            "problem": self.experiment.problem.model_dump(),
            "schedule": done.schedule.model_dump(exclude_none=True),
            "steps": self.step_summaries(),
        }


def _finite(error: float) -> float | None:
    return error if math.isfinite(error) else None


def run_experiment(experiment: Experiment, progress: Progress = quiet) -> Result:
    """A tile that the machine cannot run is refused, with the nearest one that it can."""
    check_type("experiment", experiment, Experiment, "make_experiment")
    simulation = simulate_experiment(experiment)
    return Result(experiment, execute(experiment, progress), simulation)


def simulate_experiment(experiment: Experiment) -> Simulation | Simulations:
    """Quick at any size, and needs no data."""
    if isinstance(experiment.problem, Layer):
        steps = steps_of(experiment)
        listed = [(step.name, step.problem, step.schedule) for step in steps.values()]
        return simulate_all(listed, machine_of(experiment), edges(steps))
    return simulate(experiment.problem, experiment.schedule, machine_of(experiment))


def machine_of(experiment: Experiment) -> Machine:
    """With "cpu", it has as many cores as the run has threads."""
    return get_machine(experiment.machine, experiment.threads)
