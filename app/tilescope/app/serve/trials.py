"""Tiny runs of the real scheduler with one function replaced, and their pictures, for the museum."""

from collections.abc import Callable, Iterator
from collections.abc import Sequence as Listed
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import numpy as np

from tilescope.app.blocks import Block, axis, grid, table, text
from tilescope.app.serve.pictures import PAGE_KINDS
from tilescope.app.wording import counted
from tilescope.serving.keys import page_keys
from tilescope.serving.scheduler import Scheduler
from tilescope.serving.sequence import Sequence
from tilescope.serving.settings import Policy

_PAGE = 4
OWN_PAGES = (5, 2)  # of the sequence whose slots are drawn


@dataclass
class Run:
    """Prompts served one after another, until all are done or the scheduler finds nothing to do."""

    scheduler: Scheduler
    sequences: list[Sequence] = field(default_factory=list)
    pool: list[list[int]] = field(default_factory=list)  # each page's state, in each step
    writes: list[tuple[int, int]] = field(default_factory=list)  # position and slot
    computed: dict[int, int] = field(default_factory=dict)  # tokens, by request
    rates: list[float] = field(default_factory=list)
    finished: int = 0

    def serve(self, sequence: Sequence) -> None:
        scheduler = self.scheduler
        self.sequences.append(sequence)
        scheduler.add(sequence)
        while scheduler.busy and (batch := scheduler.schedule()).everything():
            self.pool.append((scheduler.pool.states() + [0] * scheduler.pool.pages)[: scheduler.pool.pages])
            for chunk in batch.everything():
                start, request = chunk.sequence.computed, chunk.sequence.request
                self.computed[request] = self.computed.get(request, 0) + chunk.tokens
                if chunk.tokens:
                    self.writes += enumerate(
                        scheduler.tables.slots(chunk.sequence.tables[0], start, chunk.end), start
                    )
                chunk.accepted = chunk.drafts
            self.finished += len(scheduler.complete(batch))
        self.rates.append(scheduler.hit_rate)


@dataclass(frozen=True)
class Trial:
    replaced: str  # a method of the Scheduler or of its tables, or page_keys
    faulty: Callable[..., Any]
    prompts: Listed[Listed[int]]
    output: int = 1
    pages: int = 8
    drafts: int = 0
    adapters: Listed[str] = ()
    order: Listed[int] = ()  # in which the first pages are given out

    def run(self, on: bool) -> Run:
        run = Run(scheduler := Scheduler(Policy(pages=self.pages, page_size=_PAGE)))
        for owner in (scheduler, scheduler.tables):
            if on and hasattr(owner, self.replaced):
                setattr(owner, self.replaced, MethodType(self.faulty, owner))
        keys = self.faulty if on and self.replaced == "page_keys" else page_keys
        if self.order:
            others = set(scheduler.pool.allocate(self.pages)) - set(self.order)
            scheduler.pool.release([*self.order, *others])
        for request, (prompt, adapter) in enumerate(
            zip(self.prompts, self.adapters or [""] * len(self.prompts), strict=True)
        ):
            known = keys(list(prompt), _PAGE, adapter)
            run.serve(Sequence(request, len(prompt), len(prompt) + self.output, known, self.drafts))
        return run


def pool_mark(run: Run) -> Iterator[Block]:
    if run.pool:
        steps = np.array(run.pool).T
        yield grid("pool", steps, axis("Step"), axis("Page"), kinds=PAGE_KINDS, rowHeight=22, columnWidth=40)
    ending = (
        "Nothing more can run, yet requests are still there." if run.scheduler.busy else "Nothing is left."
    )
    yield text(
        f"{count_finished(run)} after {counted(len(run.pool), 'step')}. {ending}",
        "bad" if run.scheduler.busy else "good",
    )


def slot_mark(run: Run) -> Iterator[Block]:
    pages, kinds = run.scheduler.pool.pages, np.zeros(run.scheduler.pool.pages * _PAGE, int)
    positions, table_row = np.zeros(len(kinds), np.int32), [slot // _PAGE for position, slot in run.writes]
    for position, slot in run.writes:
        kinds[slot] = 1 if slot % _PAGE == position % _PAGE and table_row[position] in OWN_PAGES else 2
        positions[slot] = position + 1
    meanings = {0: ("not written", "empty"), 1: ("in its place", "own"), 2: ("misplaced", "bad")}
    yield grid(
        "slots",
        kinds.reshape(pages, _PAGE).T,
        axis("Page"),
        axis("Row"),
        kinds=meanings,
        rowHeight=28,
        columnWidth=56,
        labels=positions.reshape(pages, _PAGE).T.copy(),
        labelName="token",
        unlabelled=0,
    )
    yield text(
        "The sequence owns pages 5 and 2, in that order. A slot shows the last token written there, from 1.",
        "muted",
    )


def reuse_mark(run: Run) -> Iterator[Block]:
    rows = [
        [
            str(one.request + 1),
            str(one.prompt),
            str(one.reused),
            str(run.computed[one.request]),
            f"{rate:.0%}",
        ]
        for one, rate in zip(run.sequences, run.rates, strict=True)
    ]
    yield table(
        "reuse", ["Request", "Prompt tokens", "Reused", "Computed", "Hit rate shown"], rows, align="rrrrr"
    )


def count_finished(run: Run) -> str:
    return f"{run.finished} of {len(run.sequences)} finished"


def last_slots(run: Run) -> str:
    return f"slots {[slot for _, slot in run.writes[-3:]]}"


def last_reuse(run: Run) -> str:
    return f"{run.sequences[-1].reused} reused, {run.computed[len(run.sequences) - 1]} computed"
