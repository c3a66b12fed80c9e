"""The cores beside the links: what is sent, what it costs, and how much of that is hidden."""

import numpy as np

from tilescope.app.blocks import Block, bar, box, card, cell, columns, placeholder, plot, stat, table
from tilescope.app.figures import sweep_figure
from tilescope.app.lanes import timeline_block
from tilescope.app.scene import Part, Scene
from tilescope.app.wording import bytes_text, error_text, machine_text, share_text, time_text
from tilescope.plan.links import plan_links
from tilescope.run.sweep import sweep
from tilescope.sim import Simulations
from tilescope.sim.links import on_links
from tilescope.sim.timeline import KIND_NAMES, LINK_LANE, NONE, SLICE, Lane, Operation, Timeline
from tilescope.spec.layers import operation_of
from tilescope.spec.problem import Transfer

_POWERS = [1, 2, 4, 8, 16, 32, 64]


def devices(scene: Scene) -> list[Block | None]:
    title, whole = f"Cores and links, simulated on {machine_text(scene.machine)}", scene.simulation
    if whole is None:
        return [card(title, "", placeholder("This cannot run there. The line above says why.", 150))]
    if not isinstance(whole, Simulations):
        whole = Simulations({"transfer": whole}, scene.machine)
    caption = f"The busiest device. {whole.error_note}"
    picture = card(title, caption, link_figures(whole), overlap_picture(whole))
    return [picture, columns(_sweep_card(scene), _collectives_card(scene), widths=[2, 3])]


def link_figures(whole: Simulations) -> Block:
    sent, machine = sum(step.link_bytes for step in whole.steps.values()), whole.machine
    link = f"{machine.link_gbs:,g} GB/s, {time_text(machine.link_latency_us)} a message"
    working = whole.predicted_us + whole.hidden_us - whole.link_us
    return box(
        "stats",
        stat("The cores work", time_text(max(working, 0)), f"of {time_text(whole.predicted_us)}, simulated"),
        stat("The links work", time_text(whole.link_us), link),
        stat("Hidden", share_text(whole.hidden_us / whole.link_us), "of the links' time", key="hidden_share"),
        stat("Sent", bytes_text(sent), "through the busiest link", key="sent"),
    )


def overlap_picture(whole: Simulations, span_us: float = 0) -> Block:
    """One lane for all the cores, with a slice for each step, and one for the links."""
    pieces, operations = [], []
    for place, (name, step) in enumerate(whole.steps.items()):
        start, end = whole.spans[name]
        if on_links(step.problem):
            piece = step.timeline.slices.copy()
            piece["lane"], piece["critical"] = 1, False
        else:
            piece, launch = np.zeros(2, SLICE), float(step.priced.launch[0])
            piece["start_us"], piece["duration_us"] = (0, launch), (launch, end - start - launch)
            piece["kind"] = KIND_NAMES.index("launch"), KIND_NAMES.index("step")
            piece["task"] = piece["kv_tile"] = piece["wait"] = NONE
        piece["start_us"] += start
        piece["operation"] = place
        pieces.append(piece)
        operations.append(Operation(name, start, end))
    lanes = Lane(NONE, 0, "cores"), LINK_LANE
    drawn = Timeline(whole.machine.name, np.concatenate(pieces), lanes, (), tuple(operations), "", 1.0)
    return timeline_block("links", drawn, 130, span=max(span_us, drawn.end_us))


def _sweep_card(scene: Scene) -> Block:
    desk, experiment = scene.desk, scene.experiment
    chunked = experiment.problem.op == "devices" and experiment.problem.uses("chunks")
    labels = ({"chunks": "Chunks"} if chunked else {}) | {"devices": "Devices"}
    field, switch = desk.option("devices_sweep", "Change", labels, style="segments")
    points = [point for point in sweep(experiment, field, _POWERS) if point.predicted_us]

    def choose(place: int | None) -> None:
        if place is not None:
            desk.change(**{field: points[int(place)].value})

    figure = sweep_figure(points, labels[field], machine_text(scene.machine), experiment.value_of(field))
    caption = "Only counts that can work are shown. Click a point to take it."
    return card("Time against the count", caption, plot("devices_times", figure, 260, choose), tools=[switch])


def _collectives_card(scene: Scene) -> Block:
    alike: dict[str, list[Part]] = {}
    for part in scene.parts.values():
        if on_links(part.problem):
            alike.setdefault(operation_of(part.name), []).append(part)
    times = {
        name: sum(each.simulation.predicted_us for each in parts if each.simulation)
        for name, parts in alike.items()
    }
    rows = []
    for name, parts in alike.items():
        plans = [plan_links(part.problem) for part in parts if isinstance(part.problem, Transfer)]
        verdicts = [done.verdict for part in parts if (done := part.run.value)]
        error = cell("–")
        if verdicts:
            ok, worst = all(each.ok for each in verdicts), max(each.kernel_error for each in verdicts)
            error = cell(f"{'✓' if ok else '✗'} {error_text(worst)}", "good" if ok else "bad")
        rows.append(
            [
                name + f" × {len(parts)}" * (len(parts) > 1),
                f"{sum(len(plan.sent) for plan in plans):,}",
                bytes_text(sum(int(plan.round_bytes.sum()) for plan in plans)),
                bar(times[name] / max(times.values()), "link", time_text(times[name])),
                error,
            ]
        )
    headings = ["", "Rounds", "Bytes", "Simulated", "Error added"]
    caption = "Each is also carried out here, message by message, and compared with its exact meaning."
    return card("Collectives", caption, table("collectives", headings, rows, align="lrrlr"))
