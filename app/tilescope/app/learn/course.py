"""Finds the lessons. A notebook in notebooks/learn whose name starts with a number joins by being there."""

from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from tilescope.app.learn.lesson import Lesson
from tilescope.app.shipped import shipped
from tilescope.spec.errors import InputError


@cache
def lesson_files() -> dict[str, Path]:
    """By name, as in "02_online_softmax", in order."""
    return {path.stem: path for path in sorted((shipped("notebooks") / "learn").glob("[0-9]*.py"))}


def title_of(name: str) -> str:
    """Without running the lesson."""
    return str(_notebook(lesson_files()[name]).TITLE)


@cache
def load_lesson(path: Path) -> Lesson:
    """Once for all visitors. It runs the notebook's setup and its function `lesson`, and no cell."""
    if not callable(make := getattr(_notebook(path), "lesson", None)):
        raise InputError(f"{path} is not a lesson: it has no function called lesson")
    found: Lesson = make()
    return found


@cache
def _notebook(path: Path) -> ModuleType:
    spec = spec_from_file_location(f"lesson_{path.stem}", path)
    if spec is None or spec.loader is None:
        raise InputError(f"{path} is not a lesson; give a notebook's .py file")
    spec.loader.exec_module(module := module_from_spec(spec))
    return module
