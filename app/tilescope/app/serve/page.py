"""Puts the Serve page together from its two drivers."""

from functools import partial

from tilescope.app.blocks import Block, box, choice, group, text
from tilescope.app.live import LivePage
from tilescope.app.serve.replaying import Replaying
from tilescope.app.serve.running import Running

_DRIVERS = {"trace": "Replay a trace", "model": "Real model"}


class ServePage(LivePage):
    def __init__(self, link: str = "") -> None:
        super().__init__()
        self.replaying, self.running, self._driver = Replaying(self.jobs), Running(self.jobs), "trace"
        # A real model's text and pool come as progress.
        self.top = self.panel(lambda: [self.message_block(), *self.driver.top()], shows_progress=True)
        self.view = self.panel(self._draw_view, shows_progress=True)
        self.controls = self.panel(self._draw_controls, "controls")
        self.toolbar = self.panel(self._draw_toolbar, "toolbar", shows_progress=True)
        if link:
            self.attempt(partial(self.replaying.desk.open_link, link))

    @property
    def driver(self) -> Replaying | Running:
        return self.replaying if self._driver == "trace" else self.running

    def draw(self) -> None:
        """Work is asked for here and not by the panels, which are also drawn between events."""
        self.attempt(self.driver.ask)
        super().draw()

    def close(self) -> None:
        super().close()
        self.replaying.desk.close()

    def _draw_view(self) -> list[Block | None]:
        return [
            box("stack", *self.driver.view(), key=f"{self._driver}_{self.driver.desk.options.get('view')}")
        ]

    def _draw_controls(self) -> list[Block | None]:
        switch = choice(
            "driver", "Driven by", _DRIVERS, self._driver, partial(setattr, self, "_driver"), style="segments"
        )
        return [group("Driven by", switch), *self.driver.controls()]

    def _draw_toolbar(self) -> list[Block | None]:
        busy = self.progress_block()
        if busy and busy.fields["children"][0].fields["text"].startswith("{"):  # a frame, not words
            busy.fields["children"][0] = text("Generating", "muted")
        link = Block("link", "copy_link", {"query": self.replaying.desk.link()})
        return [busy, link if self._driver == "trace" else None]
