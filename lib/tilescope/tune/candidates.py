"""Reads a table of schedules to try, one in each row."""

import os

from tilescope.spec.errors import InputError, suggest
from tilescope.spec.field_text import read_fields, type_parts
from tilescope.spec.schedule import Schedule
from tilescope.spec.tables import read_table


def read_candidates(path: str | os.PathLike[str], own_names: dict[str, str]) -> list[Schedule]:
    """Columns are fields of Schedule, or a profile's names for them. An empty cell leaves its knob open."""
    fields = {name: name for name in Schedule.model_fields} | own_names
    table = read_table(path, fields).blanked(fields)
    for name in filter(None, table.names):
        if name not in fields:
            raise InputError(f"{table.source}: column {name!r} is not a knob; {suggest(name, fields)}")
    if not table.rows:
        raise InputError(f"{table.source} has no rows; give one for each schedule")
    columns, schedules = {}, []
    for name in filter(None, table.names):
        parts = type_parts(Schedule.model_fields[fields[name]].annotation)
        is_number = int in parts and tuple not in parts
        columns[fields[name]] = table.plain_numbers(name, whole=True) if is_number else table.cells(name)
    for row, cells in enumerate(zip(*columns.values(), strict=True)):
        try:
            schedules.append(
                Schedule(**read_fields(Schedule.model_fields, dict(zip(columns, cells, strict=True))))
            )
        except InputError as error:
            raise table.error(row, error) from None
    return schedules
