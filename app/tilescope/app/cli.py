"""The `tilescope` program. Exit status: 0 fine, 1 a check failed, 2 bad input."""

import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from cyclopts import App, CycloptsError

from tilescope.app.commands.serve import serve
from tilescope.spec.errors import InputError, suggest

_BAD_INPUT, _INTERRUPTED, _BROKEN_PIPE = 2, 130, 141

app = App(
    name="tilescope",
    help="See and tune how LLM kernels are tiled.",
    version=lambda: version("tilescope"),
    help_format="plaintext",
    result_action="return_value",
    print_error=False,
    exit_on_error=False,
    suppress_keyboard_interrupt=False,
)


def _register(name: str, summary: str) -> None:
    """commands/NAME.py holds the function NAME. It is imported only when it is called."""
    app.command(f"tilescope.app.commands.{name}:{name}", name=name, help=summary)


app.default(serve)
_register("run", "Run, check and simulate one experiment.")
_register("tune", "Find the best schedule for an experiment, and export it.")
_register("sessions", "List the tuning sessions.")
_register("predict", "Add the simulated time to each row of a table.")
_register("calibrate", "Fit a machine file to timings, or to this CPU.")
_register("model", "Show a model's layer kinds and KV cache size.")
_register("diagnose", "Name the fault in your own attention kernel.")
_register("lessons", "List, edit and export the lessons of the course.")
_register("replay", "Simulate serving a trace of requests.")
_register("generate", "Run a real model on the kernels.")


def main(arguments: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if arguments is None else list(arguments)
    try:
        if words and not words[0].startswith("-") and words[0] not in app:
            commands = [name for name in app if not name.startswith("-")]
            raise InputError(f"{words[0]!r} is not a command: {suggest(words[0], commands)}")
        status = app(words)
        sys.stdout.flush()
    except BrokenPipeError:  # as in `tilescope ... | head`; Python would flush, and fail, again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except (InputError, CycloptsError) as error:
        return _refuse(str(error))
    except OSError as error:
        return _refuse(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except KeyboardInterrupt:
        return _INTERRUPTED
    return status if isinstance(status, int) else 0


def _refuse(message: str) -> int:
    print(f"tilescope: {message}", file=sys.stderr)
    return _BAD_INPUT
