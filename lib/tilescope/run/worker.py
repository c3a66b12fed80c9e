"""Runs slow work in a long-lived process, so that it can be stopped and a crash ends nothing else."""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, Self, TypeVar

from tilescope.run import wire
from tilescope.run.progress import Progress, quiet
from tilescope.spec.errors import InputError

_Result = TypeVar("_Result")


class WorkerError(RuntimeError):
    """The work failed, or its process died. The next request starts afresh."""


class Worker:
    """One request at a time, and the newest wins. The process keeps its data from one request to the next.

    Work stops at its next progress report. If none comes within `grace` seconds, the process is replaced.
    """

    def __init__(self, grace: float = 2.0, defaults: Mapping[str, str] | None = None) -> None:
        """`defaults` are for variables that this process's environment does not set."""
        self._grace, self._defaults = grace, defaults or {}
        self._lock = threading.RLock()
        self._process: subprocess.Popen[str] | None = None
        self._number = 0  # of the newest request
        self._running: int | None = None  # the request that the process is busy with
        self._future: Future[Any] = Future()
        self._future.cancel()
        self._progress: Progress = quiet
        self._request = ""
        self._resent = False

    def submit(
        self, function: Callable[..., _Result], /, *arguments: Any, progress: Progress = quiet, **options: Any
    ) -> Future[_Result]:
        """Calls a function of Tilescope that takes `progress`, such as `execute`, and cancels the last call.

        `progress` is called on another thread. The future raises InputError for bad input, or WorkerError.
        """
        call = {"function": wire.name_of(function), "arguments": wire.encode([arguments, options])}
        with self._lock:
            request = json.dumps(call | {"id": self._number + 1})
            self._supersede()
            self._future, self._progress, self._request, self._resent = Future(), progress, request, False
            self._send(request)
            return self._future

    def stop(self) -> None:
        with self._lock:
            self._supersede()
            if self._process:
                self._send("{}")

    def close(self) -> None:
        with self._lock:
            self._future.cancel()
            process, self._process, self._running = self._process, None, None
        if process:
            process.kill()
            process.wait()

    @property
    def pid(self) -> int | None:
        process = self._process
        return process.pid if process else None

    @property
    def is_busy(self) -> bool:
        """Also with work that was stopped, and has not noticed yet."""
        return self._running is not None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _supersede(self) -> None:
        if self._number and (self._future.cancel() or self._running):
            timer = threading.Timer(self._grace, self._kill_if_stuck, [self._number])
            timer.daemon = True
            timer.start()
        self._number += 1

    def _kill_if_stuck(self, superseded: int) -> None:
        with self._lock:
            if self._process and self._running is not None and self._running <= superseded:
                self._process.kill()

    def _send(self, line: str) -> None:
        if self._process is None:
            # -P keeps the user's folder off the import path. A session of its own keeps Ctrl-C away.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tilescope.run.worker_main"],
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True,
                env={**self._defaults, **os.environ},
            )  # fmt: skip
            threading.Thread(target=self._listen, args=(self._process,), daemon=True).start()
        with suppress(BrokenPipeError):  # it has just died, and `_listen` will send this again
            print(line, file=self._process.stdin, flush=True)

    def _listen(self, process: subprocess.Popen[str]) -> None:
        assert process.stdin and process.stdout
        with process.stdout:
            for line in process.stdout:
                with self._lock:
                    if process is self._process and line.endswith("\n"):
                        self._receive(*json.loads(line))
        status = process.wait()
        with self._lock:
            with suppress(BrokenPipeError):
                process.stdin.close()
            if process is self._process:
                self._recover(status)

    def _receive(self, number: int, event: str, detail: Any) -> None:
        self._running = number if event in ("started", "progress") else None
        if number != self._number or self._future.done():
            return
        future = self._future
        try:
            if event == "progress":
                self._progress(*detail)
            elif event == "result":
                future.set_result(wire.decode(detail))
            elif event in ("refused", "failed"):
                raise (InputError if event == "refused" else WorkerError)(detail)
        except Exception as error:  # the caller's `progress` may raise too, and this thread must go on
            with suppress(InvalidStateError):
                future.set_exception(error)
            if event == "progress" and future is self._future:
                self.stop()

    def _recover(self, status: int) -> None:
        died_on, self._process, self._running = self._running, None, None
        if self._future.done():
            return
        if died_on == self._number or self._resent:
            cause = f"signal {-status}" if status < 0 else f"status {status}"
            cause += ", perhaps for lack of memory" * (status == -signal.SIGKILL)
            self._future.set_exception(WorkerError(f"the worker process ended with {cause}; run it again"))
        else:
            self._resent = True
            self._send(self._request)
