"""The Workbench's views and the tuner's, as a widget for Jupyter or a marimo notebook."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import plotly.graph_objects as go
import plotly.io

from tilescope.app.blocks import Block, box, text
from tilescope.app.jobs import Job, Jobs
from tilescope.app.panel import Panel
from tilescope.app.scene import Desk, Scene
from tilescope.app.tune.results import VIEWS, Results
from tilescope.app.views.catalogue import views_of
from tilescope.app.views.summary import summary
from tilescope.app.wording import sentence
from tilescope.app.workbench.editor import Editor
from tilescope.app.workers import shared_workers
from tilescope.run.result import Result
from tilescope.spec.errors import InputError, suggest
from tilescope.spec.experiment import Experiment
from tilescope.tune.tuning import Tuning
from tilescope.tune.wording import headline


def show(subject: Experiment | Result | Tuning, view: str | None = None, part: str | None = None) -> "Views":
    """The result line and a tab for each view, or the one `view` alone. `part` is an operation of a layer."""
    return Views(subject, view, part)


class Views(Panel):
    """It is drawn when its runs have ended, as any cell's output is. Interrupting the kernel stops them."""

    def __init__(self, subject: Experiment | Result | Tuning, view: str | None, part: str | None) -> None:
        if not isinstance(subject, Experiment | Result | Tuning):
            raise InputError(f"subject is a {type(subject).__name__}; give an Experiment, Result or Tuning")
        super().__init__(role="notebook")
        self._editor, self._only, self._message = Editor(), view, ""
        self._editor.open(subject if isinstance(subject, Experiment) else subject.experiment)
        self._desk = Desk(_AwaitedJobs(), self._editor.change, self._editor.start_from)
        self._scene = Scene(self.experiment, self._desk)
        self._tuning, self._results = subject if isinstance(subject, Tuning) else None, Results(self._desk)
        for name, given, known in (("view", view, self.views), ("part", part, self._scene.parts)):
            if given is not None and given not in known:
                raise InputError(f"there is no {name} {given!r} here: {suggest(given, known)}")
            self._desk.options |= {name: given} if given else {}
        self.dispatch = self._take
        self._draw()

    @property
    def experiment(self) -> Experiment:
        """With whatever was changed by a click, such as on Apply or on a point of a sweep."""
        return self._editor.experiment

    @property
    def views(self) -> dict[str, str]:
        """The label of each view that it has, by the name that `show` takes."""
        if self._tuning:
            return dict(VIEWS) if self._tuning.ok else {"search": VIEWS["search"]}
        return {name: label for name, (label, _) in views_of(self._scene).items()}

    @property
    def figures(self) -> dict[str, go.Figure]:
        """The plotly figures of the open view, to restyle or save. Maps and timelines are not plotly's."""
        plots = (block for block in _within(self._blocks) if block.type == "plot")
        return {block.key: plotly.io.from_json(block.fields["figure"]) for block in plots}

    def _take(self, action: Callable[[], None], by_visitor: bool) -> None:
        """A batch of events ends with one action that is not the visitor's."""
        try:
            action()
            if not by_visitor:
                self._draw()
        except InputError as error:
            self._message = str(error)
        finally:
            if not by_visitor:  # the browser waits for an answer, even after an interrupt
                self.give_up([*self._notice(), *(each for each in self._blocks if each.key != "message")])

    def _notice(self) -> list[Block]:
        words, self._message = self._message, ""
        return [box("message", text(words), key="message")] if words else []

    def _draw(self) -> None:
        if self._scene.experiment is not self.experiment:
            self._scene = Scene(self.experiment, self._desk)
        name, tabs = self._desk.option("view", "View", self.views, style="tabs")
        top = None if self._only else box("stack", self._result(), tabs, key="top")
        if self._tuning:
            blocks = self._results.blocks(self._tuning, name)
        else:
            blocks = views_of(self._scene)[name][1](self._scene)
        self._desk.jobs.finish_drawing()
        self.show([box("stack", top, box("stack", *blocks, key=f"view_{name}"))])

    def _result(self) -> Block:
        return text(sentence(headline(self._tuning))) if self._tuning else summary(self._scene)


class _AwaitedJobs(Jobs):
    def __init__(self) -> None:
        super().__init__(on_done=lambda: None, on_progress=lambda: None)

    def _start(self, job: Job[Any], function: object) -> None:
        try:
            shared_workers().start(job).result()
        except KeyboardInterrupt:
            self.stop()
            raise


def _within(blocks: Iterable[Block]) -> Iterator[Block]:
    for block in blocks:
        yield block
        yield from _within(block.fields.get("children", ()))
