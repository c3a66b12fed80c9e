"""Reads a delimited table as people and spreadsheets save it, keeping each row's line for messages."""

import csv
import io
import os
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from tilescope.spec.errors import InputError

MAX_TABLE_BYTES = 1 << 29
_SEPARATORS = ",;\t|"
_TITLE_LINES = 50  # searched for the header
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([,. '\u00a0\u202f])\d{3}(\1\d{3})*(?:(?!\1)[.,]\d+)?")
_COMMENT = re.compile(r"#(?!##+$|(DIV/0!|N/A|VALUE!|REF!|NAME\?|NUM!|NULL!)$)")  # not a spreadsheet's error
_DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+([eE][+-]?\d+)?")


def column_name(heading: str) -> str:
    """ "Tile M" and "tile-m" are both tile_m."""
    return re.sub(r"[\W_]+", "_", heading.lower()).strip("_")


@dataclass(frozen=True)
class Table:
    source: str
    headings: tuple[str, ...]  # as written
    names: tuple[str, ...]  # see `column_name`
    rows: list[list[str]]  # stripped cells, as many as there are headings; empty rows are left out
    lines: list[int]  # on which each row starts
    separator: str

    def cells(self, name: str) -> list[str]:
        """Of a column; all empty if there is no such column."""
        place = self.names.index(name) if name in self.names else None
        return ["" if place is None else row[place] for row in self.rows]

    def error(self, row: int, message: object) -> InputError:
        return InputError(f"{self.source}, line {self.lines[row]}: {message}")

    def numbers(self, name: str, whole: bool = False) -> list[float | None]:
        """A column of numbers, with None for an empty cell. `whole` numbers cannot have a decimal mark.

        In 1,234 or 1.234 the mark may part thousands or decimals. The column's other cells decide.
        """
        cells = self.cells(name)
        plain = [
            cell
            for cell in set(cells)
            if not _GROUPED.fullmatch(cell) or cell.count(".") + cell.count(",") > 1
        ]
        marks = {mark for mark in map(_decimal_mark, plain) if mark}
        if not marks and (self.separator == "," or not (whole or any("," in cell for cell in cells))):
            marks = {"."}
        elif not marks and whole:  # 4.096 is no whole number unless its mark parts thousands; 128.000 may be
            grouping = {cell[-4] for cell in cells if _GROUPED.fullmatch(cell) and not cell.endswith("000")}
            grouping |= {mark for cell in plain for mark in ".," if cell.count(mark) > 1}
            marks = {".", ","} - grouping
        found: dict[str, float | None] = {"": None}
        for row, cell in enumerate(cells):
            if cell not in found:
                try:
                    found[cell] = _number(cell, marks, whole)
                except InputError as error:
                    raise self.error(row, f"{name} is {cell[:40]!r}, {error}") from None
        return [found[cell] for cell in cells]


def _decimal_mark(cell: str) -> str:
    last = cell[max(cell.rfind("."), cell.rfind(",")) :][:1]
    return last if last in (".", ",") and cell.count(last) == 1 else ""


def _number(cell: str, marks: set[str], whole: bool) -> float:
    text = cell.replace("\u2212", "-")
    if grouped := _GROUPED.fullmatch(text):
        mark = grouped[1]
        if mark in ".," and text.count(".") + text.count(",") == 1:
            if len(marks) != 1:
                raise InputError(f"whose {mark!r} may part thousands or decimals; write no thousands mark")
            mark = "" if mark in marks else mark
        text = text.replace(mark, "")
    try:
        number = float(text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text)
    except ValueError:
        raise InputError("which is not a number") from None
    if number - number != 0 or (whole and not number.is_integer()):
        raise InputError(f"which is not a {'whole' if whole else 'finite'} number")
    return number


def read_table(path: str | os.PathLike[str], expected: Collection[str]) -> Table:
    """`expected` holds names that the header may have, which is how it is told from a title above it."""
    try:
        if Path(path).stat().st_size > MAX_TABLE_BYTES:
            raise InputError(f"{path} is larger than {MAX_TABLE_BYTES >> 20} MiB; split it")
        text = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as CSV in UTF-8") from None
    return parse_table(text, expected, os.fspath(path))


def parse_table(
    text: str, expected: Collection[str], source: str = "the table", first_line: int = 1
) -> Table:
    """`first_line` is the number of the text's first line, for a file that is read a part at a time."""
    lines = io.StringIO(text.removeprefix("\ufeff"), newline=None).readlines()
    start, separator = _find_header(lines, expected, source)
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    rows: list[list[str]] = []
    numbers, line = [], start + first_line
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]) and not (rows and _COMMENT.match(cells[0])):
                rows.append(cells)
                numbers.append(line)
            line = start + reader.line_num + first_line
    except csv.Error as error:
        raise InputError(f"{source}, line {line}: {error}; check its quotes") from None
    headings = rows[0]
    while not headings[-1]:
        headings.pop()
    names = tuple(map(column_name, headings))
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"{source}, line {start + 1}: two columns are called {repeated[0]!r}; keep one")
    kept, kept_lines = [], []
    for cells, line in zip(rows[1:], numbers[1:], strict=True):
        if any(cells[len(names) :]):
            problem = f"it has {len(cells)} cells, but the header has {len(names)}"
            raise InputError(f"{source}, line {line}: {problem}; quote a cell that holds {separator!r}")
        if cells[: len(names)] != headings:  # joined files repeat their header
            kept.append(cells[: len(names)] + [""] * (len(names) - len(cells)))
            kept_lines.append(line)
    return Table(source, tuple(headings), names, kept, kept_lines, separator)


def _find_header(lines: list[str], expected: Collection[str], source: str) -> tuple[int, str]:
    """The line and the separator that give the most expected names."""
    best, found = 0, (0, ",")
    for place, line in enumerate(lines[:_TITLE_LINES]):
        for separator in _SEPARATORS:
            known = sum(column_name(cell) in expected for cell in line[: 1 << 16].split(separator))
            if known > best:
                best, found = known, (place, separator)
    if not best:
        wanted = ", ".join(list(expected)[:8])
        raise InputError(f"{source} has no header; its first row should name columns such as {wanted}")
    return found
