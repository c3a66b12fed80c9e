"""Ctrl-C ends a command promptly and without a traceback, wherever it lands."""

import os
import signal
import sys
import threading
import time
from typing import Any, NoReturn

INTERRUPTED = 130  # the exit status that shells give to Ctrl-C
_NOTICE_SECONDS = 0.5  # for Python to notice the signal, which it cannot do inside a call to C
_CLEAN_UP_SECONDS = 3.0  # for the command to stop its workers and remove its drafts
_SHOW_CURSOR = b"\x1b[?25h\n"

pressed = threading.Event()


def watch_for_interrupts() -> None:
    """The first Ctrl-C raises KeyboardInterrupt. If that does not end the process soon, a thread does."""
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:  # as for a job that a script put in the background
        return
    # Python's own C handler writes each signal's number to this pipe at once, whatever Python is doing.
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    signal.signal(signal.SIGINT, _interrupt)
    sys.unraisablehook = _report_unraisable
    threading.Thread(target=_enforce, args=(reader,), name="interrupts", daemon=True).start()


def _interrupt(*_: object) -> None:
    if not pressed.is_set():  # a second press must not cut the cleaning up short
        pressed.set()
        raise KeyboardInterrupt


def _enforce(reader: int) -> None:
    # The web server installs a handler of its own, and closes its connections in its own time.
    while os.read(reader, 1)[0] != signal.SIGINT or signal.getsignal(signal.SIGINT) is not _interrupt:
        pass
    if pressed.wait(_NOTICE_SECONDS):
        time.sleep(_CLEAN_UP_SECONDS)
    _exit_now()


def _report_unraisable(unraisable: Any) -> None:
    """Python prints and drops an exception that is raised in a destructor or a callback, and carries on."""
    if isinstance(unraisable.exc_value, KeyboardInterrupt):
        _exit_now()
    sys.__unraisablehook__(unraisable)


def _exit_now() -> NoReturn:
    """Workers end when their pipe closes, and a file that is being saved is still only a draft."""
    if os.isatty(2):
        os.write(2, _SHOW_CURSOR)  # a progress bar hides it
    os._exit(INTERRUPTED)
