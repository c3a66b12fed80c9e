"""The Sweep view: a target, the setting that is recommended for it, and what the others would cost."""

from collections.abc import Callable
from functools import partial

from tilescope.app.blocks import Block, box, button, card, cell, table
from tilescope.app.serve import advice
from tilescope.app.serve.desk import ReplayDesk
from tilescope.app.wording import micro
from tilescope.serving.settings import Prices, Target
from tilescope.serving.sweep import Swept
from tilescope.serving.sweep_point import SweepPoint

_ALIGN = "l" + "r" * (len(advice.HEADINGS) - 1)


def target_card(desk: ReplayDesk, start: Callable[[], None]) -> Block:
    caption = (
        "Page sizes, cache formats and batch limits are replayed where the trace is busiest, to find what "
        "meets this target on the fewest devices."
    )
    controls = box("line", *desk.controls(*Target.model_fields))
    return card("The target", caption, controls, tools=[button("sweep", "Sweep", start, style="primary")])


def swept_cards(prices: Prices, adopt: Callable[[SweepPoint], None], swept: Swept) -> list[Block | None]:
    def points_table(key: str, points: list[SweepPoint]) -> Block:
        rows = [[micro(figure) for figure in advice.row(point)] for point in points]
        chosen = points.index(swept.points[0]) if swept.best else None
        return table(key, advice.HEADINGS, rows, align=_ALIGN, chosen=chosen, on=lambda at: adopt(points[at]))

    lines = [[label, cell(micro(words), wrap=True)] for label, words in advice.advice(swept, prices)]
    use = button("adopt", "Use these settings", partial(adopt, swept.best)) if swept.best else None
    formats, caption = swept.best_of_each_format(), f"{advice.ROWS_CAPTION} Click a row to use it."
    return [
        card("The recommendation", "", table("advice", [], lines, align="ll"), tools=[use]),
        card("The best of each cache format", caption, points_table("sweep_formats", formats))
        if formats
        else None,
        card("All that was tried", "The best first.", points_table("sweep_points", swept.points)),
    ]
