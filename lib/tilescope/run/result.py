"""The whole job for one experiment: simulate it on its machine, and run and check it here."""

import json
import math
from dataclasses import dataclass
from typing import Any

from tilescope.run.execution import Execution, execute
from tilescope.run.progress import Progress, quiet
from tilescope.sim import Simulation, get_machine, simulate
from tilescope.sim.timeline import MAX_SLICES
from tilescope.spec.experiment import Experiment
from tilescope.spec.machine import Machine

_MEASURED_PID = 1 << 24  # past every simulated core and lane


@dataclass(frozen=True, eq=False)
class Result:
    experiment: Experiment
    execution: Execution  # on this CPU
    simulation: Simulation  # on the experiment's machine, always of the whole problem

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

    def to_perfetto(self) -> str:
        """The simulated timeline, with the kernel's measured threads as one more process."""
        document, done = json.loads(self.simulation.timeline.to_perfetto()), self.execution
        trace, events = done.trace, document["traceEvents"]
        name = f"this CPU ({done.isa}), measured" + (done.sample and f" on {done.sample}")
        events.append({"ph": "M", "name": "process_name", "pid": _MEASURED_PID, "args": {"name": name}})
        for thread in set(trace.thread.tolist()):
            lane = {"pid": _MEASURED_PID, "tid": _MEASURED_PID + thread}
            events.append({"ph": "M", "name": "thread_name", **lane, "args": {"name": f"thread {thread}"}})
        for place, task in enumerate(trace.tasks[:MAX_SLICES].tolist()):
            start, end = float(trace.start_us[place]), float(trace.end_us[place])
            lane = {"pid": _MEASURED_PID, "tid": _MEASURED_PID + int(trace.thread[place])}
            details = dict(zip(trace.tasks.dtype.names or (), task, strict=True))
            events.append(
                {
                    "ph": "X",
                    "name": "a task",
                    "ts": start,
                    "dur": round(end - start, 3),
                    **lane,
                    "args": details,
                }
            )
        document["otherData"] |= {
            "times": "simulated, except in the process named measured",
            "measured tasks": f"{min(len(trace.tasks), MAX_SLICES)} of {len(trace.tasks)}",
        }
        return json.dumps(document)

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
            **{name: error if math.isfinite(error) else None for name, error in errors.items()},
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
            "warnings": list(self.simulation.buffers.warnings),
            "problem": self.experiment.problem.model_dump(),
            "schedule": done.schedule.model_dump(exclude_none=True),
        }


def run_experiment(experiment: Experiment, progress: Progress = quiet) -> Result:
    """A tile that the machine cannot run is refused, with the nearest one that it can."""
    simulation = simulate_experiment(experiment)
    return Result(experiment, execute(experiment, progress), simulation)


def simulate_experiment(experiment: Experiment) -> Simulation:
    """Quick at any size, and needs no data."""
    return simulate(experiment.problem, experiment.schedule, machine_of(experiment))


def machine_of(experiment: Experiment) -> Machine:
    """With "cpu", it has as many cores as the run has threads."""
    return get_machine(experiment.machine, experiment.threads)
