"""Puts Learn together. All its parts are on one page, since a page is slow to load."""

import csv
import io
from collections.abc import Iterator, Mapping
from functools import cache, partial
from urllib.parse import parse_qsl, urlencode

from tilescope.app.blocks import Block, box, button, cell, group, table
from tilescope.app.learn.clinic import Clinic
from tilescope.app.learn.course import lesson_files, load_lesson, title_of
from tilescope.app.learn.exhibit import exhibit_sections, exhibits
from tilescope.app.learn.homework import Homework
from tilescope.app.learn.sections import Answers, Section, sections
from tilescope.app.live import LivePage
from tilescope.app.panel import Download
from tilescope.spec.errors import InputError, suggest

_TOOLS = {"homework": "Homework: find a hidden fault", "diagnose": "Diagnose my kernel"}


class School(LivePage):
    def __init__(self, link: str = "") -> None:
        super().__init__()
        asked = dict(parse_qsl(link))
        self.answers, self.homework, self.clinic = (
            Answers(),
            Homework(asked.get("code", "")),
            Clinic(self.jobs),
        )
        self.page = next(iter(lesson_files()))
        self._opened: dict[str, list[Section]] = {}  # lessons, by name
        self.top = self.panel(lambda: [self.message_block()])
        self.view = self.panel(self._draw_view, "learn")
        self.controls = self.panel(self._draw_contents, "controls listing")
        self.toolbar = self.panel(self._draw_toolbar, "toolbar", shows_progress=True)
        self.attempt(partial(self.open, asked.get("page", self.page)))

    @property
    def shows_measured_times(self) -> bool:
        return False

    def open(self, page: str) -> None:
        if page not in (pages := [*lesson_files(), *exhibits(), *_TOOLS]):
            raise InputError(f"there is no page {page[:60]!r}: {suggest(page, pages)}")
        self.page = page

    def close(self) -> None:
        super().close()
        self.clinic.close()

    def _draw_view(self) -> list[Block | None]:
        parts: list[Block]
        if self.page in _TOOLS:
            parts = (self.homework if self.page == "homework" else self.clinic).blocks()
        elif self.page in exhibits():
            parts = [*map(self.answers.draw, exhibit_sections(exhibits()[self.page]))]
        else:
            self._opened[self.page] = sections(load_lesson(lesson_files()[self.page]))
            parts = [*map(self.answers.draw, self._opened[self.page])]
            names = list(lesson_files())
            for following in names[names.index(self.page) + 1 :][:1]:
                onward = button(
                    "next", f"Next: {title_of(following)}", partial(self.open, following), style="primary"
                )
                parts.append(box("reading", box("line", onward)))
        return [box("stack", *parts, key=f"page_{self.page}")]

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
        ]

    def _listing(self, title: str, pages: Mapping[str, str], folded: bool = False) -> Block:
        names = list(pages)
        rows = [[words, cell("✓" * self._solved(name), "good")] for name, words in pages.items()]
        chosen = names.index(self.page) if self.page in names else None
        listed = table(f"list {title}", [], rows, chosen=chosen, on=lambda row: self.open(names[int(row)]))
        return group(title, listed, folded=folded)

    def _solved(self, name: str) -> bool:
        goals = [each for each in self._opened.get(name, ()) if each.score and not each.unanswered]
        return bool(goals) and all((score := self.answers.score(goal)) and score.passed for goal in goals)

    def _draw_toolbar(self) -> list[Block | None]:
        query = {"page": self.page} | ({"code": self.homework.code} if self.page == "homework" else {})
        return [
            self.progress_block(),
            button(
                "results", "Download my results", self._download, "Your predictions and exercises, as CSV"
            ),
            Block("link", "copy_link", {"query": urlencode(query)}),
        ]

    def _download(self) -> Download:
        csv.writer(table := io.StringIO()).writerows(
            [("page", "part", "chosen", "passed", "result"), *self._results()]
        )
        return Download("tilescope-results.csv", "\ufeff" + table.getvalue())

    def _results(self) -> Iterator[tuple[object, ...]]:
        for name, parts in sorted(self._opened.items()):
            for section in parts:
                if score := self.answers.score(section):
                    labels = zip(section.knobs, self.answers.labels(section), strict=True)
                    yield name, section.key, "; ".join(f"{knob}: {label}" for knob, label in labels), *score
        if score := self.homework.score:
            yield "homework", self.homework.code, "", *score


@cache
def prepare_course() -> None:
    """Draws every setting of every lesson and exhibit, once for all visitors. What opens first goes first."""
    pages = [sections(load_lesson(path)) for path in lesson_files().values()]
    parts = [section for page in (*pages, *map(exhibit_sections, exhibits().values())) for section in page]
    for section in parts:
        section.draw(section.first)
    for section in parts:
        for labels in section.settings():
            section.draw(labels)
