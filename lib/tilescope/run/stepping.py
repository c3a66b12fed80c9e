"""The walk on an experiment's own data: through one task, or through all of it with chosen rounding."""

from dataclasses import dataclass
from itertools import islice

from tilescope.check.diff import ErrorMap, Verdict, error_map, judge
from tilescope.check.tolerance import Rounding
from tilescope.check.walk import Rescale, Step, Walk
from tilescope.plan.attention import AttentionPlan
from tilescope.run.cases.attention import AttentionCase
from tilescope.run.execution import checked_plan, plan_to_run, schedule_to_run
from tilescope.run.prepared import prepare
from tilescope.run.progress import Progress, quiet
from tilescope.run.sample import sample_to_run
from tilescope.spec.errors import InputError
from tilescope.spec.experiment import Experiment

_MAX_STEP_VALUES = 1 << 22  # returned at once


@dataclass(frozen=True, eq=False)
class TaskSteps:
    steps: list[Step]  # from the `first` that was asked for
    total: int  # KV tiles that the task visits
    sample: str  # as in Execution: if not empty, the task is one of that sample's plan


@dataclass(frozen=True, eq=False)
class WalkResult:
    verdict: Verdict  # its tolerance allows for the rounding that was asked for
    error_map: ErrorMap
    sample: str


def step_through(
    experiment: Experiment,
    task: int = 0,
    kv_head: int | None = None,
    *,
    first: int = 0,
    count: int = 64,
    rescale: Rescale = "running",
    rounding: Rounding | None = None,
    progress: Progress = quiet,
) -> TaskSteps:
    """Up to `count` KV tiles of one of `plan.tasks()`, fewer if they are large."""
    walk, _, sample = _walk(experiment, rescale, rounding, progress)
    tasks = walk.plan.tasks()
    if not 0 <= task < len(tasks):
        raise InputError(f"task is {task}, but the plan has {len(tasks)}; count from 0")
    chosen = tasks[task]
    heads = range(chosen["head"], chosen["head"] + chosen["heads"])
    if kv_head is not None and kv_head not in heads:
        raise InputError(f"kv_head is {kv_head}, but task {task} covers {heads[0]} to {heads[-1]}")
    if first < 0 or count < 1:
        raise InputError(f"first is {first} and count is {count}; give at least 0 and 1")
    step_values = int(chosen["rows"]) * (2 * walk.plan.tile_kv + walk.plan.problem.value_dim)
    end = first + min(count, max(1, _MAX_STEP_VALUES // step_values))
    steps = []
    for index, step in enumerate(islice(walk.steps(chosen, kv_head), end)):
        progress("Walking the task", index / end)
        if index >= first:
            steps.append(step)
    return TaskSteps(steps, len(walk.kv_tiles(chosen)), sample)


def walk_experiment(
    experiment: Experiment,
    *,
    rescale: Rescale = "running",
    rounding: Rounding | None = None,
    progress: Progress = quiet,
) -> WalkResult:
    """What a kernel that rescales and rounds in this way would add to the error."""
    walk, case, sample = _walk(experiment, rescale, rounding, progress)
    expected = case.expect(rounding, progress)
    output, lse = walk.run(lambda share: progress("Walking the plan", share))
    return WalkResult(judge(output, expected, lse), error_map(output, expected, walk.plan), sample)


def _walk(
    experiment: Experiment, rescale: Rescale, rounding: Rounding | None, progress: Progress
) -> tuple[Walk, AttentionCase, str]:
    if experiment.problem.op != "attention":
        raise InputError(f"the walk is of attention, but op is {experiment.problem.op!r}")
    schedule = schedule_to_run(experiment)
    plan_to_run(sample_to_run(experiment.problem).problem, schedule, experiment.threads)  # before any data
    prepared = prepare(experiment, progress)
    plan, case = checked_plan(prepared, schedule, experiment.threads), prepared.case
    assert isinstance(plan, AttentionPlan) and isinstance(case, AttentionCase)
    return Walk(case.call, plan, rescale, rounding or Rounding()), case, prepared.sample.note
