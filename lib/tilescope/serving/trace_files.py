"""Reads the Azure, BurstGPT, Mooncake and Bailian formats and a plain table, a part at a time."""

import json
import os
from array import array
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np

from tilescope.serving.trace import Trace
from tilescope.spec.errors import InputError
from tilescope.spec.limits import MAX_LENGTH
from tilescope.spec.tables import Table, column_name, parse_table

MAX_TRACE_BYTES = 1 << 35
_PART_LINES = 1 << 16
_LONGEST_LINE = 1 << 24
_LATEST_SECONDS = 1e13
_MAX_CLASS_NAMES = 1 << 12
_MOST_TOKENS = (1 << 31) - 1 - MAX_LENGTH  # longer requests cannot be held, let alone served
_MOONCAKE_BLOCK, _BAILIAN_BLOCK = 512, 16
_WRITE_ISO = "write it as 2023-11-16 18:15:46.68"


class _Columns(NamedTuple):
    time: str
    prompt: str
    output: str
    request_class: str


_TABLES = {
    _Columns("arrival_s", "input_tokens", "output_tokens", "class"): "plain",
    _Columns("timestamp", "contexttokens", "generatedtokens", "class"): "azure",
    _Columns("timestamp", "context_tokens", "generated_tokens", "class"): "azure",
    _Columns("timestamp", "request_tokens", "response_tokens", "model"): "burstgpt",
}
_HEADINGS = tuple(dict.fromkeys(name for columns in _TABLES for name in columns[:3]))
_DAY_FORMS = ("%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d %b %Y")  # as spreadsheets save them


class _Requests:
    """Grows in typed arrays, so that a week's trace takes 22 bytes a request and 8 for each block id."""

    def __init__(self, name: str) -> None:
        self.name, self.format, self.block_tokens, self.failed = name, "", 1, 0
        self.arrivals, self.blocks, self.block_ends = array("d"), array("q"), array("q")
        self.prompts, self.outputs, self.lines, self.classes = array("i"), array("i"), array("i"), array("h")
        self.class_names: dict[str, int] = {}
        self.origin: datetime | None = None  # of times that are dates
        self.day_form = ""

    def add(self, line: int, time: Any, prompt: Any, output: Any, request_class: str) -> None:
        if not -_LATEST_SECONDS < time < _LATEST_SECONDS:
            raise self.error(line, f"its time is {time}, which is out of range")
        if not (0 <= prompt <= _MOST_TOKENS and 0 <= output <= _MOST_TOKENS):
            raise self.error(line, f"it has {prompt:.0f} and {output:.0f} tokens; give 0 to {_MOST_TOKENS:,}")
        if not output and self.format == "burstgpt":
            self.failed += 1
            return
        place = self.class_names.setdefault(request_class, len(self.class_names))
        if place >= _MAX_CLASS_NAMES:
            raise self.error(
                line, f"there are over {_MAX_CLASS_NAMES:,} classes; name a class, not a request"
            )
        self.arrivals.append(time)
        self.prompts.append(int(prompt))
        self.outputs.append(int(output))
        self.lines.append(line)
        self.classes.append(place)

    def error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.name}, line {line}: {problem}")

    def trace(self) -> Trace:
        if not self.arrivals:
            raise InputError(f"{self.name} holds no requests" + " but failed ones" * bool(self.failed))
        arrivals = np.asarray(self.arrivals)
        arrivals -= arrivals.min()
        return Trace(
            self.name, self.format, arrivals, np.asarray(self.prompts), np.asarray(self.outputs),
            np.asarray(self.lines), np.asarray(self.classes), tuple(self.class_names),
            np.asarray(self.blocks), np.asarray(self.block_ends), self.block_tokens, self.failed,
        )  # fmt: skip


def read_trace(path: str | os.PathLike[str], name: str = "") -> Trace:
    """The content says which format it is. `name` is what messages call the file."""
    requests = _Requests(name or os.fspath(path))
    try:
        if Path(path).expanduser().stat().st_size > MAX_TRACE_BYTES:
            raise InputError(f"{requests.name} is larger than {MAX_TRACE_BYTES >> 30} GiB; split it")
        with Path(path).expanduser().open(encoding="utf-8-sig") as file:
            lines = _lines(file, requests)
            first = list(islice(lines, _PART_LINES))
            opening = next((line.strip() for line in first if line.strip()[:1] not in "#"), "")
            if opening.startswith("["):
                raise InputError(f"{requests.name} is a JSON array; write one request's object on each line")
            if any(line.lstrip().startswith("{") for line in first[:3]) or opening.startswith("{"):
                _read_objects(chain(first, lines), requests)
            else:
                _read_tables(first, lines, requests)
    except OSError as error:
        raise InputError(f"cannot read {requests.name}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{requests.name} is not UTF-8 text; unpack it, or save it as UTF-8") from None
    return requests.trace()


def _lines(file: TextIO, requests: _Requests) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1):
        if len(line) == _LONGEST_LINE:
            raise requests.error(number, f"it is over {_LONGEST_LINE >> 20} MiB long; give a request a line")
        yield line


def _read_tables(first: list[str], rest: Iterator[str], requests: _Requests) -> None:
    table = parse_table("".join(first), _HEADINGS, requests.name)
    columns = max(_TABLES, key=lambda columns: len({*columns[:3]} & {*table.names}))
    requests.format = _TABLES[columns]
    if missing := [name for name in columns[:3] if name not in table.names]:
        raise InputError(f"{requests.name} has no column {missing[0]}; it needs {', '.join(columns[:3])}")
    header, read = table.separator.join(table.names) + "\n", len(first)
    _add_rows(table, columns, requests)
    while part := list(islice(rest, _PART_LINES)):
        _add_rows(parse_table(header + "".join(part), _HEADINGS, requests.name, read), columns, requests)
        read += len(part)


def _add_rows(table: Table, columns: _Columns, requests: _Requests) -> None:
    cells = table.cells(columns.time)
    dated = requests.origin or (cells and not requests.arrivals and ":" in cells[0])
    times = _seconds(table, columns.time, requests) if dated else table.numbers(columns.time)
    counts = (table.numbers(name, whole=True) for name in (columns.prompt, columns.output))
    for line, *row in zip(table.lines, times, *counts, table.cells(columns.request_class), strict=True):
        if None in row:
            raise requests.error(line, f"{columns[row.index(None)]} is empty; fill it in or remove the row")
        requests.add(line, *row)


def _seconds(table: Table, column: str, requests: _Requests) -> list[float | None]:
    """From the first date in the file. A date with no zone is taken as UTC."""
    cells = table.cells(column)
    if cells and not requests.origin:
        requests.day_form = _day_form(table, column, cells)
    times: list[float | None] = []
    for row, cell in enumerate(cells):
        try:
            day, _, clock = cell.rpartition(" ")
            date = datetime.fromisoformat(
                f"{_iso_day(day, requests.day_form)} {clock}" if requests.day_form else cell
            )
        except ValueError:
            raise table.error(row, f"{column} is {cell[:40]!r}; {_WRITE_ISO}") from None
        date = date if date.tzinfo else datetime.combine(date, date.time(), UTC)
        requests.origin = requests.origin or date
        times.append((date - requests.origin).total_seconds())
    return times


def _day_form(table: Table, column: str, cells: list[str]) -> str:
    """The one of _DAY_FORMS that reads most of the days; none for ISO dates."""
    days = {cell.rpartition(" ")[0] for cell in cells}
    read = {form: sum(bool(_iso_day(day, form)) for day in days) for form in _DAY_FORMS}
    best = [form for form in read if read[form] == max(read.values()) > 0]
    if len(best) > 1:
        raise table.error(0, f"{column} is {cells[0][:40]!r}, with the day or the month first; {_WRITE_ISO}")
    return "".join(best)


@lru_cache(maxsize=1024)
def _iso_day(day: str, form: str) -> str:
    try:
        return datetime.strptime(day, form).date().isoformat()
    except ValueError:
        return ""


def _read_objects(lines: Iterator[str], requests: _Requests) -> None:
    names: dict[str, str] = {}
    for number, line in enumerate(lines, 1):
        if line.strip()[:1] in "#":  # or empty
            continue
        try:
            record = json.loads(line)
            fields = {
                names.get(key) or names.setdefault(key, column_name(key)): value
                for key, value in record.items()
            }
        except (ValueError, RecursionError, AttributeError):
            raise requests.error(
                number, "it is not one whole JSON object; give each request a line"
            ) from None
        if not requests.format:
            bailian = "chat_id" in fields or "parent_chat_id" in fields
            requests.format = "bailian" if bailian else "mooncake"
            requests.block_tokens = _BAILIAN_BLOCK if bailian else _MOONCAKE_BLOCK
        _add_object(number, fields, requests)


def _add_object(line: int, fields: dict[str, Any], requests: _Requests) -> None:
    for name in ("timestamp", "input_length", "output_length"):
        found: Any = fields.get(name)
        if type(found) not in (int, float) or abs(found) > 1e300 or (name != "timestamp" and found % 1):
            problem = f"is {found!r:.40}" if name in fields else "is missing"
            raise requests.error(line, f"{name} {problem}; give a {'whole ' * (name != 'timestamp')}number")
    seconds = fields["timestamp"] / (1000 if requests.format == "mooncake" else 1)
    request_class = str(fields.get("class") or fields.get("type") or "")[:80]
    requests.add(line, seconds, fields["input_length"], fields["output_length"], request_class)
    try:
        ids = [] if fields.get("hash_ids") is None else fields["hash_ids"]
        requests.blocks.fromlist([_block_id(block) for block in ids])
    except (TypeError, OverflowError):
        raise requests.error(line, "hash_ids must be a list of whole numbers of up to 64 bits") from None
    requests.block_ends.append(len(requests.blocks))


def _block_id(given: Any) -> Any:
    """An id may be an unsigned 64-bit hash, or be written as 7.0."""
    if type(given) is float:
        return int(given) if given.is_integer() and abs(given) < 1 << 53 else given
    return given - (1 << 64) if given >= 1 << 63 else given
