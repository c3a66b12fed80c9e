"""Where a model comes from: a preset, a file, a folder, the Hugging Face Hub, or uploaded bytes."""

import json
import os
import re
from pathlib import Path

from tilescope.spec.errors import InputError, suggest
from tilescope.spec.models.model import Model
from tilescope.spec.models.presets import MODEL_PRESETS
from tilescope.spec.models.reader import read_config

MAX_CONFIG_BYTES = 1 << 24  # configs that list each quantised tensor reach a few megabytes
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def load_model(source: str | os.PathLike[str]) -> Model:
    """Reads a preset, a config.json, its folder, or a Hub name such as "Qwen/Qwen3-8B"."""
    name = os.fspath(source)
    if not name.strip():
        raise InputError("the model's name is empty; give a preset, a config.json, its folder or a Hub name")
    if name in MODEL_PRESETS and isinstance(source, str):
        return read_config(MODEL_PRESETS[name], name)
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        return _read_file(path / "config.json", os.path.basename(os.path.abspath(path)))
    if os.path.exists(path):
        folder = os.path.basename(os.path.dirname(os.path.abspath(path)))
        return _read_file(path, folder if path.name == "config.json" else path.name)
    for preset, config in MODEL_PRESETS.items():
        if _letters(name) == _letters(preset):
            return read_config(config, preset)
    is_path = not isinstance(source, str) or name.lower().endswith(".json")
    if not is_path and _HUB_NAME.fullmatch(name) and not os.path.isdir(path.parent):
        return load_hub_model(name)
    if is_path or "/" in name:
        raise InputError(f"{name}: no such file or folder")
    raise InputError(
        f"{name!r} is not a model preset, a file or a Hub name (owner/model); {suggest(name, MODEL_PRESETS)}"
    )


def load_hub_model(name: str) -> Model:
    """Unlike `load_model`, it never takes the name for a path, so a page may pass on a visitor's text."""
    if not _HUB_NAME.fullmatch(name):
        raise InputError(f"{name[:60]!r} is not a Hub name; write it as owner/model")
    return _read_file(_download(name), name)


def parse_config(data: bytes, name: str = "config.json") -> Model:
    """Reads the bytes of a config.json. `name` is only a label: no path is touched."""
    if len(data) > MAX_CONFIG_BYTES:
        raise InputError(f"{name} is over {MAX_CONFIG_BYTES >> 20} MiB, so it is not a model's config.json")
    try:
        config = json.loads(data)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{name} is not JSON: {error.msg} at line {error.lineno}, column {error.colno}; "
            "give the model's config.json"
        ) from None
    except (ValueError, RecursionError):
        raise InputError(f"{name} is not JSON text in Unicode; give the model's config.json") from None
    if not isinstance(config, dict):
        raise InputError(f"{name} does not hold a JSON object; give the model's config.json")
    return read_config(config, name)


def _letters(name: str) -> str:
    return re.sub(r"[-_. ]", "", name.lower())


def _read_file(path: Path, name: str) -> Model:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    return parse_config(data, name)


def _download(repository: str) -> Path:
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise InputError(
            f"{repository} is not a file or folder. To read it from the Hugging Face Hub, "
            "install the hub extra: uv sync --extra hub"
        ) from None
    try:
        return Path(hf_hub_download(repository, "config.json"))
    except errors.GatedRepoError:
        reason = "it is gated; accept its terms there, then run `hf auth login`"
    except errors.RepositoryNotFoundError:
        reason = "there is no such model, or it is private; check the name"
    except errors.LocalEntryNotFoundError:
        reason = "the Hub cannot be reached; download config.json and give its path"
    except errors.EntryNotFoundError:
        reason = "it has no config.json"
    except Exception as error:  # the client passes on the errors of whichever HTTP library it uses
        reason = f"the request failed ({type(error).__name__}); download config.json and give its path"
    raise InputError(f"{repository} is not a file or folder, and the Hub did not give it: {reason}")
