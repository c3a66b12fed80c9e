"""Opens something from one page on another. What a link cannot carry is held here for a while."""

import hashlib
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.numpy

from tilescope.app.blocks import Block
from tilescope.app.panel import Upload
from tilescope.app.workbench.editor import Editor
from tilescope.spec.errors import InputError
from tilescope.spec.experiment import Experiment
from tilescope.spec.experiment_files import to_link

_LONGEST_LINK = 4000  # characters; servers refuse much longer addresses
_KEPT = 16
_PREFIX = "held="
_held: dict[str, tuple[str, bytes]] = {}  # by ticket: a tensor file's name and content, or "" and a link
_lock = threading.Lock()


def workbench_link(key: str, experiment: Experiment) -> Block:
    return _anchor(key, _query(experiment))


def tune_link(key: str, experiment: Experiment) -> Block:
    return _anchor(key, _query(experiment), "Tune this", "/tune/", "button")


def tensors_link(key: str, name: str, tensors: Mapping[str, Any]) -> Block:
    return _anchor(key, _hold(name, safetensors.numpy.save(dict(tensors))))


def open_address(editor: Editor, query: str) -> None:
    """The query is an experiment's link, or a ticket from this module."""
    if not query.startswith(_PREFIX):
        editor.open_link(query)
        return
    if not (held := _held.get(query)):
        raise InputError("this link has expired; open it again from the page that gave it")
    name, content = held
    if not name:
        editor.open_link(content.decode())
        return
    with tempfile.TemporaryDirectory(prefix="tilescope-") as folder:
        (path := Path(folder) / "tensors").write_bytes(content)
        editor.upload_tensors(Upload(name, path))


def _query(experiment: Experiment) -> str:
    link = to_link(experiment)
    return link if len(link) <= _LONGEST_LINK else _hold("", link.encode())


def _hold(name: str, content: bytes) -> str:
    ticket = _PREFIX + hashlib.blake2b(content, digest_size=16).hexdigest()
    with _lock:
        _held[ticket] = _held.pop(ticket, (name, content))
        if len(_held) > _KEPT:
            del _held[next(iter(_held))]
    return ticket


def _anchor(
    key: str, query: str, label: str = "Open in the Workbench", path: str = "/", style: str = "button primary"
) -> Block:
    return Block("anchor", key, {"text": label, "address": f"{path}?{query}", "style": style})
