"""One experiment with one field changed: simulated in one call, and measured if asked."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilescope.layers.step import edges
from tilescope.plan.buffers import check_buffers
from tilescope.run.execution import Execution, execute
from tilescope.run.layer import step_experiment, steps_of
from tilescope.run.progress import Progress, part_of, quiet
from tilescope.run.result import machine_of
from tilescope.sim import estimate, resolve
from tilescope.sim.links import step_spans
from tilescope.spec.errors import InputError, check_type
from tilescope.spec.experiment import Experiment, fields_for
from tilescope.spec.field_text import choices, to_text, type_parts
from tilescope.spec.layers import Layer, operation_of
from tilescope.spec.machine_files import machine_names
from tilescope.spec.problem import Problem
from tilescope.spec.schedule import Schedule

MAX_POINTS = 4096


@dataclass(frozen=True)
class Point:
    """A figure is None where it was not asked for, or where `note` says why there is none."""

    value: Any
    predicted_us: float | None = None  # simulated, on the experiment's machine
    measured_us: float | None = None  # on this CPU
    ok: bool | None = None
    kernel_error: float | None = None
    storage_error: float | None = None
    bytes_per_token: int | None = None  # of an attention cache, as it is stored
    note: str = ""


def sweep(
    experiment: Experiment,
    field: str,
    values: Sequence[Any] | None = None,
    *,
    measure: bool = False,
    progress: Progress = quiet,
) -> list[Point]:
    check_type("experiment", experiment, Experiment, "make_experiment")
    experiment.value_of(field)  # refuses an unknown name once, not at each point
    values = sweep_values(experiment, field) if values is None else values
    return compare_variants(
        experiment, [(value, {field: value}) for value in values], measure=measure, progress=progress
    )


def sweep_values(experiment: Experiment, field: str) -> list[Any]:
    """A field's choices, or powers of two around its present value."""
    current = experiment.value_of(field)
    if field == "machine":
        return machine_names()
    step, _, inner = field.rpartition(".")
    if isinstance(experiment.problem, Layer) and inner in Schedule.model_fields:
        wanted = [step] if step else experiment.problem.MAIN
        if name := next((name for name in steps_of(experiment) if operation_of(name) in wanted), step):
            return sweep_values(step_experiment(experiment, name), inner)
    declared = fields_for(experiment.problem.op).get(field)
    if declared and (options := choices(declared)):
        return options
    if not declared or int not in (parts := type_parts(declared.annotation)) or parts[0] is tuple:
        raise InputError(f"{field} has no natural range; give the values to sweep")
    if current is None and field in Schedule.model_fields and not isinstance(experiment.problem, Layer):
        current = getattr(resolve(experiment.problem, experiment.schedule, experiment.machine), field)
    if isinstance(current, tuple):
        current = round(float(np.mean(current)))
    middle = int(current or 256).bit_length() - 1
    powers = {1 << power for power in range(max(0, middle - 4), middle + 5)}
    return sorted(powers if current is None else powers | {current})


def compare_variants(
    experiment: Experiment,
    variants: Sequence[tuple[Any, dict[str, Any]]],
    *,
    measure: bool = False,
    progress: Progress = quiet,
) -> list[Point]:
    """A Point for each (label, changed fields). One that cannot be built or run gets a note."""
    if len(variants) > MAX_POINTS:
        raise InputError(f"there are {len(variants):,} values, and the limit is {MAX_POINTS:,}; give fewer")
    found: list[dict[str, Any]] = [{"value": label} for label, _ in variants]
    built: dict[int, Experiment] = {}
    for index, (_, fields) in enumerate(variants):
        try:
            built[index] = experiment.change(**fields)
            found[index]["bytes_per_token"] = _bytes_per_token(built[index])
        except InputError as error:
            found[index]["note"] = str(error)
    for target in {(each.machine, each.threads) for each in built.values()}:
        members = [index for index, each in built.items() if (each.machine, each.threads) == target]
        for index, figures in zip(members, _predict([built[index] for index in members]), strict=True):
            found[index] |= figures
    for index, each in built.items() if measure else ():
        try:
            done = execute(each, part_of(progress, to_text(found[index]["value"]), index, len(found)))
            found[index] = _measured(done) | found[index]
        except InputError as error:
            found[index].setdefault("note", str(error))
    return [Point(**figures) for figures in found]


def _predict(experiments: list[Experiment]) -> list[dict[str, Any]]:
    """In one call. If the simulator refuses one of them, halving finds out which."""
    machine = machine_of(experiments[0])
    try:
        lists = [list(steps_of(each).values()) for each in experiments]
        distinct: dict[tuple[Problem, Schedule], int] = {}  # a field changes few of a layer's steps
        rows = [[distinct.setdefault((s.problem, s.schedule), len(distinct)) for s in own] for own in lists]
        times = estimate([problem for problem, _ in distinct], [tile for _, tile in distinct], machine)
    except InputError as error:
        if len(experiments) == 1:
            return [{"note": str(error)}]
        half = len(experiments) // 2
        return _predict(experiments[:half]) + _predict(experiments[half:])
    found: list[dict[str, Any]] = []
    for own, places in zip(lists, rows, strict=True):
        took, legal = times.predicted_us[places], times.legal[places]
        if legal.all():
            priced = {step.name: (step.problem, time) for step, time in zip(own, took.tolist(), strict=True)}
            spans = step_spans(priced, edges({step.name: step for step in own}))
            found.append({"predicted_us": max(end for _, end in spans.values())})
            continue
        step = own[legal.argmin()]
        message = check_buffers(step.problem, step.schedule, machine).message
        found.append({"note": f"{step.name}: {message}" if len(own) > 1 else message})
    return found


def _measured(done: Execution) -> dict[str, Any]:
    return {
        "measured_us": done.measured_us,
        "ok": done.verdict.ok,
        "kernel_error": done.verdict.kernel_error,
        "storage_error": done.verdict.storage_error,
        "note": done.sample and f"too large to time; checked on {done.sample}",
    }


def _bytes_per_token(experiment: Experiment) -> int | None:
    return getattr(experiment.problem, "bytes_per_token", None)
