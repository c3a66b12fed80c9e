"""One search of the Tune page, on a thread of its own. Its kernels run in a worker process."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

from tilescope.app.crowding import computing
from tilescope.sim.timings import Timings
from tilescope.spec.errors import InputError
from tilescope.spec.experiment import Experiment
from tilescope.tune.bench import POLL_SECONDS, ProcessBench
from tilescope.tune.search import Search
from tilescope.tune.session import is_measured_here
from tilescope.tune.store import Store
from tilescope.tune.tuner import Stopped, Tuner
from tilescope.tune.tuning import Tuning

_log = logging.getLogger(__name__)
_REDRAW_SECONDS = 0.7
_turn = threading.Lock()  # one search at a time in a server, which bounds its memory


class Run:
    """`state` is running, finished, stopped or failed. `redraw` returns once the page has been drawn."""

    def __init__(
        self, experiment: Experiment, search: Search, session: str, redraw: Callable[[], None],
        timings: Timings | None = None, fresh: bool = False, store: Path | None = None, owner: object = None,
    ) -> None:  # fmt: skip
        self.experiment, self.search, self._redraw = experiment, search, redraw
        self._store, self._owner, self.crowded = store, owner, False
        self.tuning: Tuning | None = None
        self.state, self.error = "running", ""
        self.stage, self.share = "Starting", 0.0
        self._stop, self._drawn_at = threading.Event(), 0.0
        threading.Thread(target=self._run, args=(session, timings, fresh), daemon=True).start()

    def stop(self) -> None:
        self._stop.set()

    def _run(self, session: str, timings: Timings | None, fresh: bool) -> None:
        try:
            with ExitStack() as stack:
                while not _turn.acquire(timeout=POLL_SECONDS):
                    self._report("Waiting for another tab's search", 0.0)
                stack.callback(_turn.release)
                store, bench = stack.enter_context(Store(self._store)), None
                if timings is None and is_measured_here(self.experiment):
                    bench = stack.enter_context(closing(ProcessBench(None, self.search.timeout)))
                tuner = Tuner(
                    self.experiment,
                    self.search,
                    store,
                    benches=bench,
                    timings=timings,
                    session=session,
                    fresh=fresh,
                )
                self.tuning = tuner.tuning
                with computing(self._owner) as work:
                    tuner.run(self._report)
                self.crowded = work.crowded
            self.state = "finished"
        except Stopped:
            self.state = "stopped"
        except Exception as error:
            if not isinstance(error, InputError):
                _log.error("The search failed", exc_info=error)
            self.error, self.state = str(error) or type(error).__name__, "failed"
        self._redraw()

    def _report(self, stage: str, share: float) -> None:
        """The page is drawn between two samples, where it disturbs them least."""
        self.stage, self.share = stage or self.stage, share if stage else self.share
        if time.monotonic() - self._drawn_at > _REDRAW_SECONDS:
            self._redraw()
            self._drawn_at = time.monotonic()
        if self._stop.is_set():
            raise Stopped
