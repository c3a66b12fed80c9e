"""Runs an experiment's kernel on this CPU: checked, then timed, then traced."""

from dataclasses import dataclass, field, replace

from tilescope.check.diff import ErrorMap, Verdict, error_map, judge
from tilescope.check.operations import values_of
from tilescope.kernels.native import Trace, isa, record_trace, thread_count
from tilescope.layers.schedules import scheduled_steps, with_schedules
from tilescope.layers.step import Step
from tilescope.plan.attention import AttentionPlan, plan_attention
from tilescope.plan.grid import GridPlan, plan_grid
from tilescope.run.layer import steps_of
from tilescope.run.prepared import Prepared, prepare
from tilescope.run.progress import Progress, quiet
from tilescope.run.shard_case import CollectiveCase, ShardCase
from tilescope.run.shard_runs import ShardRuns
from tilescope.run.step_runs import StepRuns
from tilescope.run.steps_case import StepsCase
from tilescope.run.timing import Timing, time_call
from tilescope.sim import resolve
from tilescope.spec.errors import InputError
from tilescope.spec.experiment import Experiment
from tilescope.spec.layers import Layer, operation_of
from tilescope.spec.mla import MlaLayer
from tilescope.spec.problem import Attention, Problem, RowOp
from tilescope.spec.schedule import Schedule

_MAX_PARTIAL_BYTES = 1 << 30
_MAX_TASKS = 1 << 21


@dataclass(frozen=True, eq=False)
class Execution:
    """Everything here is of `problem`, which is a sample of the experiment's if `sample` says so.

    A layer's verdict, error map and timing are of the whole. Its schedule and trace are its main step's.
    """

    problem: Problem | Layer
    schedule: Schedule  # as it was run, with its defaults filled in
    sample: str  # such as "2 of 64 sequences"; empty if the whole problem was run
    verdict: Verdict
    error_map: ErrorMap
    timing: Timing
    isa: str
    threads: int  # that the call was allowed
    trace: Trace
    steps: dict[str, "Execution"] = field(default_factory=dict)  # the operations of a layer that ran

    @property
    def measured_us(self) -> float | None:
        """The time of the whole problem. A sample's time is only in `timing`."""
        return None if self.sample else self.timing.median_us

    @property
    def threads_used(self) -> int:
        """In the traced call. A small call wakes fewer than it may."""
        return max(
            1, len(set(self.trace.thread.tolist())), *(step.threads_used for step in self.steps.values())
        )


def execute(experiment: Experiment, progress: Progress = quiet) -> Execution:
    if experiment.problem.op not in ("attention", "matmul"):
        return _execute_steps(experiment, progress)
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


def _execute_steps(experiment: Experiment, progress: Progress) -> Execution:
    """A layer; or a row operation or a transfer, as a list of one step."""
    schedules = {
        operation_of(name): _resolved(step, experiment) for name, step in steps_of(experiment).items()
    }
    prepared, threads = prepare(experiment, progress), thread_count(experiment.threads)
    case: StepsCase = prepared.case
    problem, note = prepared.sample.problem, prepared.sample.note
    lists = _device_lists(prepared, schedules)
    steps = next(iter(lists.values()))
    plans = [_step_plan(step, threads) for step in steps]

    progress("Running the kernels", 0.0)
    sharded = isinstance(case, ShardCase | CollectiveCase)
    runs = ShardRuns(lists, prepared.case.shards, threads) if sharded else StepRuns(steps, case, threads)
    whole, timings = runs.timings(progress)
    progress("Tracing the kernels", 0.0)
    done: dict[str, Execution] = {}
    for step, plan, timing, trace in zip(steps, plans, timings, runs.traces(), strict=True):
        progress(f"Checking {step.name}", len(done) / len(steps))
        if step.compute:  # the check of the whole covers it
            continue
        output = values_of(runs.results[step.name], runs.tensors)
        if isinstance(runs, ShardRuns) and step.peers:
            expected = runs.expect_collective(step)
        else:
            expected = case.expect_step(step, runs.tensors, progress)
        done[step.name] = last = Execution(
            step.problem, plan.schedule, note, judge(output, expected), error_map(output, expected, plan),
            timing, isa(), threads, trace,
        )  # fmt: skip
    if (overall := case.expect_output(progress)) is None:
        return last

    if isinstance(case, ShardCase) and isinstance(runs, ShardRuns):
        output = case.joined(runs.shards, overall.exact.shape)
        plan = plan_grid(RowOp(rows=len(output), width=output.shape[1]))
    verdict = judge(output, overall)
    if wrong := [name for name, step in done.items() if not step.verdict.ok]:
        summary = done[wrong[0]].verdict.summary.replace("Wrong:", f"Wrong in {wrong[0]}:")
        verdict = replace(verdict, ok=False, summary=summary)
    main = next((step for name, step in done.items() if operation_of(name) in problem.MAIN), last)
    errors = error_map(output, overall, plan)
    return replace(main, problem=problem, verdict=verdict, error_map=errors, timing=whole, steps=done)


def _device_lists(prepared: Prepared, schedules: dict[str, Schedule]) -> dict[int, list[Step]]:
    """The steps of each device. The first is the one that is shown."""
    problem, case = prepared.sample.problem, prepared.case
    if isinstance(problem, MlaLayer):
        return {0: list(scheduled_steps(problem.replace(original_tiles=False), schedules, "cpu").values())}
    if isinstance(case, ShardCase):
        return {each.device: list(with_schedules(each, schedules).values()) for each in case.programs}
    step = replace(case.step, schedule=schedules[problem.op])
    return {device: [step] for device in step.peers or [0]}


def schedule_to_run(experiment: Experiment) -> Schedule:
    """Of a single problem, or of a layer's attention."""
    steps = steps_of(experiment)
    return _resolved(steps.get(experiment.problem.op) or steps["attention"], experiment)


def _resolved(step: Step, experiment: Experiment) -> Schedule:
    """Open fields take the defaults of the experiment's machine, so its tiles are the ones checked here."""
    if experiment.machine == "cpu":
        return step.schedule
    return resolve(step.problem, step.schedule, experiment.machine)


def checked_plan(prepared: Prepared, schedule: Schedule, threads: int | None) -> AttentionPlan | GridPlan:
    return _within_budget(prepared.case.call.plan(schedule, threads))


def _step_plan(step: Step, threads: int) -> AttentionPlan | GridPlan:
    try:
        if isinstance(step.problem, Attention):
            return _within_budget(plan_attention(step.problem.as_stored(), step.schedule, threads))
        return _within_budget(plan_grid(step.problem, step.schedule, threads))
    except InputError as error:
        raise InputError(f"{step.name}: {error}") from None


def _within_budget(plan: AttentionPlan | GridPlan) -> AttentionPlan | GridPlan:
    """Refuses a schedule whose tasks, or whose partial results, would break the memory budget."""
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
