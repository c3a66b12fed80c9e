"""A field's value as text, for flags, links and text boxes. Its declaration says how to read it."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from tilescope.spec.errors import InputError
from tilescope.spec.lengths import parse_integer, split_list
from tilescope.spec.reading import plain_keys
from tilescope.spec.value import Value

_SPELLINGS = {
    "fp16": "f16", "float16": "f16", "half": "f16", "bfloat16": "bf16", "fp32": "f32", "float32": "f32",
    "fp8_e4m3": "fp8", "e4m3": "fp8", "float8_e4m3fn": "fp8",
}  # fmt: skip


def type_parts(annotation: Any) -> list[Any]:
    """The plain types, containers and Literals that an annotation is built from."""

    def walk(part: Any) -> Iterator[Any]:
        yield part if get_origin(part) is Literal else get_origin(part) or part
        if get_origin(part) is not Literal:
            for inner in get_args(part):
                yield from walk(inner)

    return list(walk(annotation))


def choices(field: FieldInfo) -> list[Any]:
    """The values of a field that has only a few; otherwise none."""
    parts = type_parts(field.annotation)
    if bool in parts:
        return [False, True]
    return [choice for part in parts if get_origin(part) is Literal for choice in get_args(part)]


def format_name(text: str) -> str:
    """Our name for a number format, such as bf16 for "torch.bfloat16". Any other word is only lowered."""
    word = text.strip().lower()
    return _SPELLINGS.get(word.removeprefix("torch."), word)


def from_text(name: str, field: FieldInfo, text: str) -> Any:
    """The value that `text` spells. What stays text is for the field's validation to read or refuse."""
    parts, word = type_parts(field.annotation), text.strip().lower()
    if word in ("", "none", "auto") and not field.is_required():
        return field.default
    if choices(field):
        return word if word in choices(field) else format_name(word)
    if nested := [part for part in parts if isinstance(part, type) and issubclass(part, Value)]:
        return text if str in parts else _pairs(name, nested[0], word)
    if parts.count(tuple) == 2:
        rows = re.split(r"\]\s*,?\s*\[|[;\n]", text.strip())
        return [[parse_integer(name, item) for item in split_list(row)] for row in rows]
    if tuple in parts:
        items = split_list(re.sub(r"(?<=\d)[x×](?=\d)", " ", word))  # a tile is often written 16x256
        return [item if float in parts else parse_integer(name, item) for item in items]
    return parse_integer(name, text) if int in parts else text


def read_fields(declared: Mapping[str, FieldInfo], given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` under plain names, with the text of each declared field read. The rest is for validation."""
    return {
        name: from_text(name, declared[name], value) if name in declared and isinstance(value, str) else value
        for name, value in plain_keys(given).items()
    }


def to_text(value: Any) -> str:
    """The spelling that `from_text` reads back."""
    if isinstance(value, dict):
        return ",".join(f"{name}:{to_text(member)}" for name, member in value.items()) or "default"
    if isinstance(value, tuple | list):
        return (";" if value and isinstance(value[0], tuple | list) else ",").join(map(to_text, value))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _pairs(name: str, model: type[Value], text: str) -> dict[str, Any]:
    """The whole-number fields of a nested Value, from text such as "block=64,before=128"."""
    pairs = [
        re.split("[:=]", item, maxsplit=1) for item in re.findall(r"[^\s,;]+", text) if item != "default"
    ]
    if any(len(pair) != 2 for pair in pairs):
        example = ",".join(f"{key}={field.default}" for key, field in list(model.model_fields.items())[:2])
        raise InputError(f"{name} takes pairs such as {example}, or the word default")
    return {key.replace("-", "_"): parse_integer(f"{name}.{key}", number) for key, number in pairs}
