"""A tuning as one HTML file, which asks nothing of the network."""

from html import escape
from itertools import combinations, islice

import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from tilescope.app.theme import colour
from tilescope.app.tune import figures, tables
from tilescope.app.wording import micro
from tilescope.spec.experiment_files import to_toml
from tilescope.tune import wording
from tilescope.tune.heatmap import heatmap, varied_knobs
from tilescope.tune.tuning import Tuning

_MOST_ROWS, _MOST_HEATMAPS = 40, 4
_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:"
_STYLE = f"""
body {{ max-width: 1000px; margin: 24px auto; padding: 0 16px; font: 14px/1.5 system-ui, sans-serif;
  color: {colour("ink")}; background: {colour("page")}; font-variant-numeric: tabular-nums; }}
section {{ margin: 12px 0; padding: 4px 16px 12px; overflow-x: auto; background: {colour("card")};
  border: 1px solid {colour("line")}; border-radius: 10px; }}
h2 {{ font-size: 16px; margin-bottom: 0; }} .caption {{ margin-top: 0; color: {colour("muted")}; }}
table {{ border-collapse: collapse; }} th, td {{ padding: 2px 10px; text-align: left; }}
th {{ border-bottom: 1px solid {colour("line")}; }} .r {{ text-align: right; white-space: nowrap; }}
"""


def report_html(tuning: Tuning) -> str:
    main = tuning.main
    account = "".join(f"<p>{_text(each)}</p>" for each in wording.account(tuning))
    sections = [_section(wording.headline(tuning), "", account)]
    summaries = tables.beside_current(tuning), tables.cases_table(tuning), tables.rewrites_table(tuning)
    sections += map(_table, filter(None, summaries))
    if points := tuning.front:
        figure = figures.front_figure(points, tuning.kind)
        sections.append(_section("The front", "Hollow marks are beaten by another.", _plot(figure)))
    if measured := figures.measured_points(main):
        sections.append(
            _section("Predicted against measured", "", _plot(figures.agreement_figure(main, measured)))
        )
    for x, y in islice(combinations(varied_knobs(main), 2), _MOST_HEATMAPS):
        names = main.target.name_of(x), main.target.name_of(y)
        figure = figures.heatmap_figure(heatmap(main, x, y), *names)
        sections.append(_section(" against ".join(names), figures.heatmap_caption(main), _plot(figure)))
    shown = islice(main.candidates(), max(_MOST_ROWS, len(main.records)))
    sections.append(_table(tables.candidates_table(main, shown)))
    if tuning.best:
        toml = escape(to_toml(tuning.best_experiment))
        sections.append(
            _section("The experiment", "tilescope run takes this as a file.", f"<pre>{toml}</pre>")
        )
    title = _text(f"Tilescope tuning: {tuning.session}")
    return (
        f'<!doctype html><html lang="en"><head><meta charset="utf-8"><title>{title}</title>'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}"><style>{_STYLE}</style>'
        f"<script>{get_plotlyjs()}</script></head><body><h1>{title}</h1>{''.join(sections)}</body></html>"
    )


def _text(words: str) -> str:
    return escape(micro(words))


def _section(title: str, caption: str, body: str) -> str:
    return f'<section><h2>{_text(title)}</h2><p class="caption">{_text(caption)}</p>{body}</section>'


def _table(table: tables.Table) -> str:
    def line(tag: str, cells: list[str]) -> str:
        pairs = zip(table.align, cells, strict=False)
        return (
            "<tr>" + "".join(f'<{tag} class="{side}">{_text(cell)}</{tag}>' for side, cell in pairs) + "</tr>"
        )

    rows = line("th", table.headings) + "".join(line("td", row) for row in table.rows)
    return _section(table.title, table.caption, f"<table>{rows}</table>")


def _plot(figure: go.Figure) -> str:
    options = {"displayModeBar": False, "typesetMath": False}
    return str(figure.to_html(options, include_plotlyjs=False, full_html=False, default_height="360px"))
