"""Flags for every field of some Values, made from the fields' declarations."""

from dataclasses import field, make_dataclass
from typing import Annotated, Any, TypeVar

from cyclopts import Group, Parameter

from tilescope.app.flags import _describe
from tilescope.spec.field_text import from_text
from tilescope.spec.value import Value

_Value = TypeVar("_Value", bound=Value)


def value_flags(name: str, sections: dict[str, type[Value]]) -> Any:
    """The type of a command's parameter that stands for all those flags, under these titles."""
    flags = []
    for place, (title, value) in enumerate(sections.items()):
        group = Group(title, sort_key=place)
        for flag, declared in value.model_fields.items():
            is_switch = isinstance(declared.default, bool)
            parameter = Parameter(
                help=_describe(flag, declared), group=group, show_default=False,
                metavar=None if is_switch else "X", allow_leading_hyphen=not is_switch,
            )  # fmt: skip
            flags.append(
                (flag, Annotated[(bool if is_switch else str) | None, parameter], field(default=None))
            )
    return Parameter(name="*")(make_dataclass(name, flags, namespace={"__module__": __name__}))


def value_from(flags: Any, value: type[_Value]) -> _Value:
    given = {name: getattr(flags, name, None) for name in value.model_fields}
    return value(
        **{
            name: from_text(name, value.model_fields[name], text) if isinstance(text, str) else text
            for name, text in given.items()
            if text is not None
        }
    )
