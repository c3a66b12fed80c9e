"""What every reader of a user's file shares: a size limit, text, TOML, JSON, keys and the version.

These messages do not name the file. A reader works inside `about(path)`, which puts the name in front.
"""

import io
import json
import os
import re
import tomllib
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tilescope.spec.errors import InputError

FilePath = str | os.PathLike[str]


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Opens the message of any InputError with its subject, such as a file's name."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject}: {error}") from None


def read_bytes(path: FilePath, limit: int) -> bytes:
    """Of a file or a pipe. No more than `limit` bytes are taken in. Its messages do name the file."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe
            content = file.read((size or limit) + 1) if size <= limit else b""
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except ValueError:
        raise InputError(f"cannot read {os.fspath(path)!r}: no file can have that name") from None
    with about(path):
        check_size(max(size, len(content)), limit)
    return content


def check_size(size: int, limit: int) -> None:
    if size > limit:
        most = f"{limit >> 20:,} MiB" if limit >> 20 else f"{limit:,} bytes"
        raise InputError(f"it is over {most}, the limit for this kind of file; check it, or give a part")


def decode_text(content: bytes) -> str:
    """UTF-8, with or without a byte-order mark. Every kind of line end becomes a newline."""
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise InputError("it is not UTF-8 text; save it as UTF-8 (in a spreadsheet, as CSV UTF-8)") from None


def parse_toml(content: str | bytes) -> dict[str, Any]:
    text = content if isinstance(content, str) else decode_text(content)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        line = re.search(r"at line (\d+)", str(error))
        shown = _show_line(text, int(line[1])) if line else ""
        raise InputError(f"it is not valid TOML: {error}{shown}") from None


def parse_json(content: bytes, wanted: str) -> dict[str, Any]:
    """A JSON object. `wanted` says, for messages, which file the user should give."""
    try:
        document = json.loads(content)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}{_show_line(error.doc, error.lineno)}"
        fix = f"give {wanted}, with no comments and no comma after a last item"
        raise InputError(f"it is not JSON: {error.msg} at {place}; {fix}") from None
    except (ValueError, RecursionError):
        raise InputError(f"it is not JSON text in Unicode; give {wanted}") from None
    if not isinstance(document, dict):
        raise InputError(f"it does not hold a JSON object; give {wanted}")
    return document


def _show_line(text: str, number: int) -> str:
    """With escapes, so that a no-break space or a curly quote can be seen."""
    line = text.split("\n", number)[number - 1].strip(" \t\r")
    return f", in {line!a}" if 0 < len(line) <= 80 else ""


def plain_name(name: str) -> str:
    """The one spelling of a key or a column: "Tile M" and "tile-m" are tile_m, "Time (µs)" is time_us."""
    lowered = unicodedata.normalize("NFKC", name).lower().replace("\N{GREEK SMALL LETTER MU}", "u")
    return re.sub(r"[\W_]+", "_", lowered).strip("_")


def plain_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    """The table with each of its own keys as a `plain_name`."""
    plain: dict[str, Any] = {}
    for key, value in table.items():
        if (name := plain_name(key)) in plain:
            raise InputError(f"{name} is given twice; keep one")
        plain[name] = value
    return plain


def check_version(found: object, current: int, key: str = "version") -> None:
    """`found` is what a file gives as its format's version, or None."""
    if found is None:
        raise InputError(f"{key} is missing; put {key} = {current} at the start")
    number = re.fullmatch(r"(\d{1,9})(\.0)?", str(found).strip())
    if number and int(number[1]) > current:
        raise InputError(
            f"{key} is {number[1]}, so a newer Tilescope wrote it; this one reads {key} {current}. Upgrade it"
        )
    if not number or int(number[1]) != current:
        raise InputError(f"{key} is {found!r:.20}, but this release reads {key} = {current}")
