"""Writing a file so that an interrupted save leaves the old one whole."""

import os
import shutil
import tempfile
from pathlib import Path

from tilescope.spec.errors import InputError


def save_text(path: str | os.PathLike[str], text: str) -> None:
    target = Path(path).expanduser()
    try:
        if target.exists() and not target.is_file():  # such as /dev/stdout, which must not be replaced
            target.write_text(text, encoding="utf-8")
            return
        target = target.resolve()
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            draft = Path(folder) / target.name
            with draft.open("w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
