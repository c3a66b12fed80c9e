"""The base of Problem, Schedule, Machine and Experiment: frozen, validated, and self-describing.

A field is declared once, with `knob`. Files, links, CLI flags and controls all read that declaration.
"""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError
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


class Value(BaseModel):
    """A frozen pydantic model whose refusals are InputErrors of one sentence."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**{name: _plain(given) for name, given in fields.items()})
        except ValidationError as error:
            # Each member of a union reports its own failure; the one that got furthest is the meant one.
            furthest = max(error.errors(), key=lambda found: len(found["loc"]))
            raise InputError(_describe(type(self), furthest)) from None

    def replace(self, **changes: Any) -> Self:
        """A validated copy with some fields changed."""
        return type(self)(**{name: getattr(self, name) for name in self.model_fields_set} | changes)

    @classmethod
    def applies(cls, name: str, op: str, kind: str) -> bool:
        """Whether a field means anything for this operation on this kind of machine."""
        extra = cls.model_fields[name].json_schema_extra
        tags: Mapping[str, Any] = extra if isinstance(extra, dict) else {}
        return op in (tags.get("ops") or [op]) and kind in (tags.get("kinds") or [kind])


def _plain(given: Any) -> Any:
    """An array, a tensor or a NumPy number as Python's own values."""
    return given.tolist() if hasattr(given, "tolist") else given


def _describe(model: type[Value], error: ErrorDetails) -> str:
    """pydantic's account of one failure, as a message for the user."""
    # Union members appear in the path under names such as "constrained-int", which mean nothing to a user.
    path = [str(part) for part in error["loc"] if str(part).isidentifier() or isinstance(part, int)]
    where = ".".join(path)
    if error["type"] == "extra_forbidden":
        return f"unknown key {error['loc'][-1]!r}: {suggest(error['loc'][-1], model.model_fields)}"
    if error["type"] == "missing":
        return f"{where} is missing"
    if error["type"] == "value_error":
        reason = str(error["ctx"]["error"])
        return f"{where}: {reason}" if where else reason
    return f"{where} is {repr(error['input'])[:60]}, but {error['msg'].removeprefix('Input ')}"
