"""The roofline, and a sweep of any one control."""

from contextlib import suppress
from functools import partial
from typing import Any

from tilescope.app.blocks import Block, button, card, cell, columns, entry, placeholder, plot, table, text
from tilescope.app.controls import label_of
from tilescope.app.figures import roofline_figure, sweep_figure
from tilescope.app.measuring import await_cpu
from tilescope.app.scene import Part, Scene
from tilescope.app.views.picker import part_picker
from tilescope.app.wording import bytes_text, error_text, machine_text, share_text, time_text
from tilescope.plan.defaults import available_threads
from tilescope.run.sweep import Point, sweep, sweep_values
from tilescope.sim import Simulation, simulate
from tilescope.spec.errors import InputError, suggest
from tilescope.spec.experiment import fields_for
from tilescope.spec.field_text import to_text
from tilescope.spec.machine_files import machine_names
from tilescope.spec.schedule import Schedule

_HEIGHT = 300
_FIRST = ("tile_kv", "tile_n")
_NOT_SWEPT = ("seed", "tensors", "axes", "block_table")
_MOST_VALUES = 64


def roofline(scene: Scene) -> list[Block | None]:
    picture, figures = _sweep_cards(scene)
    return [part_picker(scene), columns(_roofline_card(scene.part), picture, widths=[2, 3]), figures]


def _roofline_card(part: Part) -> Block:
    title, simulation = f"Roofline of {machine_text(part.machine)}", part.simulation
    if simulation is None:
        return card(title, "", placeholder("This schedule cannot run there.", _HEIGHT))
    roof, done, times = simulation.roofline, part.run.value, {"simulated": simulation.predicted_us}
    caption = (
        f"The arithmetic and {bytes_text(roof.bytes)} of data take at least {time_text(roof.limit_us)}. "
        f"The simulated run reaches {share_text(roof.limit_us / simulation.predicted_us)} of that speed."
    )
    if not roof.flops:
        return card(title, caption, placeholder("This operation only moves data.", _HEIGHT))
    if done and done.measured_us and part.experiment.machine == "cpu":
        times["measured"] = done.measured_us
    return card(title, caption, plot("roofline", roofline_figure(roof, times), _HEIGHT))


def _sweep_cards(scene: Scene) -> tuple[Block, Block | None]:
    desk, experiment = scene.desk, scene.experiment
    field, which = desk.option(
        "sweep_field", "Sweep", {name: label_of(name) for name in _swept_fields(scene)}
    )
    typed = desk.options.get(f"sweep_values:{field}", "")
    keep = partial(desk.options.__setitem__, f"sweep_values:{field}")
    hint = "Values to try, with spaces or commas between them; or semicolons, if a value is itself a list"
    tools = [which, entry("sweep_values", "Values", typed, keep, placeholder="auto", hint=hint, wide=True)]
    try:
        values = _typed_values(scene, field, typed) if typed.strip() else _usual_values(scene, field)
    except InputError as error:
        return card("Sweep", "", placeholder(str(error), _HEIGHT, "bad"), tools=tools), None
    for value in values if field in ("threads", "machine") else ():
        with suppress(InputError):  # the sweep notes it beside the value
            if waiting := await_cpu(desk.jobs, experiment.change(**{field: value})):
                return card("Sweep", "", waiting, tools=tools), None
    points, wanted = sweep(experiment, field, values), (experiment, field, values)
    job = (
        desk.jobs.ask(sweep, *wanted, measure=True) if desk.options.get("measured_sweep") == wanted else None
    )
    points = (job and job.value) or points

    def measure() -> None:
        desk.options["measured_sweep"] = wanted
        desk.jobs.retry()

    def choose(place: Any) -> None:
        if place is not None:
            desk.change(**{field: points[int(place)].value})

    inner = field.rpartition(".")[2]
    current = (
        getattr(scene.part.schedule, inner) if inner in Schedule.model_fields else experiment.value_of(field)
    )
    machine = "each machine" if field == "machine" else machine_text(scene.machine)
    picture = plot("sweep", sweep_figure(points, label_of(field), machine, current), _HEIGHT, choose)
    caption = (
        "One control changes and the rest stay. The band marks the present value; click a point to take it."
    )
    simulation = scene.simulation
    note = simulation.error_note if simulation and field != "machine" else ""
    if simulation and (own := _own_kernel(scene.part, inner, current)):
        caption += (
            " A tile that you set means a kernel of your own;"
            f" with the vendor's library it takes {time_text(simulation.predicted_us)}."
        )
        note = own.error_note
    figures = card(
        "The sweep in figures",
        note,
        text(job.status, "muted") if job and not job.value else None,
        table(
            "sweep_points",
            [label_of(field), "Simulated", "Measured here", "Kernel error", ""],
            [
                [to_text(point.value), *point_cells(point), cell(point.note, "muted", wrap=True)]
                for point in points
            ],
            align="lrrrl",
            chosen=next((at for at, point in enumerate(points) if point.value == current), None),
            on=choose,
        ),
        tools=[button("measure_sweep", "Measure each on this CPU", measure, style="primary")],
    )
    return card("Sweep", caption, picture, tools=tools), figures


def _own_kernel(part: Part, field: str, value: Any) -> Simulation | None:
    """If setting this field, even to its present value, leaves the vendor's library: what runs instead."""
    if field not in Schedule.model_fields or part.schedule.kernel != "library":
        return None
    with suppress(InputError):  # the sweep notes it beside the value
        found = simulate(part.problem, part.step.schedule.replace(**{field: value}), part.machine)
        return None if found.schedule.kernel == "library" else found
    return None


def point_cells(point: Point) -> list[Any]:
    """Its simulated time, its measured time, and its verdict with the kernel's error."""
    sign = {None: "", True: "✓ ", False: "✗ "}[point.ok]
    verdict = cell(
        sign + error_text(point.kernel_error), "" if point.ok is None else "good" if point.ok else "bad"
    )
    return [time_text(point.predicted_us), time_text(point.measured_us), verdict]


def _swept_fields(scene: Scene) -> list[str]:
    part = scene.part
    tiles = [
        name for name in Schedule.model_fields if Schedule.applies(name, part.problem.op, scene.machine.kind)
    ]
    others = fields_for(scene.experiment.problem.op).keys() - {*Schedule.model_fields, *_NOT_SWEPT}
    return [
        *map(part.flat_name, sorted(tiles, key=lambda name: name not in _FIRST)),
        *sorted(others, key=label_of),
    ]


def _usual_values(scene: Scene, field: str) -> list[Any]:
    if field == "threads":  # this CPU is measured anew for each count, so only those that it has
        return sorted(
            {available_threads(), *(1 << power for power in range(available_threads().bit_length()))}
        )
    return sweep_values(scene.experiment, field)


def _typed_values(scene: Scene, field: str, typed: str) -> list[Any]:
    items = [item.strip() for item in typed.split(";")] if ";" in typed else typed.replace(",", " ").split()
    if len(items) > _MOST_VALUES:
        raise InputError(f"there are {len(items)} values; a sweep in the page takes up to {_MOST_VALUES}")
    # Any other machine would be read as a path on the server.
    if field == "machine" and (unknown := set(items) - set(machine_names())):
        raise InputError(f"unknown machine {min(unknown)!r}: {suggest(min(unknown), machine_names())}")
    values = []
    for item in filter(None, items):
        try:
            values.append(scene.experiment.change(**{field: item}).value_of(field))
        except InputError:
            values.append(item)  # its point will say why
    return values
