"""Serves the notebooks as one app."""

import signal
import socket
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.routing import Route
from starlette.types import ASGIApp

from tilescope.app.access import Access, listen
from tilescope.app.assets import prepare_assets, serve_asset
from tilescope.app.guard import Guard
from tilescope.app.learn.school import prepare_course
from tilescope.app.memory import watch_workers
from tilescope.app.page import PAGES
from tilescope.app.routes import Notebook
from tilescope.app.shipped import shipped
from tilescope.app.turns import share_interpreter
from tilescope.app.workers import shared_workers
from tilescope.run.execution import execute
from tilescope.spec.experiment import Experiment

__all__ = ["build_app", "listen", "run_server", "shipped"]

MAX_SOCKET_MESSAGE_BYTES = 1 << 16  # a page sends none: its events are requests
_KEEP_ALIVE_SECONDS = 75  # longer than a learner's pause between two moves, and than a proxy's own limit


def build_app(pages: dict[str, Path] | None = None, access: Access | None = None) -> ASGIApp:
    """`pages` has the notebook at each path, and is by default the app's own."""
    pages = pages or {path: shipped("notebooks") / f"{title.lower()}.py" for title, path in PAGES.items()}
    notebooks = [
        Notebook(path, file, _prepare_course_soon if path == PAGES["Learn"] else lambda: None)
        for path, file in pages.items()
    ]

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        yield
        for notebook in notebooks:
            await notebook.close()

    routes = [Route("/assets/{name}", serve_asset), *(route for each in notebooks for route in each.routes())]
    return Guard(Starlette(routes=routes, lifespan=lifespan), access or Access())


def run_server(app: ASGIApp, listener: socket.socket) -> None:
    """Until Ctrl-C or SIGTERM, either of which ends as KeyboardInterrupt."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    share_interpreter()
    config = uvicorn.Config(
        app,
        log_level="warning",  # a log of requests would hold the token
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=1,
        ws_max_size=MAX_SOCKET_MESSAGE_BYTES,
    )
    try:
        uvicorn.Server(config).run([listener])
    finally:
        shared_workers().close()


def prepare_for_class() -> None:
    """A class arrives all at once, so its files, the course and every worker are made ready first."""
    prepare_assets()
    prepare_course()
    shared_workers().warm_up(lambda worker: worker.submit(execute, Experiment()))
    threading.Thread(target=watch_workers, daemon=True).start()


@cache
def _prepare_course_soon() -> None:
    threading.Thread(target=prepare_course, daemon=True).start()
