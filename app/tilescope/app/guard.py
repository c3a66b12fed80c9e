"""Keeps other sites and people without the token away from the app, and the app away from other sites."""

from html import escape
from urllib.parse import quote, unquote_plus, urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tilescope.app.access import Access

MAX_REQUEST_BYTES = 8 << 20  # holds one piece of an upload, which is 4 MiB before base64
VISITOR = "tilescope.visitor"  # in a request's scope: who sent it; "" on a server with no token
_RESPONSE_HEADERS = {
    "content-security-policy": "default-src 'self' 'unsafe-inline' 'unsafe-eval' blob: data:; "
    "frame-ancestors 'self'; form-action 'self'",
    "referrer-policy": "strict-origin",
    "x-content-type-options": "nosniff",
}
_TOKEN_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>Tilescope needs a token</title>
<body style="font: 16px/1.5 system-ui, sans-serif; max-width: 34em; margin: 15vh auto; padding: 0 1em">
<h1>{heading}</h1>
<p>Ask whoever started this server for its link, which ends in
<code style="white-space: nowrap">?token=…</code>, and open that.
Or paste the token here. This browser then stays signed in until it closes.</p>
<form>{kept}<input name="token" type="password" aria-label="Token" size="32" required autofocus>
<button>Open Tilescope</button></form>
"""


class Guard:
    """Every request and socket passes through this."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_RESPONSE_HEADERS)
            await send(message)

        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        request = HTTPConnection(scope)
        scope[VISITOR] = self._visitor(request)
        answer = self._if_foreign(request) or self._if_signing_in(request) or _if_too_large(request)
        if answer and scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})
        else:
            await (answer or self._app)(scope, receive, send_with_headers)

    def _visitor(self, request: HTTPConnection) -> str:
        if not self._access.token:
            return ""
        return self._access.visitor_in(request.cookies.get(_cookie_name(request), ""))

    def _if_foreign(self, request: HTTPConnection) -> Response | None:
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        if not self._access.knows_host(host, arrived_at=request.scope["server"][0]):
            return PlainTextResponse(
                "Tilescope does not answer to this name. Open the address that it printed, "
                "or start it with --public-url and this address.",
                403,
            )
        if origin is not None and not self._access.knows_origin(origin, host):
            return PlainTextResponse("Tilescope refuses requests from other sites.", 403)
        return None

    def _if_signing_in(self, request: HTTPConnection) -> Response | None:
        """A link's token is traded for a cookie, and leaves the address before any page loads."""
        given = request.query_params.get("token") if request.scope["query_string"] else None
        is_admitted = bool(request.scope[VISITOR]) or not self._access.token
        if given is None:
            return None if is_admitted else _token_page(request, "This Tilescope needs a token")
        if not is_admitted and not self._access.is_token(given.strip()):
            return _token_page(request, "That token is not this server's")
        response = RedirectResponse(_without_token(request), 303, {"cache-control": "no-store"})
        if not is_admitted:
            # Not "strict", which would withhold the cookie when a link is followed from a course's web page.
            cookie, secure = self._access.new_cookie(), self._came_by_https(request)
            response.set_cookie(_cookie_name(request), cookie, httponly=True, samesite="lax", secure=secure)
        return response

    def _came_by_https(self, request: HTTPConnection) -> bool:
        public = urlsplit(self._access.public_url)
        by_proxy = request.headers["host"].lower() == public.netloc or "x-forwarded-proto" in request.headers
        return public.scheme == "https" and by_proxy


def _cookie_name(request: HTTPConnection) -> str:
    """Servers on one computer share their cookies, whatever their ports."""
    return f"tilescope-{request.scope['server'][1]}"


def _without_token(request: HTTPConnection) -> str:
    """The rest of the query stays as written. The path has one leading slash: two would name a site."""
    fields = request.scope["query_string"].decode("latin-1").split("&")
    query = "&".join(field for field in fields if unquote_plus(field.partition("=")[0]) != "token")
    path = quote("/" + request.scope["path"].lstrip("/"))
    return f"{path}?{query}" if query else path


def _token_page(request: HTTPConnection, heading: str) -> Response:
    """Its form keeps the rest of the query, so a shared link still opens what it names."""
    kept = "".join(
        f'<input type="hidden" name="{escape(name)}" value="{escape(value)}">'
        for name, value in request.query_params.multi_items()
        if name != "token"
    )
    return HTMLResponse(_TOKEN_PAGE.format(heading=heading, kept=kept), 403, {"cache-control": "no-store"})


def _if_too_large(request: HTTPConnection) -> Response | None:
    """Judged by the headers, before any of the body is read."""
    if "transfer-encoding" in request.headers:
        return PlainTextResponse("A request must state its length.", 411)
    if int(request.headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
        return PlainTextResponse(f"A request may hold at most {MAX_REQUEST_BYTES:,} bytes.", 413)
    return None
