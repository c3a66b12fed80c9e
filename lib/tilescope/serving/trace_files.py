"""Reads a trace from a text table, JSON lines or Parquet, a part at a time. The content says which."""

import io
import json
import os
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from typing import Any, BinaryIO, NamedTuple

from tilescope.run.progress import Progress, quiet
from tilescope.serving.trace import Trace
from tilescope.serving.trace_rows import BLOCKS_COLUMN, HEADINGS, TraceBuilder
from tilescope.spec.errors import InputError
from tilescope.spec.reading import FilePath, about, check_size, plain_name
from tilescope.spec.tables import Table, parse_table

MAX_TRACE_BYTES = 1 << 32  # a week of Azure's takes 1.1 GB
_PART_CHARACTERS = 1 << 21
_LONGEST_ROW = 1 << 24  # characters
_NOT_RECORDS = ("#", "//", "```")  # what a comment or a code fence starts with

_plain_key = lru_cache(maxsize=256)(plain_name)


class _Part(NamedTuple):
    first_line: int
    text: str  # whole rows


def read_trace(path: FilePath, name: str = "", progress: Progress = quiet) -> Trace:
    """`name` is what messages call the file."""
    name = name or os.fspath(path)
    try:
        with open(os.path.expanduser(path), "rb") as file:
            with about(name):
                check_size(os.fstat(file.fileno()).st_size, MAX_TRACE_BYTES)
            if file.peek(4).startswith(b"PAR1"):
                from tilescope.serving.trace_frames import read_parquet  # polars is slow to import

                return read_parquet(file, name, progress)
            return _read_text(_parts(file, name, progress), name)
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(
            f"{name} is neither UTF-8 text nor Parquet; unpack it, or save it as UTF-8"
        ) from None


def _parts(file: BinaryIO, name: str, progress: Progress) -> Iterator[_Part]:
    size, read, line = os.fstat(file.fileno()).st_size, 0, 1  # a pipe's size is 0
    with io.TextIOWrapper(file, encoding="utf-8-sig") as stream:
        while text := stream.read(_PART_CHARACTERS):
            progress("Reading the trace", read / size if size else 0.0)
            text += _rest_of_row(stream, text, f"{name}, near line {line + text.count(chr(10))}")
            read += len(text)
            with about(name):
                check_size(read, MAX_TRACE_BYTES)
            yield _Part(line, text)
            line += text.count("\n")


def _rest_of_row(stream: io.TextIOBase, text: str, place: str) -> str:
    """What completes the text's last row. In a table, a quoted cell may hold line ends."""
    rest, length, quotes = [], 0, text.count('"')
    while line := stream.readline(_LONGEST_ROW):
        rest.append(line)
        length, quotes = length + len(line), quotes + line.count('"')
        if length >= _LONGEST_ROW:
            raise InputError(
                f"{place}: a row is over {_LONGEST_ROW >> 20} MiB long; check its quotes and ends"
            )
        if not quotes % 2 or line.rstrip().endswith("}"):
            break
    return "".join(rest)


def _read_text(parts: Iterator[_Part], name: str) -> Trace:
    first = next(parts, _Part(1, ""))
    opening = next((line for _, line in _record_lines(first)), "")
    if opening.startswith("["):
        raise InputError(f"{name} is a JSON array; write one request's object on each line")
    if opening.startswith("{"):
        return _read_objects(chain([first], parts), name)
    return _read_table(first, parts, name)


def _read_table(first: _Part, later: Iterator[_Part], name: str) -> Trace:
    """The first part settles the header and the spelling. Later ones that need no mending go faster."""
    table = parse_table(first.text, HEADINGS, name)
    builder = TraceBuilder(name, table.names)
    builder.add_table(table)
    header = table.separator.join(table.names) + "\n"
    for line, text in later:
        from tilescope.serving.trace_frames import add_clean_text  # polars is slow to import

        if not add_clean_text(builder, text, table, line):
            builder.add_table(parse_table(header + text, HEADINGS, name, line - 1))
    return builder.trace()


def _record_lines(part: _Part) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(io.StringIO(part.text), part.first_line):
        if (stripped := line.strip()) and not stripped.startswith(_NOT_RECORDS):
            yield number, stripped


def _read_objects(parts: Iterator[_Part], name: str) -> Trace:
    builder = None
    for part in parts:
        records = {
            number: _parse_object(line, f"{name}, line {number}") for number, line in _record_lines(part)
        }
        if not records:
            continue
        builder = builder or TraceBuilder(name, {key for record in records.values() for key in record})
        columns = (*builder.needed, builder.class_column)
        rows = [[_cell(record.get(column)) for column in columns] for record in records.values()]
        block_ids = [record.get(BLOCKS_COLUMN) for record in records.values()]
        builder.add_table(Table(name, columns, columns, rows, list(records), ","), block_ids)
    assert builder, "the first part holds an object"
    return builder.trace()


def _parse_object(line: str, place: str) -> dict[str, Any]:
    try:
        return {_plain_key(key): value for key, value in json.loads(line).items()}
    except (ValueError, RecursionError, AttributeError):
        raise InputError(f"{place}: it is not one whole JSON object; give each request a line") from None


def _cell(value: object) -> str:
    return "" if value is None else str(value).strip()
