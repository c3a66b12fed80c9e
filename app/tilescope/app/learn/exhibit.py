"""What an exhibit is made of. A module of `exhibits` that defines EXHIBITS joins by being there."""

import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from typing import Any

from tilescope.app.blocks import Block, box, card, text
from tilescope.app.learn import exhibits as modules
from tilescope.app.learn.lesson import Knob
from tilescope.app.learn.pictures import figures
from tilescope.app.learn.sections import Section, heading, prose
from tilescope.app.learn.sources import quoted


@dataclass(frozen=True, eq=False)
class Exhibit:
    name: str  # in links
    title: str
    room: str  # the heading under which it is listed
    story: str
    mark: Callable[[bool], Iterable[Block | None]]  # draws a run with the fault on or off
    smallest_input: str
    smallest: Callable[[bool], str]  # the result for that input, with the fault on or off
    hidden_by: str  # why an ordinary test misses it
    faulty_code: Any  # the function that replaces the right one
    fix: str
    reports: tuple[str, ...]
    ordinary: Callable[[], str] = lambda: ""  # what such a test finds with the fault on


@cache
def exhibits() -> Mapping[str, Exhibit]:
    found = (
        import_module(f"{modules.__name__}.{module.name}")
        for module in pkgutil.iter_modules(modules.__path__)
    )
    return {exhibit.name: exhibit for module in found for exhibit in module.EXHIBITS}


def report_links(addresses: Iterable[str]) -> Block:
    links = (
        {"text": address.removeprefix("https://github.com/"), "address": address} for address in addresses
    )
    return box("line", *(Block("anchor", "", link) for link in links))


@cache
def exhibit_sections(exhibit: Exhibit) -> list[Section]:
    switch = {"on": Knob("The fault is", {"on": True, "off": False})}
    return [
        Section("story", lambda: [heading(exhibit.title), prose(exhibit.story)]),
        Section("mark", lambda on: exhibit.mark(on), switch, "Its mark"),
        Section("details", partial(_details, exhibit)),
    ]


def _details(exhibit: Exhibit) -> Iterator[Block]:
    results = figures(
        ("Right", exhibit.smallest(False), "", "good"), ("Faulty", exhibit.smallest(True), "", "bad")
    )
    yield card("The smallest input that exposes it", "", prose(exhibit.smallest_input), results)
    yield card(
        "Why an ordinary test misses it", "", prose(exhibit.hidden_by), prose(exhibit.ordinary(), "muted")
    )
    yield card(
        "The faulty step, and the cure", "", quoted(exhibit.faulty_code), prose(exhibit.fix),
        text("Public reports of this kind of fault:" * bool(exhibit.reports), "muted"),
        report_links(exhibit.reports),
    )  # fmt: skip
