"""Keeps a shared server from running out of memory, which would stop every visitor."""

import time
from collections.abc import Iterable
from contextlib import suppress

import psutil

LARGE_BYTES = 256 << 20  # work that has taken less is not the cause of a shortage
_RESERVE_BYTES = 1 << 30
_WATCH_SECONDS = 0.1  # in which a process can fill about a third of the reserve


def server_bytes() -> int:
    return _bytes_of(psutil.Process())


def is_server_too_large() -> bool:
    """The workers need memory too, so the server's own process may take a quarter."""
    return _is_short() or server_bytes() > psutil.virtual_memory().total // 4


def watch_workers() -> None:
    """For ever. It ends a worker before the system has to swap, or to choose a process itself."""
    while True:
        time.sleep(_WATCH_SECONDS)
        if _is_short():
            end_largest(psutil.Process().children())


def end_largest(processes: Iterable[psutil.Process]) -> None:
    """If it is large. Its job fails with a message, and the next job starts a new worker."""
    with suppress(psutil.NoSuchProcess):
        largest = max(processes, key=_bytes_of, default=None)
        if largest and _bytes_of(largest) > LARGE_BYTES:
            largest.kill()


def _bytes_of(process: psutil.Process) -> int:
    return int(process.memory_info().rss)


def _is_short() -> bool:
    return bool(psutil.virtual_memory().available < _RESERVE_BYTES)
