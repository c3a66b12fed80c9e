"""A progress bar for commands, shown only to a person at a terminal."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tilescope.run.progress import Progress, quiet


@contextmanager
def progress_bar() -> Iterator[Progress]:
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
