"""The views of the Tune page. Any candidate in them can be picked, and opened in the Workbench."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from tilescope.app.blocks import (
    Block,
    Handler,
    box,
    button,
    card,
    cell,
    columns,
    placeholder,
    plot,
    table,
    text,
)
from tilescope.app.panel import Download
from tilescope.app.scene import Desk
from tilescope.app.tune import figures, tables
from tilescope.app.tune.report import report_html
from tilescope.app.wording import micro
from tilescope.spec.experiment_files import to_toml
from tilescope.spec.schedule import Schedule
from tilescope.tune import export, wording
from tilescope.tune.heatmap import heatmap, varied_knobs
from tilescope.tune.outcome import Candidate, Outcome
from tilescope.tune.tuning import Tuning

Pick = tuple[Outcome, Schedule | None]
VIEWS = {"search": "Search", "winner": "Winner", "export": "Export"}
_HEIGHT, _MOST_ROWS = 300, 100
_SHOWN: dict[str, tuple[str, tuple[str, ...]]] = {
    "legal": ("All that can run", ("best", "tie", "slower", "timed", "simulated", "rejected")),
    "measured": ("Measured", ("best", "tie", "slower", "timed")),
    "failed": ("Rejected or illegal", ("rejected", "illegal")),
}


class Results:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        self._picked: Pick | None = None
        self._sorting: tuple[str, bool] | None = None  # a heading, and whether it descends

    def picked_in(self, tuning: Tuning) -> Pick | None:
        return self._picked if self._picked and self._picked[0] in tuning.outcomes else None

    def blocks(self, tuning: Tuning, view: str) -> list[Block | None]:
        if view == "export":
            return [self._exports(tuning)]
        if view == "winner":
            found = [tables.beside_current(tuning), tables.cases_table(tuning), tables.rewrites_table(tuning)]
            beside, *others = (self._card(each) if each else None for each in found)
            why = card("Why it wins", "", *(text(micro(each)) for each in wording.account(tuning)))
            return [columns(beside, why), self._front(tuning), *others]
        outcomes, main = {each.case.label: each for each in tuning.outcomes}, tuning.main
        labels = {label: label for label in (main.case.label, *outcomes)}
        label, picker = self._desk.option("case", "Showing", labels)
        outcome = outcomes[label]
        pictures = columns(self._heatmap(outcome), self._agreement(outcome) if outcome.is_measured else None)
        return [box("line", picker) if len(outcomes) > 1 else None, pictures, self._candidates(outcome)]

    def _pick(self, picks: list[Pick], place: Any) -> None:
        if isinstance(place, int) and 0 <= place < len(picks):
            self._picked = picks[place]

    def _table(self, found: tables.Table, sorting: Handler | None = None) -> Block:
        rows = [
            [cell(micro(each), wrap=" " in each and len(each) > 40) for each in row] for row in found.rows
        ]
        chosen = found.opens.index(self._picked) if self._picked in found.opens else None
        on = sorting or (partial(self._pick, found.opens) if found.opens else None)
        key = found.title.lower().replace(" ", "_")
        return table(
            key, found.headings, rows, align=found.align, chosen=chosen, on=on, sortable=bool(sorting)
        )

    def _card(self, found: tables.Table) -> Block:
        return card(found.title, found.caption, self._table(found))

    def _front(self, tuning: Tuning) -> Block | None:
        if not (points := tuning.front):
            return None
        on = partial(self._pick, [(point.outcome, point.outcome.best) for point in points])
        figure = plot("front", figures.front_figure(points, tuning.kind), _HEIGHT, on)
        return card("The front", "Hollow marks are beaten by another in time, memory and error.", figure)

    def _heatmap(self, outcome: Outcome) -> Block:
        names = {name: outcome.target.name_of(name) for name in varied_knobs(outcome)}
        if len(names) < 2:
            return card("Two knobs", "", placeholder("A heatmap needs two knobs that vary.", _HEIGHT))
        x, across = self._desk.option("x", "Across", names)
        y, up = self._desk.option("y", "Up", {name: label for name, label in names.items() if name != x})
        others, mode = self._desk.option(
            "others", "Others", {"winner": "as the winner", "best": "at their best"}
        )
        grid = heatmap(outcome, x, y, others == "best")
        on = partial(self._pick, [(outcome, each.schedule) for row in grid.cells for each in row])
        figure = plot("heatmap", figures.heatmap_figure(grid, names[x], names[y]), _HEIGHT - 36, on)
        return card("Two knobs", figures.heatmap_caption(outcome), box("line", across, up, mode), figure)

    def _agreement(self, outcome: Outcome) -> Block:
        picture = placeholder("Nothing has been measured yet.", _HEIGHT)
        if points := figures.measured_points(outcome):
            on = partial(self._pick, [(outcome, each.schedule) for each in points])
            picture = plot("agreement", figures.agreement_figure(outcome, points), _HEIGHT, on)
        caption = "Each mark is a candidate. If the simulator ranked perfectly, all would lie on the line."
        return card("Predicted against measured", caption, picture)

    def _candidates(self, outcome: Outcome) -> Block:
        labels = {
            key: label for key, (label, _) in _SHOWN.items() if outcome.is_measured or key != "measured"
        }
        shown, picker = self._desk.option("shown", "Show", labels)
        listed: Any = (each for each in outcome.candidates() if each.status in _SHOWN[shown][1])
        keys = _sort_keys(outcome)
        if self._sorting and (key := keys.get(self._sorting[0])):
            listed = list(listed)
            known = sorted(
                (each for each in listed if key(each) is not None), key=key, reverse=self._sorting[1]
            )
            listed = known + [each for each in listed if key(each) is None]
        found = tables.candidates_table(outcome, islice(listed, _MOST_ROWS))
        if not found.rows:
            return card("Candidates", "", placeholder("There are none of these.", 60), tools=[picker])
        caption = f"{found.caption} Click a heading to sort, and a row to pick it."
        caption += f" The first {_MOST_ROWS} are shown." * (len(found.rows) == _MOST_ROWS)

        def clicked(place: Any) -> None:
            if isinstance(place, dict):
                self._sort(found.headings[place["heading"]])
            self._pick(found.opens, place)

        marked = replace(found, headings=[heading + self._arrow(heading) for heading in found.headings])
        return card("Candidates", caption, self._table(marked, clicked), tools=[picker])

    def _arrow(self, heading: str) -> str:
        return "" if not self._sorting or self._sorting[0] != heading else " ↓" if self._sorting[1] else " ↑"

    def _sort(self, heading: str) -> None:
        self._sorting = heading, self._sorting == (heading, False)

    def _exports(self, tuning: Tuning) -> Block:
        offers: list[tuple[str, str, Callable[[Tuning], str], object]] = [
            ("experiment.toml", "For tilescope run", lambda one: to_toml(one.best_experiment), True),
            ("report.html", "One page that opens offline", report_html, True),
            ("results.csv", "Every candidate", lambda one: export.results_frame(one).write_csv(), True),
            ("dispatch.json", "In our names and your kernel's", export.dispatch_json, tuning.table),
            ("triton_configs.py", "A list of triton.Config", export.triton_configs, export.is_triton(tuning)),
            ("pypto_tiles.py", "PyPTO's tile settings", export.pypto_settings, export.is_pypto(tuning)),
            (
                "shortlist.csv", "To time on the device. Fill in measured_us, and load it under Session",
                export.shortlist_csv, not tuning.is_measured,
            ),
        ]  # fmt: skip

        def download(name: str, text_of: Callable[[Tuning], str]) -> Download:
            return Download(name, text_of(tuning))

        lines = [
            box("line", button(name, name, partial(download, name, text_of)), text(about, "muted"))
            for name, about, text_of, applies in offers
            if applies
        ]
        return card("Export", "", *lines)


def _sort_keys(outcome: Outcome) -> dict[str, Callable[[Candidate], Any]]:
    """By heading."""

    def knob(name: str, candidate: Candidate) -> Any:
        return getattr(candidate.schedule, name)

    return {
        "Status": lambda each: each.status,
        "Measured": lambda each: each.measured_us,
        "Samples": lambda each: each.samples,
        "Simulated": lambda each: each.predicted_us,
        "Reason": lambda each: each.reason or None,
    } | {outcome.target.name_of(name): partial(knob, name) for name in outcome.ranking.space.values}
