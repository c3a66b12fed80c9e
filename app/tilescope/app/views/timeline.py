"""The simulated pipes, the kernel's measured threads, and where the time goes."""

from dataclasses import replace
from typing import Any

from tilescope.app.blocks import Block, bar, button, card, cell, columns, placeholder, table, text
from tilescope.app.lanes import timeline_block, trace_block
from tilescope.app.panel import Download
from tilescope.app.scene import Part, Scene, plan_followed
from tilescope.app.views.picker import part_picker
from tilescope.app.wording import machine_text, sentence, share_text, time_text
from tilescope.plan.attention import AttentionPlan
from tilescope.plan.tile_map import find_task, locate, place_of_task
from tilescope.run.result import Result
from tilescope.sim import Simulation, Timeline
from tilescope.sim.breakdown import PARTS
from tilescope.sim.idle import idle_reasons
from tilescope.sim.timeline import MAX_SLICES


def timeline(scene: Scene) -> list[Block | None]:
    part = scene.part
    own = part.simulation
    explained = columns(_parts_card(own), _pipes_card(own, _slices_of(part, own))) if own else None
    whole = simulated_card(scene, 330, detailed=True)
    return [whole, part_picker(scene), _measured_card(part), explained]


def simulated_card(scene: Scene, height: int, detailed: bool = False, alone: bool = False) -> Block:
    """With `alone`, only the chosen operation of a layer is drawn."""
    title, desk, part = f"Simulated timeline on {machine_text(scene.machine)}", scene.desk, scene.part
    simulation, parts = (part.simulation, [part]) if alone else (scene.simulation, list(scene.parts.values()))
    if simulation is None:
        return card(
            title, "", placeholder("This schedule cannot run there. The line above says why.", height)
        )
    drawn = simulation.timeline
    lanes, lanes_control = desk.option(
        "lanes", "Lanes", {"pipes": "Pipes", "tasks": "Tasks only"}, style="segments"
    )
    focus, focus_control = desk.option(
        "focus", "Show", {"all": "Everything", "critical": "Critical path"}, style="segments"
    )

    def select(picked: Any) -> None:
        owner, task, step = parts[int(picked[0])], int(picked[1]), int(picked[2])
        desk.options["part"] = owner.name
        if task < len(owner.tasks):
            desk.select(place_of_task(owner.plan, owner.tasks[task], step))

    mark = _mark(part, parts.index(part))
    picture = timeline_block(
        "timeline",
        drawn,
        height,
        tasks_only=lanes == "tasks",
        only_critical=focus == "critical",
        mark=mark,
        on=select,
    )
    caption = (
        "A lane for each pipe of each core. Point at a gap to see why it is idle; click to select a tile."
    )
    export = button("perfetto", "Export for Perfetto", lambda: _export(scene), "Opens in ui.perfetto.dev")
    left_out = drawn.left_out
    if left_out and len(parts) > 1:
        left_out = "Long operations are drawn in part; each has more in its own Tiles view."
    notes = text(f"{left_out} {simulation.error_note * detailed}".strip(), "muted")
    return card(
        title, caption, picture, notes, tools=[lanes_control, focus_control, export if detailed else None]
    )


def _mark(part: Part, operation: int) -> dict[str, int] | None:
    plan, tile = part.plan, part.tile
    if tile is None or (task := find_task(part.tasks, tile)) is None:
        return None
    step = tile.inner.start // (plan.tile_kv if isinstance(plan, AttentionPlan) else plan.tile_k)
    return {"operation": operation, "task": task, "step": step}


def _export(scene: Scene) -> Download:
    simulation, done = scene.simulation, scene.run.value
    assert simulation
    source = Result(scene.experiment, done, simulation) if done else simulation.timeline
    return Download("timeline.perfetto.json", source.to_perfetto())


def _measured_card(part: Part) -> Block:
    title, run = "Measured threads on this CPU", part.run
    if run.value is None:
        return card(title, "", placeholder(sentence(run.status), 90))
    done = run.value
    if not len(done.trace.tasks):
        return card(title, "This operation is not cut into tasks, so it leaves no trace.")
    caption = "When each task of the C kernel ran, in one traced call."
    caption += f" On a sample: {done.sample}." * bool(done.sample)
    if len(done.trace.tasks) > MAX_SLICES:
        caption += f" The first {MAX_SLICES:,} of {len(done.trace.tasks):,} tasks are drawn."
    plan = plan_followed(done)

    def select(picked: Any) -> None:
        part.desk.select(place_of_task(plan, done.trace.tasks[int(picked[1])]))

    tile = None if done.sample else locate(plan, part.desk.place)
    task = find_task(done.trace.tasks, tile) if tile else None
    return card(title, caption, trace_block("trace", done.trace, task, None if done.sample else select))


def _parts_card(simulation: Simulation) -> Block:
    total = simulation.predicted_us
    rows = [
        [
            cell(PARTS.get(name, name).capitalize(), wrap=True),
            time_text(time),
            bar(time / total, "simulated", share_text(time / total)),
        ]
        for name, time in simulation.breakdown.parts.items()
        if time >= total / 2000
    ]
    return card(
        "Where the simulated time goes",
        "The parts add up to the whole.",
        table("parts", [], rows, align="lrl"),
    )


def _slices_of(part: Part, own: Simulation) -> Timeline:
    """Its share of the timeline that is drawn anyway."""
    if (whole := part.scene.simulation) is None:
        return own.timeline
    drawn = whole.timeline
    return replace(drawn, slices=drawn.slices[drawn.operation == list(part.scene.parts).index(part.name)])


def _pipes_card(simulation: Simulation, drawn: Timeline) -> Block:
    reasons: dict[str, str] = {}
    for pipe, reason, _ in idle_reasons(drawn):
        reasons.setdefault(pipe, reason)
    rows = [
        [pipe, bar(share, "simulated", share_text(share)), cell(reasons.get(pipe, ""), "muted", wrap=True)]
        for pipe, share in simulation.breakdown.pipe_busy.items()
    ]
    pipes = table("pipes", ["Pipe", "Busy", "Its longest wait"], rows)
    return card("How busy each pipe is", "Simulated, as a mean over the cores.", pipes)
