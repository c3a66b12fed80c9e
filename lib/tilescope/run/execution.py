"""Runs an experiment's kernel on this CPU: checked, then timed, then traced."""

from dataclasses import dataclass, field, replace
from functools import partial

from tilescope.check.collectives import expect_collective
from tilescope.check.diff import ErrorMap, Verdict, error_map, judge
from tilescope.check.operations import values_of
from tilescope.kernels.native import Trace, isa, record_trace, thread_count
from tilescope.layers.schedules import steps_by_device
from tilescope.layers.step import Step
from tilescope.plan.attention import AttentionPlan, plan_attention
from tilescope.plan.grid import plan_grid
from tilescope.plan.tile_map import Plan
from tilescope.run.cases.steps import LayerCase, StepsCase
from tilescope.run.layer import steps_of
from tilescope.run.prepared import Prepared, prepare
from tilescope.run.progress import Progress, quiet
from tilescope.run.runs import Runs
from tilescope.run.sample import Sample, sample_to_run
from tilescope.run.timing import Timing, time_call
from tilescope.sim import resolve
from tilescope.spec.errors import InputError
from tilescope.spec.experiment import Experiment
from tilescope.spec.layers import Layer, operation_of
from tilescope.spec.mla import MlaLayer
from tilescope.spec.problem import Attention, Problem, RowOp, Transfer
from tilescope.spec.schedule import Schedule

_MAX_PARTIAL_BYTES = 1 << 30
_MAX_TASKS = 1 << 21
_SHORT_CALL_US = 1e5  # the first trace of a shorter call mostly shows cold caches, so it is traced again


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
        """The threads that took a task in the traced call. A small call wakes fewer than it may."""
        return max(
            1, len(set(self.trace.thread.tolist())), *(step.threads_used for step in self.steps.values())
        )


def execute(experiment: Experiment, progress: Progress = quiet) -> Execution:
    """A schedule that is too costly to run here is refused before any data is made."""
    sample, threads = sample_to_run(experiment.problem), thread_count(experiment.threads)
    if isinstance(sample.problem, Layer):
        return _execute_layer(experiment, sample, threads, progress)
    schedule = schedule_to_run(experiment)
    plan = plan_to_run(sample.problem, schedule, threads)
    prepared = prepare(experiment, progress)
    if not isinstance(case := prepared.case, StepsCase):
        return _execute_call(prepared, schedule, plan, threads, progress)
    step = replace(case.step, schedule=schedule)
    progress("Running the kernel", 0.0)
    runs = Runs({device: {step.name: step} for device in case.shards}, case.shards, threads, replay=False)
    _, done = _execute_steps(prepared, runs, {step.name: plan}, threads, progress)
    return done[step.name]


def _execute_call(
    prepared: Prepared, schedule: Schedule, plan: Plan, threads: int, progress: Progress
) -> Execution:
    """Attention or a matmul, through the call that users make, with all its options."""
    run = partial(prepared.case.call.run, schedule, threads)
    expected = prepared.expected(progress)
    progress("Running the kernel", 0.0)
    with record_trace() as traces:
        output, lse = run()
    timing = time_call(run, progress)
    if timing.best_us < _SHORT_CALL_US:
        with record_trace() as traces:
            run()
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


def _execute_steps(
    prepared: Prepared, runs: Runs, plans: dict[str, Plan], threads: int, progress: Progress
) -> tuple[Timing, dict[str, Execution]]:
    """The time of the whole list, and each of the first device's steps that a kernel or a link performs."""
    whole, timings = runs.timings(progress)
    progress("Tracing the kernels", 0.0)
    traces = runs.traces()
    done: dict[str, Execution] = {}
    for name, step in runs.steps.items():
        if step.compute:  # the check of the layer's output covers it
            continue
        progress(f"Checking {name}", len(done) / len(runs.steps))
        if isinstance(step.problem, Transfer) and step.peers:
            expected = expect_collective(
                step.problem, runs.contributions(step), step.peers.index(runs.device)
            )
        else:
            expected = prepared.case.expect_step(step, runs.tensors, progress)
        output = values_of(runs.results[name], runs.tensors)
        done[name] = Execution(
            problem=step.problem,
            schedule=plans[name].schedule,
            sample=prepared.sample.note,
            verdict=judge(output, expected),
            error_map=error_map(output, expected, plans[name]),
            timing=timings[name],
            isa=isa(),
            threads=threads,
            trace=traces[name],
        )
    return whole, done


def _execute_layer(experiment: Experiment, sample: Sample, threads: int, progress: Progress) -> Execution:
    layer: Layer = sample.problem
    schedules = {
        operation_of(name): _resolved(step, experiment) for name, step in steps_of(experiment).items()
    }
    steps = steps_by_device(layer, schedules, experiment.seed)
    plans = {name: _step_plan(step, threads) for name, step in next(iter(steps.values())).items()}
    prepared = prepare(experiment, progress)
    case: LayerCase = prepared.case
    progress("Running the kernels", 0.0)
    runs = Runs(steps, case.shards, threads, replay=isinstance(layer, MlaLayer))
    timing, done = _execute_steps(prepared, runs, plans, threads, progress)

    expected = case.expect_output(progress)
    output = case.output(runs.shards)
    verdict = judge(output, expected)
    if wrong := [name for name, step in done.items() if not step.verdict.ok]:
        summary = done[wrong[0]].verdict.summary.replace("Wrong:", f"Wrong in {wrong[0]}:")
        verdict = replace(verdict, ok=False, summary=summary)
    *_, last = done
    main = next((name for name in done if operation_of(name) in layer.MAIN), last)
    # The error map shows the tiles of the step that makes the output, if a single step does.
    rows, width = output.shape
    tiles = plans[last] if isinstance(layer, MlaLayer) else plan_grid(RowOp(rows=rows, width=width))
    errors = error_map(output, expected, tiles)
    return replace(done[main], problem=layer, verdict=verdict, error_map=errors, timing=timing, steps=done)


def schedule_to_run(experiment: Experiment) -> Schedule:
    """The schedule of a single problem, or of an MLA layer's attention, as this CPU is given it."""
    steps = steps_of(experiment)
    return _resolved(steps.get(experiment.problem.op) or steps["attention"], experiment)


def _resolved(step: Step, experiment: Experiment) -> Schedule:
    """Open fields take the defaults of the experiment's machine, so its tiles are the ones checked here."""
    if experiment.machine == "cpu":
        return step.schedule
    return resolve(step.problem, step.schedule, experiment.machine)


def plan_to_run(problem: Problem, schedule: Schedule, threads: int | None) -> Plan:
    """Needs no data. Refuses a schedule whose tasks or partial results would break the memory budget."""
    if isinstance(problem, Attention):
        return _within_budget(plan_attention(problem, schedule, threads))
    return _within_budget(plan_grid(problem, schedule, threads))


def checked_plan(prepared: Prepared, schedule: Schedule, threads: int | None) -> Plan:
    """As `plan_to_run`, but it also knows the tiles that the case's own mask hides."""
    return _within_budget(prepared.case.call.plan(schedule, threads))


def _step_plan(step: Step, threads: int) -> Plan:
    try:
        return plan_to_run(step.problem, step.schedule, threads)
    except InputError as error:
        raise InputError(f"{step.name}: {error}") from None


def _within_budget(plan: Plan) -> Plan:
    if isinstance(plan, AttentionPlan):
        splits, problem, knob = plan.tiles.splits, plan.problem, "split_kv"
        partials = int((splits * plan.tiles.rows)[splits > 1].sum()) * problem.kv_heads * problem.value_dim
    else:
        splits_of_k, knob = plan.grid[2], "split_k"
        outputs = plan.batch * plan.extents[0] * plan.extents[1]
        partials = splits_of_k * outputs if splits_of_k > 1 else 0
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
