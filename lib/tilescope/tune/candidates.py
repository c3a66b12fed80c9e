"""Reads a table of schedules to try, one in each row."""

import os

from tilescope.spec.errors import InputError, suggest
from tilescope.spec.field_text import from_text
from tilescope.spec.schedule import Schedule
from tilescope.spec.tables import read_table


def read_candidates(path: str | os.PathLike[str], own_names: dict[str, str]) -> list[Schedule]:
    """Columns are fields of Schedule, or a profile's names for them. An empty cell leaves its knob open."""
    fields = {name: name for name in Schedule.model_fields} | own_names
    table = read_table(path, fields)
    for name in filter(None, table.names):
        if name not in fields:
            raise InputError(f"{table.source}: column {name!r} is not a knob; {suggest(name, fields)}")
    if not table.rows:
        raise InputError(f"{table.source} has no rows; give one for each schedule")
    schedules = []
    for row, cells in enumerate(table.rows):
        texts = {fields[name]: cell for name, cell in zip(table.names, cells, strict=True) if name}
        try:
            values = {
                name: from_text(name, Schedule.model_fields[name], text) for name, text in texts.items()
            }
            schedules.append(Schedule(**values))
        except InputError as error:
            raise table.error(row, error) from None
    return schedules
