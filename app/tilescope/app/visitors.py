"""Who opened a page. On a server with a token, each browser is a visitor, whose files no other one sees."""

import tempfile
from functools import cache
from pathlib import Path

import marimo as mo

VISITOR_HEADER = "tilescope-visitor"  # the server sets it on each request, whatever the browser sent
BROWSER_COOKIE = "tilescope-browser"  # tells browsers apart on a server with no token


def current_visitor() -> str:
    """In a notebook's cell: who opened the page. It is "" if the server has no token, and so one user."""
    request = mo.app_meta().request
    return request.headers.get(VISITOR_HEADER, "") if request else ""


def current_browser() -> str:
    """Like `current_visitor`, but browsers differ even with no token. It is "" if one keeps no cookies."""
    request = mo.app_meta().request
    return current_visitor() or (request.cookies.get(BROWSER_COOKIE, "") if request else "")


def tuning_store(visitor: str) -> Path | None:
    """A visitor's own store, which lasts until the server stops. None, for the user's usual one, without."""
    return Path(_folder().name) / f"{visitor}.sqlite" if visitor else None


@cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="tilescope-")
