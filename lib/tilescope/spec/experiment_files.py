"""An Experiment as a TOML file and as a link."""

import base64
import json
import os
import tomllib
import zlib
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode

import tomli_w

from tilescope.spec.errors import InputError, suggest
from tilescope.spec.experiment import PROBLEMS, Experiment
from tilescope.spec.field_text import to_text
from tilescope.spec.machine_files import machine_names
from tilescope.spec.models import MODEL_PRESETS
from tilescope.spec.saving import save_text
from tilescope.spec.schedule import Schedule

VERSION = 1
MAX_EXPERIMENT_BYTES = 1 << 24
_PACKED = "~"  # opens a link's value that is compressed JSON
_LONGEST_PLAIN = 200  # characters of a value in a link


def to_toml(experiment: Experiment, folder: Path | None = None) -> str:
    """Only what differs from the defaults. A tensor file is named relative to `folder`."""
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
        tensors = Path(experiment.tensors).expanduser().resolve()
        document["tensors"] = os.path.relpath(tensors, folder.resolve())
    return tomli_w.dumps(document)


def from_toml(content: str | bytes, folder: Path | None = None) -> Experiment:
    """Paths start at `folder`. Without one, as for an upload, the text may name no file."""
    if len(content) > MAX_EXPERIMENT_BYTES:
        raise InputError(f"it is over {MAX_EXPERIMENT_BYTES >> 20} MiB, so it is not an experiment file")
    try:
        document = tomllib.loads(content if isinstance(content, str) else content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError("it is not UTF-8 text; give an experiment's TOML file, saved as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is not valid TOML: {error}") from None
    fields: dict[str, Any] = {}
    for key, entry in document.items():
        if key.lower() == "tiles" and isinstance(entry, dict):
            for step, tile in entry.items():
                for name, value in (tile if isinstance(tile, dict) else {"tile": tile}).items():
                    _add(fields, f"{step}.{name}", value)
            continue
        is_section = key.lower() in ("problem", "schedule") and isinstance(entry, dict)
        if isinstance(entry, dict) and not is_section and key.lower() not in ("machine", "sparse"):
            raise InputError(
                f"unknown table [{key}]: {suggest(key, ['problem', 'schedule', 'tiles', 'machine'])}"
            )
        for name, value in entry.items() if is_section else [(key, entry)]:
            _add(fields, name, value)
    return _build(fields, "version", folder)


def load_experiment(path: str | os.PathLike[str]) -> Experiment:
    source = Path(path).expanduser()
    if source.suffix.lower() == ".json" or (str(path) in MODEL_PRESETS and not source.exists()):
        raise InputError(f"{path} is not an experiment's TOML file; if it is a model, give it as --model")
    try:
        with source.open("rb") as file:
            return from_toml(file.read(MAX_EXPERIMENT_BYTES + 1), source.parent)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def save_experiment(experiment: Experiment, path: str | os.PathLike[str]) -> None:
    save_text(path, to_toml(experiment, Path(path).expanduser().parent))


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
    """Takes a whole address, or only its query string."""
    if len(link) > MAX_EXPERIMENT_BYTES:
        raise InputError(f"link: it is over {MAX_EXPERIMENT_BYTES >> 20} MiB long")
    query = link.strip().partition("#")[0].rpartition("?")[2]
    fields: dict[str, Any] = {}
    try:
        for name, text in parse_qsl(query, keep_blank_values=True):
            _add(fields, name, _unpack(name, text) if text.startswith(_PACKED) else text)
        return _build(fields, "v", None)
    except InputError as error:
        raise InputError(f"link: {error}") from None


def _unpack(name: str, text: str) -> Any:
    try:
        inflater = zlib.decompressobj()
        content = inflater.decompress(base64.urlsafe_b64decode(text[1:] + "=="), MAX_EXPERIMENT_BYTES)
        if inflater.eof:
            return json.loads(content)
    except (ValueError, zlib.error, RecursionError):
        pass
    raise InputError(f"{name} is cut short or damaged; copy the whole link again")


def _add(fields: dict[str, Any], name: str, value: Any) -> None:
    name = name.strip().lower().replace("-", "_")
    if name in fields:
        raise InputError(f"{name} is given twice; keep one")
    fields[name] = value


def _build(fields: dict[str, Any], version_key: str, folder: Path | None) -> Experiment:
    if str(version := fields.pop(version_key, None)) != str(VERSION):
        found = "is missing" if version is None else f"is {version!r:.20}"
        raise InputError(f"{version_key} {found}; this release reads {version_key} = {VERSION}")
    for name in ("machine", "tensors"):
        given = fields.get(name)
        if not isinstance(given, str) or (name == "machine" and given.strip().lower() in machine_names()):
            continue
        is_path = name == "tensors" or given.lower().endswith(".toml") or "/" in given
        if not is_path:
            raise InputError(f"unknown machine {given!r:.60}: {suggest(given, machine_names())}")
        if folder is None:
            raise InputError(f"{name} names a file, which only an experiment file on this computer may do")
        fields[name] = os.path.abspath(folder / Path(given).expanduser())
    return Experiment().change(**fields)
