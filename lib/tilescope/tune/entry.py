"""What needs no measurement: a case's candidates, their ranking, and what rewrites would give."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilescope.plan.buffers import check_buffers
from tilescope.run.progress import Progress
from tilescope.run.sample import sample_to_run
from tilescope.sim.explain import WORTH_SAYING
from tilescope.spec.errors import InputError
from tilescope.spec.machine import Machine
from tilescope.spec.schedule import Schedule
from tilescope.tune.cases import Case
from tilescope.tune.outcome import Outcome, Rewrite
from tilescope.tune.profile import Operation
from tilescope.tune.ranking import Pricer, rank
from tilescope.tune.space import Space, build_space, current_schedule, fixed_fields, listed_space


def rank_case(
    case: Case,
    target: Operation,
    machine: Machine,
    listed: Sequence[Schedule],
    *,
    is_measured: bool,
    needs_data: bool,
    progress: Progress,
) -> Outcome:
    """With `needs_data`, a problem too large for this computer is replaced by the sample that would run."""
    sample = sample_to_run(case.experiment.problem) if needs_data else None
    problem: Any = sample.problem if sample else case.experiment.problem
    given = case.experiment.schedule
    current = current_schedule(problem, given, target, machine, case.allowed)
    if listed:
        space = listed_space(listed, fixed_fields(problem, target))
        kept = [
            each for each in listed if all(getattr(each, name) in to for name, to in case.allowed.items())
        ]
        if not kept:
            raise InputError("no listed candidate has the values that the knobs are kept to; allow more")
        rows = [space.row(each) for each in kept]
    else:
        space, rows = build_space(problem, current, target, case.allowed), []
    ranking = rank(problem, space, machine, space.row(current), rows, progress)
    if not ranking.legal:
        why = check_buffers(problem, ranking.schedule(0), machine).message
        raise InputError(f"no candidate for {case.label} can run on {machine.name}. For one, {why}")
    has_baseline = not listed or given != Schedule()
    return Outcome(
        case, problem, sample.note if sample else "", machine, target, ranking,
        current if has_baseline else None, bool(listed), is_measured,
    )  # fmt: skip


def find_rewrites(outcome: Outcome, progress: Progress) -> list[Rewrite]:
    """Each change to the kernel's source that would save time, with the other knobs tuned to it."""
    ranking, found = outcome.ranking, []
    start = ranking.schedule(0)
    for change, more in outcome.target.rewrites.items():
        values = ranking.space.values | {name: list(listed) for name, listed in more.items()}
        space = Space(values, ranking.space.base)
        pricer = Pricer(outcome.problem, space, outcome.machine, progress)
        row = pricer.descend(space.row(start.replace(**{name: listed[0] for name, listed in more.items()})))
        (time,) = pricer.times([row])
        saving = 1 - time / float(ranking.predicted_us[0])
        if np.isfinite(time) and saving >= WORTH_SAYING:
            found.append(Rewrite(change, space.schedule(row), time, saving))
    return sorted(found, key=lambda rewrite: rewrite.predicted_us)
