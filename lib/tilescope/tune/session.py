"""The tuner's front door: from what a caller names to a finished Tuning."""

import json
import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from tilescope.run.progress import Progress, quiet
from tilescope.sim import get_machine
from tilescope.sim.timings import read_timings
from tilescope.spec.errors import InputError, check_type
from tilescope.spec.experiment import Experiment
from tilescope.spec.experiment_files import from_toml
from tilescope.tune.bench import Benches, InlineBench, ProcessBench
from tilescope.tune.candidates import read_candidates
from tilescope.tune.cases import profile_for
from tilescope.tune.cluster import Cluster
from tilescope.tune.own_kernel import Function, ScriptLoaded, is_loading_script, own_kernel
from tilescope.tune.search import Search
from tilescope.tune.store import Session, Store
from tilescope.tune.tuner import Tuner
from tilescope.tune.tuning import Tuning

MAX_NAME = 100


def tune_experiment(
    experiment: Experiment | None = None,
    /,
    *,
    function: Function | str | None = None,
    command: str | Sequence[str] | None = None,
    kernel_version: str = "",
    timings: str | os.PathLike[str] | None = None,
    cluster: str | None = None,
    session: str = "",
    store: str | os.PathLike[str] | None = None,
    fresh: bool = False,
    progress: Progress = quiet,
    **options: Any,
) -> Tuning:
    """Tunes an experiment's schedule; with only a `session`, goes on with the one stored under that name.

    `options` are the fields of a Search: profile, knobs, candidates, batches, lengths, configs, budget and
    timeout. The experiment's own schedule is the current config. docs/tuning.md describes the rest.
    """
    if is_loading_script():
        raise ScriptLoaded
    if experiment is not None:
        check_type("experiment", experiment, Experiment, "make_experiment")
    if isinstance(listed := options.get("candidates"), str | os.PathLike):
        options["candidates"] = read_candidates(listed, own_names(experiment, options.get("profile")))
    is_own, search = function is not None or command is not None, Search(**options)
    if timings and (is_own or cluster or search.candidates):
        raise InputError(
            "timings were measured already; leave out the kernel, the cluster and the candidates"
        )
    with ExitStack() as stack:
        opened = stack.enter_context(Store(store))
        if experiment is None and session:
            stored = opened.session(session)
            if stored.own_kernel and not (is_own or timings):
                raise InputError(f"session {session!r} used your own kernel or timings; name them again")
            experiment, earlier = reopen(stored, Path("/"))
            search = earlier.replace(**options)
        experiment = experiment or Experiment()
        benches = None
        if is_own or (not timings and is_measured_here(experiment)):
            benches = _benches(function, command, kernel_version, cluster, search.timeout)
            stack.enter_context(closing(benches))
        elif cluster:
            raise InputError("a simulated machine has nothing to measure on a cluster; give your own kernel")
        tuner = Tuner(
            experiment, search, opened, benches=benches, is_own_kernel=is_own, fresh=fresh,
            timings=read_timings(timings) if timings else None, session=checked_name(session),
        )  # fmt: skip
        return tuner.run(progress)


def is_measured_here(experiment: Experiment) -> bool:
    """Any CPU's machine file stands for this one. Other machines are simulated."""
    return get_machine(experiment.machine, measure=False).kind == "cpu"


def own_names(experiment: Experiment | None, profile: Any) -> dict[str, str]:
    """The Schedule field for each name in the profile that is given, or else in the experiment's own."""
    experiment = experiment or Experiment()
    search = Search(profile=profile)
    kind = get_machine(experiment.machine, measure=False).kind
    return (search.profile or profile_for(experiment, search, kind)).own_names()


def checked_name(session: str) -> str:
    if len(session) > MAX_NAME or not session.isprintable():
        raise InputError(f"a session's name may have up to {MAX_NAME} printable characters")
    return session


def reopen(stored: Session, folder: Path | None) -> tuple[Experiment, Search]:
    """Without a `folder`, as on a page, the session may name no file."""
    try:
        options = json.loads(stored.search)
        if not isinstance(options.get("profile", {}), dict):
            raise InputError("its profile is not stored whole")
        return from_toml(stored.experiment, folder), Search(**options)
    except (ValueError, AttributeError) as error:
        raise InputError(f"session {stored.name!r} cannot be opened: {error}") from None


def _benches(
    function: Function | str | None, command: str | Sequence[str] | None, version: str, cluster: str | None,
    timeout: float,
) -> Benches:  # fmt: skip
    kernel = None if function is None and command is None else own_kernel(function, command, version)
    if kernel and callable(function) and not kernel.function:
        if cluster:
            raise InputError("a cluster's workers must load the function; put it at the top level of a file")
        return InlineBench(kernel, function)
    return Cluster(cluster, kernel, timeout) if cluster else ProcessBench(kernel, timeout)
