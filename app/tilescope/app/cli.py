"""The `tilescope` program. Exit status: 0 fine, 1 a check failed, 2 bad input.

Little is imported at the top, so that Ctrl-C is handled from the start.
"""

import io
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tilescope.app import interrupts
from tilescope.run.blas import ONE_BLAS_THREAD
from tilescope.spec.errors import InputError, misspelling_of, suggest

if TYPE_CHECKING:
    from cyclopts import App, CycloptsError

_BAD_INPUT, _BROKEN_PIPE = 2, 141
_COMMANDS = {  # commands/NAME.py holds the function NAME
    "run": "Run, check and simulate one experiment.",
    "model": "Show a model's layer kinds and KV cache size.",
    "tune": "Find the best schedule for an experiment, and export it.",
    "sessions": "List the tuning sessions.",
    "predict": "Add the simulated time to each row of a table.",
    "calibrate": "Fit a machine file to timings, or to this CPU.",
    "diagnose": "Name the fault in your own attention kernel.",
    "replay": "Simulate serving a trace of requests.",
    "generate": "Run a real model on the kernels.",
    "lessons": "List, edit and export the lessons of the course.",
}


def build_app(called: str = "") -> "App":
    """The parser of the command line. Only the module of the command that is `called` gets imported."""
    from cyclopts import App

    from tilescope.app.commands.serve import serve

    app = App(
        name="tilescope",
        help="See and tune how LLM kernels are tiled. With no command, serves the app in your browser.",
        usage="tilescope [COMMAND] [OPTIONS]",
        version=_version,
        help_format="plaintext",
        result_action="return_value",
        print_error=False,
        exit_on_error=False,
        suppress_keyboard_interrupt=False,
    )
    app.default(serve)
    for place, (name, summary) in enumerate(_COMMANDS.items()):
        help_text = None if name == called else summary  # its own --help shows its whole docstring
        app.command(f"tilescope.app.commands.{name}:{name}", name=name, help=help_text, sort_key=place)
    return app


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status. Without `arguments`, this process is the program and they are its own."""
    try:
        if arguments is None:
            interrupts.watch_for_interrupts()
            if sys.argv[1:2] != ["tune"]:  # which may run the user's kernel
                os.environ.update({**ONE_BLAS_THREAD, **os.environ})
            if isinstance(sys.stdout, io.TextIOWrapper):
                sys.stdout.reconfigure(errors="replace")  # the locale may have no place for a file's name
        return _run(sys.argv[1:] if arguments is None else list(arguments))
    except BaseException as error:
        # A library that is interrupted, most often while it is imported, may raise an error of its own.
        if isinstance(error, KeyboardInterrupt) or interrupts.pressed.is_set():
            return interrupts.INTERRUPTED
        raise


def _run(words: list[str]) -> int:
    from cyclopts import CycloptsError

    if words[:1] == ["help"]:
        words = [*words[1:], "--help"]
    try:
        if words and not words[0].startswith("-") and words[0] not in _COMMANDS:
            raise InputError(f"{words[0]!r} is not a command: {suggest(words[0], _COMMANDS)}")
        status = build_app(*words[:1])(words)
        sys.stdout.flush()
    except BrokenPipeError:  # as in `tilescope ... | head`; Python would flush, and fail, again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except InputError as error:
        return _refuse(str(error))
    except CycloptsError as error:
        return _refuse(_reworded(error))
    except OSError as error:
        return _refuse(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except MemoryError:
        return _refuse("this computer has too little free memory for that; give a smaller input")
    return status if isinstance(status, int) else 0


def _reworded(error: "CycloptsError") -> str:
    """The parser's refusal, in which an unknown flag may be another tool's name for one of ours."""
    from cyclopts import UnknownOptionError

    if isinstance(error, UnknownOptionError):
        given = (error.token.keyword or error.token.value).partition("=")[0]
        flags = {_field(name): name for argument in error.argument_collection for name in argument.names}
        if meant := misspelling_of(_field(given), flags):
            return f"Unknown option: {given}. Did you mean {flags[meant]}?"
    return str(error)


def _field(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")


def _refuse(message: str) -> int:
    print("tilescope:", *message.splitlines(), file=sys.stderr)
    return _BAD_INPUT


def _version() -> str:
    from importlib.metadata import version

    return version("tilescope")
