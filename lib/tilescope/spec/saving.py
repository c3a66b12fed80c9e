"""Writing a file so that an interrupted save leaves the old one whole."""

import os
import shutil
import tempfile
from pathlib import Path

from tilescope.spec.errors import InputError


def save_text(path: str | os.PathLike[str], text: str) -> None:
    save_bytes(path, text.encode())


def save_bytes(path: str | os.PathLike[str], content: bytes) -> None:
    target = Path(path).expanduser()
    try:
        if target.exists() and not target.is_file():  # such as /dev/stdout, which must not be replaced
            target.write_bytes(content)
            return
        target = target.resolve()
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            draft = Path(folder) / target.name
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
