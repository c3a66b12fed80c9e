"""The plan as nested loops."""

from tilescope.app.blocks import Block, button, card, cell, table
from tilescope.app.panel import Download
from tilescope.app.scene import Part
from tilescope.app.wording import bytes_text
from tilescope.plan.loop_nest import Line, format_nest, loop_nest


def loops_card(part: Part) -> Block:
    lines = loop_nest(part.plan, float_bytes=4 if part.machine.kind == "cpu" else 2)
    caption = (
        "Each trip of the outer, marked loops is a task for a core. "
        "A loop's bytes are all that is loaded and stored inside it; ≈ is a mean over unequal trips."
    )
    headings = ["", "Trips", "Runs in all", "Bytes each run", "Bytes in all"]
    nest = table("nest", headings, [_row(line) for line in lines], align="lrrrr")
    save = button("save_nest", "Save as text", lambda: Download("loops.txt", format_nest(lines) + "\n"))
    return card("Loop nest", caption, nest, tools=[save])


def _row(line: Line) -> list[str | dict[str, object]]:
    trips = (
        "" if line.trips is None else f"{line.trips:,.0f}" if line.trips % 1 == 0 else f"≈ {line.trips:,.1f}"
    )
    moved = [bytes_text(size) if line.total_bytes else "" for size in (line.bytes_each, line.total_bytes)]
    code = cell(line.text, code=True, indent=line.depth, swatch=line.role or "none")
    return [code, trips, f"{line.runs:,}", *moved]
