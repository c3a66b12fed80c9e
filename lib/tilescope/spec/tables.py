"""Reads a delimited table as people and spreadsheets save it, keeping each row's line for messages."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from tilescope.spec.errors import InputError
from tilescope.spec.reading import FilePath, about, decode_text, plain_name, read_bytes

MAX_TABLE_BYTES = 1 << 25
MAX_TABLE_LINES = 1 << 22
MAX_TABLE_CELLS = 1 << 26  # with those that short rows leave out
_SEPARATORS = ",;\t|"
_EMPTY = ("na", "n/a", "nan", "none", "null", "auto")
_TITLE_LINES = 50  # searched for the header
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([,. '\u00a0\u202f])\d{3}(\1\d{3})*(?:(?!\1)[.,]\d+)?")
_COMMENT = re.compile(r"#(?!##+$|(DIV/0!|N/A|VALUE!|REF!|NAME\?|NUM!|NULL!)$)")  # not a spreadsheet's error
_NUMBERS = re.compile(r"[+-]?(?:[\d., ]|(?<=[, ])-|(?<=\d)[eE][+-]?(?=\d))*")  # one, or a list
_MARKDOWN = re.compile(r"```\w*|(:?-{2,}:?)+")  # a code fence, or the rule under a header
_DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+([eE][+-]?\d+)?")


@dataclass(frozen=True)
class Table:
    """The cells of a table, as text."""

    source: str
    headings: tuple[str, ...]  # as written
    names: tuple[str, ...]  # the same as plain names
    rows: list[list[str]]  # stripped cells, as many as there are headings; empty rows are left out
    lines: list[int]  # on which each row starts
    separator: str

    def cells(self, name: str) -> list[str]:
        """A column's cells; all empty if there is no such column."""
        place = self.names.index(name) if name in self.names else None
        return ["" if place is None else row[place] for row in self.rows]

    def blanked(self, names: Collection[str]) -> "Table":
        """Words such as "n/a" become empty cells, in the columns of these names."""
        chosen = [name in names for name in self.names]
        rows = [
            [
                "" if ours and cell.lower() in _EMPTY else cell
                for ours, cell in zip(chosen, cells, strict=True)
            ]
            for cells in self.rows
        ]
        return replace(self, rows=rows)

    def plain_numbers(self, name: str, whole: bool) -> list[str]:
        """`numbers` as text again, with no thousands mark and with a decimal point."""
        numbers = self.numbers(name, whole)
        spelled = {number: "" if number is None else f"{number:.15g}" for number in set(numbers)}
        return [spelled[number] for number in numbers]

    def error(self, row: int, message: object) -> InputError:
        return InputError(f"{self.source}, line {self.lines[row]}: {message}")

    def numbers(self, name: str, whole: bool = False) -> list[float | None]:
        """A column of numbers, with None for an empty cell. `whole` numbers cannot have a decimal mark.

        In 1,234 or 1.234 the mark may part thousands or decimals. The column's other cells decide.
        """
        cells = self.cells(name)
        marks = _decimal_marks(set(cells), self.separator, whole)
        found: dict[str, float | None] = {"": None}
        for row, cell in enumerate(cells):
            if cell not in found:
                try:
                    found[cell] = _number(cell, marks, whole)
                except InputError as error:
                    raise self.error(row, f"{name} is {cell[:40]!r}, {error}") from None
        return [found[cell] for cell in cells]


def as_text(cell: str) -> str:
    """A cell for CSV output that no spreadsheet takes for a formula. Numbers stay as they are."""
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBERS.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def _decimal_marks(cells: set[str], separator: str, whole: bool) -> set[str]:
    """Which of "." and "," may be a column's decimal mark. It is settled if there is just one."""
    clear = [cell for cell in cells if not _GROUPED.fullmatch(cell) or cell.count(".") + cell.count(",") > 1]
    if shown := {mark for mark in map(_decimal_mark, clear) if mark}:
        return shown
    if separator == ",":
        return {"."}
    if not whole:
        return set() if any("," in cell for cell in cells) else {"."}
    # 4.096 is no whole number unless its mark parts thousands; 128.000 may be.
    thousands = {cell[-4] for cell in cells if _GROUPED.fullmatch(cell) and not cell.endswith("000")}
    thousands |= {mark for cell in clear for mark in ".," if cell.count(mark) > 1}
    return {".", ","} - thousands


def _decimal_mark(cell: str) -> str:
    """The last "." or "," of a cell, unless it is repeated as only a thousands mark is."""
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
    if not math.isfinite(number) or (whole and not number.is_integer()):
        raise InputError(f"which is not a {'whole' if whole else 'finite'} number")
    return number


def read_table(path: FilePath, expected: Collection[str]) -> Table:
    """Reads a file. `expected` holds names that the header may have, which tell it from a title above it."""
    content = read_bytes(path, MAX_TABLE_BYTES)
    with about(path):
        text = decode_text(content)
    return parse_table(text, expected, str(path))


def parse_table(
    text: str, expected: Collection[str], source: str = "the table", first_line: int = 1
) -> Table:
    """Reads text. `first_line` is the number of its first line, for a file that is read a part at a time."""
    _check_count(source, max(text.count("\n"), text.count("\r")), MAX_TABLE_LINES, "lines")
    lines = io.StringIO(text.removeprefix("\ufeff"), newline=None).readlines()
    start, separator = _find_header(lines, expected, source)
    records = _records(lines[start:], separator, source, start + first_line)
    header_line, headings = next(records)
    while not headings[-1]:
        headings.pop()
    _check_count(source, len(headings) * len(lines), MAX_TABLE_CELLS, "cells")
    names = tuple(map(plain_name, headings))
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"{source}, line {header_line}: two columns are called {repeated[0]!r}; keep one")
    rows, row_lines, width = [], [], len(names)
    for line, cells in records:
        may_be_label = names[0] not in expected and len(cells) >= width  # such as "#12", in a column of runs
        is_comment = _COMMENT.match(cells[0]) and not (may_be_label and any(cells[1:]))
        # Files that were joined repeat their header.
        if is_comment or cells[:width] == headings or _MARKDOWN.fullmatch("".join(cells)):
            continue
        if any(cells[width:]):
            problem = f"it has {len(cells)} cells, but the header has {width}"
            raise InputError(f"{source}, line {line}: {problem}; quote a cell that holds {separator!r}")
        rows.append(cells[:width] + [""] * (width - len(cells)))
        row_lines.append(line)
    return Table(source, tuple(headings), names, rows, row_lines, separator)


def _check_count(source: str, count: int, limit: int, things: str) -> None:
    if count > limit:
        raise InputError(f"{source} has {count:,} {things}, and the limit is {limit:,}; split it")


def _records(
    lines: list[str], separator: str, source: str, first_line: int
) -> Iterator[tuple[int, list[str]]]:
    """The line on which each row starts, and its stripped cells. Empty rows are left out."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = first_line
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                yield line, stripped
            line = first_line + reader.line_num
    except csv.Error as error:
        raise InputError(f"{source}, line {line}: {error}; check its quotes") from None


def _find_header(lines: list[str], expected: Collection[str], source: str) -> tuple[int, str]:
    """The line and the separator that give the most expected names."""
    best, found = 0, (0, ",")
    for place, line in enumerate(lines[:_TITLE_LINES]):
        for separator in _SEPARATORS:
            known = sum(plain_name(cell) in expected for cell in line[: 1 << 16].split(separator))
            if known > best:
                best, found = known, (place, separator)
    if not best:
        wanted = ", ".join(list(expected)[:8])
        raise InputError(
            f"{source} has no header; its first row should name columns such as {wanted}, "
            "with commas, semicolons, tabs or bars between them"
        )
    return found
