"""The single problems that a search tunes: a layer's operations, buckets, or kinds of cache."""

from dataclasses import dataclass, field, replace
from itertools import product
from math import prod
from typing import Any

from tilescope.plan.buffers import format_fields
from tilescope.run.layer import step_experiment, steps_of
from tilescope.spec.errors import InputError, suggest
from tilescope.spec.experiment import Experiment
from tilescope.spec.layers import Layer, operation_of
from tilescope.spec.mla import MlaLayer
from tilescope.spec.problem import Attention, Matmul, Transfer
from tilescope.spec.schedule import Schedule
from tilescope.spec.step_fields import schedule_fields
from tilescope.tune.profile import Profile, load_profile
from tilescope.tune.search import MAX_CASES, Search, powers_of_two, read_span, split_values
from tilescope.tune.space import fixed_fields, read_values

STORAGE_KNOBS = ("page_size", "dtype", "cache_dtype", "layout", "scaling")


@dataclass(frozen=True, eq=False)
class Case:
    label: str
    experiment: Experiment  # of one operation; its schedule is what the user gave
    step: str = ""  # its name in a layer
    is_main: bool = True  # knobs with no prefix are its own
    bucket: tuple[int, int] | None = None  # batch and length
    storage: dict[str, Any] = field(default_factory=dict)  # the fields of the cache that are searched
    allowed: dict[str, list[Any]] = field(default_factory=dict)  # the user's own values for some knobs


def profile_for(experiment: Experiment, search: Search, kind: str) -> Profile:
    is_original = isinstance(experiment.problem, MlaLayer) and experiment.problem.original_tiles
    profile = search.profile or load_profile("pypto-mla" if is_original and kind == "ascend" else kind)
    if kind not in profile.kinds:
        example = {"cpu": "cpu", "ascend": "ascend910b", "gpu": "h100"}[profile.kinds[0]]
        raise InputError(f"profile {profile.name} is not for a {kind}; give a machine such as {example}")
    return profile


def list_cases(experiment: Experiment, search: Search, profile: Profile, measured_here: bool) -> list[Case]:
    """With several kinds of cache, the experiment's own comes first."""
    storage = {name: text for name, text in search.knobs.items() if name in STORAGE_KNOBS}
    has_buckets = search.batches or search.lengths
    if storage and has_buckets:
        raise InputError(f"{min(storage)} cannot be searched in a dispatch table; settle the cache first")
    if has_buckets:
        cases = _buckets(experiment, search)
    elif storage:
        cases = _caches(experiment, storage)
    elif isinstance(experiment.problem, Layer):
        cases = _operations(experiment, experiment.problem, profile, measured_here)
        cases = [case for case in cases if case.is_main or not search.candidates]
    elif isinstance(experiment.problem, Transfer) and experiment.problem.collective:
        raise InputError("a collective's time lies in its links, not in a tile; compare algorithms with run")
    elif measured_here and experiment.problem.op == "transfer":
        raise InputError("a transfer has no tile worth tuning on this CPU; give a machine to simulate")
    else:
        cases = [_case("", experiment)]
    knobs = {name: text for name, text in search.knobs.items() if name not in storage}
    for name in knobs:
        step = name.rpartition(".")[0]
        if step and step not in (steps := [case.step for case in cases if case.step]):
            known = suggest(step, steps) if steps else "leave the prefix out"
            raise InputError(f"{name[:60]} names an operation that is not tuned here: {known}")
    return [replace(case, allowed=_allowed(case, knobs, profile)) for case in cases]


def _operations(experiment: Experiment, layer: Layer, profile: Profile, measured_here: bool) -> list[Case]:
    """Steps that repeat an operation share its schedule, so the first stands for them."""
    profile.operation(layer.OPERATIONS[layer.MAIN[0]])
    cases: dict[str, Case] = {}
    for name, step in steps_of(experiment).items():
        operation, op = operation_of(name), step.problem.op
        is_untiled = op == "transfer" and (measured_here or not isinstance(layer, MlaLayer))
        if profile.has(op) and operation in layer.OPERATIONS and operation not in cases and not is_untiled:
            cases[operation] = Case(
                operation, step_experiment(experiment, name), operation, operation in layer.MAIN
            )
    return list(cases.values())


def _case(label: str, experiment: Experiment, **more: Any) -> Case:
    """Of the MLA layer, only its attention."""
    if isinstance(experiment.problem, MlaLayer):
        return Case(label or "attention", step_experiment(experiment, "attention"), "attention", **more)
    return Case(label or experiment.problem.op, experiment, **more)


def _check_count(count: int, what: str) -> None:
    if count > MAX_CASES:
        raise InputError(f"that makes {count:,} {what}, and the limit is {MAX_CASES:,}; give fewer")


def _buckets(experiment: Experiment, search: Search) -> list[Case]:
    problem = experiment.problem
    if experiment.tensors:
        raise InputError("your tensors have one shape, so they cannot fill a dispatch table; leave them out")
    _check_count(len(search.batches or [1]) * len(search.lengths or [1]), "buckets")
    if isinstance(problem, Matmul):
        if search.lengths:
            raise InputError("a matmul has no context length; give only batches, which are its rows")
        return [_case(f"m={m}", experiment.change(m=m), bucket=(m, 0)) for m in search.batches]
    if not isinstance(problem, Attention | MlaLayer):
        raise InputError(f"a dispatch table is for attention or a matmul, not a {problem.op}")
    longest = int((problem.attention if isinstance(problem, MlaLayer) else problem).kv_lens.max())
    return [
        _case(
            f"batch={batch} kv_len={keys}", experiment.change(batch=batch, kv_len=keys), bucket=(batch, keys)
        )
        for batch, keys in product(search.batches or [problem.batch], search.lengths or [longest])
    ]


def _caches(experiment: Experiment, storage: dict[str, str]) -> list[Case]:
    if not isinstance(experiment.problem, Attention | MlaLayer):
        raise InputError(f"{min(storage)} can join the search only for attention, which has a cache")
    values: dict[str, list[Any]] = {}
    for name, text in storage.items():
        span = read_span(name, text)
        items: list[Any] = powers_of_two(*span) if span else split_values(text)
        if not items:
            raise InputError(f"{name}={text[:60]} leaves no value; list some")
        values["cache_dtype" if name == "dtype" and isinstance(experiment.problem, MlaLayer) else name] = (
            items
        )
    _check_count(prod(map(len, values.values())), "kinds of cache")
    cases: dict[Any, Case] = {}
    for chosen in [{}, *(dict(zip(values, row, strict=True)) for row in product(*values.values()))]:
        variant = experiment.change(**chosen)
        fields = {name: variant.value_of(name) for name in values}
        case = _case(format_fields(fields).replace(" and ", " "), variant, storage=fields)
        cases.setdefault(case.experiment.problem, case)
    return list(cases.values())


def _allowed(case: Case, knobs: dict[str, str], profile: Profile) -> dict[str, list[Any]]:
    problem: Any = case.experiment.problem
    target, allowed = profile.operation(problem.op), {}
    for typed, text in knobs.items():
        step, _, name = typed.rpartition(".")
        if step != case.step and (step or not case.is_main):
            continue
        name, fixed = target.own_names().get(name, name), fixed_fields(problem, target)
        # A machine's own profile leaves out knobs that seldom matter. A kernel's has no others.
        extra = [
            each for each in schedule_fields(problem.op) if Schedule.applies(each, problem.op, profile.name)
        ]
        known = dict.fromkeys([*target.knobs, *(extra if profile.name in profile.kinds else ())])
        if name in fixed:
            raise InputError(f"{name} is fixed at {fixed[name]} in {profile.name}; leave it out")
        if name not in known:
            raise InputError(f"{profile.name} has no knob {name[:60]!r}: {suggest(name, known)}")
        offered = target.knobs[name].listed() if name in target.knobs else []
        allowed[name] = read_values(name, text, problem.op, offered)
    return allowed
