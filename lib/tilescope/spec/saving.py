"""Writing a file so that an interrupted save leaves the old one whole."""

import os
import shutil
import tempfile
from pathlib import Path

from tilescope.spec.errors import InputError
from tilescope.spec.reading import FilePath


def check_writable(path: FilePath) -> None:
    """Refuses a path that cannot be saved to. A command asks before its work, so that none is lost."""
    target = os.path.realpath(os.path.expanduser(path))
    if os.path.isdir(target):
        raise InputError(f"cannot write {path}: it is a folder; name a file")
    if not os.path.isdir(folder := os.path.dirname(target)):
        raise InputError(f"cannot write {path}: there is no folder {folder}")
    if not os.access(target if os.path.exists(target) else folder, os.W_OK) and not _is_stream(path):
        raise InputError(f"cannot write {path}: it is read-only; name another file")


def save_text(path: FilePath, text: str) -> None:
    save_bytes(path, text.encode(errors="replace"))  # a file's name, quoted in the text, may not be Unicode


def save_bytes(path: FilePath, content: bytes) -> None:
    """Writes a draft beside the file, and renames it when it is whole."""
    check_writable(path)
    target = Path(os.path.expanduser(path))
    try:
        if _is_stream(target):
            target.write_bytes(content)
            return
        target = target.resolve()
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=target.parent) as folder:
            draft = Path(folder) / target.name
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def _is_stream(path: FilePath) -> bool:
    """Such as a pipe or /dev/stdout, which must be written to and not replaced."""
    return os.path.exists(path) and not os.path.isfile(path)
