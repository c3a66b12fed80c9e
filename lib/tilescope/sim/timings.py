"""A table of kernel launches: a row is a Problem, a Schedule and perhaps the time that was measured."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilescope.sim.estimates import Estimates, estimate
from tilescope.sim.machines import MachineLike, get_machine
from tilescope.sim.pipeline import Floats
from tilescope.spec.errors import InputError, misspelling_of, suggest
from tilescope.spec.experiment import LENGTH_FIELDS
from tilescope.spec.field_text import from_text, type_parts
from tilescope.spec.lengths import parse_lengths
from tilescope.spec.other_names import OTHER_NAMES
from tilescope.spec.problem import Attention, Matmul, Problem, RowOp, Transfer
from tilescope.spec.reading import FilePath
from tilescope.spec.schedule import Schedule
from tilescope.spec.step_fields import schedule_fields
from tilescope.spec.tables import Table, parse_table, read_table
from tilescope.spec.value import Value

MAX_TIMING_ROWS = 1 << 19

_OPS: dict[str, type[Problem]] = {
    "matmul": Matmul,
    "attention": Attention,
    "row": RowOp,
    "transfer": Transfer,
}
_FIELDS = {name: field for model in (*_OPS.values(), Schedule) for name, field in model.model_fields.items()}
_MEASURED = "measured_us"
_COLUMNS = (*_FIELDS, _MEASURED, "predicted_us")
# The cells that a row must fill. Their defaults make a small example, which no table means.
_REQUIRED = {
    "matmul": ("m", "n", "k"),
    "attention": ("kv_len", "heads", "head_dim"),
    "row": ("kind", "rows", "width"),
    "transfer": ("rows", "width"),
}
# What an empty cell means in a table, where that is the field's usual case and not its default.
_USUAL = {
    ("matmul", "dtype"): "bf16",
    ("attention", "dtype"): "a 16-bit cache",
    ("attention", "kv_heads"): "one for each query head (one in all for MLA)",
}
_HELD_OUT_ONE_IN = 4
_PRICED_AT_ONCE = 2048  # rows; pricing takes about 15 kB for each


@dataclass(frozen=True)
class Timings:
    """Launches, as a problem, a schedule and a measured time for each."""

    problems: list[Problem]
    schedules: list[Schedule]
    measured_us: Floats  # NaN where there is none
    table: Table | None = None  # that they were read from, with its numbers spelled plainly
    notes: tuple[str, ...] = ()  # what was assumed in reading it, and which columns were not used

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

    def predict(
        self, machine: MachineLike, progress: Callable[[str, float], None] | None = None
    ) -> Estimates:
        """Prices every row. A row that cannot be priced is named by its line."""
        machine, parts = get_machine(machine), []
        for begin in range(0, max(len(self), 1), _PRICED_AT_ONCE):
            end = min(begin + _PRICED_AT_ONCE, len(self))
            try:
                parts.append(estimate(self.problems[begin:end], self.schedules[begin:end], machine))
            except InputError:
                self._name_refused_row(begin, end, machine)
                raise
            if progress:
                progress("Simulating", end / max(len(self), 1))
        return Estimates(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def _name_refused_row(self, begin: int, end: int, machine: MachineLike) -> None:
        """Halves a range of rows that was refused, and raises the error of the first one at fault."""
        middle = (begin + end + 1) // 2
        for start, stop in ((begin, middle), (middle, end)) if self.table else ():
            try:
                estimate(self.problems[start:stop], self.schedules[start:stop], machine)
            except InputError as error:
                if self.table and stop - start == 1:
                    raise self.table.error(start, error) from None
                self._name_refused_row(start, stop, machine)


def read_timings(path: FilePath) -> Timings:
    """Reads a CSV file; docs/formats.md has its rules."""
    return _timings(read_table(path, _COLUMNS))


def parse_timings(text: str, source: str = "the table") -> Timings:
    return _timings(parse_table(text, _COLUMNS, source))


def row_fields(problem: Problem) -> dict[str, Any]:
    """The cells that a row needs in order to be read back as this problem."""
    stated = {"op", *_REQUIRED[problem.op], *(name for op, name in _USUAL if op == problem.op)}
    fields = problem.model_dump(include=stated) | problem.model_dump(exclude_defaults=True)
    return {"op": problem.op} | fields


def _timings(table: Table) -> Timings:
    if len(table.rows) > MAX_TIMING_ROWS:
        raise InputError(
            f"{table.source} has {len(table.rows):,} rows, and the limit is {MAX_TIMING_ROWS:,}; split it"
        )
    _refuse_misspelt(table)
    if not table.rows:
        raise InputError(f"{table.source} has a header but no rows; give one for each launch")
    table = table.blanked(_COLUMNS)
    columns = {name: _column(table, name) for name in table.names if name in _FIELDS or name == _MEASURED}
    shape_names = [name for name in columns if name in _FIELDS and name not in Schedule.model_fields]
    schedule_names = [name for name in columns if name in Schedule.model_fields]
    unstated: set[tuple[str, str]] = set()

    @cache
    def problem_of(*cells: str) -> Problem:
        filled = {name: cell for name, cell in zip(shape_names, cells, strict=True) if cell}
        problem = _problem(filled)
        unstated.update((op, name) for op, name in _USUAL if op == problem.op and name not in filled)
        return problem

    @cache
    def schedule_of(op: str, *cells: str) -> Schedule:
        return _schedule(op, {name: cell for name, cell in zip(schedule_names, cells, strict=True) if cell})

    problems, schedules = [], []
    for row in range(len(table.rows)):
        try:
            problems.append(problem_of(*(columns[name][row] for name in shape_names)))
            schedules.append(schedule_of(problems[-1].op, *(columns[name][row] for name in schedule_names)))
        except InputError as error:
            raise table.error(row, error) from None
    measured = np.array(table.numbers(_MEASURED), float)
    if (wrong := np.flatnonzero(measured <= 0)).size:
        raise table.error(wrong[0], f"{_MEASURED} is {measured[wrong[0]]:g}; give a positive time, or none")
    return Timings(problems, schedules, measured, _respelled(table, columns), _notes(table, unstated))


def _notes(table: Table, unstated: set[tuple[str, str]]) -> tuple[str, ...]:
    notes = [f"Where {op} rows give no {name}, it is {_USUAL[op, name]}." for op, name in sorted(unstated)]
    if unused := [name[:40] for name in table.names if name and name not in _COLUMNS]:
        notes.append(f"These columns are no fields, so they change no time: {', '.join(unused[:12])}.")
    return tuple(notes)


def _respelled(table: Table, columns: dict[str, list[str]]) -> Table:
    """With the plain names and numbers of `columns`. A cell that was plain already stays as it was typed."""
    headings, rows = list(table.headings), [list(cells) for cells in table.rows]
    for name, plain in columns.items():
        place = table.names.index(name)
        headings[place] = name
        for cells, cell in zip(rows, plain, strict=True):
            typed = cells[place]
            only_zeros_added = "." in typed and typed.rstrip("0").removesuffix(".") == cell
            if not only_zeros_added:
                cells[place] = cell
    return replace(table, headings=tuple(headings), rows=rows)


def _refuse_misspelt(table: Table) -> None:
    """Refuses a column that was meant as a field, which would otherwise take its default unnoticed."""
    for name in table.names:
        if name in _COLUMNS or name.startswith(("measured", "predicted")):  # such as measured_tflops
            continue
        if (meant := misspelling_of(name, _COLUMNS)) and meant not in table.names:
            raise InputError(
                f"{table.source}: column {name!r} is not a field; rename it {meant!r}, or remove it"
            )
        if name in OTHER_NAMES:
            pairs = zip(table.cells(name), table.cells(OTHER_NAMES[name]), strict=True)
            if differing := [row for row, (theirs, ours) in enumerate(pairs) if theirs not in ("", ours)]:
                raise table.error(
                    differing[0], f"{name} and {meant} differ, but only {meant} is read; keep one"
                )


def _column(table: Table, name: str) -> list[str]:
    """The cells of a column, with its numbers spelled plainly."""
    parts, cells = type_parts(_FIELDS[name].annotation) if name in _FIELDS else [float], table.cells(name)
    if name in LENGTH_FIELDS:  # one number, or a list in brackets
        is_list = [cell.startswith(("[", "(")) for cell in cells]
        singles = replace(
            table,
            names=(name,),
            rows=[[""] if listed else [cell] for cell, listed in zip(cells, is_list, strict=True)],
        )
        numbers = singles.plain_numbers(name, whole=True)
        return [
            cell if listed else number for cell, listed, number in zip(cells, is_list, numbers, strict=True)
        ]
    is_number = tuple not in parts and (int in parts or float in parts)
    return table.plain_numbers(name, whole=int in parts) if is_number else cells


def _problem(cells: dict[str, str]) -> Problem:
    """From a row's filled cells."""
    op = _op(cells)
    if strangers := [name for name in cells if name not in _OPS[op].model_fields]:
        raise InputError(f"{strangers[0]} is no field of {op}; leave that cell empty")
    fields = _fields(_OPS[op], cells) | {"op": op}
    if missing := [
        name for name in _REQUIRED[op] if name not in cells and (name != "m" or "expert_rows" not in cells)
    ]:
        raise InputError(f"{missing[0]} is missing; every {op} row needs {', '.join(_REQUIRED[op])}")
    if op == "matmul":
        fields.setdefault("dtype", "bf16")
    elif op == "attention":
        fields.setdefault("kv_heads", 1 if "latent_dim" in fields else fields["heads"])
        listed = [fields[name] for name in LENGTH_FIELDS if isinstance(fields.get(name), tuple)]
        fields.setdefault("batch", len(listed[0]) if listed else 1)
    return _OPS[op](**fields)


def _op(cells: dict[str, str]) -> str:
    """The row's own, or else the one operation that has all of its fields."""
    if op := cells.get("op", "").lower():
        if op not in _OPS:
            raise InputError(f"op is {op[:40]!r}: {suggest(op, _OPS)}")
        return op
    fitting = [name for name, model in _OPS.items() if set(cells) <= set(model.model_fields)]
    if len(fitting) != 1:
        raise InputError(f"op is missing; give one of {', '.join(_OPS)}")
    return fitting[0]


def _schedule(op: str, cells: dict[str, str]) -> Schedule:
    if strangers := [name for name in cells if name not in schedule_fields(op)]:
        tiles = ", ".join(name for name in schedule_fields(op) if name.startswith("tile_"))
        raise InputError(
            f"{strangers[0]} does not apply to {op}, whose tile is {tiles}; leave that cell empty"
        )
    return Schedule(**_fields(Schedule, cells))


def _fields(model: type[Value], cells: dict[str, str]) -> dict[str, Any]:
    return {name: _value(model, name, cell) for name, cell in cells.items()}


@lru_cache(1 << 14)
def _value(model: type[Value], name: str, cell: str) -> Any:
    if name in LENGTH_FIELDS:
        return parse_lengths(name, cell, batch=1)
    return from_text(name, model.model_fields[name], cell)
