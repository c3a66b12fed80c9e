"""Puts the Tune page together: what each of its four panels draws, and how a search starts and stops."""

import threading
from functools import partial

from tilescope.app.blocks import Block, Tone, box, button, choice, placeholder, progress, stat, text, upload
from tilescope.app.handover import open_address, workbench_link
from tilescope.app.jobs import Job
from tilescope.app.live import LivePage
from tilescope.app.measuring import await_cpu
from tilescope.app.panel import Upload
from tilescope.app.scene import Desk, Scene
from tilescope.app.tune.preview import preview
from tilescope.app.tune.results import VIEWS, Results
from tilescope.app.tune.running import Run
from tilescope.app.tune.settings import Settings, TuneSidebar, tuned_op
from tilescope.app.visitors import tuning_store
from tilescope.app.wording import counted, micro, sentence, time_text
from tilescope.app.workbench.editor import Editor
from tilescope.plan.tile_map import Place
from tilescope.run.request import make_experiment
from tilescope.sim import get_machine
from tilescope.sim.timings import Timings, parse_timings
from tilescope.spec.errors import InputError
from tilescope.spec.experiment_files import to_link
from tilescope.spec.tables import MAX_TABLE_BYTES
from tilescope.tune import wording
from tilescope.tune.cases import list_cases
from tilescope.tune.search import Search
from tilescope.tune.session import is_measured_here, reopen
from tilescope.tune.store import Store, default_store
from tilescope.tune.tuning import Tuning

_MOST_SESSIONS = 50
_DRAWING_SECONDS = 2.0  # that a search waits for the page


class TunePage(LivePage):
    shows_measured_times = False  # its only job is the preview; a search judges its own samples

    def __init__(self, link: str = "") -> None:
        super().__init__()
        self._store = tuning_store(self.visitor)
        self.editor, self.settings = Editor(), Settings()
        self.editor.open(make_experiment(model="llama-3.1-8b", batch=2, kv_len=1500))
        self._desk = Desk(self.jobs, self.editor.change, self.editor.start_from, Place())
        self._results, self._drawn = Results(self._desk), threading.Event()
        self._run: Run | None = None  # the last search
        self._preview: Job[Tuning] | None = None  # of the present settings, if that search was of others
        self._measuring: Block | None = None  # stands in for the preview while this CPU is measured
        self.top = self.panel(self._draw_top)
        self.view = self.panel(self._draw_view)
        self.controls = self.panel(self._draw_controls, "controls")
        self.toolbar = self.panel(self._draw_toolbar, "toolbar", shows_progress=True)
        if link:
            self.attempt(partial(open_address, self.editor, link))

    def draw(self) -> None:
        self._preview = self._measuring = None
        self.attempt(self._ask_for_preview)
        super().draw()
        self._drawn.set()

    def close(self) -> None:
        if self._run:
            self._run.stop()
        super().close()

    @property
    def run(self) -> Run | None:
        """The search that is running, or else the last one if it was of the present settings."""
        run, settings = self._run, (self.editor.experiment, self._search)
        return run if run and (run.state == "running" or (run.experiment, run.search) == settings) else None

    def _ask_for_preview(self) -> None:
        if not self.run:
            self._measuring = await_cpu(self.jobs, self.editor.experiment)
            if not self._measuring:
                self._preview = self.jobs.ask(preview, self.editor.experiment, self._search)

    @property
    def _search(self) -> Search:
        experiment = self.editor.experiment
        kind = get_machine(experiment.machine, measure=False).kind
        return self.settings.fitted(experiment, tuned_op(experiment), kind)

    @property
    def _tuning(self) -> Tuning | None:
        tuning = self._preview.value if self._preview else self.run and self.run.tuning
        return tuning if tuning and tuning.outcomes else None

    @property
    def _state(self) -> str:
        if self.run:
            return self.run.state
        return "running" if self._measuring or (self._preview and self._preview.pending) else "idle"

    def _start(self, timings: Timings | None = None, fresh: bool = False) -> None:
        if self._run:
            self._run.stop()
        self._run = Run(
            self.editor.experiment, self._search, self.settings.session, self._redraw, timings, fresh,
            store=self._store, owner=self.jobs,
        )  # fmt: skip

    def _redraw(self) -> None:
        self._drawn.clear()
        self.redraw()
        self._drawn.wait(_DRAWING_SECONDS)

    def _resume(self, name: str) -> None:
        if not name:
            return
        with Store(self._store) as store:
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
        return self._desk.option("view", "View", VIEWS if is_done else {"search": "Search"}, style="tabs")

    def _draw_top(self) -> list[Block | None]:
        summary = box(
            "summary", self._stats(), self._status(), self._picked(), key="result", state=self._state
        )
        return [self.message_block(), summary, self._tabs()[1]]

    def _stats(self) -> Block:
        if (tuning := self._tuning) is None:
            labels = ("Winner", "Your current config", "Ties", "Candidates")
            return box("stats", *(stat(label, "–", "", "muted") for label in labels))
        is_done, kind = self._state in ("finished", "idle"), tuning.kind
        winner = "Winner" if self.run else "Ranked first"
        best, current = (tuning.best_us, tuning.default_us) if is_done else (None, None)
        gain = f"{current / best:.2f} times as fast" if best and current and best < current else ""
        ties = "cannot be told from the winner" if tuning.is_measured else "within 1% in simulation"
        measured = f"legal; {tuning.measured:,} measured" if tuning.is_measured else "legal, all simulated"
        more = "+" * tuning.main.may_have_more_ties
        return box(
            "stats",
            stat(f"{winner}, {kind}", time_text(best), gain, "good" if gain else "", "winner"),
            stat(f"Your current config, {kind}", time_text(current), "", "", "current"),
            stat("Ties", f"{len(tuning.ties) - 1:,}{more}" if best else "–", ties, "", "ties"),
            stat("Candidates", f"{tuning.candidates:,}", measured, "", "count"),
        )

    def _status(self) -> Block:
        run, tuning = self.run, self._tuning
        if run is None:
            return self._invitation()
        if run.state == "running":
            stop = button("stop", "Stop", run.stop)
            return box("sentence", text(run.stage, "muted"), progress(run.share), stop, key="busy")
        if run.state == "failed":
            return self._offer(run.error, tone="bad")
        if run.state == "stopped" or tuning is None:
            kept = counted(tuning.new_samples + tuning.reused_samples if tuning else 0, "sample")
            return self._offer(f"Stopped, with {kept} kept", label="Resume")
        words = f"{wording.headline(tuning)} {wording.disturbance(tuning) or wording.verdict(tuning)}"
        words += " It was timed beside others' work." * (run.crowded and tuning.is_measured)
        hint = "Takes new samples, whatever the store holds"
        again = button("fresh", "Measure again", partial(self._start, fresh=True), hint)
        can_repeat = is_measured_here(self.editor.experiment)
        return box("sentence", text(sentence(words.strip()), key="status"), again if can_repeat else None)

    def _invitation(self) -> Block:
        """What a search would add to the preview."""
        if self._measuring:
            return box("sentence", self._measuring)
        if (job := self._preview) and (job.error or job.stopped):
            return self._offer(job.status, tone="bad" if job.error else "muted")
        experiment, search, tuning = self.editor.experiment, self._search, self._tuning
        several = tuning and len(list_cases(experiment, search, tuning.profile, False)) > 1
        scope = f", for {tuning.main.case.label} only" if tuning and several else ""
        adds = "measures the promising ones" if is_measured_here(experiment) else "checks the winner here"
        return self._offer(
            f"This is the simulator's ranking{scope}. Tune {'takes every case, ' * bool(several)}{adds}, "
            "explains the result and offers it for export"
        )

    def _offer(self, words: str, label: str = "Tune", tone: Tone = "") -> Block:
        start = button("start", label, self._start, style="primary")
        return box("sentence", text(sentence(words), tone, "status"), start)

    def _picked(self) -> Block | None:
        tuning = self._tuning
        picked = tuning and self._results.picked_in(tuning)
        outcome, schedule = picked or ((tuning.main, tuning.best) if tuning else (None, None))
        if outcome is None or schedule is None:
            return None
        label = "Picked" if picked else "Winner" if self.run else "Ranked first"
        words = f"{label}: {wording.knobs_text(outcome, schedule)}"
        anchor = workbench_link("workbench", outcome.case.experiment.replace(schedule=schedule))
        return box("sentence", text(micro(words), key="knobs"), anchor, key="picked")

    def _draw_view(self) -> list[Block | None]:
        view = self._tabs()[0]
        if (tuning := self._tuning) is None:
            words = "Ranking…" if self._state == "running" else "Nothing was ranked. The line above says why."
            return [placeholder(words, 320)]
        return [box("stack", *self._results.blocks(tuning, view), key=f"view_{view}")]

    def _draw_controls(self) -> list[Block | None]:
        hint = "A shortlist whose measured_us was filled in on the device"
        timings = upload("timings", "Load device timings…", ".csv", MAX_TABLE_BYTES, self._read_timings, hint)
        scene = Scene(self.editor.experiment, self._desk, nominal=bool(self._measuring))
        return TuneSidebar(self.editor, scene, self.settings, [timings]).blocks()

    def _draw_toolbar(self) -> list[Block | None]:
        labels = {"": "Sessions…"}
        if (self._store or default_store()).exists():
            with Store(self._store) as store:
                labels |= {
                    each.name: f"{each.name} ({each.state})" for each in store.sessions()[:_MOST_SESSIONS]
                }
        return [
            self.progress_block(),
            choice("sessions", "", labels, "", self._resume, hint="Open or resume one"),
            Block("link", "copy_link", {"query": to_link(self.editor.experiment)}),
        ]
