"""Puts the Workbench together: which views there are, and what each of its four panels draws."""

from functools import partial

from tilescope.app.blocks import Block, box, button, choice, text, upload
from tilescope.app.handover import open_address, tune_link
from tilescope.app.live import LivePage
from tilescope.app.measuring import await_cpu
from tilescope.app.scene import Desk, Scene
from tilescope.app.views.catalogue import View, views_of
from tilescope.app.views.comparison import comparison, comparison_sentence
from tilescope.app.views.summary import summary
from tilescope.app.workbench.editor import Editor
from tilescope.app.workbench.examples import EXAMPLES, example
from tilescope.app.workbench.sidebar import Sidebar
from tilescope.app.workers import Job, shared_workers
from tilescope.plan.tile_map import Place
from tilescope.run.execution import Execution, execute
from tilescope.run.hub import hub_model
from tilescope.run.result import simulate_experiment
from tilescope.spec.errors import InputError
from tilescope.spec.experiment_files import MAX_EXPERIMENT_BYTES, to_link


class Workbench(LivePage):
    def __init__(self, link: str = "") -> None:
        super().__init__()
        self.editor = Editor()
        self.desk = Desk(
            self.jobs, self.editor.change, self.editor.start_from, Place(row=128, column=5, inner=163)
        )
        self._scene: Scene | None = None
        self._pinned: Scene | None = None
        self._pinned_run: Execution | None = None
        self._hub_name = ""
        self._measuring: Block | None = None  # stands in for the result while this CPU is measured
        self.top = self.panel(self._draw_top)
        self.view = self.panel(self._draw_view)
        self.controls = self.panel(self._draw_controls, "controls")
        self.toolbar = self.panel(self._draw_toolbar, "toolbar", shows_progress=True)
        if link:
            self.desk.select(Place())
            self.attempt(partial(open_address, self.editor, link))

    @property
    def scene(self) -> Scene:
        if self._scene is None or self._scene.experiment is not self.editor.experiment:
            self._scene = Scene(self.editor.experiment, self.desk)
        return self._scene

    def draw(self) -> None:
        self.attempt(self._take_hub_model)
        self._measuring = await_cpu(self.jobs, self.editor.experiment)
        super().draw()

    def close(self) -> None:
        super().close()
        self.editor.close()

    def _views(self) -> tuple[View, Block]:
        views = views_of(self.scene)
        if self._pinned:
            views["compare"] = "Compare", partial(comparison, self._pinned, self._pinned_run)
        key, tabs = self.desk.option(
            "view", "View", {key: label for key, (label, _) in views.items()}, style="tabs"
        )
        return views[key][1], tabs

    def _draw_top(self) -> list[Block | None]:
        if self._measuring:
            return [self.message_block(), box("summary", self._measuring, key="result", state="running")]
        scene, pinned = self.scene, self._pinned
        result = summary(scene)
        if pinned and pinned.experiment == scene.experiment:
            self._pinned_run = scene.run.value or self._pinned_run
        if pinned:
            restore = button("restore", "Go back to it", partial(self.editor.open, pinned.experiment))
            moved = pinned.experiment != scene.experiment
            words = text(comparison_sentence(pinned, scene), key="comparison")
            unpin = button("unpin", "Unpin", partial(self._pin, None))
            result.fields["children"].append(
                box("sentence", words, restore if moved else None, unpin, key="pinned")
            )
        return [self.message_block(), result, self._views()[1]]

    def _draw_view(self) -> list[Block | None]:
        if self._measuring:
            return []
        view, tabs = self._views()
        return [box("stack", *view(self.scene), key=f"view_{tabs.fields['value']}", opensView=True)]

    def _draw_controls(self) -> list[Block | None]:
        scene = Scene(self.editor.experiment, self.desk, nominal=True) if self._measuring else self.scene
        return Sidebar(self.editor, scene, self._fetch_model).blocks()

    def _draw_toolbar(self) -> list[Block | None]:
        editor = self.editor
        examples = {"": "Examples…"} | {name: name for name in EXAMPLES}
        hint = "Keep this experiment beside the next"
        pin = button("pin", "Pin to compare", lambda: self._pin(self.scene), hint)
        return [
            self.progress_block(),
            choice("example", "", examples, "", self._open_example, hint="Start from an example"),
            None if self._measuring else pin,
            None if editor.experiment.tensors else tune_link("tune", editor.experiment),
            upload(
                "open",
                "Open…",
                ".toml",
                MAX_EXPERIMENT_BYTES,
                editor.open_file,
                "Open an experiment's TOML file",
            ),
            button("save", "Save", editor.save, "Save as TOML, which `tilescope run` also takes"),
            Block("link", "copy_link", {"query": to_link(editor.experiment)}),
        ]

    def _open_example(self, name: str) -> None:
        if name:
            self.editor.open(example(name))
            self.desk.options.pop("view", None)
            self.desk.select(Place())

    def _pin(self, scene: Scene | None) -> None:
        self._pinned, self._pinned_run = scene, None

    def _fetch_model(self, name: str) -> None:
        self._hub_name = name.strip()
        self.jobs.retry()

    def _take_hub_model(self) -> None:
        job = self.jobs.ask(hub_model, self._hub_name) if self._hub_name else None
        if job and not job.pending:
            self._hub_name = ""
            if job.value is None:
                raise InputError(job.status)
            self.editor.add_model(job.value)


def warm_up() -> None:
    """Does what the first visitor would wait for: this CPU's measurement, a worker's start, the presets."""
    simulate_experiment(example())
    shared_workers().start(Job(lambda worker: worker.submit(execute, example())))
    Editor().models()
