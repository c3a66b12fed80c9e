"""The files that every browser fetches. Each is read and compressed once, and all pages share its address."""

import gzip
import mimetypes
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

PLOTLY_SCRIPT = Path(str(files("plotly"))) / "package_data" / "plotly.min.js"
PLOTLY_ASSET = f"plotly-{version('plotly')}.js"
_FOR_EVER = "private, max-age=31536000, immutable"  # for a file whose name changes with its content
_MARIMO_FILES = Path(str(files("marimo"))) / "_static"


@dataclass(frozen=True)
class Asset:
    media_type: str
    compressed: bytes  # by gzip, which every browser takes

    @classmethod
    def of(cls, name: str, content: bytes) -> "Asset":
        media_type = "text/javascript" if name.endswith(".js") else mimetypes.guess_type(name)[0]
        return cls(media_type or "application/octet-stream", gzip.compress(content, 3))

    def response(self, request: Request, caching: str) -> Response:
        headers = {"cache-control": caching, "vary": "accept-encoding"}
        if "gzip" not in request.headers.get("accept-encoding", ""):
            return Response(gzip.decompress(self.compressed), 200, headers, self.media_type)
        return Response(self.compressed, 200, headers | {"content-encoding": "gzip"}, self.media_type)


async def serve_asset(request: Request) -> Response:
    if (name := request.path_params["name"]) not in _paths():
        raise HTTPException(404)
    return _load(name).response(request, _FOR_EVER)


def prepare_assets() -> None:
    """Those that marimo's document names, and plotly. Any other is compressed when it is first asked for."""
    document = (_MARIMO_FILES / "index.html").read_text(encoding="utf-8")
    for name in _paths():
        if name in document or name == PLOTLY_ASSET:
            _load(name)


@cache
def _paths() -> dict[str, Path]:
    """By name. A visitor's text is only ever looked up here, never joined to a path."""
    found = [*(_MARIMO_FILES / "assets").iterdir(), _MARIMO_FILES / "favicon.ico"]
    return {path.name: path for path in found if path.is_file()} | {PLOTLY_ASSET: PLOTLY_SCRIPT}


@cache
def _load(name: str) -> Asset:
    return Asset.of(name, _paths()[name].read_bytes())
