"""Finds the lessons. A notebook in notebooks/learn whose name starts with a number joins by being there."""

import re
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

from tilescope.app.learn.lesson import Lesson
from tilescope.app.shipped import shipped
from tilescope.spec.errors import InputError


@cache
def lesson_files() -> dict[str, Path]:
    """By name, as in "02_online_softmax", in order."""
    return {path.stem: path for path in sorted((shipped("notebooks") / "learn").glob("[0-9]*.py"))}


@cache
def title_of(name: str) -> str:
    """Read from the file's text, since importing twelve lessons takes seconds."""
    source = lesson_files()[name].read_text(encoding="utf-8")
    found = re.search(r'^ *TITLE = "(.+)"$', source, re.MULTILINE)
    return found[1] if found else name


@cache
def load_lesson(path: Path) -> Lesson:
    """Once for all visitors. It runs the notebook's setup and its function `lesson`, and no cell."""
    spec = spec_from_file_location(f"lesson_{path.stem}", path)
    if spec is None or spec.loader is None:
        raise InputError(f"{path} is not a lesson; give a notebook's .py file")
    spec.loader.exec_module(notebook := module_from_spec(spec))
    if not callable(make := getattr(notebook, "lesson", None)):
        raise InputError(f"{path} is not a lesson: it has no function called lesson")
    found: Lesson = make()
    return found
