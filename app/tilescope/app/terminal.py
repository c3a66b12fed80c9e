"""What the commands share at the terminal: switches, JSON, labelled text and a progress bar."""

import json
import sys
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated

from cyclopts import Parameter

from tilescope.run.progress import Progress, quiet

Switch = Annotated[bool, Parameter(negative=(), show_default=False)]  # a flag with no value and no --no- form
MODEL_HELP = "A model preset, a config.json, its folder or a Hub name"
_LINE_WIDTH = 110


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def labelled(lines: Iterable[tuple[str, str]], label_width: int) -> str:
    """Each text wrapped to the right of its label. An empty text is left out."""
    return "\n".join(
        textwrap.fill(
            text,
            _LINE_WIDTH,
            initial_indent=f"{label} ".ljust(label_width),
            subsequent_indent=" " * label_width,
            break_on_hyphens=False,
            break_long_words=False,
        )
        for label, text in lines
        if text
    )


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """A bar on stderr, shown only to a person at a terminal."""
    if not sys.stderr.isatty():
        yield quiet
        return
    from rich import progress as bars  # only here, since it is slow to import
    from rich.console import Console

    columns = bars.TextColumn("{task.description}", markup=False), bars.BarColumn(), bars.TimeElapsedColumn()
    # Redrawn between pieces of work, never by a thread that could disturb a timing.
    with bars.Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False) as bar:
        task, shown = bar.add_task("Starting", total=1.0), ("", 0)

        def show(stage: str, share: float) -> None:
            nonlocal shown
            if shown != (now := (stage, int(share * 20))):
                shown = now
                bar.update(task, description=stage, completed=share, refresh=True)

        yield show
