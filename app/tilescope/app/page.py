"""The frame that every page shares: a header, controls at the left, a result on top and a view below."""

from urllib.parse import urlencode

import marimo as mo

from tilescope.app.panel import STATIC, Panel
from tilescope.app.theme import css_variables

PAGES = {"Workbench": "", "Tune": "/tune", "Serve": "/serve", "Learn": "/learn"}  # each is notebooks/NAME.py
_LOGO = "".join(
    f'<rect x="{8 * column}" y="{8 * row}" width="6.5" height="6.5" rx="1.5" fill="var(--ts-{colour})"/>'
    for row, colours in enumerate(
        [("partial", "empty", "empty"), ("task", "partial", "empty"), ("task", "matrix", "partial")]
    )
    for column, colour in enumerate(colours)
)


def head_html() -> str:
    """The frame's style, for the document's head."""
    return f"<style>:root {{{css_variables()}}}\n{(STATIC / 'page.css').read_text(encoding='utf-8')}</style>"


def frame(title: str, *, toolbar: Panel, controls: Panel, top: Panel, view: Panel) -> mo.Html:
    tools, side, result, below = (mo.ui.anywidget(panel).text for panel in (toolbar, controls, top, view))
    return mo.Html(
        f'<div class="ts-page"><header><svg width="23" height="23" aria-hidden="true">{_LOGO}</svg>'
        f"<b>Tilescope</b>{_links(title)}<div>{tools}</div></header><aside>{side}</aside>"
        f'<main><div class="ts-top">{result}</div><div class="ts-view">{below}</div></main></div>'
    )


def _links(current: str) -> str:
    """target="_top" asks for a page load; marimo would otherwise try to move within its own page."""
    links = (
        f'<a href="{path}/" target="_top"{" aria-current=page" * (title == current)}>{title}</a>'
        for title, path in PAGES.items()
    )
    return f"<nav>{''.join(links)}</nav>"


def opening_link() -> str:
    """The query string with which the visitor opened the page."""
    return urlencode(mo.query_params().to_dict(), doseq=True)
