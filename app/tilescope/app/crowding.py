"""Notes who computes at the same time, so that a timing taken beside another visitor's work is marked."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

# Others' work disturbs a run if it lasts this share of the run, or this long: a long run times only a part.
_DISTURBING_SHARE, _DISTURBING_SECONDS = 0.1, 0.05


@dataclass(eq=False)
class Run:
    """A stretch of work that may take timings. `crowded` is known once it has ended."""

    owner: object
    started: float = field(default_factory=time.monotonic)
    others_seconds: float = 0.0  # for which others computed meanwhile
    crowded: bool = False


_runs: set[Run] = set()
_lock = threading.Lock()


@contextmanager
def computing(owner: object) -> Iterator[Run]:
    with _lock:
        _runs.add(run := Run(owner))
    try:
        yield run
    finally:
        with _lock:
            _runs.remove(run)
            now = time.monotonic()
            for other in _runs:
                together = (now - max(run.started, other.started)) * (other.owner is not owner)
                run.others_seconds += together
                other.others_seconds += together
        harmless = min(_DISTURBING_SECONDS, _DISTURBING_SHARE * (now - run.started))
        run.crowded = run.others_seconds > harmless


def note_work(owner: object, seconds: float) -> None:
    """For work in the server's own process, which takes no timings but disturbs those of others."""
    with _lock:
        for run in _runs:
            run.others_seconds += seconds * (run.owner is not owner)
