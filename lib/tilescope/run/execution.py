"""Runs an experiment's kernel on this CPU: checked, then timed, then traced."""

from dataclasses import dataclass

from tilescope.check.diff import ErrorMap, Verdict, error_map, judge
from tilescope.kernels.native import Trace, isa, record_trace, thread_count
from tilescope.plan.attention import AttentionPlan
from tilescope.plan.grid import GridPlan
from tilescope.run.prepared import Prepared, prepare
from tilescope.run.progress import Progress, quiet
from tilescope.run.timing import Timing, time_call
from tilescope.sim import resolve
from tilescope.spec.errors import InputError
from tilescope.spec.experiment import Experiment
from tilescope.spec.problem import Problem
from tilescope.spec.schedule import Schedule

_MAX_PARTIAL_BYTES = 1 << 30
_MAX_TASKS = 1 << 21


@dataclass(frozen=True, eq=False)
class Execution:
    """Everything here is of `problem`, which is a sample of the experiment's if `sample` says so."""

    problem: Problem
    schedule: Schedule  # as it was run, with its defaults filled in
    sample: str  # such as "2 of 64 sequences"; empty if the whole problem was run
    verdict: Verdict
    error_map: ErrorMap
    timing: Timing
    isa: str
    threads: int  # that the call was allowed
    trace: Trace

    @property
    def measured_us(self) -> float | None:
        """The time of the whole problem. A sample's time is only in `timing`."""
        return None if self.sample else self.timing.median_us

    @property
    def threads_used(self) -> int:
        """In the traced call. A small call wakes fewer than it may."""
        return len(set(self.trace.thread.tolist()))


def execute(experiment: Experiment, progress: Progress = quiet) -> Execution:
    schedule, threads = schedule_to_run(experiment), thread_count(experiment.threads)
    prepared = prepare(experiment, progress)
    call, plan = prepared.case.call, checked_plan(prepared, schedule, threads)
    expected = prepared.expected(progress)
    progress("Running the kernel", 0.0)
    output, lse = call.run(schedule, threads)
    timing = time_call(lambda: call.run(schedule, threads), progress)
    progress("Tracing the kernel", 0.0)
    with record_trace() as traces:
        call.run(schedule, threads)
    return Execution(
        problem=prepared.sample.problem,
        schedule=plan.schedule,
        sample=prepared.sample.note,
        verdict=judge(output, expected, lse),
        error_map=error_map(output, expected, plan),
        timing=timing,
        isa=isa(),
        threads=threads,
        trace=traces[-1],
    )


def schedule_to_run(experiment: Experiment) -> Schedule:
    """Open fields take the defaults of the experiment's machine, so its tiles are the ones checked here."""
    if experiment.machine == "cpu":
        return experiment.schedule
    return resolve(experiment.problem, experiment.schedule, experiment.machine)


def checked_plan(prepared: Prepared, schedule: Schedule, threads: int | None) -> AttentionPlan | GridPlan:
    """Refuses a schedule whose tasks, or whose partial results, would break the memory budget."""
    plan = prepared.case.call.plan(schedule, threads)
    if isinstance(plan, AttentionPlan):
        splits, problem, knob = plan.tiles.splits, plan.problem, "split_kv"
        partials = int((splits * (splits > 1) * plan.tiles.rows).sum()) * problem.kv_heads * problem.value_dim
    else:
        splits_of_k, knob = plan.grid[2], "split_k"
        partials = (splits_of_k > 1) * splits_of_k * plan.batch * plan.extents[0] * plan.extents[1]
    if 4 * partials > _MAX_PARTIAL_BYTES:
        raise InputError(
            f"the splits would hold {4 * partials / 2**30:.1f} GiB of partial results, and a run here may "
            f"take {_MAX_PARTIAL_BYTES >> 30}; use a larger {knob}"
        )
    if plan.task_count > _MAX_TASKS:
        raise InputError(
            f"this schedule makes {plan.task_count:,} tasks, and a run here may have {_MAX_TASKS:,}; "
            "use larger tiles"
        )
    return plan
