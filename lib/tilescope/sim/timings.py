"""A table of kernel launches: a row is a Problem, a Schedule and perhaps the time that was measured."""

import os
import zlib
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilescope.sim.estimates import Estimates, estimate
from tilescope.sim.machines import MachineLike, get_machine
from tilescope.sim.pipeline import Floats
from tilescope.spec.errors import InputError, suggest
from tilescope.spec.field_text import from_text, type_parts
from tilescope.spec.problem import Attention, Matmul, Problem, RowOp, Transfer
from tilescope.spec.schedule import Schedule
from tilescope.spec.tables import Table, parse_table, read_table
from tilescope.spec.value import Value

_OPS: dict[str, type[Problem]] = {
    "matmul": Matmul,
    "attention": Attention,
    "row": RowOp,
    "transfer": Transfer,
}
_FIELDS = {name: field for model in (*_OPS.values(), Schedule) for name, field in model.model_fields.items()}
_MEASURED = "measured_us"
_COLUMNS = (*_FIELDS, _MEASURED, "predicted_us")
_OTHER_NAMES = {  # that other tools give our fields
    **{f"block_{size}{axis}": f"tile_{axis}" for size in ("", "size_") for axis in "mnk"},
    **{f"num_{name}": name for name in ("stages", "warps", "heads", "kv_heads")},
    **{"batch_size": "batch", "block_size": "page_size", "seq_len": "kv_len"},
}
_EMPTY = ("na", "n/a", "nan", "none", "null", "auto")
_LENGTHS = ("kv_len", "q_len", "shared_prefix")
_HELD_OUT_ONE_IN = 4


@dataclass(frozen=True)
class Timings:
    problems: list[Problem]
    schedules: list[Schedule]
    measured_us: Floats  # NaN where there is none
    table: Table | None = None  # that they were read from, with its numbers spelled plainly

    def __len__(self) -> int:
        return len(self.problems)

    def __add__(self, more: "Timings") -> "Timings":
        measured = np.concatenate([self.measured_us, more.measured_us])
        return Timings(self.problems + more.problems, self.schedules + more.schedules, measured)

    def take(self, chosen: NDArray[np.bool_]) -> "Timings":
        rows = np.flatnonzero(chosen)
        return Timings(
            [self.problems[at] for at in rows], [self.schedules[at] for at in rows], self.measured_us[rows]
        )

    @property
    def shapes(self) -> NDArray[np.int64]:
        """A number for each row, the same for rows of one problem, in any table and any run."""
        known: dict[int, int] = {}
        for problem in self.problems:
            if id(problem) not in known:
                known[id(problem)] = zlib.crc32(problem.model_dump_json(exclude_defaults=True).encode())
        return np.array([known[id(problem)] for problem in self.problems], np.int64)

    @property
    def held_out(self) -> NDArray[np.bool_]:
        """The quarter of the shapes that a calibration is checked on, and not fitted to."""
        return np.asarray(self.shapes % 1009 % _HELD_OUT_ONE_IN == 0)

    def predict(self, machine: MachineLike) -> Estimates:
        machine = get_machine(machine)
        try:
            return estimate(self.problems, self.schedules, machine)
        except InputError:
            if self.table is None:
                raise
            begin, end = 0, len(self)
            while True:  # halve the rows until the one at fault is left
                middle = (begin + end + 1) // 2
                try:
                    estimate(self.problems[begin:middle], self.schedules[begin:middle], machine)
                except InputError as error:
                    if middle - begin == 1:
                        raise self.table.error(begin, error) from None
                    end = middle
                else:
                    if (begin := middle) == end:
                        raise


def read_timings(path: str | os.PathLike[str]) -> Timings:
    return _timings(read_table(path, _COLUMNS))


def parse_timings(text: str, source: str = "the table") -> Timings:
    return _timings(parse_table(text, _COLUMNS, source))


def _timings(table: Table) -> Timings:
    _refuse_misspelt(table)
    known = [name in _COLUMNS for name in table.names]
    rows = [
        ["" if ours and cell.lower() in _EMPTY else cell for ours, cell in zip(known, cells, strict=True)]
        for cells in table.rows
    ]
    table = replace(table, rows=rows)
    columns = {name: _column(table, name) for name in table.names if name in _FIELDS or name == _MEASURED}
    shape_names = [name for name in columns if name in _FIELDS and name not in Schedule.model_fields]
    schedule_names = [name for name in columns if name in Schedule.model_fields]

    @cache
    def problem_of(*cells: str) -> Problem:
        return _problem({name: cell for name, cell in zip(shape_names, cells, strict=True) if cell})

    @cache
    def schedule_of(*cells: str) -> Schedule:
        return Schedule(**_fields(Schedule, dict(zip(schedule_names, cells, strict=True))))

    problems, schedules = [], []
    for row in range(len(table.rows)):
        try:
            problems.append(problem_of(*(columns[name][row] for name in shape_names)))
            schedules.append(schedule_of(*(columns[name][row] for name in schedule_names)))
        except InputError as error:
            raise table.error(row, error) from None
    measured = np.array(table.numbers(_MEASURED), float)
    if (wrong := np.flatnonzero(measured <= 0)).size:
        raise table.error(wrong[0], f"{_MEASURED} is {measured[wrong[0]]:g}; give a positive time, or none")
    return Timings(problems, schedules, measured, _respelled(table, columns))


def _respelled(table: Table, columns: dict[str, list[str]]) -> Table:
    """With the plain names and numbers of `columns`. A cell that was plain already stays as it was typed."""
    headings, rows = list(table.headings), [list(cells) for cells in table.rows]
    for name, plain in columns.items():
        place = table.names.index(name)
        headings[place] = name
        for cells, cell in zip(rows, plain, strict=True):
            typed = cells[place]
            if typed != cell and ("." not in typed or typed.rstrip("0").removesuffix(".") != cell):
                cells[place] = cell
    return replace(table, headings=tuple(headings), rows=rows)


def _refuse_misspelt(table: Table) -> None:
    """Other columns are carried along. One that was meant as a field would silently take its default."""
    for name in table.names:
        if name not in _COLUMNS and not name.startswith(("measured", "predicted")):
            close = get_close_matches(name, _FIELDS, n=1, cutoff=0.85)
            meant = _OTHER_NAMES.get(name) or next(iter(close), None)
            if meant and meant not in table.names:
                raise InputError(
                    f"{table.source}: column {name!r} is not a field; rename it {meant!r}, or remove it"
                )


def _column(table: Table, name: str) -> list[str]:
    """The cells of a column, with its numbers spelled plainly."""
    parts, cells = type_parts(_FIELDS[name].annotation) if name in _FIELDS else [float], table.cells(name)
    # A length is one number, or a list in brackets.
    listed = any(cell.startswith(("[", "(")) for cell in cells) if name in _LENGTHS else tuple in parts
    if listed or (int not in parts and float not in parts):
        return cells
    numbers = table.numbers(name, whole=int in parts)
    return ["" if number is None else f"{number:.15g}" for number in numbers]


def _problem(cells: dict[str, str]) -> Problem:
    op = cells.pop("op", "").lower()
    if not op:
        fitting = [name for name, model in _OPS.items() if set(cells) <= set(model.model_fields)]
        if len(fitting) != 1:
            raise InputError(f"op is missing; give one of {', '.join(_OPS)}")
        op = fitting[0]
    if op not in _OPS:
        raise InputError(f"op is {op!r}: {suggest(op, _OPS)}")
    if strangers := [name for name in cells if name not in _OPS[op].model_fields]:
        raise InputError(f"{strangers[0]} is no field of {op}; leave that cell empty")
    return _OPS[op](**_fields(_OPS[op], cells))


def _fields(model: type[Value], cells: dict[str, str]) -> dict[str, Any]:
    return {name: _value(model, name, cell) for name, cell in cells.items() if cell}


@cache
def _parts(model: type[Value], name: str) -> list[Any]:
    return type_parts(model.model_fields[name].annotation)


def _value(model: type[Value], name: str, cell: str) -> Any:
    if cell.isdecimal() and int in _parts(model, name) and len(cell) < 20:
        return int(cell)
    return from_text(name, model.model_fields[name], cell)
