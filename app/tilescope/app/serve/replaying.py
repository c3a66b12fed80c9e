"""The Serve page while it replays a trace: its controls, the work that it asks for, and its views."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np

from tilescope.app.blocks import Block, box, button, card, placeholder, plot, stat, text
from tilescope.app.controls import index_control
from tilescope.app.jobs import Job, Jobs
from tilescope.app.serve import replay_views as views
from tilescope.app.serve.advice import settings_of
from tilescope.app.serve.desk import ReplayDesk
from tilescope.app.serve.figures import pool_figure, speedup_figure
from tilescope.app.serve.pictures import lanes
from tilescope.app.serve.sidebar import sidebar
from tilescope.app.serve.step_view import step_view
from tilescope.app.serve.sweep_view import swept_cards, target_card
from tilescope.app.wording import bytes_text, counted, sentence
from tilescope.serving import replay_work as work
from tilescope.serving.settings import MAX_REPLICAS, Prices, Serving, Target
from tilescope.serving.speculation import speedups
from tilescope.serving.sweep_point import SweepPoint

_Value = TypeVar("_Value")
_VIEWS = {
    "overview": "Pool and requests", "latency": "Latency", "sweep": "Sweep", "cost": "Cost",
    "step": "One step", "speculation": "Speculation",
}  # fmt: skip
_LANES = 46
_DRAFTS, _ACCEPTANCES = tuple(range(1, 9)), (0.3, 0.5, 0.7, 0.9)


def when_done(job: Job[_Value] | None, draw: Callable[[_Value], list[Block | None]]) -> list[Block | None]:
    if job and job.value is not None:
        return draw(job.value)
    return [placeholder(sentence(job.status), 200, "bad" if job.error else "muted")] if job else []


class Replaying:
    def __init__(self, jobs: Jobs) -> None:
        self.desk, self._jobs = ReplayDesk(), jobs
        self._overview: Job[work.Overview] | None = None
        self._further: Job[Any] | None = None  # what the present view needs besides
        self._step: dict[str, Any] = {}  # a number or a time; the busiest moment if neither
        self._first_lane = 0
        self._swept: tuple[Any, ...] = ()  # what the visitor last asked to sweep
        self._swept_for: tuple[Any, ...] = ()  # the settings for which it is shown: those, or one of its rows

    def ask(self) -> None:
        desk, ask, view = self.desk, self._jobs.ask, self._tabs()[0]
        source, scenario = desk.source, desk.scenario
        sweeping = view == "sweep" and self._swept_for == self._sweep_arguments()
        self._further = ask(work.sweep_settings, *self._swept) if sweeping else None  # before a long replay
        self._overview = ask(work.overview, source, scenario)
        if (found := self._overview.value) and found.replicas[place := self._replica(found)[0]].steps:
            replica = found.replicas[place]
            if view == "step":
                busiest = int(replica.history.column("step")[replica.history.column("running").argmax()])
                which = {"number": busiest} | self._step
                which["number"] = None if "time" in which else min(which["number"], replica.steps - 1)
                self._further = ask(work.one_step, source, scenario, replica=place, **which)
            elif view == "speculation":
                self._further = ask(
                    speedups, scenario, replica.model, *self._steady(found), _DRAFTS, self._acceptances()
                )

    def controls(self) -> list[Block | None]:
        found = self._overview.value if self._overview else None
        return sidebar(self.desk, found.replicas[0].settings if found else self.desk[Serving])

    def top(self) -> list[Block | None]:
        job = self._overview
        if job and job.value:
            return [views.result_line(job.value.summary), self._tabs()[1]]
        pending = bool(job and job.pending)
        stats = box(
            "stats", stat("Finished", "Replaying…" if pending else "Not replayed", "no result yet", "muted")
        )
        again = None if pending else button("retry", "Try again", self._jobs.retry)
        why = box(
            "sentence",
            text(sentence(job.status) if job else "", "bad" if job and job.error else "muted", "why"),
            again,
        )
        return [
            box("summary", stats, why, key="result", state="running" if pending else "failed"),
            self._tabs()[1],
        ]

    def view(self) -> list[Block | None]:
        name = self._tabs()[0]
        if name == "sweep":
            return self._sweep()
        if not (found := self._overview and self._overview.value):
            return [placeholder("The views appear when the replay has finished.", 300)]
        place, picker = self._replica(found)
        if name == "cost":
            return views.cost(found.summary, self.desk)
        if not found.replicas[place].steps:
            return [
                box("line", text("This replica ran no step.", "muted"), picker),
                views.refusals(found.summary),
            ]
        if name == "latency":
            return views.latency(found.summary, found.curves, found.replicas[place], picker)
        if name == "overview":
            return self._pool_and_lanes(found, place, picker)
        if name == "speculation":
            return when_done(self._further, partial(self._speculation, found, picker))
        steps = found.replicas[place].steps
        return when_done(self._further, partial(step_view, self.desk, steps, self._open_step, picker))

    def _tabs(self) -> tuple[str, Block]:
        return self.desk.option("view", "View", _VIEWS, style="tabs")

    def _replica(self, found: work.Overview) -> tuple[int, Block | None]:
        names = {str(place): replica.name for place, replica in enumerate(found.replicas)}
        place, picker = self.desk.option("replica", "Replica", names)
        return int(place), picker if len(names) > 1 else None

    def _open_step(self, **which: Any) -> None:
        self._step, self.desk.options["view"] = which, "step"

    def _pool_and_lanes(self, found: work.Overview, place: int, picker: Block | None) -> list[Block | None]:
        outcomes, replica = found.first_requests, found.replicas[place]
        last = max(0, len(outcomes.arrival) - _LANES)
        first = min(self._first_lane, last)

        def open_lane(request: int, time: float) -> None:
            self.desk.options["replica"] = str(outcomes.replica[request])
            if np.isnan(outcomes.admitted[request]):
                return
            self._open_step(time=min(max(time, outcomes.admitted[request]), outcomes.finish[request] - 1e-9))

        scale, zoom = self.desk.option(
            "scale", "Scale", {"used": "Pages used", "whole": "Whole pool"}, style="segments"
        )
        pool = plot(
            "pool",
            pool_figure(replica, scale == "whole"),
            200,
            lambda step: self._open_step(number=int(step)),
        )
        caption = (
            f"{replica.settings.pages:,} pages of {replica.settings.page_size} tokens, "
            f"{bytes_text(replica.cache_bytes)} in all. Shared pages have several holders; cached ones have "
            "none, but a later prompt may find them. Click to open a step."
        )
        mover = index_control(
            "first_lane", "From request", first, last + 1, partial(setattr, self, "_first_lane")
        )
        gaps = [gap for one in found.replicas for gap in one.gaps]
        return [
            views.refusals(found.summary),
            card("The pool over time", caption, pool, tools=[picker, zoom]),
            card(
                "A lane for each request",
                "Click to open the step at that moment.",
                lanes(outcomes, gaps, range(first, first + _LANES), 268, open_lane),
                tools=[mover if last else None],
            ),
        ]

    def _steady(self, found: work.Overview) -> tuple[int, int]:
        """The batch and the length at which speculation is priced."""
        replica, outcomes = found.replicas[self._replica(found)[0]], found.first_requests
        batch = self._batch_choice(found)[0]
        lengths = (outcomes.prompt + outcomes.output // 2).clip(0, replica.settings.max_context)
        return int(batch), max(1, int(np.median(lengths)))

    def _batch_choice(self, found: work.Overview) -> tuple[str, Block]:
        replica = found.replicas[self._replica(found)[0]]
        mean = str(max(1, round(replica.sequence_steps / replica.steps)))
        sizes = {mean: f"{mean}, this replay's mean"} | {
            size: size for size in ("1", "8", "64", "256") if size != mean
        }
        return self.desk.option("steady_batch", "Batch", sizes)

    def _acceptances(self) -> tuple[float, ...]:
        return tuple(sorted({*_ACCEPTANCES, self.desk[Serving].acceptance}))

    def _speculation(self, found: work.Overview, picker: Block | None, gains: Any) -> list[Block | None]:
        chances, chosen = self._acceptances(), self.desk[Serving].acceptance
        row, (batch, length) = gains[chances.index(chosen)], self._steady(found)
        verdict = f"At {chosen:.0%} acceptance, the best draft is {counted(_DRAFTS[row.argmax()], 'token')}: "
        verdict += f"{row.max():.2f} times the speed of plain decoding."
        caption = (
            f"For {counted(batch, 'sequence')} of {length:,} tokens. Checking a draft is nearly free while "
            "a step is bound by loading weights, and stops being so in a large batch. Click a point to use "
            "its length."
        )
        figure = plot(
            "speedups",
            speedup_figure(gains, _DRAFTS, chances, chosen),
            360,
            lambda drafts: self.desk.change(draft_tokens=drafts),
        )
        tools = [picker, self._batch_choice(found)[1]]
        return [
            card(
                "Speed-up against draft length and acceptance",
                caption,
                figure,
                text(verdict, key="best_draft"),
                tools=tools,
            )
        ]

    def _sweep_arguments(self) -> tuple[Any, ...]:
        return self.desk.source, self.desk.scenario, self.desk[Target]

    def _sweep(self) -> list[Block | None]:
        def start() -> None:
            self._swept = self._swept_for = self._sweep_arguments()
            self._jobs.retry()

        def adopt(point: SweepPoint) -> None:
            self.desk.change(
                **settings_of(point) | {"replicas": min(point.replicas, MAX_REPLICAS) if point.meets else 1}
            )
            self._swept_for = self._sweep_arguments()

        found = when_done(self._further, partial(swept_cards, self.desk[Prices], adopt))
        return [target_card(self.desk, start), *found]
