"""A tuning as text for a terminal."""

import textwrap
from collections.abc import Sequence
from itertools import islice

from tilescope.app.problem_text import problem_text
from tilescope.app.terminal import labelled
from tilescope.app.tune.tables import candidates_table, cases_table, rewrites_table
from tilescope.tune import wording
from tilescope.tune.tuning import Tuning

_LABEL_WIDTH, _LINE_WIDTH = 11, 110
_MOST_SHOWN = 8  # of the fastest candidates, and of the rejected ones


def aligned(headings: Sequence[str], rows: Sequence[Sequence[str]], align: str) -> str:
    lines = [[_printable(cell) for cell in line] for line in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    pads = [str.rjust if side == "r" else str.ljust for side in align]
    return "\n".join(
        "  ".join(pad(cell, width) for pad, cell, width in zip(pads, line, widths, strict=False)).rstrip()
        for line in lines
    )


def _printable(text: str) -> str:
    """A kernel's own message may hold terminal codes."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def printout(tuning: Tuning) -> str:
    main, before = tuning.main, tuning.baseline
    of_case = f" ({main.case.label})" * (len(tuning.outcomes) > 1)
    lines = [
        ("Problem", problem_text((tuning if tuning.is_layer else main.case).experiment.problem)),
        ("Result", f"{wording.headline(tuning)} {wording.verdict(tuning)}"),
        ("Winner", wording.knobs_text(main, main.best) + of_case if main.best else ""),
        ("Current", wording.knobs_text(before, before.current) if before.current else ""),
        ("Ties", wording.ties_text(main)),
        ("Why", wording.why(tuning)),
        ("Search", wording.effort(tuning)),
        *(("Note", remark) for remark in wording.remarks(tuning)),
        ("Session", f"{tuning.session}, in {tuning.store}"),
    ]
    parts = [labelled(lines, _LABEL_WIDTH)]
    first = [
        each for each in islice(main.candidates(), _MOST_SHOWN) if each.measured_us or not tuning.is_measured
    ]
    rejected = [main.candidate(each) for each, record in main.records.items() if record.reason]
    listing = candidates_table(main, first + rejected[:_MOST_SHOWN])
    for table in filter(None, [cases_table(tuning) or listing, rewrites_table(tuning)]):
        heading = textwrap.fill(f"{table.title}. {table.caption}", _LINE_WIDTH)
        parts.append(f"{heading}\n{aligned(table.headings, table.rows, table.align)}")
    if len(tuning.outcomes) > 1 or len(rejected) > _MOST_SHOWN:
        parts += [
            f"{each.case.label}: {len(reasons)} rejected (see --results). For one: {_printable(reasons[0])}"
            for each in tuning.outcomes
            if (reasons := [record.reason for record in each.records.values() if record.reason])
        ]
    return "\n\n".join(parts)
