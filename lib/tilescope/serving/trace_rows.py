"""From rows with named columns to a Trace, whichever kind of file the rows came from."""

import json
import re
from array import array
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilescope.serving.trace import MAX_BLOCK_IDS, MAX_REQUESTS, MAX_SECONDS, Trace
from tilescope.serving.trace_times import UNITS, Dates, unit_of_numbers
from tilescope.spec.errors import InputError
from tilescope.spec.limits import MAX_LENGTH
from tilescope.spec.reading import about
from tilescope.spec.tables import Table

BLOCKS_COLUMN = "hash_ids"
_MAY_BE_WHOLE = re.compile(r"0|[1-9]\d{0,2}(\.\d{3})?")
_MAX_CLASS_NAMES = 1 << 12
_MAX_TOKENS = (1 << 31) - 1 - MAX_LENGTH  # so that a prompt and its retrieved context fit in int32


class TraceFormat(NamedTuple):
    name: str
    prompt: str  # the column of a prompt's tokens
    output: str
    unit: str | None = None  # of a column called timestamp that holds numbers
    request_class: str = "class"
    block_tokens: int = 512  # that each of a prompt's hash_ids stands for


_MOONCAKE = TraceFormat("mooncake", "input_length", "output_length", "ms", "type")
_BAILIAN = _MOONCAKE._replace(name="bailian", unit="s", block_tokens=16)
_FORMATS = (
    TraceFormat("plain", "input_tokens", "output_tokens"),
    TraceFormat("plain", "prompt_tokens", "completion_tokens"),
    TraceFormat("azure", "contexttokens", "generatedtokens"),
    TraceFormat("azure", "context_tokens", "generated_tokens"),
    TraceFormat("burstgpt", "request_tokens", "response_tokens", "s", "model"),
    _MOONCAKE,
)
_TIME_COLUMNS = (*(f"{stem}_{unit}" for stem in ("arrival", "timestamp") for unit in UNITS), "timestamp")
_TOKEN_COLUMNS = tuple(name for found in _FORMATS for name in (found.prompt, found.output))
HEADINGS = tuple(
    dict.fromkeys(("arrival_s", *_TOKEN_COLUMNS[:2], "timestamp", *_TOKEN_COLUMNS, *_TIME_COLUMNS))
)


class Rows(NamedTuple):
    """A part of a file, by column."""

    lines: NDArray[np.int64]
    times: NDArray[np.float64]  # in the file's unit
    prompts: NDArray[Any]
    outputs: NDArray[Any]
    classes: Sequence[str] | None


class TraceBuilder:
    """Collects a file's parts in typed arrays: 22 bytes for a request, and 8 for each block id."""

    def __init__(self, name: str, columns: Collection[str]) -> None:
        self.name = name
        found = max(_FORMATS, key=lambda one: (one.prompt in columns) + (one.output in columns))
        is_bailian = found is _MOONCAKE and ("chat_id" in columns or "parent_chat_id" in columns)
        self.format = _BAILIAN if is_bailian else found
        self.time_column = next((column for column in _TIME_COLUMNS if column in columns), "arrival_s")
        self.class_column = "class" if "class" in columns else self.format.request_class
        self.needed = self.time_column, found.prompt, found.output
        if missing := [column for column in self.needed if column not in columns]:
            raise InputError(f"{name} has no column {missing[0]}; it needs {', '.join(self.needed)}")
        self.dates: Dates | None = None  # if the times are dates
        self._rows = self._failed = 0
        self._times, self._blocks, self._block_counts = array("d"), array("q"), array("i")
        self._prompts, self._outputs, self._lines, self._classes = (
            array("i"),
            array("i"),
            array("i"),
            array("h"),
        )
        self._class_names: dict[str, int] = {}

    def add_table(self, table: Table, block_ids: Sequence[object] | None = None) -> None:
        """Reads cells however they are spelt. `block_ids` has each row's hash_ids, if they are not text."""
        if not table.rows:
            return
        if not self._rows and ":" in table.cells(self.time_column)[0]:
            self.dates = Dates(self.time_column)
        elif not self._rows:
            self._check_points(table)
        times = self.dates.seconds(table) if self.dates else table.numbers(self.time_column)
        columns = [times, *(table.numbers(column, whole=True) for column in self.needed[1:])]
        for name, column in zip(self.needed, columns, strict=True):
            if None in column:
                raise table.error(column.index(None), f"{name} is empty; fill it in or remove the row")
        seconds, prompts, outputs = np.array(columns, np.float64)
        classes = table.cells(self.class_column) if self.class_column in table.names else None
        kept = self.add(Rows(np.array(table.lines), seconds, prompts, outputs, classes))
        if block_ids is None and BLOCKS_COLUMN in table.names:
            block_ids = table.cells(BLOCKS_COLUMN)
        if block_ids is not None:
            for row in np.flatnonzero(kept).tolist():
                self._add_blocks(table.lines[row], block_ids[row])

    def add(self, rows: Rows) -> NDArray[np.bool_]:
        """Returns which rows were kept: a BurstGPT row with no response is a failed request."""
        self._rows += len(rows.lines)
        if self._rows > MAX_REQUESTS or rows.lines[-1] >= 1 << 31:
            raise InputError(f"{self.name} has over {MAX_REQUESTS:,} requests; split it")
        tokens = np.stack([rows.prompts, rows.outputs])
        if (wrong := ((tokens < 0) | (tokens > _MAX_TOKENS)).any(axis=0)).any():
            prompt, output = tokens[:, wrong.argmax()]
            problem = f"it has {prompt:.12g} and {output:.12g} tokens; give 0 to {_MAX_TOKENS:,}"
            raise self._error(rows.lines[wrong.argmax()], problem)
        kept: NDArray[np.bool_] = (rows.outputs > 0) | (self.format.name != "burstgpt")
        self._failed += int((~kept).sum())
        for stored, column in (
            (self._times, rows.times),
            (self._prompts, rows.prompts),
            (self._outputs, rows.outputs),
            (self._lines, rows.lines),
            (self._classes, self._class_places(rows)),
        ):
            stored.frombytes(column[kept].astype(stored.typecode).tobytes())
        return kept

    def trace(self) -> Trace:
        if not self._times:
            raise InputError(f"{self.name} holds no requests{' but failed ones' if self._failed else ''}")
        trace = Trace(
            name=self.name,
            format=self.format.name,
            arrivals=self._arrivals(),
            prompts=np.asarray(self._prompts),
            outputs=np.asarray(self._outputs),
            lines=np.asarray(self._lines),
            classes=np.asarray(self._classes),
            class_names=tuple(self._class_names),
            blocks=np.asarray(self._blocks),
            block_ends=np.cumsum(self._block_counts if self._blocks else [], dtype=np.int64),
            block_tokens=self.format.block_tokens,
            failed=self._failed,
        )
        self._check_block_size(trace)
        in_order = (trace.arrivals[1:] >= trace.arrivals[:-1]).all()
        return trace if in_order else trace.take(trace.arrivals.argsort(kind="stable"))

    def _arrivals(self) -> NDArray[np.float64]:
        """Rounded to microseconds, so that every spelling of a time gives the same number."""
        times, column = np.asarray(self._times), self.time_column
        first, last, unit = int(times.argmin()), int(times.argmax()), "s"
        if not self.dates:
            stated = self.format.unit if column == "timestamp" else column.rpartition("_")[2]
            with about(self.name):
                unit = unit_of_numbers(column, stated, times[first])
        if (float(times[last]) - float(times[first])) / UNITS[unit] > MAX_SECONDS:
            problem = f"it is over 30 years after line {self._lines[first]}; correct one of the two times"
            raise self._error(self._lines[last], problem)
        times -= times[first]
        times /= UNITS[unit]
        return times.round(6, out=times)

    def _class_places(self, rows: Rows) -> NDArray[np.int64]:
        known = self._class_names
        if rows.classes is None:
            return np.full(len(rows.lines), known.setdefault("", len(known)))
        places = {name: known.setdefault(name[:80], len(known)) for name in dict.fromkeys(rows.classes)}
        if len(known) > _MAX_CLASS_NAMES:
            raise InputError(
                f"{self.name} has over {_MAX_CLASS_NAMES:,} values of {self.class_column}; that column "
                "should name a class of requests, so rename it"
            )
        return np.array([places[name] for name in rows.classes])

    def _add_blocks(self, line: int, given: Any) -> None:
        try:
            ids = json.loads(given or "[]") if given is None or isinstance(given, str) else given
            self._blocks.fromlist([_block_id(block) for block in ids])
        except (TypeError, ValueError, OverflowError, RecursionError):
            raise self._error(line, "hash_ids must be a list of whole numbers of up to 64 bits") from None
        self._block_counts.append(len(ids))
        if len(self._blocks) > MAX_BLOCK_IDS:
            raise InputError(f"{self.name} has over {MAX_BLOCK_IDS:,} hash_ids; split it")

    def _check_points(self, table: Table) -> None:
        """Where commas are decimal marks, times such as 825 and 1.235 may be whole seconds."""
        cells = table.cells(self.time_column)
        pointed = [row for row, cell in enumerate(cells) if "." in cell]
        doubtful = table.separator == ";" or (table.separator != "," and len(pointed) < len(cells))
        if pointed and doubtful and all(map(_MAY_BE_WHOLE.fullmatch, cells)):
            problem = f"{self.time_column} is {cells[pointed[0]]!r}, whose '.' may part thousands or decimals"
            raise table.error(
                pointed[0], f"{problem}; write no thousands mark, or put commas between columns"
            )

    def _check_block_size(self, trace: Trace) -> None:
        """Bailian's files differ from Mooncake's only by chat_id. Without it they have far too many ids."""
        if len(trace.blocks) > 8 * (trace.prompts.sum(dtype=np.int64) / trace.block_tokens + len(trace)):
            raise InputError(
                f"{self.name} has too many hash_ids for blocks of {trace.block_tokens} tokens. Mooncake's "
                "format has blocks of 512 and milliseconds; add chat_id for Bailian's, with 16 and seconds"
            )

    def _error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.name}, line {line}: {problem}")


def _block_id(given: Any) -> Any:
    """An id may be an unsigned 64-bit hash, or be written as 7.0 or "7"."""
    if type(given) is float:
        return int(given) if given.is_integer() and abs(given) < 1 << 53 else given
    number = int(given) if type(given) is str else given
    return number - (1 << 64) if number >= 1 << 63 else number
