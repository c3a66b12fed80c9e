"""Serves the notebooks as one app, on loopback."""

import errno
import signal
import socket
from pathlib import Path
from typing import Any

import marimo
import uvicorn
from starlette.types import ASGIApp

from tilescope.app.guard import Guard
from tilescope.app.jobs import shared_workers
from tilescope.app.page import PAGES, head_html
from tilescope.app.shipped import shipped
from tilescope.spec.errors import InputError

HOST, DEFAULT_PORT = "127.0.0.1", 8750
_PORTS_TRIED = 20
_SESSION_SECONDS = 30  # that a closed tab's session is kept, in case it reconnects
_session_managers: list[Any] = []


def build_app(pages: dict[str, Path] | None = None) -> ASGIApp:
    pages = pages or {path: shipped("notebooks") / f"{title.lower()}.py" for title, path in PAGES.items()}
    builder = marimo.create_asgi_app(quiet=True, session_ttl=_SESSION_SECONDS, html_head=head_html())
    for path, notebook in pages.items():
        builder = builder.with_app(path=path, root=str(notebook), middleware=[_adopt])
    return Guard(builder.build())


def listen(port: int | None) -> socket.socket:
    """With no port named, the first free one from the default on. Port 0 is any free one."""
    if port is not None and not 0 <= port < 1 << 16:
        raise InputError(f"port is {port}, but must be from 0 to 65535")
    for tried in [*range(DEFAULT_PORT, DEFAULT_PORT + _PORTS_TRIED), 0] if port is None else [port]:
        try:
            return socket.create_server((HOST, tried))
        except OSError as error:
            cause = "is in use" if error.errno == errno.EADDRINUSE else f"cannot be used ({error.strerror})"
    raise InputError(f"port {tried} {cause}; give another with --port, or leave that out")


def run_server(app: ASGIApp, listener: socket.socket) -> None:
    """Until Ctrl-C or SIGTERM, either of which ends as KeyboardInterrupt."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1)
    try:
        _Server(config).run([listener])
    finally:
        shared_workers().close()


class _Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        for manager in _session_managers:  # an open session would keep the process alive
            await manager.shutdown()


def _adopt(app: Any) -> Any:
    """marimo shows a page's own app only to a middleware."""
    app.state.config_manager = app.state.config_manager.with_overrides({"display": {"theme": "system"}})
    _session_managers.append(app.state.session_manager)
    return app
