"""Keeps a page's panels drawn. One thread handles its events in order, then draws what they changed."""

import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from queue import Empty, SimpleQueue

import marimo as mo

from tilescope.app.blocks import Block, box, button, progress, text
from tilescope.app.jobs import Jobs
from tilescope.app.panel import Panel
from tilescope.app.turns import Abandoned, taking_turns
from tilescope.app.visitors import current_visitor
from tilescope.spec.errors import InputError

_log = logging.getLogger(__name__)
_IDLE_SECONDS = 1.0  # between looks at whether the visitor is still there
Draw = Callable[[], Sequence[Block | None]]
_open_pages: set["LivePage"] = set()


class LivePage:
    """No marimo cell runs again after the first drawing, which is why a slider answers quickly."""

    shows_measured_times = True  # its jobs' results hold timings, which others' work may disturb

    def __init__(self) -> None:
        self.visitor = current_visitor()
        self.message = ""  # about the last thing that the visitor gave, if it was refused
        self._events: SimpleQueue[Callable[[], None] | None] = SimpleQueue()  # None: a job made progress
        self.jobs = Jobs(self.redraw, lambda: self._events.put(None))
        self._panels: dict[Panel, Draw] = {}
        self._progress_panels: list[Panel] = []
        self._is_open: Callable[[], bool] = lambda: True

    def panel(self, draw: Draw, role: str = "", shows_progress: bool = False) -> Panel:
        """Panels are drawn in the order in which they were made.

        One that `shows_progress` comes last, and again at each report, so it must ask for no job.
        """
        panel = Panel(role=role)
        panel.dispatch = self._take
        self._panels[panel] = draw
        self._progress_panels += [panel] * shows_progress
        return panel

    def start(self) -> None:
        """From the notebook's cell. marimo ends that cell's thread a while after its tab has closed."""
        session, thread = threading.current_thread(), mo.Thread(target=self._serve, daemon=True)
        self._is_open = lambda: session.is_alive() and not thread.should_exit
        next(iter(self._panels)).show([text("Opening…", "muted")])
        self.redraw()
        thread.start()

    def redraw(self) -> None:
        """Has the page drawn soon. Any thread may call this."""
        self._events.put(lambda: None)

    def attempt(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            self.message = _describe(error)

    def draw(self) -> None:
        drawn = {panel: self._blocks(panel) for panel in self._panels if panel not in self._progress_panels}
        self.jobs.finish_drawing()
        drawn |= {panel: self._blocks(panel) for panel in self._progress_panels}
        for panel in self._panels:
            panel.show(drawn[panel])

    def handle_events(self, timeout: float) -> None:
        """Waits for one, takes any others that have come, and draws."""
        try:
            events = [self._events.get(timeout=timeout)]
        except Empty:
            return
        while not self._events.empty():
            events.append(self._events.get())
        has_company = bool(self.visitor) or len(_open_pages) > 1
        try:
            with taking_turns(self.jobs, self._is_open) if has_company else nullcontext():
                self._handle(events)
        except Abandoned as cause:
            self.jobs.stop()
            self._show_failure(str(cause))

    def close(self) -> None:
        self.jobs.stop()
        for panel in self._panels:
            panel.close()

    def message_block(self) -> Block | None:
        dismiss = button("dismiss", "Dismiss", lambda: None)
        return box("message", text(self.message), dismiss, key="message") if self.message else None

    def progress_block(self) -> Block | None:
        """For the header: the job that is running, or else a warning if timings may have been disturbed."""
        if job := self.jobs.running:
            stop = button("stop", "Stop", self.jobs.stop)
            return box("line busy", text(job.stage, "muted"), progress(job.share), stop, key="busy")
        if self.shows_measured_times and self.jobs.crowded:
            hint = "Others were computing on this server, so the measured times here may be too high"
            again = button("measure_again", "Measure again", self.jobs.retry, hint)
            return box("line busy", text("Timed beside others' work", "bad"), again, key="crowded")
        return None

    def _handle(self, events: list[Callable[[], None] | None]) -> None:
        for event in filter(None, events):
            self.attempt(event)
        if any(events):
            self.draw()
        else:
            for panel in self._progress_panels:
                panel.show(self._blocks(panel))

    def _show_failure(self, words: str) -> None:
        """In the first panel. The others stay as they were, so that their controls can undo the cause."""
        for place, panel in enumerate(self._panels):
            panel.give_up([_failure(words)] if place == 0 else None)

    def _take(self, action: Callable[[], None], by_visitor: bool) -> None:
        if by_visitor:
            self._events.put(lambda: setattr(self, "message", ""))
        self._events.put(action)

    def _blocks(self, panel: Panel) -> list[Block]:
        try:
            return [block for block in self._panels[panel]() if block]
        except Exception as error:
            return [_failure(_describe(error))]

    def _serve(self) -> None:
        _open_pages.add(self)
        try:
            while self._is_open():
                self.attempt(lambda: self.handle_events(_IDLE_SECONDS))
        finally:
            _open_pages.remove(self)
            self.close()


def _failure(words: str) -> Block:
    return box("message", text(words), key="failure")


def _describe(error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    _log.error("The page met an error", exc_info=error)
    return f"Tilescope failed here ({type(error).__name__}: {error}). The server's output has the details."
