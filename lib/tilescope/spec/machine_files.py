"""Machine files: TOML in which a constant is a number, or a table of its value, unit and source."""

import json
import os
import tomllib
from functools import cache
from pathlib import Path
from typing import Any

from tilescope.spec.errors import InputError, suggest
from tilescope.spec.machine import KERNEL_NAMES, Accuracy, Kernel, Machine
from tilescope.spec.value import Value

VERSION = 1
FOLDER = Path(__file__).with_name("machines")
_ALIASES = {"ascend910b": "ascend910b2"}
_MAX_FILE_BYTES = 1 << 20
_TEXT_FIELDS = ("name", "kind", "description")
_TABLES = ("kernels", "accuracy", "sources")


def machine_names() -> list[str]:
    return sorted([*_ALIASES, *(path.stem for path in FOLDER.glob("*.toml"))])


def read_machine(name_or_path: str | os.PathLike[str]) -> Machine:
    given = os.fspath(name_or_path)
    name = given.strip().lower()
    if name in machine_names():
        return _built_in(_ALIASES.get(name, name))
    if Path(given).expanduser().is_file():
        return _read(Path(given).expanduser())
    if name.endswith(".toml") or os.sep in given:
        raise InputError(f"there is no machine file {given}")
    raise InputError(f"unknown machine {given!r}, and no such TOML file: {suggest(given, machine_names())}")


@cache
def _built_in(name: str) -> Machine:
    return _read(FOLDER / f"{name}.toml")


def _read(path: Path) -> Machine:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise InputError("it is larger than 1 MiB, so it is no machine file")
        return parse_machine(path.read_text(encoding="utf-8-sig"), path.stem)
    except UnicodeDecodeError:
        raise InputError(f"machine file {path} is not UTF-8 text; save it as UTF-8") from None
    except (OSError, InputError) as error:
        raise InputError(f"machine file {path}: {error}") from None


def parse_machine(text: str, name: str = "custom") -> Machine:
    """`base` names a built-in machine to start from. Its accuracy is only borrowed: it was another chip's."""
    try:
        given = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"not valid TOML: {error}") from None
    if (version := given.pop("version", None)) != VERSION:
        found = "is missing" if version is None else f"is {version!r}"
        raise InputError(f"version {found}, and this release reads version = {VERSION}")
    fields: dict[str, Any] = {"kernels": {}, "sources": {}}
    if (base := given.pop("base", None)) is not None:
        if base not in machine_names():
            raise InputError(f"base is {base!r}: {suggest(base, machine_names())}")
        fields = read_machine(base).model_dump(exclude_unset=True, exclude={"description"})
        for found in fields.get("accuracy", {}).values():
            found["borrowed_from"] = found.get("borrowed_from") or fields["name"]
    fields["name"] = name
    sources = fields["sources"]
    for family, constants in _families(given, "kernels").items():
        plain = _constants(Kernel, constants, f"kernels.{family}.", sources)
        fields["kernels"][family] = fields["kernels"].get(family, {}) | plain
    accuracy = fields.pop("accuracy", {}) | _families(given, "accuracy")
    fields |= _constants(Machine, given, "", sources)
    fields["kernels"] = _each(Kernel, "kernels", fields["kernels"])
    return Machine(**fields, accuracy=_each(Accuracy, "accuracy", accuracy))


def _families(given: dict[str, Any], section: str) -> dict[str, Any]:
    tables = given.pop(section, {})
    if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
        raise InputError(f"{section} must hold tables, such as [{section}.matmul]")
    for family in tables:
        if family not in KERNEL_NAMES:
            raise InputError(f"unknown table [{section}.{family}]: {suggest(family, KERNEL_NAMES)}")
    return tables


def _each(model: type[Value], section: str, tables: dict[str, Any]) -> dict[str, Value]:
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
            raise InputError(f"unknown key {path + key!r}: {suggest(key, model.model_fields)}")
        sources.pop(path + key, None)
        if isinstance(entry, dict):
            if "value" not in entry or set(entry) - {"value", "unit", "source"}:
                raise InputError(f"{path + key} must be a value, or a table of value, unit and source")
            if str(entry.get("unit", unit := unit_of(model, key))).lower() != unit.lower():
                raise InputError(f"{path + key} is given in {entry['unit']}; convert it to {unit}")
            if "source" in entry:
                sources[path + key] = str(entry["source"])
            entry = entry["value"]
        values[key] = entry
    return values


def unit_of(model: type[Value], key: str) -> str:
    extra = model.model_fields[key].json_schema_extra
    return str(extra["unit"]) if isinstance(extra, dict) else ""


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
