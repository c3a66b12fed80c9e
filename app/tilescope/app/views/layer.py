"""A layer as a graph of operations, with the error, bytes and time of each."""

from typing import Any

from tilescope.app.blocks import Block, bar, card, cell, table
from tilescope.app.scene import Part, Scene
from tilescope.app.views.summary import bound_text
from tilescope.app.views.timeline import simulated_card
from tilescope.app.wording import bytes_text, error_text, machine_text, time_text
from tilescope.layers.step import edges
from tilescope.run.execution import Execution


def layer(scene: Scene) -> list[Block | None]:
    whole, parts, desk = scene.run.value, list(scene.parts.values()), scene.desk
    done = whole.steps if whole else {}
    clocks = {"simulated": f"Simulated on {machine_text(scene.machine)}", "measured": "Measured here"}
    clock, switch = desk.option("clock", "Times", clocks, style="segments")
    times = {
        "simulated": [part.simulation.predicted_us if part.simulation else None for part in parts],
        "measured": [done[part.name].measured_us if part.name in done else None for part in parts],
    }

    def share(kind: str, place: int) -> float:
        return (times[kind][place] or 0) / max(time or 1e-9 for time in times[kind])

    def open_part(place: Any) -> None:
        desk.options |= {"part": parts[int(place)].name, "view": "tiles"}

    nodes: list[dict[str, Any]] = [
        _node(part, done.get(part.name)) | {"time": time_text(times[clock][at]), "share": share(clock, at)}
        for at, part in enumerate(parts)
    ]
    links = edges({part.name: part.step for part in parts})
    fields = {"nodes": nodes, "edges": links, "chosen": scene.part.name, "colour": clock}
    rows = [
        [
            part.name,
            cell(part.step.summary, "muted", wrap=True),
            nodes[at]["bytes"],
            *(bar(share(kind, at), kind, time_text(times[kind][at])) for kind in clocks),
            cell(f"{nodes[at]['sign']} {nodes[at]['error']}", nodes[at]["tone"]),
            bound_text(part.simulation.bound) if part.simulation else cell("Cannot run", "bad"),
        ]
        for at, part in enumerate(parts)
    ]
    headings = ["", "", "Bytes", *clocks.values(), "Kernel error", "Bound by"]
    caption = "Each shows its time, the bytes in and out, and its kernel's error. Click one to open it."
    return [
        card("Operations", caption, Block("graph", "graph", fields, open_part), tools=[switch]),
        simulated_card(scene, 190),
        card(
            "The operations in figures",
            "Each is checked against float64 on the inputs that it really got.",
            table(
                "operations", headings, rows, align="llrllrl", chosen=parts.index(scene.part), on=open_part
            ),
        ),
    ]


def _node(part: Part, done: Execution | None) -> dict[str, Any]:
    sign, tone = ("", "") if done is None else ("✓", "good") if done.verdict.ok else ("✗", "bad")
    return {
        "name": part.name,
        "stage": part.step.stage,
        "hint": part.step.summary + " (only simulated)" * part.step.accelerator_only,
        "bytes": bytes_text(part.simulation.roofline.bytes) if part.simulation else "–",
        "error": error_text(done.verdict.kernel_error if done else None),
        "sign": sign,
        "tone": tone,
    }
