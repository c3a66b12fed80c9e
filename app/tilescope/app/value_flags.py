"""Flags made from the declarations of fields, so that a field has one name, one help text and one reading."""

from collections.abc import Iterable
from dataclasses import field, make_dataclass
from typing import Annotated, Any, TypeVar

from cyclopts import Group, Parameter
from pydantic.fields import FieldInfo

from tilescope.spec.field_text import choices, read_fields, to_text
from tilescope.spec.value import Value, tags_of

_Value = TypeVar("_Value", bound=Value)
Flag = tuple[str, Any]  # its name, and its annotated type


def text_flag(name: str, help_text: str, group: Group) -> Flag:
    """Its value stays text, so that flags, links and files are all read by the same code."""
    parameter = Parameter(
        help=help_text, group=group, show_default=False, metavar="X", allow_leading_hyphen=True
    )
    return name, Annotated[str | None, parameter]


def field_flag(name: str, declared: FieldInfo, group: Group, help_text: str | None = None) -> Flag:
    """The flag of one field: a switch with its --no- form, or else text."""
    help_text = help_text or describe(declared)
    if choices(declared) != [False, True]:
        return text_flag(name, help_text, group)
    return name, Annotated[bool | None, Parameter(help=help_text, group=group, show_default=False)]


def describe(declared: FieldInfo) -> str:
    """A field's help text, with its choices or its unit, and its default."""
    notes = [] if choices(declared) in ([], [False, True]) else [", ".join(map(str, choices(declared)))]
    if (unit := tags_of(declared)["unit"]) and unit not in str(declared.description).lower().split():
        notes.append(unit)
    if declared.default not in (None, (), False, ""):
        notes.append(f"default {to_text(declared.default)}")
    return f"{declared.description} [{'; '.join(notes)}]" if notes else str(declared.description)


def flags_type(name: str, flags: Iterable[Flag]) -> Any:
    """The type of a command's parameter that stands for all these flags. One that is not given is None."""
    fields = [(flag, annotation, field(default=None)) for flag, annotation in flags]
    holder = make_dataclass(
        name, fields, namespace={"__module__": __name__, "__doc__": name}, repr=False, eq=False
    )
    return Parameter(name="*")(holder)


def given_flags(flags: Any) -> dict[str, Any]:
    """Those that the user gave, by name."""
    return {name: value for name, value in vars(flags).items() if value is not None} if flags else {}


def value_flags(name: str, sections: dict[str, type[Value]]) -> Any:
    """A `flags_type` for every field of some Values, under these titles."""
    flags = []
    for place, (title, value) in enumerate(sections.items()):
        group = Group(title, sort_key=place)
        flags += [field_flag(flag, declared, group) for flag, declared in value.model_fields.items()]
    return flags_type(name, flags)


def value_from(flags: Any, value: type[_Value]) -> _Value:
    """The Value that its flags describe."""
    own = {name: given for name, given in given_flags(flags).items() if name in value.model_fields}
    return value(**read_fields(value.model_fields, own))
