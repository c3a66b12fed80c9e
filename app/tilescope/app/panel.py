"""The one widget: it draws a list of blocks, and stays in the page while they change."""

import hashlib
import json
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import anywidget
import numpy as np
import traitlets

from tilescope.app.assets import PLOTLY_SCRIPT
from tilescope.app.blocks import Block
from tilescope.app.theme import COLOURS, css_variables
from tilescope.spec.errors import InputError
from tilescope.spec.reading import about, decode_text

STATIC = Path(__file__).with_name("static")
_MOST_EVENTS = 256  # in a batch, which holds what one person did while the last was answered
_LARGE_ARRAY_BYTES = 1 << 15  # larger ones travel deflated: a long timeline shrinks twentyfold
_SCRIPTS = (
    "dom",
    "canvas",
    "controls",
    "content",
    "grid",
    "timeline",
    "plot",
    "graph",
    "learn",
    "channel",
    "panel",
)


def _bundle() -> str:
    """A widget is one module, so ours are joined, each after those that it imports."""
    source = "\n".join((STATIC / f"{name}.js").read_text(encoding="utf-8") for name in _SCRIPTS)
    body = re.sub(r"^import .*;$|^export (?!default)", "", source, flags=re.MULTILINE)
    return f"const COLOURS = {json.dumps(COLOURS)};\n{body}"


WIDGET_SCRIPT = _bundle()


@dataclass(frozen=True)
class Upload:
    """A file from the visitor. `name` is only a label, and `path` is gone after the handler returns."""

    name: str
    path: Path

    def text(self) -> str:
        with about(self.name):
            return decode_text(self.path.read_bytes())


@dataclass(frozen=True)
class Download:
    """A handler returns this to have the browser save it."""

    name: str
    content: str | bytes


class Panel(anywidget.AnyWidget):
    """A block's `on` is called with the value that the visitor gave it.

    The browser sends one batch of events and merges later ones until `show` answers, so a dragged slider
    never builds a backlog. `dispatch` may move their handling to another thread.
    """

    _esm = WIDGET_SCRIPT
    _css = f".panel {{{css_variables()}}}\n" + "\n".join(
        (STATIC / f"{name}.css").read_text(encoding="utf-8") for name in ("panel", "controls", "learn")
    )
    tree = traitlets.Unicode().tag(sync=True)
    arrays = traitlets.Dict().tag(sync=True)  # bytes by digest, so they are sent only when one changes
    answered = traitlets.Unicode("").tag(sync=True)

    def __init__(self, blocks: Sequence[Block] = (), role: str = "") -> None:
        super().__init__(tree=json.dumps({"role": role, "blocks": []}))
        self.dispatch: Callable[[Callable[[], None], bool], None] = self._run_now
        self._role, self._received, self._handled = role, "", ""
        self._blocks: Sequence[Block] = ()
        self._handlers: dict[str, Block] = {}
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self.on_msg(self._receive)
        self.show(blocks)

    def show(self, blocks: Sequence[Block]) -> None:
        handlers: dict[str, Block] = {}
        arrays: dict[str, bytes] = {}

        def encode(thing: Any) -> Any:
            if isinstance(thing, Block):
                if thing.on:
                    handlers[thing.key] = thing
                return {"type": thing.type, "key": thing.key, "live": bool(thing.on), **thing.fields}
            if isinstance(thing, np.ndarray):
                content = thing.tobytes()
                digest = hashlib.sha1(content, usedforsecurity=False).hexdigest()
                if len(content) > _LARGE_ARRAY_BYTES:
                    digest += ".deflated"
                    content = self.arrays.get(digest) or zlib.compress(content, level=1)
                arrays[digest] = content
                return {"array": digest, "dtype": thing.dtype.name}
            return thing.item()

        tree = json.dumps({"role": self._role, "blocks": list(blocks)}, default=encode, allow_nan=False)
        self._blocks, self._handlers = blocks, handlers
        with self.hold_sync():
            self.tree, self.arrays, self.answered = tree, arrays, self._handled

    def give_up(self, blocks: Sequence[Block] | None) -> None:
        """Answers the browser's batch, though it was not all handled. With None, the old blocks stay."""
        self._handled = self._received
        self.show(self._blocks if blocks is None else blocks)

    def trigger(self, key: str, value: Any = None) -> None:
        """Does what the visitor's use of a block does. A block that has since gone is ignored."""
        block = self._handlers.get(key)
        if block and block.on and isinstance(reply := block.on(value), Download):
            content = reply.content.encode() if isinstance(reply.content, str) else reply.content
            self.send({"download": reply.name}, [content])

    def set_state(self, sync_data: Any) -> None:
        """A browser sends events only. It may set no trait."""

    def close(self) -> None:
        if folder := getattr(self, "_folder", None):
            folder.cleanup()
        if self.comm:
            self.layout.close()  # a widget of its own, which ipywidgets would keep for ever
        super().close()

    def _run_now(self, action: Callable[[], None], by_visitor: bool) -> None:
        try:
            action()
        finally:
            self.show(self._blocks)

    def _receive(self, _: Any, message: dict[str, Any], buffers: list[Any]) -> None:
        if message.get("need") == "plotly":  # in a notebook, where it is no asset of our server
            self.send({"plotly": True}, [PLOTLY_SCRIPT.read_bytes()])
            return
        batch, events = str(message["batch"]), message["events"][:_MOST_EVENTS]
        # The browser sends a batch again if its answer is slow. Keeping one at a time bounds memory.
        if batch == self._received or self._handled != self._received:
            return
        self._received = batch
        try:
            for event in events:
                self.dispatch(partial(self._handle, event, buffers), True)
        finally:
            self.dispatch(partial(setattr, self, "_handled", batch), False)

    def _handle(self, event: dict[str, Any], buffers: list[Any]) -> None:
        block = self._handlers.get(event["key"])
        if block and block.type == "upload":
            self._receive_piece(block, event["value"], buffers)
        else:
            self.trigger(event["key"], event.get("value"))

    def _receive_piece(self, block: Block, piece: dict[str, Any], buffers: list[Any]) -> None:
        """A file comes in pieces, which go to disk."""
        name, size, limit = str(piece["name"])[:120], int(piece["size"]), block.fields["limit"]
        if size > limit:
            raise InputError(f"{name} holds {size:,} bytes, and the limit is {limit:,}")
        self._folder = self._folder or tempfile.TemporaryDirectory(prefix="tilescope-")
        path = Path(self._folder.name) / "upload"
        if size - int(piece["offset"]) > shutil.disk_usage(path.parent).free // 2:
            path.unlink(missing_ok=True)
            raise InputError(f"{name} holds {size:,} bytes, and the server has no room for it just now")
        with path.open("ab" if piece["offset"] else "wb") as file:
            if file.tell() != piece["offset"] or file.tell() + sum(map(len, buffers)) > size:
                raise InputError(f"{name} did not arrive whole; choose it again")
            file.writelines(buffers)
            complete = file.tell() == size
        if complete:
            try:
                self.trigger(block.key, Upload(name, path))
            finally:
                path.unlink(missing_ok=True)
