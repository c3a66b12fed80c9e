"""A kernel profile: the knobs that a target kernel really has, under its own names."""

import os
from functools import cache
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import model_validator

from tilescope.spec.errors import InputError, suggest
from tilescope.spec.machine import MachineKind
from tilescope.spec.reading import about, check_size, check_version, parse_toml, plain_keys, read_bytes
from tilescope.spec.schedule import Schedule
from tilescope.spec.step_fields import schedule_fields
from tilescope.spec.value import Value, knob

FOLDER = Path(__file__).with_name("profiles")
MAX_PROFILE_BYTES = 1 << 20
MAX_VALUES = 4096  # of one knob
_OPS = ("attention", "matmul", "row", "transfer")


class Knob(Value):
    name: str | None = knob(None, "What the kernel calls it", pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")
    values: tuple[Any, ...] = knob((), "What it may be", max_length=MAX_VALUES)
    parts: tuple[tuple[int, ...], ...] = knob((), "For a tile of several sizes: what each may be")
    default: Any = knob(None, "Its value in the current config, if the user gives none")
    divides: bool = knob(False, "It must divide the extent that it cuts")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.values) == bool(self.parts) or not 0 < prod(map(len, self.parts)) <= MAX_VALUES:
            raise InputError(f"give either values or parts, for 1 to {MAX_VALUES:,} values")
        return self

    def listed(self) -> list[Any]:
        return list(self.values or product(*self.parts))


class Operation(Value):
    knobs: dict[str, Knob] = knob(..., "By Schedule field", min_length=1)
    fixed: dict[str, Any] = knob({}, "Schedule fields that the kernel's source decides")
    rewrites: dict[str, dict[str, tuple[Any, ...]]] = knob({}, "Values that each change to the source allows")
    page_is_tile: bool = knob(False, "The KV tile is the page")
    masks: bool = knob(True, "The kernel can hide keys from a query")

    def own_names(self) -> dict[str, str]:
        """The Schedule field that each of the kernel's names, in lower case, stands for."""
        return {knob.name.lower(): field for field, knob in self.knobs.items() if knob.name}

    def name_of(self, field: str) -> str:
        return (field in self.knobs and self.knobs[field].name) or field

    def parameters(self, schedule: Schedule) -> dict[str, Any]:
        """A schedule's knobs, under the kernel's names."""
        values = {self.name_of(field): getattr(schedule, field) for field in self.knobs}
        return {name: value for name, value in values.items() if value is not None}


class Profile(Value):
    version: Literal[1]
    name: str = knob(..., "What the profile is called", pattern=r"^[\w .-]{1,60}$")
    description: str = knob("", "The kernel, in a few words")
    kinds: tuple[MachineKind, ...] = knob(("cpu", "ascend", "gpu"), "Machines that the kernel runs on")
    attention: Operation | None = None
    matmul: Operation | None = None
    row: Operation | None = None
    transfer: Operation | None = None

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        for op in filter(self.has, _OPS):
            part = self.operation(op)
            used = [(field, [value]) for field, value in part.fixed.items()]
            used += [(field, [knob.listed()[0], *knob.values]) for field, knob in part.knobs.items()]
            used += [(field, [knob.default]) for field, knob in part.knobs.items()]
            used += [
                (field, list(values)) for more in part.rewrites.values() for field, values in more.items()
            ]
            for field, values in used:
                if field not in schedule_fields(op):
                    raise InputError(f"{op} has no knob {field!r}: {suggest(field, schedule_fields(op))}")
                for value in values:
                    Schedule(**{field: value})
        return self

    def own_names(self) -> dict[str, str]:
        parts = [self.operation(op) for op in filter(self.has, _OPS)]
        return {name: field for part in parts for name, field in part.own_names().items()}

    def has(self, op: str) -> bool:
        return getattr(self, op, None) is not None

    def operation(self, op: str) -> Operation:
        if not self.has(op):
            covered = " and ".join(filter(self.has, _OPS)) or "nothing"
            raise InputError(f"profile {self.name} is for {covered}, not {op}; use another profile")
        found: Operation = getattr(self, op)
        return found


def profile_names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.toml"))


def load_profile(source: str | os.PathLike[str]) -> Profile:
    """A built-in profile by name, or a TOML file."""
    if (name := os.fspath(source).strip().lower().replace("_", "-")) in profile_names():
        return _built_in(name)
    path = Path(source).expanduser()
    if path.suffix.lower() != ".toml" and not path.exists():
        raise InputError(f"unknown profile {name[:60]!r}: {suggest(name, profile_names())}")
    return parse_profile(read_bytes(source, MAX_PROFILE_BYTES), os.fspath(source))


def parse_profile(content: bytes, source: str) -> Profile:
    with about(source):
        check_size(len(content), MAX_PROFILE_BYTES)
        fields = plain_keys(parse_toml(content))
        check_version(fields.get("version"), 1)
        return Profile(**fields | {"version": 1})


@cache
def _built_in(name: str) -> Profile:
    return parse_profile((FOLDER / f"{name}.toml").read_bytes(), name)
