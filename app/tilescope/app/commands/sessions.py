"""`tilescope sessions`: the tuning sessions in a store."""

import json as json_format
from datetime import datetime
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from tilescope.app.tune.printout import aligned
from tilescope.spec.errors import InputError
from tilescope.tune.store import Store


def sessions(*, store: Path | None = None, json: Annotated[bool, Parameter(negative=())] = False) -> None:
    """List the tuning sessions, the latest first. `tilescope tune --session NAME` opens or resumes one.

    Parameters
    ----------
    store
        The SQLite file of samples. By default, the one in your data folder.
    json
        Print JSON.
    """
    if store and not store.expanduser().exists():
        raise InputError(f"there is no store {store}; check its path")
    with Store(store) as opened:
        rows = [
            [each.name, f"{datetime.fromtimestamp(each.updated_at):%Y-%m-%d %H:%M}", each.state, each.summary]
            for each in opened.sessions()
        ]
    keys = ["session", "updated", "state", "result"]
    if json:
        print(json_format.dumps([dict(zip(keys, row, strict=True)) for row in rows], indent=2))
    else:
        print(
            aligned([key.capitalize() for key in keys], rows, "llll") if rows else f"{opened.path} has none."
        )
