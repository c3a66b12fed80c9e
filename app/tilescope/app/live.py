"""Keeps a page's panels drawn. One thread handles its events in order, then draws what they changed."""

import logging
import threading
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue

import marimo as mo

from tilescope.app.blocks import Block, box, button, progress, text
from tilescope.app.jobs import Jobs
from tilescope.app.panel import Panel
from tilescope.spec.errors import InputError

_log = logging.getLogger(__name__)
_IDLE_SECONDS = 1.0  # between looks at whether the visitor is still there
Draw = Callable[[], Sequence[Block | None]]


class LivePage:
    """No marimo cell runs again after the first drawing, which is why a slider answers quickly."""

    def __init__(self) -> None:
        self.message = ""  # about the last thing that the visitor gave, if it was refused
        self._events: SimpleQueue[Callable[[], None] | None] = SimpleQueue()  # None: a job made progress
        self.jobs = Jobs(lambda: self._events.put(lambda: None), lambda: self._events.put(None))
        self._panels: dict[Panel, Draw] = {}
        self._progress_panels: list[Panel] = []

    def panel(self, draw: Draw, role: str = "", shows_progress: bool = False) -> Panel:
        """Panels are drawn in the order in which they were made."""
        panel = Panel(role=role)
        panel.dispatch = self._take
        self._panels[panel] = draw
        self._progress_panels += [panel] * shows_progress
        return panel

    def start(self) -> None:
        self.draw()
        mo.Thread(target=self._serve, args=[threading.current_thread()], daemon=True).start()

    def attempt(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            self.message = _describe(error)

    def draw(self) -> None:
        drawn = {panel: self._blocks(panel) for panel in self._panels}
        self.jobs.finish_drawing()
        for panel, blocks in drawn.items():
            panel.show(self._blocks(panel) if panel in self._progress_panels else blocks)

    def handle_events(self, timeout: float) -> None:
        """Waits for one, takes any others that have come, and draws."""
        try:
            events = [self._events.get(timeout=timeout)]
        except Empty:
            return
        while not self._events.empty():
            events.append(self._events.get())
        for event in filter(None, events):
            self.attempt(event)
        if any(events):
            self.draw()
        else:
            for panel in self._progress_panels:
                panel.show(self._blocks(panel))

    def close(self) -> None:
        self.jobs.stop()
        for panel in self._panels:
            panel.close()

    def message_block(self) -> Block | None:
        dismiss = button("dismiss", "Dismiss", lambda: None)
        return box("message", text(self.message), dismiss, key="message") if self.message else None

    def progress_block(self) -> Block | None:
        if (job := self.jobs.running) is None:
            return None
        stop = button("stop", "Stop", self.jobs.stop)
        return box("line busy", text(job.stage, "muted"), progress(job.share), stop, key="busy")

    def _take(self, action: Callable[[], None], by_visitor: bool) -> None:
        if by_visitor:
            self._events.put(lambda: setattr(self, "message", ""))
        self._events.put(action)

    def _blocks(self, panel: Panel) -> list[Block]:
        try:
            return [block for block in self._panels[panel]() if block]
        except Exception as error:
            return [box("message", text(_describe(error)), key="failure")]

    def _serve(self, session: threading.Thread) -> None:
        """marimo ends a session's thread when its tab has been closed for a while."""
        try:
            while session.is_alive() and not mo.current_thread().should_exit:
                self.attempt(lambda: self.handle_events(_IDLE_SECONDS))
        finally:
            self.close()


def _describe(error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    _log.error("The page met an error", exc_info=error)
    return f"Tilescope failed here ({type(error).__name__}: {error}). The server's output has the details."
