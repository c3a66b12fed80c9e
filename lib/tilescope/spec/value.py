"""The base of Problem, Schedule, Machine and Experiment: frozen, validated, and self-describing.

A field is declared once, with `knob`. Files, links, CLI flags and controls all read that declaration.
"""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from tilescope.spec.errors import InputError, suggest


def knob(
    default: Any,
    description: str,
    *,
    unit: str = "",
    ops: tuple[str, ...] = (),
    kinds: tuple[str, ...] = (),
    **bounds: Any,
) -> Any:
    """Declares a field. `ops` and `kinds` name the operations and machine kinds it is for; empty is all."""
    extra: dict[str, Any] = {"unit": unit, "ops": list(ops), "kinds": list(kinds)}
    return Field(default, description=description, json_schema_extra=extra, **bounds)


def tags_of(field: FieldInfo) -> Mapping[str, Any]:
    """The unit, ops and kinds that `knob` gave a field. They are empty for any other."""
    extra = field.json_schema_extra
    return extra if isinstance(extra, dict) else {"unit": "", "ops": [], "kinds": []}


class Value(BaseModel):
    """A frozen pydantic model whose refusals are InputErrors of one sentence."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**{name: _plain(given) for name, given in fields.items()})
        except ValidationError as error:
            raise InputError(_describe(type(self), error.errors())) from None

    def replace(self, **changes: Any) -> Self:
        """A validated copy with some fields changed."""
        return type(self)(**{name: getattr(self, name) for name in self.model_fields_set} | changes)

    @classmethod
    def applies(cls, name: str, op: str, kind: str) -> bool:
        """Whether a field means anything for this operation on this kind of machine."""
        tags = tags_of(cls.model_fields[name])
        return op in (tags["ops"] or [op]) and kind in (tags["kinds"] or [kind])


def _plain(given: Any) -> Any:
    """An array, a tensor or a NumPy number as Python's own values."""
    return given.tolist() if hasattr(given, "tolist") else given


def _describe(model: type[Value], errors: list[ErrorDetails]) -> str:
    """One of pydantic's failures, as a message for the user."""
    # A misspelt key also leaves the right one missing. Each member of a union reports its own failure,
    # and the one that got furthest is the meant one.
    error = max(errors, key=lambda found: (found["type"] == "extra_forbidden", len(found["loc"])))
    where = _place(error)
    if error["type"] == "extra_forbidden":
        return f"unknown key {error['loc'][-1]!r}: {suggest(error['loc'][-1], model.model_fields)}"
    if error["type"] == "missing":
        return f"{where} is missing"
    if error["type"] == "value_error":
        reason = str(error["ctx"]["error"])
        return f"{where}: {reason}" if where else reason
    wanted = error["msg"].removeprefix("Input ")
    if error["type"] == "literal_error":
        alike = [each for each in errors if each["type"] == "literal_error" and _place(each) == where]
        wanted = f"should be {', or '.join(each['ctx']['expected'] for each in alike)}"
    return f"{where} is {repr(error['input'])[:60]}, but {wanted}"


def _place(error: ErrorDetails) -> str:
    """Union members appear in a path under names such as "constrained-int", which mean nothing to a user."""
    return ".".join(str(part) for part in error["loc"] if str(part).isidentifier() or isinstance(part, int))
