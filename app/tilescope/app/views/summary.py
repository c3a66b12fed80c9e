"""The result line: is it correct, how fast is it, and what bounds it."""

import math
from functools import partial
from typing import Any

from tilescope.app.blocks import Block, box, button, stat, text
from tilescope.app.scene import Part, Scene
from tilescope.app.wording import counted, error_text, machine_text, micro, sentence, time_text
from tilescope.run.result import simulate_experiment
from tilescope.sim import estimate
from tilescope.sim.explain import WORTH_SAYING, Change
from tilescope.spec.errors import InputError
from tilescope.spec.experiment import Experiment
from tilescope.spec.layers import operation_of
from tilescope.spec.schedule import Schedule

_BOUND_WORDS = {
    "launch": "Launch cost", "prepare": "Preparation", "padding": "Padding", "stalls": "Stalls",
    "fill": "Pipeline fill", "idle": "Idle cores", "merge": "Merging splits", "arithmetic": "Arithmetic",
    "link": "The links",
    "main memory": "Memory bandwidth", "shared cache": "Cache bandwidth",
}  # fmt: skip


def summary(scene: Scene) -> Block:
    run = scene.run
    state = "running" if run.pending else "stopped" if run.stopped else "failed"
    if run.value:
        state = "correct" if run.value.verdict.ok else "wrong"
    stats = box("stats", _verdict(scene), _measured(scene), _simulated(scene), _bound(scene))
    return box("summary", stats, _explanation(scene), _run_note(scene), key="result", state=state)


def bound_text(bound: str) -> str:
    return _BOUND_WORDS.get(bound, f"The {bound} pipe")


def _error_phrase(percent: float | None) -> str:
    return (
        "no measurement to check it" if percent is None else f"the simulator's mean error is {percent:.0f}%"
    )


def _verdict(scene: Scene) -> Block:
    run, label = scene.run, "Against the float64 reference"
    if run.value is None:
        value = "Running…" if run.pending else "Stopped" if run.stopped else "Not run"
        return stat(label, value, "no verdict yet", "muted", "verdict")
    verdict, sample = run.value.verdict, run.value.sample
    note = f"kernel error {error_text(verdict.kernel_error)}, storage {error_text(verdict.storage_error)}"
    if sample or verdict.checked_rows < verdict.rows:
        note = "on a sample" if sample else f"on {verdict.checked_rows:,} of {verdict.rows:,} rows"
    value = "✓ Correct" if verdict.ok else "✗ Wrong"
    return stat(label, value, note, "good" if verdict.ok else "bad", "verdict", f"{verdict.summary}; {note}")


def _measured(scene: Scene) -> Block:
    run, label = scene.run, "Measured on this CPU"
    if run.value is None:
        return stat(label, "–", "", "muted", "measured")
    done, timing = run.value, run.value.timing
    hint = (
        f"{timing.repeats} whole calls took from {time_text(timing.best_us)} to {time_text(timing.worst_us)}"
    )
    if done.sample:
        return stat(
            label, "Too large", f"the sample took {time_text(timing.median_us)}", "muted", "measured", hint
        )
    threads = f"{done.threads_used} of {done.threads}" if done.threads_used < done.threads else done.threads
    note = f"{done.isa}, {threads} thread{'s' * (done.threads > 1)}, "
    note += "beside another run" if run.crowded else f"median of {timing.repeats}"
    if getattr(done.problem, "devices", 1) > 1 and done.steps:
        note = "all the devices' shards, in turn"
    return stat(label, time_text(done.measured_us), note, "", "measured", hint)


def _simulated(scene: Scene) -> Block:
    label, simulation = f"Simulated on {machine_text(scene.machine)}", scene.simulation
    if simulation is None:
        return stat(label, "✗ Cannot run", "", "bad", "simulated")
    note = _error_phrase(simulation.error_percent)
    return stat(label, time_text(simulation.predicted_us), note, "", "simulated", simulation.error_note)


def _bound(scene: Scene) -> Block:
    part = scene.telling_part
    if (simulation := part.simulation) is None:
        return stat("Bound by", "–", "", "muted", "bound")
    note = f"{counted(simulation.breakdown.tasks, 'task')} on {counted(scene.machine.cores, 'core')}"
    note = f"in {operation_of(part.name)}, which takes longest" if scene.is_layer else note
    return stat("Bound by", bound_text(simulation.bound), note, "", "bound")


def _run_note(scene: Scene) -> Block | None:
    run = scene.run
    if run.error or run.stopped:
        words = (
            run.status.replace(tensors, "your file") if (tensors := scene.experiment.tensors) else run.status
        )
        again = button("retry", "Run again", scene.desk.jobs.retry)
        return box("sentence", text(sentence(words), "bad" if run.error else "muted"), again, key="trouble")
    if run.value and not run.value.verdict.ok:
        return box("sentence", text(sentence(run.value.verdict.summary), "bad"), key="trouble")
    if run.value and run.value.sample:
        words = f"Too large to run here, so it was checked on {run.value.sample}. It is simulated in full."
        return box("sentence", text(words, "muted"), key="sample")
    return None


def _explanation(scene: Scene) -> Block:
    part = scene.telling_part
    if scene.simulation is None or part.simulation is None:
        nearest = button(
            "apply", "Use that tile", partial(part.change_schedule, **part.nearest_fit), style="primary"
        )
        words = text(sentence(part.refusal).replace("this tile", "This tile", 1), "bad", "explanation")
        return box("sentence", words, nearest if part.nearest_fit else None, key="why")
    apply = _apply_to_links if part.simulation.bound == "link" else _apply
    offers = [
        button("apply", "Apply", partial(apply, part, best), "Make this change", "primary")
        for best in part.simulation.changes[:1]
        if best.saving >= WORTH_SAYING
    ]
    words = text("Step " * scene.is_layer + micro(scene.simulation.explanation), key="explanation")
    return box("sentence", words, *offers, key="why")


def _apply_to_links(part: Part, best: Change) -> None:
    """A layer's collectives share their algorithm and format."""
    field = "link_dtype" if part.scene.is_layer and best.field == "dtype" else best.field
    part.desk.change(**{field: best.value})


def _apply(part: Part, best: Change) -> None:
    """The saving assumes that other fields stay. If the change would move open ones, they are set too."""
    alone = {best.field: best.value}
    time = estimate(part.problem, part.step.schedule.replace(**alone), part.machine).predicted_us[0]
    as_promised = math.isclose(time, best.predicted_us, rel_tol=WORTH_SAYING / 2)
    fields = alone if as_promised else best.schedule.model_dump(exclude_none=True)
    op, kind = part.problem.op, part.machine.kind
    part.desk.options["part"] = part.name  # so that the controls show what changed
    fields = {name: value for name, value in fields.items() if Schedule.applies(name, op, kind)}
    if part.scene.is_layer:
        # A layer's main operations share their schedule, but what helps one may slow the others.
        own = {f"{operation_of(part.name)}.{name}": value for name, value in fields.items()}
        shared = {part.flat_name(name): value for name, value in fields.items()}
        fields = min(shared, own, key=partial(_time_with, part.scene.experiment))
    part.desk.change(**fields)


def _time_with(experiment: Experiment, fields: dict[str, Any]) -> float:
    try:
        return simulate_experiment(experiment.change(**fields)).predicted_us
    except InputError:  # the tile does not suit another operation
        return math.inf
