"""What to search for, beyond the experiment itself. A Search is data: it can name no code."""

import re
from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Annotated, Any

import numpy as np
from pydantic import Field, field_validator

from tilescope.spec.errors import InputError
from tilescope.spec.field_text import to_text
from tilescope.spec.lengths import parse_integer, split_list
from tilescope.spec.limits import MAX_DIMENSION
from tilescope.spec.schedule import Schedule
from tilescope.spec.value import Value, knob
from tilescope.tune.profile import Profile, load_profile

MAX_CASES = 1024  # buckets, or ways to store the cache, in one search
MAX_CANDIDATES = 50_000  # that are priced at once
_SPAN = re.compile(r"\s*(\w+)\s*\.\.\s*(\w+)\s*")
_Sizes = tuple[Annotated[int, Field(ge=1, le=MAX_DIMENSION)], ...]


class Search(Value):
    profile: Profile | None = knob(None, "The knobs that the target has; by default, all of the machine's")
    knobs: dict[str, str] = knob({}, "Values to keep a knob to: one, a list, or a range such as 32..256")
    candidates: tuple[Schedule, ...] = knob((), "Only these are tried", max_length=MAX_CANDIDATES)
    batches: _Sizes = knob((), "Batch sizes of a dispatch table; rows of x for a matmul")
    lengths: _Sizes = knob((), "Context lengths of a dispatch table", unit="tokens")
    configs: int | None = knob(None, "Most schedules in that table; else enough to lose 2%", ge=1)
    budget: int | None = knob(None, "Candidates to measure; else until none is promising", ge=1, le=1024)
    timeout: float = knob(60.0, "A candidate that takes longer has hung", unit="s", gt=0, le=86400)

    @field_validator("profile", mode="before")
    @classmethod
    def _read_profile(cls, given: Any) -> Any:
        """A file is read at once, so that a session holds it by content."""
        return load_profile(given) if isinstance(given, str | PathLike) else given

    @field_validator("knobs", mode="before")
    @classmethod
    def _as_text(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        return {knob_name(name): _values_text(values) for name, values in given.items()}

    @field_validator("batches", "lengths", mode="before")
    @classmethod
    def _read_sizes(cls, given: Any) -> Any:
        if isinstance(given, str):
            given = _sizes(given)
        return sorted(set(given)) if isinstance(given, Iterable) else [given]


def knob_name(name: object) -> str:
    return str(name).strip().lower().replace("-", "_")


def split_values(text: str) -> list[str]:
    if grouped := re.search(r"\d+,0\d\d\b", text):
        raise InputError(f"{grouped[0]} would be two values; write no thousands separator")
    return split_list(text)


def read_span(name: str, text: str) -> tuple[int, int] | None:
    """The ends of a range such as 32..256, if that is what the text is."""
    if not (span := _SPAN.fullmatch(text)):
        return None
    low, high = (parse_integer(name, end) for end in span.groups())
    if low > high:
        raise InputError(f"the range {text.strip()[:60]} runs backwards; give the lower end first")
    return low, high


def powers_of_two(low: int, high: int) -> list[int]:
    return [1 << power for power in range(high.bit_length()) if low <= 1 << power]


def _values_text(values: Any) -> str:
    if isinstance(values, np.ndarray | np.generic):
        values = values.tolist()
    return to_text(list(values) if isinstance(values, range | set) else values)


def _sizes(text: str) -> list[int]:
    """A list; or a range, which stands for its ends and the powers of two between them."""
    if span := read_span("a size", text):
        return [*span, *powers_of_two(*span)]
    return [parse_integer("a size", item) for item in split_values(text)]
