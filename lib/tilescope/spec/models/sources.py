"""Where a model comes from: a preset, a file, a folder, the Hugging Face Hub, or uploaded bytes."""

import os
import re
from pathlib import Path

from tilescope.spec.errors import InputError, suggest
from tilescope.spec.models.model import Model
from tilescope.spec.models.presets import MODEL_PRESETS
from tilescope.spec.models.reader import read_config
from tilescope.spec.reading import FilePath, about, check_size, parse_json, read_bytes

MAX_CONFIG_BYTES = 1 << 24  # configs that list each quantised tensor reach a few megabytes
_WANTED = "the model's config.json"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def load_model(source: FilePath) -> Model:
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
    if preset := _preset(name):
        return read_config(MODEL_PRESETS[preset], preset)
    is_path = not isinstance(source, str) or name.lower().endswith(".json")
    if not is_path and _HUB_NAME.fullmatch(name) and not os.path.isdir(path.parent):
        return load_hub_model(name)
    if is_path or "/" in name:
        raise InputError(f"{name}: no such file or folder")
    raise InputError(
        f"{name!r} is not a model preset, a file or a Hub name (owner/model); {suggest(name, MODEL_PRESETS)}"
    )


def names_a_model(source: FilePath) -> bool:
    """Whether it is a preset, a JSON file or a folder. What looks like a Hub name may be a mistyped path."""
    name = os.path.expanduser(source)
    is_preset = bool(_preset(name)) and not os.path.exists(name)
    return is_preset or name.lower().endswith(".json") or os.path.isdir(name)


def load_hub_model(name: str) -> Model:
    """Unlike `load_model`, it never takes the name for a path, so a page may pass on a visitor's text."""
    if not _HUB_NAME.fullmatch(name):
        raise InputError(f"{name[:60]!r} is not a Hub name; write it as owner/model")
    return _read_file(_download(name), name)


def parse_config(data: bytes, name: str = "config.json") -> Model:
    """Reads the bytes of a config.json. `name` is only a label: no path is touched."""
    with about(name):
        check_size(len(data), MAX_CONFIG_BYTES)
        config = parse_json(data, _WANTED)
    return read_config(config, name)


def _preset(name: str) -> str | None:
    """The one of this name, whatever its letter case and punctuation."""

    def letters(text: str) -> str:
        return re.sub(r"[-_. ]", "", text.lower())

    return next((preset for preset in MODEL_PRESETS if letters(preset) == letters(name)), None)


def _read_file(path: Path, name: str) -> Model:
    content = read_bytes(path, MAX_CONFIG_BYTES)
    with about(path):
        config = parse_json(content, _WANTED)
    return read_config(config, name)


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
