"""Puts the Tune page together: what each of its four panels draws, and how a search starts and stops."""

import threading
from functools import partial

from tilescope.app.blocks import Block, box, button, choice, placeholder, progress, stat, text, upload
from tilescope.app.handover import workbench_link
from tilescope.app.live import LivePage
from tilescope.app.panel import Upload
from tilescope.app.scene import Desk, Scene
from tilescope.app.tune.results import Results
from tilescope.app.tune.running import Run
from tilescope.app.tune.settings import Settings, TuneSidebar, tuned_op
from tilescope.app.wording import counted, micro, sentence, time_text
from tilescope.app.workbench.editor import Editor
from tilescope.plan.tile_map import Place
from tilescope.run.request import make_experiment
from tilescope.sim import get_machine
from tilescope.sim.timings import Timings, parse_timings
from tilescope.spec.errors import InputError
from tilescope.spec.experiment_files import to_link
from tilescope.tune import wording
from tilescope.tune.search import Search
from tilescope.tune.session import is_measured_here, reopen
from tilescope.tune.store import Store, default_store
from tilescope.tune.tuning import Tuning

_MAX_TIMINGS_BYTES = 1 << 24
_MOST_SESSIONS = 50
_DRAWING_SECONDS = 2.0  # that a search waits for the page
_VIEWS = {"search": "Search", "winner": "Winner", "export": "Export"}


class TunePage(LivePage):
    def __init__(self, link: str = "") -> None:
        super().__init__()
        self.editor, self.settings = Editor(), Settings()
        self.editor.open(make_experiment(model="llama-3.1-8b", batch=2, kv_len=1500))
        self._desk = Desk(self.jobs, self.editor.change, self.editor.start_from, Place())
        self._results, self._drawn = Results(self._desk), threading.Event()
        self.run: Run | None = None
        self.top = self.panel(self._draw_top)
        self.view = self.panel(self._draw_view)
        self.controls = self.panel(self._draw_controls, "controls")
        self.toolbar = self.panel(self._draw_toolbar, "toolbar")
        if link:
            self.attempt(partial(self.editor.open_link, link))

    def draw(self) -> None:
        super().draw()
        self._drawn.set()

    def close(self) -> None:
        if self.run:
            self.run.stop()
        super().close()

    @property
    def _search(self) -> Search:
        experiment = self.editor.experiment
        kind = get_machine(experiment.machine, measure=False).kind
        return self.settings.fitted(experiment, tuned_op(experiment), kind)

    @property
    def _tuning(self) -> Tuning | None:
        tuning = self.run and self.run.tuning
        return tuning if tuning and tuning.outcomes else None

    @property
    def _state(self) -> str:
        return self.run.state if self.run else "idle"

    def _start(self, timings: Timings | None = None, fresh: bool = False) -> None:
        if self.run:
            self.run.stop()
        self._results.picked = None
        self.run = Run(
            self.editor.experiment, self._search, self.settings.session, self._redraw, timings, fresh
        )

    def _redraw(self) -> None:
        self._drawn.clear()
        self._events.put(lambda: None)
        self._drawn.wait(_DRAWING_SECONDS)

    def _resume(self, name: str) -> None:
        if not name:
            return
        with Store() as store:
            stored = store.session(name)
        if stored.own_kernel:
            raise InputError(
                "That session used your own kernel or timings, which a page cannot name. "
                "Resume it with tilescope tune --session, and add --report to see it."
            )
        experiment, self.settings.search = reopen(stored, None)
        self.editor.open(experiment)
        self.settings.session, self.settings.own_profile = name, self.settings.search.profile
        self._start()

    def _read_timings(self, file: Upload) -> None:
        self._start(parse_timings(file.text(), file.name))

    def _tabs(self) -> tuple[str, Block]:
        is_done = self._state == "finished" and self._tuning and self._tuning.ok
        return self._desk.option("view", "View", _VIEWS if is_done else {"search": "Search"}, style="tabs")

    def _draw_top(self) -> list[Block | None]:
        summary = box(
            "summary", self._stats(), self._status(), self._picked(), key="result", state=self._state
        )
        return [self.message_block(), summary, self._tabs()[1]]

    def _stats(self) -> Block:
        if (tuning := self._tuning) is None:
            labels = ("Winner", "Your current config", "Ties", "Candidates")
            return box("stats", *(stat(label, "–", "", "muted") for label in labels))
        is_done, kind = self._state == "finished", tuning.kind
        best, current = (tuning.best_us, tuning.default_us) if is_done else (None, None)
        gain = f"{current / best:.2f} times as fast" if best and current and best < current else ""
        ties = "cannot be told from the winner" if tuning.is_measured else "within 1% in simulation"
        measured = f"legal; {tuning.measured:,} measured" if tuning.is_measured else "legal, all simulated"
        return box(
            "stats",
            stat(f"Winner, {kind}", time_text(best), gain, "good" if gain else "", "winner"),
            stat(f"Your current config, {kind}", time_text(current), "", "", "current"),
            stat("Ties", f"{len(tuning.ties) - 1:,}" if best else "–", ties, "", "ties"),
            stat("Candidates", f"{tuning.candidates:,}", measured, "", "count"),
        )

    def _status(self) -> Block:
        run, tuning = self.run, self._tuning
        if run and run.state == "running":
            stop = button("stop", "Stop", run.stop)
            return box("sentence", text(run.stage, "muted"), progress(run.share), stop, key="busy")
        is_measured = is_measured_here(self.editor.experiment)
        words = (
            "Ranks every legal schedule in simulation" + ", then measures the promising ones" * is_measured
        )
        start, again = button("start", "Tune", self._start, style="primary"), None
        if run and run.state == "failed":
            return box("sentence", text(sentence(run.error), "bad", "status"), start)
        if run and (run.experiment, run.search) != (self.editor.experiment, self._search):
            words = "The settings have changed since this result"
        elif run and run.state == "stopped":
            kept = counted(tuning.new_samples + tuning.reused_samples if tuning else 0, "sample")
            words, start = (
                f"Stopped, with {kept} kept",
                button("start", "Resume", self._start, style="primary"),
            )
        elif tuning:
            words = (
                f"{wording.headline(tuning)} {wording.disturbance(tuning) or wording.verdict(tuning)}".strip()
            )
            hint = "Takes new samples, whatever the store holds"
            again = (
                button("fresh", "Measure again", partial(self._start, fresh=True), hint)
                if is_measured
                else None
            )
        return box("sentence", text(sentence(words), key="status"), again, start)

    def _picked(self) -> Block | None:
        tuning, picked = self._tuning, self._results.picked
        outcome, schedule = picked or ((tuning.main, tuning.best) if tuning else (None, None))
        if outcome is None or schedule is None:
            return None
        words = f"{'Picked' if picked else 'Winner'}: {wording.knobs_text(outcome, schedule)}"
        anchor = workbench_link("workbench", outcome.case.experiment.replace(schedule=schedule))
        return box("sentence", text(micro(words), key="knobs"), anchor, key="picked")

    def _draw_view(self) -> list[Block | None]:
        view = self._tabs()[0]
        if (tuning := self._tuning) is None:
            words = (
                "Ranking…" if self._state == "running" else "Choose a problem at the left, and press Tune."
            )
            return [placeholder(words, 320)]
        return [box("stack", *self._results.blocks(tuning, view), key=f"view_{view}")]

    def _draw_controls(self) -> list[Block | None]:
        hint = "A shortlist whose measured_us was filled in on the device"
        timings = upload(
            "timings", "Load device timings…", ".csv", _MAX_TIMINGS_BYTES, self._read_timings, hint
        )
        scene = Scene(self.editor.experiment, self._desk)
        return TuneSidebar(self.editor, scene, self.settings, [timings]).blocks()

    def _draw_toolbar(self) -> list[Block | None]:
        labels = {"": "Sessions…"}
        if default_store().exists():
            with Store() as store:
                labels |= {
                    each.name: f"{each.name} ({each.state})" for each in store.sessions()[:_MOST_SESSIONS]
                }
        return [
            choice(
                "sessions",
                "",
                labels,
                "",
                self._resume,
                hint="Open or resume one",
            ),
            Block("link", "copy_link", {"query": to_link(self.editor.experiment)}),
        ]
