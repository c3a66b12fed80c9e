"""A pinned experiment beside the present one, and where their difference comes from."""

from typing import Any

from tilescope.app.blocks import Block, bar, card, cell, columns, placeholder, table, text
from tilescope.app.controls import label_of
from tilescope.app.lanes import timeline_block
from tilescope.app.scene import Scene
from tilescope.app.views.summary import bound_text
from tilescope.app.wording import error_text, machine_text, micro, time_text
from tilescope.run.execution import Execution
from tilescope.sim import compare
from tilescope.sim.breakdown import PARTS
from tilescope.spec.field_text import to_text

_HEIGHT = 170


def comparison_sentence(pinned: Scene, scene: Scene) -> str:
    if pinned.experiment == scene.experiment:
        return "Pinned. Change any control to compare with it."
    if pinned.simulation is None or scene.simulation is None:
        return "One of the two cannot be simulated."
    words = compare(pinned.simulation, scene.simulation).sentence
    return "Against the pinned one, simulated: " + micro(words[0].lower() + words[1:]).replace(
        "the second", "this one"
    )


def comparison(pinned: Scene, pinned_run: Execution | None, scene: Scene) -> list[Block | None]:
    before, after = _figures(pinned, pinned_run), _figures(scene, scene.run.value)
    rows = [[name, cell(before[name], wrap=True), cell(after[name], wrap=True)] for name in before]
    old, new = pinned.experiment.flat(), scene.experiment.flat()
    for name in old | new:
        if old.get(name) != new.get(name) and name not in ("machine", "tensors"):
            values = (to_text(side[name])[:80] if name in side else "default" for side in (old, new))
            rows.append(
                [cell(label_of(name), "muted"), *(cell(value, "muted", wrap=True) for value in values)]
            )
    sides = card(
        "Pinned and present",
        "Their results, then what differs.",
        table("sides", ["", "Pinned", "Present"], rows),
    )
    return [columns(sides, _difference_card(pinned, scene)), _timelines_card(pinned, scene)]


def _figures(scene: Scene, done: Execution | None) -> dict[str, str]:
    simulation = scene.simulation
    simulated = time_text(simulation.predicted_us if simulation else None)
    return {
        "Verdict": "–" if done is None else "✓ Correct" if done.verdict.ok else "✗ Wrong",
        "Storage lost": error_text(done.verdict.storage_error if done else None),
        "Measured on this CPU": time_text(done.measured_us if done else None),
        "Simulated": f"{simulated} on {machine_text(scene.machine)}",
        "Bound by": bound_text(simulation.bound) if simulation else "–",
    }


def _difference_card(pinned: Scene, scene: Scene) -> Block:
    title = "Where the difference comes from"
    if pinned.simulation is None or scene.simulation is None:
        return card(title, "", placeholder("One of the two cannot be simulated.", _HEIGHT))
    found = compare(pinned.simulation, scene.simulation)
    largest = max(map(abs, found.differences.values()))
    rows: list[list[Any]] = [
        [
            cell(PARTS[name].capitalize() if name in PARTS else name, wrap=True),
            bar(
                abs(time) / largest,
                "bad" if time > 0 else "good",
                f"{'+' if time > 0 else '−'}{time_text(abs(time))}",
            ),
        ]
        for name, time in found.differences.items()
        if abs(time) > largest / 200
    ]
    trust = {
        None: "There is no measurement to check this difference against.",
        True: "The difference is larger than the simulator's mean error.",
        False: "The difference is within the simulator's mean error.",
    }[found.beyond_error]
    body = (
        [table("differences", [], rows), text(trust, "muted")]
        if rows
        else [text("The simulated times are equal.")]
    )
    return card(title, "Simulated time that the present one takes more (+) or less (−).", *body)


def _timelines_card(pinned: Scene, scene: Scene) -> Block | None:
    if pinned.simulation is None or scene.simulation is None:
        return None
    drawn = {"pinned": pinned.simulation.timeline, "present": scene.simulation.timeline}
    span = max(each.end_us for each in drawn.values())
    blocks = [
        timeline_block(f"{name}_timeline", each, 200, span=span, clock=f"{name}, simulated")
        for name, each in drawn.items()
    ]
    return card("Both timelines", "On the same scale.", *blocks)
