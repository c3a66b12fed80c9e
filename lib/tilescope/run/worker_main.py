"""The worker process: `python -m tilescope.run.worker_main`. It speaks JSON lines with a `Worker`."""

import json
import os
import sys
import threading
import time
import traceback
from queue import SimpleQueue
from typing import Any, TextIO

from tilescope.run import wire
from tilescope.spec.errors import InputError

_PROGRESS_SECONDS = 0.05  # between reports


class _Superseded(Exception):
    """A newer request has arrived."""


def main() -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # so that a stray print cannot break a reply
    requests: SimpleQueue[str] = SimpleQueue()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    while True:
        line = requests.get()
        if requests.empty() and (request := json.loads(line)):  # an empty request only stops the last one
            _serve(request, requests, replies)


def _listen(requests: SimpleQueue[str]) -> None:
    for line in sys.stdin:
        if line.endswith("\n"):
            requests.put(line)
    os._exit(0)  # the parent is gone, and nobody wants the result


def _serve(request: dict[str, Any], requests: SimpleQueue[str], replies: TextIO) -> None:
    last_report = 0.0

    def reply(event: str, detail: Any = None) -> None:
        print(json.dumps([request["id"], event, detail]), file=replies, flush=True)

    def progress(stage: str, share: float) -> None:
        nonlocal last_report
        if not requests.empty():
            raise _Superseded
        if time.monotonic() - last_report > _PROGRESS_SECONDS:
            last_report = time.monotonic()
            reply("progress", [stage, float(share)])

    reply("started")
    try:
        arguments, options = wire.decode(request["arguments"])
        reply("result", wire.encode(wire.find(request["function"])(*arguments, **options, progress=progress)))
    except _Superseded:
        reply("stopped")
    except InputError as error:
        reply("refused", str(error))
    except Exception as error:
        traceback.print_exc()
        reply("failed", f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
