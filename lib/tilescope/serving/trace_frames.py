"""The parts of a trace that polars reads: Parquet, and the clean rows of a long text table."""

from datetime import date
from typing import BinaryIO

import numpy as np
import polars as pl

from tilescope.run.progress import Progress
from tilescope.serving.trace import MAX_REQUESTS, Trace
from tilescope.serving.trace_rows import BLOCKS_COLUMN, Rows, TraceBuilder
from tilescope.spec.errors import InputError
from tilescope.spec.reading import plain_name
from tilescope.spec.tables import Table

_FIRST_ROWS, _PART_ROWS = 1 << 12, 1 << 18
_UNIX_EPOCH = date(1970, 1, 1)
_DAY_MICROSECONDS = 86_400_000_000


def add_clean_text(builder: TraceBuilder, text: str, header: Table, first_line: int) -> bool:
    """Adds rows that are each one line, spelt in the standard way. If any is not, it adds none."""
    if BLOCKS_COLUMN in header.names or (header.separator != "," and "," in text):
        return False
    schema = {name or f"unnamed {place}": pl.String for place, name in enumerate(header.names)}
    try:
        frame = pl.read_csv(text.encode(), has_header=False, separator=header.separator, schema=schema)
    except pl.exceptions.PolarsError:
        return False
    lines = text.count("\n") + (not text.endswith("\n"))
    has_comments = frame.to_series().str.starts_with("#").any()
    return len(frame) == lines and not has_comments and _add_clean(builder, frame, first_line)


def read_parquet(file: BinaryIO, name: str, progress: Progress) -> Trace:
    """Messages count its rows from 1, as lines."""
    try:
        whole = pl.scan_parquet(file)
        headings = {plain_name(heading): heading for heading in whole.collect_schema().names()}
        builder, count = TraceBuilder(name, headings), whole.select(pl.len()).collect().item()
        if count > MAX_REQUESTS:
            raise InputError(f"{name} has over {MAX_REQUESTS:,} requests; split it")
        names = tuple(column for column in (*builder.needed, builder.class_column) if column in headings)
        texts = whole.select(pl.col(headings[column]).cast(pl.String).alias(column) for column in names)
        starts = [0, *range(_FIRST_ROWS, count, _PART_ROWS)]
        for start, end in zip(starts, [*starts[1:], count], strict=True):
            progress("Reading the trace", start / max(count, 1))
            frame, block_ids = texts[start:end].collect(), None
            if BLOCKS_COLUMN in headings:
                block_ids = whole[start:end].select(headings[BLOCKS_COLUMN]).collect().to_series().to_list()
            # As in a text table, the first part settles how the times are spelt.
            if not start or block_ids or not _add_clean(builder, frame, start + 1):
                rows = [[(cell or "").strip() for cell in row] for row in frame.iter_rows()]
                table = Table(name, names, names, rows, list(range(start + 1, end + 1)), ",")
                builder.add_table(table, block_ids)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise InputError(f"cannot read {name} as Parquet: {str(error).splitlines()[0]}") from None
    return builder.trace()


def _add_clean(builder: TraceBuilder, frame: pl.DataFrame, first_line: int) -> bool:
    """`frame` holds text. Nothing is added if a cell is empty, or is not a plain number or an ISO date."""
    time, prompt, output = builder.needed
    times = pl.col(time).cast(pl.Float64, strict=False)
    if dates := builder.dates:
        if not dates.origin:
            return False
        form = "%Y-%m-%d %H:%M:%S%.f" + ("%#z" if dates.zoned else "")
        text = pl.when(pl.col(time).str.contains(r"^\d{4}-")).then(
            pl.col(time).str.replace("T", " ", literal=True)
        )
        since_epoch = text.str.to_datetime(form, time_unit="us", strict=False, cache=False).dt.epoch("us")
        times = (since_epoch - (dates.origin - _UNIX_EPOCH).days * _DAY_MICROSECONDS) / 1e6
    numbers = frame.select(times.alias(time), pl.col(prompt, output).cast(pl.Int64, strict=False))
    seconds, prompts, outputs = (column.to_numpy() for column in numbers)
    if not all(np.isfinite(column).all() for column in (seconds, prompts, outputs)):
        return False
    classes = None
    if builder.class_column in frame.columns:
        classes = frame[builder.class_column].fill_null("").str.strip_chars().to_list()
    builder.add(Rows(first_line + np.arange(len(frame)), seconds, prompts, outputs, classes))
    return True
