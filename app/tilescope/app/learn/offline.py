"""A lesson as one HTML file. It holds every setting of every control, so they work with no server."""

import base64
import json
from html import escape
from typing import Any

from tilescope.app.learn.lesson import Lesson
from tilescope.app.learn.sections import sections
from tilescope.app.panel import STATIC, Panel
from tilescope.app.theme import css_variables

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="content-security-policy" content="default-src 'unsafe-inline' blob: data:">
<title>{title}</title>
<style>
:root {{ color-scheme: light dark; background: var(--ts-page); {colours} }}
body {{ display: grid; grid-template-columns: minmax(0, 1fr); gap: 14px; margin: 20px; }}
{style}
</style>
<body>
<script type="application/json" id="lesson">{data}</script>
<script type="module">
{script}
</script>
"""


def offline_page(lesson: Lesson) -> str:
    panel = Panel()
    arrays: dict[str, str] = {}
    drawn: list[dict[str, Any]] = []
    for section in sections(lesson):
        trees = {}
        for labels in section.settings():
            panel.show([section.draw(labels)])
            trees["\n".join(labels)] = panel.tree
            arrays |= {digest: base64.b64encode(content).decode() for digest, content in panel.arrays.items()}
        controls = [f"{section.key}.{name}" for name in section.knobs]
        drawn.append({"controls": controls, "labels": section.first, "trees": trees})
    panel.close()
    script = f"{Panel._esm}\n{(STATIC / 'offline.js').read_text(encoding='utf-8')}"
    data = json.dumps({"sections": drawn, "arrays": arrays}).replace("<", "\\u003c")
    return _PAGE.format(
        title=escape(lesson.title), colours=css_variables(), style=Panel._css, data=data, script=script
    )
