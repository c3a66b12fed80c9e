"""Request classes, each with its model, strategy and limits, and the router that picks one."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilescope.serving.settings import MAX_DRAFT, Policy
from tilescope.spec.errors import InputError, suggest
from tilescope.spec.limits import MAX_LENGTH
from tilescope.spec.models import MODEL_PRESETS, Model, load_model
from tilescope.spec.reading import (
    FilePath,
    about,
    check_version,
    parse_toml,
    plain_keys,
    plain_name,
    read_bytes,
)
from tilescope.spec.value import Value, knob

VERSION = 1
MAX_CLASS_BYTES = 1 << 20
_MAX_CLASSES = 1024
_BUILT_IN = Path(__file__).with_name("router.toml")


class RequestClass(Value):
    """How one kind of request is served."""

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

    def drafts(self, policy: Policy) -> int:
        """The draft tokens in each step of such a request."""
        if policy.batching == "static" or self.strategy == "standard":
            return 0
        return self.draft_tokens if self.strategy == "speculative" else policy.draft_tokens


STANDARD = RequestClass(name="standard")


def load_classes(source: FilePath) -> tuple[RequestClass, ...]:
    """A TOML file, or "router" for the built-in office classes."""
    path = _BUILT_IN if source == "router" else Path(os.path.expanduser(source))
    return parse_classes(read_bytes(path, MAX_CLASS_BYTES), path.name, path.parent)


def parse_classes(content: bytes, name: str, folder: Path | None = None) -> tuple[RequestClass, ...]:
    """Reads a file's content. With no `folder` to start paths from, a class may name only a preset model."""
    with about(name):
        document = plain_keys(parse_toml(content))
        check_version(document.pop("version", None), VERSION)
        entries = document.pop("class", None)
        if document or not isinstance(entries, list):
            raise InputError("after its version, it must hold only [[class]] tables")
        if not 0 < len(entries) <= _MAX_CLASSES:
            raise InputError(f"it must hold from 1 to {_MAX_CLASSES} classes")
        classes = tuple(_read_class(place, entry, folder) for place, entry in enumerate(entries, 1))
        if len({plain_name(found.name) for found in classes}) < len(classes):
            raise InputError("two classes have one name; rename one")
    return classes


def _read_class(place: int, entry: object, folder: Path | None) -> RequestClass:
    with about(f"class {place}"):
        if not isinstance(entry, dict):
            raise InputError("it must be a [[class]] table")
        fields = plain_keys(entry)
        if isinstance(strategy := fields.get("strategy"), str):
            fields["strategy"] = strategy.strip().lower()
        if model := fields.pop("model", ""):
            fields["model"] = _read_model(str(model).strip(), folder)
        return RequestClass(**fields)


def _read_model(name: str, folder: Path | None) -> Model:
    if name.lower() in MODEL_PRESETS:
        return load_model(name.lower())
    if folder is None:
        raise InputError(f"model must be a preset here; {suggest(name, MODEL_PRESETS)}")
    return load_model(folder / name if os.path.exists(folder / name) else name)


def class_named(classes: Sequence[RequestClass], name: str) -> int:
    """The place of the class with this name, or len(classes) if there is none."""
    names = [plain_name(found.name) for found in classes]
    return names.index(plain_name(name)) if plain_name(name) in names else len(classes)


def route(
    names: Sequence[str], named: ArrayLike, prompts: ArrayLike, classes: Sequence[RequestClass]
) -> NDArray[np.int16]:
    """The place of each request's class, where len(classes) stands for STANDARD.

    For each request, `named` has the place in `names` of what it asks for, and `prompts` its length.
    """
    places = np.array([class_named(classes, name) for name in names], np.int16)
    chosen: NDArray[np.int16] = places[np.asarray(named, np.int16)]
    for place, found in enumerate(classes):
        if found.max_prompt:
            chosen[(chosen == len(classes)) & (np.asarray(prompts) <= found.max_prompt)] = place
    return chosen
