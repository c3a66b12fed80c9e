"""Shares the server's one interpreter among pages, so that a huge plan or simulation holds up nobody else.

Plans and simulations are computed in the server, where they follow a slider at once. Python cannot pause a
thread from outside, so a page's thread looks up at its own function calls, through a trace function. Once it
has computed for a while, it gives way to any page that has computed for less.
"""

import functools
import gc
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from tilescope.app.crowding import note_work
from tilescope.app.memory import LARGE_BYTES, is_server_too_large, server_bytes

_QUICK_SECONDS = 0.1  # work this short never gives way
_SLICE_SECONDS = 0.002  # of longer work, between two looks at who else is waiting
_LONGEST_PAUSE_SECONDS = 0.2  # a paused thread may hold a lock that the others need
_SWITCH_SECONDS = (
    0.0005  # an answer passes through several threads, and each waits this long behind a busy one
)


class Abandoned(BaseException):
    """Ends a turn. Like KeyboardInterrupt, it passes ordinary handlers. Its text is the cause."""


class _Turn:
    def __init__(self, owner: object, is_wanted: Callable[[], bool]) -> None:
        self._owner, self._is_wanted = owner, is_wanted
        self.seconds = 0.0  # of processor time
        self._counted_at, self._next_look = time.thread_time(), time.monotonic() + _QUICK_SECONDS
        self._bytes_before = 0  # of the server, when this first looked up

    def on_call(self, *_: object) -> None:
        if time.monotonic() > self._next_look:
            self._look_up()
            self._next_look = time.monotonic() + _SLICE_SECONDS

    def count(self) -> None:
        before, self._counted_at = self._counted_at, time.thread_time()
        self.seconds += self._counted_at - before
        note_work(self._owner, self._counted_at - before)

    def _look_up(self) -> None:
        self.count()
        self._bytes_before = self._bytes_before or server_bytes()
        if self.seconds < _QUICK_SECONDS:
            return
        if not self._is_wanted():
            raise Abandoned("The page has closed.")
        if server_bytes() - self._bytes_before > LARGE_BYTES and is_server_too_large():
            raise Abandoned(
                "The server has too little memory left for this problem, and others are using it. "
                "Choose a smaller problem or larger tiles."
            )
        deadline = time.monotonic() + _LONGEST_PAUSE_SECONDS
        while self._must_wait() and time.monotonic() < deadline:
            time.sleep(_SLICE_SECONDS)

    def _must_wait(self) -> bool:
        with _lock:
            return any(other.seconds < self.seconds - _QUICK_SECONDS / 2 for other in _turns)


_turns: set[_Turn] = set()
_lock, _installing = threading.Lock(), threading.Lock()


def _trace(tracer: Any) -> None:
    with _installing:  # Python 3.11 refuses a second thread while an audit hook holds up the first
        sys.settrace(tracer)


@contextmanager
def taking_turns(owner: object, is_wanted: Callable[[], bool] = lambda: True) -> Iterator[None]:
    """Around work in the server's process. It raises Abandoned if long work is unwanted, or memory runs out.

    Tracing slows Python code, so work that has the server to itself should do without this.
    """
    turn, tracer = _Turn(owner, is_wanted), sys.gettrace()
    with _lock:
        _turns.add(turn)
    _trace(turn.on_call)
    try:
        yield
    finally:
        _trace(tracer)
        turn.count()
        with _lock:
            _turns.remove(turn)


def share_interpreter() -> None:
    """Sets this process up for many pages at once."""
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()  # or each full collection would stop every page while it walks all the imported modules
    if sys.version_info < (3, 12):
        # Before 3.12, all objects of a class share one lock for each cached property, so every page would
        # wait for one visitor's simulation. This takes the lock away, as 3.12 did.
        no_lock = property(lambda _: nullcontext(), lambda *_: None)
        functools.cached_property.lock = no_lock  # type: ignore[attr-defined]
