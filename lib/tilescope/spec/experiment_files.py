"""An Experiment as a TOML file and as a link."""

import base64
import json
import os
import re
import zlib
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode

import tomli_w

from tilescope.spec.errors import InputError, suggest
from tilescope.spec.experiment import PROBLEMS, Experiment
from tilescope.spec.field_text import to_text
from tilescope.spec.machine_files import machine_names
from tilescope.spec.reading import (
    FilePath,
    about,
    check_size,
    check_version,
    parse_toml,
    plain_name,
    read_bytes,
)
from tilescope.spec.saving import save_text
from tilescope.spec.schedule import Schedule

VERSION = 1
MAX_EXPERIMENT_BYTES = 1 << 24
_TABLES = ("problem", "schedule", "tiles", "machine", "sparse")
_NUMBER_LIST = re.compile(r"\[\n((?: +[-+.e\d]+,\n)+) *\]")
_PACKED = "~"  # opens a link's value that is compressed JSON
_LONGEST_PLAIN = 200  # characters of a value in a link


def to_toml(experiment: Experiment, folder: Path | None = None) -> str:
    """A file's text, with only what differs from the defaults. Paths in it start at `folder`."""
    document: dict[str, Any] = {"version": VERSION}
    for name, value in experiment.flat().items():
        if name in PROBLEMS[experiment.problem.op].model_fields:
            document.setdefault("problem", {})[name] = value
        elif name in Schedule.model_fields:
            document.setdefault("schedule", {})[name] = value
        elif "." in name:
            step, field = name.split(".")
            document.setdefault("tiles", {}).setdefault(step, {})[field] = value
        else:
            document[name] = value
    if experiment.tensors and folder:
        tensors = os.path.realpath(os.path.expanduser(experiment.tensors))
        document["tensors"] = os.path.relpath(tensors, folder.resolve())
    # tomli_w gives each number of a list a line of its own, which makes a tile hard to read.
    return _NUMBER_LIST.sub(lambda found: f"[{' '.join(found[1].split())[:-1]}]", tomli_w.dumps(document))


def from_toml(content: str | bytes, folder: Path | None = None) -> Experiment:
    """Reads a file's content. Paths start at `folder`; without one, as for an upload, none is allowed."""
    check_size(len(content), MAX_EXPERIMENT_BYTES)
    return _build(_flatten(parse_toml(content)), "version", folder)


def _flatten(document: dict[str, Any]) -> list[tuple[str, Any]]:
    """Each field's flat name and value, whichever table it stands in."""
    fields: list[tuple[str, Any]] = []
    for key, entry in document.items():
        table = plain_name(key) if isinstance(entry, dict) else None
        if table in ("problem", "schedule"):
            fields += entry.items()
        elif table == "tiles":
            for step, tile in entry.items():
                settings = tile if isinstance(tile, dict) else {"tile": tile}
                fields += [(f"{step}.{name}", value) for name, value in settings.items()]
        else:
            fields.append((key, entry))
    return fields


def load_experiment(path: FilePath) -> Experiment:
    """Reads a TOML file. The paths in it start at its folder."""
    content = read_bytes(path, MAX_EXPERIMENT_BYTES)
    with about(path):
        return from_toml(content, Path(os.path.expanduser(path)).parent)


def save_experiment(experiment: Experiment, path: FilePath) -> None:
    """Writes a TOML file, or replaces one in a single step."""
    save_text(path, to_toml(experiment, Path(os.path.expanduser(path)).parent))


def to_link(experiment: Experiment) -> str:
    """A query string. It names no file: a machine goes by content, and tensors by their shapes alone."""
    pairs = {"v": str(VERSION)}
    for name, value in experiment.flat().items():
        if name in ("tensors", "axes") or (name, value) == ("op", "attention"):
            continue
        text = to_text(value)
        if len(text) > _LONGEST_PLAIN or (name == "machine" and isinstance(value, dict)):
            packed = zlib.compress(json.dumps(value, separators=(",", ":")).encode(), 9)
            text = _PACKED + base64.urlsafe_b64encode(packed).decode().rstrip("=")
        elif name in ("kv_len", "q_len", "shared_prefix") and isinstance(value, tuple) and len(value) == 1:
            text = f"[{text}]"
        pairs[name] = text
    return urlencode(pairs, safe=",:")


def from_link(link: str) -> Experiment:
    """Reads a whole address, or only its query string."""
    if len(link) > MAX_EXPERIMENT_BYTES:
        raise InputError(f"link: it is over {MAX_EXPERIMENT_BYTES >> 20} MiB long")
    query = link.strip().partition("#")[0].rpartition("?")[2]
    with about("link"):
        pairs = parse_qsl(query, keep_blank_values=True)
        fields = [(name, _unpack(name, text) if text.startswith(_PACKED) else text) for name, text in pairs]
        return _build(fields, "v", None)


def _unpack(name: str, text: str) -> Any:
    try:
        inflater = zlib.decompressobj()
        content = inflater.decompress(base64.urlsafe_b64decode(text[1:] + "=="), MAX_EXPERIMENT_BYTES)
        if inflater.eof:
            return json.loads(content)
    except (ValueError, zlib.error, RecursionError):
        pass
    raise InputError(f"{name} is cut short or damaged; copy the whole link again")


def _build(pairs: list[tuple[str, Any]], version_key: str, folder: Path | None) -> Experiment:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        name = ".".join(map(plain_name, key.split(".")))
        if name in fields:
            raise InputError(f"{name} is given twice; keep one")
        fields[name] = value
    check_version(fields.pop(version_key, None), VERSION, version_key)
    if "model" in fields:
        raise InputError(
            "give a model's sizes, not its name; tilescope run --model M --save FILE writes them"
        )
    for name, value in fields.items():
        if isinstance(value, dict) and name not in _TABLES:
            raise InputError(f"unknown table [{name}]: {suggest(name, _TABLES)}")
    if isinstance(machine := fields.get("machine"), str) and machine.strip().lower() not in machine_names():
        if not machine.lower().endswith(".toml") and "/" not in machine:
            raise InputError(f"unknown machine {machine!r:.60}: {suggest(machine, machine_names())}")
        fields["machine"] = _beside(folder, "machine", machine)
    if isinstance(tensors := fields.get("tensors"), str):
        fields["tensors"] = _beside(folder, "tensors", tensors)
    return Experiment().change(**fields)


def _beside(folder: Path | None, name: str, path: str) -> str:
    """The full path of a file that an experiment file names."""
    if folder is None:
        raise InputError(f"{name} names a file, which only an experiment file on this computer may do")
    return os.path.abspath(folder / os.path.expanduser(path))
