"""Request classes, each with its model, strategy and limits, and the router that picks one."""

import os
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilescope.serving.settings import MAX_DRAFT
from tilescope.spec.errors import InputError, suggest
from tilescope.spec.limits import MAX_LENGTH
from tilescope.spec.models import MODEL_PRESETS, Model, load_model
from tilescope.spec.tables import column_name
from tilescope.spec.value import Value, knob

VERSION = 1
MAX_CLASS_BYTES = 1 << 20
_MAX_CLASSES = 1024
_BUILT_IN = Path(__file__).with_name("router.toml")


class RequestClass(Value):
    name: str = knob(..., "What a request calls it", min_length=1, max_length=80)
    model: Model | None = knob(None, "The model that serves it; the main one if not given")
    strategy: Literal["standard", "speculative"] | None = knob(None, "As the server's own if not given")
    draft_tokens: int = knob(5, "Tokens that a speculative step proposes", ge=1, le=MAX_DRAFT)
    max_output: int = knob(MAX_LENGTH, "An answer is cut at this length", ge=1, le=MAX_LENGTH)
    temperature: float | None = knob(None, "For a real model; a replay draws no tokens", ge=0)
    samples: int = knob(1, "Answers to each prompt, which share its pages", ge=1, le=1024)
    context_tokens: int = knob(0, "Retrieved tokens that are added to each prompt", ge=0, le=MAX_LENGTH)
    max_prompt: int | None = knob(None, "It also takes unnamed requests up to this long", ge=1, le=MAX_LENGTH)
    typical_prompt: int = knob(256, "The median prompt of a generated workload", ge=1, le=MAX_LENGTH)

    def drafts(self, default: int) -> int:
        return {None: default, "standard": 0, "speculative": self.draft_tokens}[self.strategy]


STANDARD = RequestClass(name="standard")


def load_classes(source: str | os.PathLike[str]) -> tuple[RequestClass, ...]:
    """A TOML file, or "router" for the built-in office classes."""
    path = _BUILT_IN if source == "router" else Path(source).expanduser()
    try:
        with path.open("rb") as file:
            return parse_classes(file.read(MAX_CLASS_BYTES + 1), path.name, path.parent)
    except OSError as error:
        raise InputError(f"cannot read {source}: {error.strerror}; give a TOML file, or router") from None


def parse_classes(data: bytes, name: str, folder: Path | None = None) -> tuple[RequestClass, ...]:
    """With no `folder` to start paths from, a class may name only a preset model."""
    try:
        if len(data) > MAX_CLASS_BYTES:
            raise InputError(f"it is over {MAX_CLASS_BYTES >> 20} MiB")
        content = tomllib.loads(data.decode("utf-8-sig"))
        entries = content.get("class")
        if content.get("version") != VERSION:
            raise InputError(f"it must start with version = {VERSION}")
        if content.keys() != {"version", "class"} or not isinstance(entries, list):
            raise InputError("after its version, it must hold only [[class]] tables")
        if not 0 < len(entries) <= _MAX_CLASSES:
            raise InputError(f"it must hold from 1 to {_MAX_CLASSES} classes")
        classes = tuple(_read_class(place, entry, folder) for place, entry in enumerate(entries, 1))
        if len({column_name(found.name) for found in classes}) < len(classes):
            raise InputError("two classes have one name; rename one")
    except UnicodeDecodeError:
        raise InputError(f"{name} is not UTF-8 text; save it as UTF-8") from None
    except (InputError, tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{name}: {error}") from None
    return classes


def _read_class(place: int, entry: object, folder: Path | None) -> RequestClass:
    try:
        if not isinstance(entry, dict) or not isinstance(model := entry.get("model", ""), str):
            raise InputError("it must be a table, whose model is a name")
        if model and model not in MODEL_PRESETS:
            if folder is None:
                raise InputError(f"model must be a preset here; {suggest(model, MODEL_PRESETS)}")
            model = str(folder / model) if (folder / model).exists() else model
        if isinstance(entry.get("strategy"), str):
            entry["strategy"] = entry["strategy"].strip().lower()
        return RequestClass(**entry | {"model": load_model(model) if model else None})
    except InputError as error:
        raise InputError(f"class {place}: {error}") from None


def class_named(classes: Sequence[RequestClass], name: str) -> int:
    """Its place, or len(classes) if there is none."""
    names = [column_name(found.name) for found in classes]
    return names.index(column_name(name)) if column_name(name) in names else len(classes)


def route(
    names: Sequence[str], named: ArrayLike, prompts: ArrayLike, classes: Sequence[RequestClass]
) -> NDArray[np.int16]:
    """The place of each request's class, where len(classes) stands for STANDARD.

    For each request, `named` has the place in `names` of what it asks for, and `prompts` its length.
    """
    chosen = np.array([class_named(classes, name) for name in names], np.int16).take(
        np.asarray(named, np.int16)
    )
    for place, found in enumerate(classes):
        if found.max_prompt:
            chosen[(chosen == len(classes)) & (np.asarray(prompts) <= found.max_prompt)] = place
    return chosen
