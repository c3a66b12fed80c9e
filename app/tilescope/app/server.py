"""Serves the notebooks as one app."""

import signal
import socket
import sys
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from importlib import import_module

import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import QueryParams
from starlette.routing import Route
from starlette.types import ASGIApp

from tilescope.app.access import Access
from tilescope.app.assets import prepare_assets, serve_asset
from tilescope.app.figures import base_figure
from tilescope.app.guard import Guard
from tilescope.app.learn.school import prepare_course
from tilescope.app.marimo_caches import install_caches
from tilescope.app.memory import watch_workers
from tilescope.app.page import PAGES
from tilescope.app.routes import Notebook
from tilescope.app.shipped import shipped
from tilescope.app.turns import share_interpreter
from tilescope.app.workers import shared_workers
from tilescope.run.execution import execute
from tilescope.spec.experiment import Experiment

_MAX_SOCKET_MESSAGE_BYTES = 1 << 16  # a page sends none: its events are requests
_KEEP_ALIVE_SECONDS = 75  # longer than a learner's pause between two moves, and than a proxy's own limit


def build_app(access: Access) -> ASGIApp:
    install_caches()
    notebooks = [
        Notebook(path, shipped("notebooks") / f"{title.lower()}.py", _PREPARATIONS.get(title))
        for title, path in PAGES.items()
    ]

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        yield
        for notebook in notebooks:
            await notebook.close()

    routes = [Route("/assets/{name}", serve_asset), *(route for each in notebooks for route in each.routes())]
    return Guard(Starlette(routes=routes, lifespan=lifespan), access)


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
        ws_max_size=_MAX_SOCKET_MESSAGE_BYTES,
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


def _prepare_gently(query: QueryParams) -> None:
    """For a server that expected no class. It takes a fifth of the time, and leaves the rest to visitors."""
    threading.Thread(target=prepare_course, args=[query.get("page", ""), 4], daemon=True).start()


def _load_early(module: str, _: QueryParams) -> None:
    """A page's code and plotly's, which its first visitor would wait for, while the browser loads its own."""

    def load() -> None:
        import_module(module)
        base_figure({}, {}).add_scatter().to_json()

    if module not in sys.modules:
        threading.Thread(target=load, daemon=True).start()


_PREPARATIONS: dict[str, Callable[[QueryParams], None]] = {
    "Tune": partial(_load_early, "tilescope.app.tune.page"),
    "Serve": partial(_load_early, "tilescope.app.serve.page"),
    "Learn": _prepare_gently,
}
