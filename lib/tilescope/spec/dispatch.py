"""A dispatch table: the schedule to use for each batch size and context length."""

from bisect import bisect_left
from functools import cached_property
from typing import Any, Literal, Self

from pydantic import model_validator

from tilescope.spec.errors import InputError
from tilescope.spec.field_text import read_fields
from tilescope.spec.reading import FilePath, about, check_version, parse_json, plain_keys, read_bytes
from tilescope.spec.schedule import Schedule
from tilescope.spec.value import Value, knob

VERSION = 1
MAX_DISPATCH_BYTES = 1 << 24


class Bucket(Value):
    """The schedule for calls of up to one batch size and one length."""

    batch: int = knob(..., "Most sequences, or rows of a matmul's x, that it serves", ge=1)
    length: int = knob(0, "Most keys in the longest sequence; 0 for a matmul", ge=0)
    schedule: Schedule
    parameters: dict[str, Any] = knob({}, "The schedule under the names that the target kernel gives it")
    time_us: float | None = knob(None, "Of this schedule, at this batch and length", gt=0)
    loss: float = knob(0.0, "How much longer it takes than this bucket's own best", unit="share", ge=0)


class DispatchTable(Value):
    """A grid of buckets. The kernels take it in place of a Schedule."""

    version: Literal[1] = 1
    op: Literal["attention", "matmul"]
    times: str = knob("", "Whether the times were measured or simulated, and on what")
    buckets: tuple[Bucket, ...] = knob(..., "One for each batch with each length", min_length=1)

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        batches, lengths, schedules = self._grid
        if not len(self.buckets) == len(schedules) == len(batches) * len(lengths):
            raise InputError("buckets must hold each batch with each length, once")
        return self

    @cached_property
    def _grid(self) -> tuple[list[int], list[int], dict[tuple[int, int], Schedule]]:
        schedules = {(bucket.batch, bucket.length): bucket.schedule for bucket in self.buckets}
        batches, lengths = (sorted(set(sizes)) for sizes in zip(*schedules, strict=True))
        return batches, lengths, schedules

    def pick(self, batch: int, length: int = 0) -> Schedule:
        """The smallest bucket that holds the call. The last ones also serve anything larger."""
        batches, lengths, schedules = self._grid
        row = bisect_left(batches, batch, hi=len(batches) - 1)
        column = bisect_left(lengths, length, hi=len(lengths) - 1)
        return schedules[batches[row], lengths[column]]


def dispatched(table: object, op: str, batch: int, length: int = 0) -> Schedule:
    """The schedule of one call, for a kernel whose `schedule` argument is neither None nor a Schedule."""
    if not isinstance(table, DispatchTable):
        raise InputError(f"schedule is a {type(table).__name__}; give a Schedule, a DispatchTable, or None")
    if table.op != op:
        raise InputError(f"schedule is a dispatch table for {table.op}; tune one for {op}")
    return table.pick(batch, length)


def load_dispatch_table(path: FilePath) -> DispatchTable:
    """Reads the JSON file that `tilescope tune --table` writes."""
    content = read_bytes(path, MAX_DISPATCH_BYTES)
    with about(path):
        document = plain_keys(parse_json(content, "a dispatch table"))
        if "version" not in document:
            raise InputError("it is not a dispatch table of version 1; write one with tilescope tune --table")
        check_version(document.pop("version"), VERSION)
        if isinstance(document.get("buckets"), list):
            document["buckets"] = [_plain_bucket(bucket) for bucket in document["buckets"]]
        return DispatchTable(**read_fields(DispatchTable.model_fields, document))


def _plain_bucket(bucket: Any) -> Any:
    """One that was edited by hand, in plain spelling. The kernel's own names keep theirs."""
    if not isinstance(bucket, dict):
        return bucket
    fields = read_fields(Bucket.model_fields, bucket)
    if isinstance(fields.get("schedule"), dict):
        fields["schedule"] = read_fields(Schedule.model_fields, fields["schedule"])
    return fields
