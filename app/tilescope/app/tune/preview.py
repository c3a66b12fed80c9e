"""What the Tune page shows before a search: the simulator's ranking, which needs no kernel and no store."""

from tilescope.run.progress import Progress, quiet
from tilescope.run.result import machine_of
from tilescope.spec.experiment import Experiment
from tilescope.tune.cases import list_cases, profile_for
from tilescope.tune.entry import rank_case
from tilescope.tune.search import Search
from tilescope.tune.tuning import Tuning


def preview(experiment: Experiment, search: Search, progress: Progress = quiet) -> Tuning:
    """A simulated tuning of one case: a layer's main operation, the first bucket, or the present cache."""
    machine = machine_of(experiment)
    profile = profile_for(experiment, search, machine.kind)
    case = next(case for case in list_cases(experiment, search, profile, False) if case.is_main)
    target = profile.operation(case.experiment.problem.op)
    outcome = rank_case(
        case, target, machine, search.candidates, is_measured=False, needs_data=False, progress=progress
    )
    outcome.settle_by_simulation()
    times = f"simulated on {machine.name}"
    return Tuning(case.experiment, search, profile, machine, "", False, times, outcomes=[outcome])
