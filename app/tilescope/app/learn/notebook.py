"""Shows a lesson inside its own notebook."""

from collections.abc import Callable

import marimo as mo

from tilescope.app.blocks import Block
from tilescope.app.learn.lesson import Lesson, Write
from tilescope.app.learn.sections import Answers, attempt_card, sections
from tilescope.app.panel import Panel


def show(lesson: Lesson) -> mo.Html:
    answers, panel = Answers(), Panel()
    attempts = [attempt_card(each) for each in lesson.exercises if isinstance(each, Write)]

    def blocks() -> list[Block]:
        return [*map(answers.draw, sections(lesson, own_copy=True)), *attempts]

    def handle(action: Callable[[], None], by_visitor: bool) -> None:
        action()
        panel.show(blocks())

    panel.dispatch = handle
    panel.show(blocks())
    return mo.ui.anywidget(panel)
