"""Puts Learn together. All its parts are on one page, since a page is slow to load."""

import threading
import time
from collections.abc import Mapping
from functools import partial
from itertools import product
from urllib.parse import parse_qsl, urlencode

from tilescope.app.blocks import Block, box, button, cell, group, table
from tilescope.app.handover import workbench_link
from tilescope.app.learn.clinic import Clinic
from tilescope.app.learn.course import lesson_files, load_lesson, title_of
from tilescope.app.learn.exhibit import exhibit_sections, exhibits
from tilescope.app.learn.homework import Homework
from tilescope.app.learn.record import record_of
from tilescope.app.learn.sections import Section, sections
from tilescope.app.live import LivePage
from tilescope.app.panel import Download
from tilescope.app.visitors import current_browser
from tilescope.spec.errors import InputError, suggest

_TOOLS = {"homework": "Homework: find a hidden fault", "diagnose": "Diagnose my kernel"}
_loading, _preparing = threading.Lock(), threading.Lock()


class School(LivePage):
    shows_measured_times = False

    def __init__(self, link: str = "") -> None:
        super().__init__()
        asked = dict(parse_qsl(link))
        self.record = record_of(current_browser())
        self.homework, self.clinic = Homework(self.record.guesses), Clinic(self.jobs)
        self.page = next(iter(lesson_files()))
        self.top = self.panel(lambda: [self.message_block()])
        self.view = self.panel(self._draw_view, "learn")
        self.controls = self.panel(self._draw_contents, "controls listing")
        self.toolbar = self.panel(self._draw_toolbar, "toolbar", shows_progress=True)
        self.attempt(partial(self.open, asked.get("page", self.page)))
        if "code" in asked:
            self.attempt(partial(self.homework.start, asked["code"]))

    def open(self, page: str) -> None:
        """A lesson may also be named by its number."""
        page = {str(number): name for number, name in enumerate(lesson_files(), 1)}.get(page, page)
        if page not in (pages := [*lesson_files(), *exhibits(), *_TOOLS]):
            raise InputError(f"there is no page {page[:60]!r}: {suggest(page, pages)}")
        self.page = page

    def close(self) -> None:
        super().close()
        self.clinic.close()

    def _draw_view(self) -> list[Block | None]:
        if self.page in _TOOLS:
            parts = (self.homework if self.page == "homework" else self.clinic).blocks()
        else:
            parts = [*map(self.record.answers.draw, shown := _sections_of(self.page))]
            if self.page in lesson_files():
                self.record.lessons[self.page] = shown
                parts.append(self._onward())
        return [box("stack", *parts, key=f"page_{self.page}")]

    def _onward(self) -> Block:
        names, ways = list(lesson_files()), []
        for name in names[names.index(self.page) + 1 :][:1]:
            ways.append(button("next", f"Next: {title_of(name)}", partial(self.open, name), style="primary"))
        if experiment := load_lesson(lesson_files()[self.page]).experiment:
            ways.append(workbench_link("workbench", experiment))
        return box("reading", box("line", *ways))

    def _draw_contents(self) -> list[Block | None]:
        lessons = {name: f"{number}. {title_of(name)}" for number, name in enumerate(lesson_files(), 1)}
        rooms: dict[str, dict[str, str]] = {}
        for exhibit in exhibits().values():
            rooms.setdefault(exhibit.room, {})[exhibit.name] = exhibit.title
        return [
            self._listing("The course", lessons),
            self._listing("Try it on a kernel", _TOOLS),
            *(
                self._listing(f"Museum: {room}", titles, self.page not in titles)
                for room, titles in rooms.items()
            ),
            group(
                "My answers",
                box("line", button("clear_answers", "Clear them all", self.record.clear)),
                folded=True,
            ),
        ]

    def _listing(self, title: str, pages: Mapping[str, str], folded: bool = False) -> Block:
        names = list(pages)
        rows = [[words, cell("✓" * self.record.has_solved(name), "good")] for name, words in pages.items()]
        chosen = names.index(self.page) if self.page in names else None
        listed = table(f"list {title}", [], rows, chosen=chosen, on=lambda row: self.open(names[int(row)]))
        return group(title, listed, folded=folded)

    def _draw_toolbar(self) -> list[Block | None]:
        query = {"page": self.page} | ({"code": self.homework.code} if self.page == "homework" else {})
        hint = "Your predictions and exercises, as CSV"
        return [
            self.progress_block(),
            button("results", "Download my results", self._download, hint),
            Block("link", "copy_link", {"query": urlencode(query)}),
        ]

    def _download(self) -> Download:
        return Download("tilescope-results.csv", self.record.to_csv())


def _sections_of(page: str) -> list[Section]:
    """Of a lesson or an exhibit. Answers are kept by section, so two threads must never each make them."""
    with _loading:
        if page in exhibits():
            return exhibit_sections(exhibits()[page])
        return sections(load_lesson(lesson_files()[page]))


def prepare_course(first: str = "", rest: float = 0.0) -> None:
    """Draws every setting of every lesson and exhibit, once for all visitors. Later calls return at once.

    The page `first` is made ready before the others. It rests `rest` times as long as it works.
    """
    if not _preparing.acquire(blocking=False):
        return
    pages = sorted([*lesson_files(), *exhibits()], key=lambda page: page != first)
    for every_setting, page in product((False, True), pages):
        started = time.thread_time()
        for section in _sections_of(page):
            for labels in section.settings() if every_setting else [section.first]:
                section.draw(labels)
        time.sleep(rest * (time.thread_time() - started))
