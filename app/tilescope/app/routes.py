"""Every address that the server answers.

marimo has about a hundred routes, some of which take a file's name. A visitor reaches only the two that a
running page needs, and marimo sees only the parts of the request that those need.
"""

import re
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import marimo
from starlette.datastructures import MutableHeaders, QueryParams
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route, WebSocketRoute
from starlette.types import Message, Receive, Scope, Send

from tilescope.app.assets import PLOTLY_ASSET, Asset
from tilescope.app.guard import VISITOR
from tilescope.app.page import head_html
from tilescope.app.panel import WIDGET_SCRIPT
from tilescope.app.visitors import BROWSER_COOKIE, VISITOR_HEADER

MAX_OPEN_TABS = 250  # of each page
_SESSION_SECONDS = 30  # that a closed tab's session is kept, in case it reconnects
_SOCKET_FIELDS = ("query_params", "cursor")  # the page's link; and, on reconnecting, the last message seen
_MARIMO_SETTINGS = {"display": {"theme": "system"}, "server": {"transport": "websocket"}}
# Fonts, pictures and icons of marimo's own frame, which ours covers; and a worker for its public folder.
_UNUSED = (
    r'<link rel="(preload|manifest|apple-touch-icon)"[^>]*>|<meta property="og:image"[^>]*>'
    r"|<script>\s*if \('serviceWorker' in navigator\).*?</script>"
)


class Notebook:
    """One page: a notebook that marimo runs once for each tab. As an ASGI app, it is the way to marimo."""

    def __init__(self, path: str, file: Path, on_request: Callable[[QueryParams], None] | None) -> None:
        """`on_request` is called when a browser asks for the page, a second or so before it runs."""
        self._path, self._file, self._on_request = path, file, on_request
        builder = marimo.create_asgi_app(quiet=True, session_ttl=_SESSION_SECONDS, html_head=head_html())
        self._marimo = builder.with_app(path=path, root=str(file), middleware=[self._adopt]).build()
        self._document: Asset | None = None
        self._widget = Asset.of("widget.js", WIDGET_SCRIPT.encode())

    def routes(self) -> list[BaseRoute]:
        return [
            Route(f"{self._path}/api/kernel/set_model_value", self, methods=["POST"]),
            WebSocketRoute(f"{self._path}/ws", self),
            Route(f"{self._path}/", self._serve_document),
            Route(f"{self._path}/health", JSONResponse({"status": "healthy"}), methods=["GET"]),
            Route(f"{self._path}/@file/{{name}}.js", self._serve_widget),
        ]

    async def close(self) -> None:
        """An open session would keep the process alive."""
        await self._sessions.shutdown()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A browser names its own session. The visitor's name goes first, so none can name another's."""
        headers, query = MutableHeaders(scope=scope), QueryParams(scope["query_string"])
        named = headers.get("marimo-session-id") if scope["type"] == "http" else query.get("session_id")
        session = f"{scope[VISITOR]}{named}"
        headers["marimo-session-id"], headers[VISITOR_HEADER] = session, scope[VISITOR]
        kept = {name: query[name] for name in _SOCKET_FIELDS if name in query}
        scope["query_string"] = urlencode(kept | {"session_id": session}).encode()
        is_full = len(self._sessions.sessions) >= MAX_OPEN_TABS and session not in self._sessions.sessions
        if scope["type"] == "websocket" and (is_full or not named):
            await send({"type": "websocket.close", "code": 1013})
        else:
            await self._marimo(scope, receive, send)

    def _adopt(self, app: Any) -> Any:
        """marimo shows a page's own app only to a middleware."""
        app.state.config_manager = app.state.config_manager.with_overrides(_MARIMO_SETTINGS)
        self._sessions = app.state.session_manager
        return app

    async def _serve_widget(self, request: Request) -> Response:
        """marimo gives a widget's script a new name in each tab, and ours is the only widget."""
        return self._widget.response(request, "no-cache")

    async def _serve_document(self, request: Request) -> Response:
        if self._on_request:
            self._on_request(request.query_params)
        self._document = self._document or Asset.of("page.html", await self._render(request))
        response = self._document.response(request, "no-cache")
        if not request.scope[VISITOR] and BROWSER_COOKIE not in request.cookies:
            response.set_cookie(BROWSER_COOKIE, secrets.token_hex(12), httponly=True)
        return response

    async def _render(self, request: Request) -> bytes:
        """marimo's document, which is the same for every visitor and link, without this computer's paths."""
        pieces = []

        async def keep(message: Message) -> None:
            pieces.append(message.get("body", b""))

        plain = {"method": "GET", "query_string": b"", "headers": []}
        await self._marimo({**request.scope, **plain}, request.receive, keep)
        html = re.sub(_UNUSED, "", b"".join(pieces).decode(), flags=re.DOTALL)
        html = re.sub(r'"(cwd|lspWorkspace)": .*,\n', r'"\1": null,\n', html).replace(
            str(self._file.parent), ""
        )
        html = re.sub(r'="\./(assets/)?', '="/assets/', html)
        return html.replace(
            "</head>", f'<meta name="plotly" content="/assets/{PLOTLY_ASSET}"></head>'
        ).encode()
