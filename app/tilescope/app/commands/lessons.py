"""`tilescope lessons`: the course, for a teacher or for a learner who wants to write code."""

import shutil
import subprocess
import sys
from pathlib import Path
from traceback import extract_tb
from typing import Annotated

from cyclopts import App, Parameter

from tilescope.app.learn.course import lesson_files, load_lesson, title_of
from tilescope.spec.errors import InputError
from tilescope.spec.saving import save_text

lessons = App(name="lessons", help="List, edit and export the lessons of the course.")


@lessons.default
def listed() -> None:
    """List the lessons."""
    for number, name in enumerate(lesson_files(), 1):
        print(f"{number:2}  {title_of(name)}")
    print("To take them, run tilescope and choose Learn. tilescope lessons --help shows what else to do.")


@lessons.command
def edit(folder: Path, /, *, no_open: Annotated[bool, Parameter(negative=())] = False) -> int:
    """Copy the lessons into a folder, and open them for editing. Copies that are there already are kept.

    Parameters
    ----------
    folder
        Where the copies go.
    no_open
        Only copy them.
    """
    folder = folder.expanduser().resolve()
    folder.mkdir(parents=True, exist_ok=True)
    missing = [path for path in lesson_files().values() if not (folder / path.name).exists()]
    for path in missing:
        shutil.copyfile(path, folder / path.name)
    print(
        f"Copied {len(missing)} lessons to {folder}, and kept {len(lesson_files()) - len(missing)}.",
        flush=True,
    )
    print("Open one, and press the run button at the bottom right to show the lesson.", flush=True)
    editor = [sys.executable, "-m", "marimo", "edit", "--skip-update-check", str(folder)]
    return 0 if no_open else subprocess.run(editor, check=False).returncode


@lessons.command
def export(lesson: str, /, *, output: Annotated[Path | None, Parameter(alias="-o")] = None) -> None:
    """Write a lesson as one HTML page, whose controls and exercises work offline.

    Parameters
    ----------
    lesson
        Its number, or the file of your edited copy, which is run.
    output
        The page; named after the lesson if not given.
    """
    from tilescope.app.learn.offline import offline_page

    files = dict(enumerate(lesson_files().values(), 1))
    path = files.get(int(lesson)) if lesson.isdecimal() else Path(lesson).expanduser()
    if path is None or not path.is_file():
        raise InputError(
            f"there is no lesson {lesson!r}; give a number from 1 to {len(files)}, or a copy's file"
        )
    output = output or Path(f"{path.stem}.html")
    try:
        page = offline_page(load_lesson(path))
    except Exception as error:
        if path in files.values() or isinstance(error, InputError):
            raise
        raise InputError(_failure_in(path, error)) from None
    save_text(output, page)
    print(f"Wrote {output}")


@lessons.command
def answer(code: str, /) -> None:
    """Name the fault that a homework hides on this computer.

    Parameters
    ----------
    code
        From the homework's heading or link.
    """
    from tilescope.app.learn.homework import hidden_fault

    print(hidden_fault(code).title)


def _failure_in(copy: Path, error: Exception) -> str:
    """A SyntaxError names its own line."""
    frames = [each for each in extract_tb(error.__traceback__) if Path(each.filename).name == copy.name]
    place = f"{copy}, line {frames[-1].lineno}" if frames else copy
    return f"{place}: {type(error).__name__}: {error}"
