"""Values, dataclasses and arrays as JSON, between a process and its worker. Nothing is pickled."""

import base64
import io
from dataclasses import fields, is_dataclass
from importlib import import_module
from typing import Any

import numpy as np

from tilescope.spec.value import Value


def name_of(thing: Any) -> str:
    return f"{thing.__module__}:{thing.__qualname__}"


def find(name: str) -> Any:
    """The inverse of `name_of`, for our own classes and functions."""
    module, _, attribute = name.partition(":")
    if not module.startswith("tilescope."):
        raise TypeError(f"{name} is not part of Tilescope, so it cannot go to a worker")
    return getattr(import_module(module), attribute)


def encode(thing: Any) -> Any:
    if isinstance(thing, np.ndarray):
        buffer = io.BytesIO()
        np.save(buffer, thing, allow_pickle=False)
        return {"array": base64.b64encode(buffer.getbuffer()).decode()}
    if isinstance(thing, Value):
        return {"class": name_of(type(thing)), "fields": encode(dict(thing))}
    if is_dataclass(thing):
        members = {member.name: getattr(thing, member.name) for member in fields(thing)}
        return {"class": name_of(type(thing)), "fields": encode(members)}
    if isinstance(thing, dict):
        return {"dict": {key: encode(member) for key, member in thing.items()}}
    if isinstance(thing, tuple):
        return {"tuple": [encode(member) for member in thing]}
    if isinstance(thing, list):
        return [encode(member) for member in thing]
    return thing.item() if isinstance(thing, np.generic) else thing


def decode(tree: Any) -> Any:
    match tree:
        case {"array": text}:
            return np.load(io.BytesIO(base64.b64decode(text)), allow_pickle=False)
        case {"class": name, "fields": members}:
            return find(name)(**decode(members))
        case {"dict": members}:
            return {key: decode(member) for key, member in members.items()}
        case {"tuple": members}:
            return tuple(decode(members))
        case list():
            return [decode(member) for member in tree]
    return tree
