"""Machine files: TOML in which a constant is a number, or a table of its value, unit and source."""

import json
import os
from functools import cache
from pathlib import Path
from typing import Any

from tilescope.spec.errors import InputError, suggest
from tilescope.spec.machine import KERNEL_NAMES, Accuracy, Kernel, Machine
from tilescope.spec.reading import (
    FilePath,
    about,
    check_version,
    parse_toml,
    plain_keys,
    plain_name,
    read_bytes,
)
from tilescope.spec.value import Value, tags_of

VERSION = 1
FOLDER = Path(__file__).with_name("machines")
_ALIASES = {"ascend910b": "ascend910b2"}
MAX_MACHINE_BYTES = 1 << 20
_TEXT_FIELDS = ("name", "kind", "description")
_TABLES = ("kernels", "accuracy", "sources")


def machine_names() -> list[str]:
    return sorted([*_ALIASES, *(path.stem for path in FOLDER.glob("*.toml"))])


def load_machine(name_or_path: FilePath) -> Machine:
    """A built-in machine by name, or a TOML file. "cpu" is nominal here; `sim.get_machine` measures it."""
    given = os.fspath(name_or_path)
    name = given.strip().lower()
    if name in machine_names():
        return _built_in(_ALIASES.get(name, name))
    if os.path.exists(os.path.expanduser(given)):
        return _read(Path(given))
    if name.endswith(".toml") or os.sep in given:
        raise InputError(f"there is no machine file {given}")
    raise InputError(f"unknown machine {given!r}, and no such TOML file: {suggest(given, machine_names())}")


@cache
def _built_in(name: str) -> Machine:
    return _read(FOLDER / f"{name}.toml")


def _read(path: Path) -> Machine:
    content = read_bytes(path, MAX_MACHINE_BYTES)
    with about(path):
        return parse_machine(content, path.stem)


def parse_machine(content: str | bytes, name: str = "custom") -> Machine:
    """Reads a file's content. `name` serves if the file gives none."""
    given = plain_keys(parse_toml(content))
    check_version(given.pop("version", None), VERSION)
    fields = _inherited(given.pop("base")) if "base" in given else {"kernels": {}, "sources": {}}
    fields["name"] = name
    if isinstance(kind := given.get("kind"), str):
        given["kind"] = kind.strip().lower()
    sources = fields["sources"]
    for family, constants in _families(given, "kernels").items():
        plain = _constants(Kernel, constants, f"kernels.{family}.", sources)
        fields["kernels"][family] = fields["kernels"].get(family, {}) | plain
    accuracy = fields.pop("accuracy", {}) | _families(given, "accuracy")
    fields |= _constants(Machine, given, "", sources)
    fields["kernels"] = _validated(Kernel, "kernels", fields["kernels"])
    return Machine(**fields, accuracy=_validated(Accuracy, "accuracy", accuracy))


def _inherited(base: object) -> dict[str, Any]:
    """The fields of a built-in machine. Its accuracy is marked as borrowed, since it was another chip's."""
    if (name := str(base).strip().lower()) not in machine_names():
        raise InputError(f"base is {base!r:.60}: {suggest(name, machine_names())}")
    fields = load_machine(name).model_dump(exclude_unset=True, exclude={"description"})
    for accuracy in fields.get("accuracy", {}).values():
        accuracy["borrowed_from"] = accuracy.get("borrowed_from") or fields["name"]
    return fields


def _families(given: dict[str, Any], section: str) -> dict[str, Any]:
    """Takes a section out of `given`: a table for each family of kernels."""
    tables = given.pop(section, {})
    if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
        raise InputError(f"{section} must hold tables, such as [{section}.matmul]")
    families = {family: plain_keys(table) for family, table in plain_keys(tables).items()}
    for family in families:
        if family not in KERNEL_NAMES:
            raise InputError(f"unknown table [{section}.{family}]: {suggest(family, KERNEL_NAMES)}")
    return families


def _validated(model: type[Value], section: str, tables: dict[str, Any]) -> dict[str, Value]:
    built = {}
    for family, table in tables.items():
        try:
            built[family] = model(**table)
        except InputError as error:
            raise InputError(f"[{section}.{family}] {error}") from None
    return built


def _constants(model: type[Value], given: dict[str, Any], path: str, sources: dict[str, str]) -> Any:
    """The plain values of a table. Their sources go into `sources`."""
    values = {}
    for key, entry in given.items():
        if key not in model.model_fields or key in _TABLES:
            raise InputError(f"unknown key {path + key!r}: {_advice(model, key)}")
        sources.pop(path + key, None)
        if isinstance(entry, dict):
            entry = plain_keys(entry)
            if "value" not in entry or set(entry) - {"value", "unit", "source"}:
                raise InputError(f"{path + key} must be a value, or a table of value, unit and source")
            unit = unit_of(model, key)
            if not _same_unit(str(entry.get("unit", unit)), unit):
                raise InputError(f"{path + key} is given in {entry['unit']}; convert it to {unit}")
            if "source" in entry:
                sources[path + key] = str(entry["source"])
            entry = entry["value"]
        values[key] = entry
    return values


def _advice(model: type[Value], key: str) -> str:
    """TOML puts a key that is added at the end of a file into the last table, where it may not belong."""
    if model is Kernel and key in Machine.model_fields:
        return "it describes the whole chip, so move it above the first [table]"
    if model is Machine and key in Kernel.model_fields:
        return "it describes a family of kernels, so move it into a table such as [kernels.matmul]"
    return suggest(key, [*model.model_fields, *(["base"] if model is Machine else [])])


def _same_unit(given: str, unit: str) -> bool:
    """In any letter case, except that Gb/s are bits."""
    return plain_name(given) == plain_name(unit) and not given.strip().startswith("Gb")


def unit_of(model: type[Value], key: str) -> str:
    return str(tags_of(model.model_fields[key])["unit"])


def format_machine(machine: Machine) -> str:
    """The text of a file that stands alone, with each constant's unit, source and meaning."""
    lines = [f"version = {VERSION}", *(f"{key} = {_toml(getattr(machine, key))}" for key in _TEXT_FIELDS), ""]
    lines += _constant_lines(machine, "", machine.sources)
    for family, kernel in machine.kernels.items():
        lines += ["", f"[kernels.{family}]", *_constant_lines(kernel, f"kernels.{family}.", machine.sources)]
    for family, accuracy in machine.accuracy.items():
        lines += [
            "",
            f"[accuracy.{family}]",
            *(f"{key} = {_toml(found)}" for key, found in accuracy if found != ""),
        ]
    return "\n".join(lines) + "\n"


def _constant_lines(table: Value, path: str, sources: dict[str, str]) -> list[str]:
    lines = []
    for key, field in type(table).model_fields.items():
        if key in table.model_fields_set and key not in _TEXT_FIELDS + _TABLES:
            entry = {"value": getattr(table, key), "unit": unit_of(type(table), key)}
            entry["source"] = sources.get(path + key, "")
            parts = [f"{part} = {_toml(found)}" for part, found in entry.items() if found != ""]
            if entry["value"] is not None:
                lines.append(f"{key} = {{ {', '.join(parts)} }}  # {field.description}")
    return lines


def _toml(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)  # numbers, booleans, strings and lists are spelled alike
