"""The user's own kernel: a Python function or a command that times one schedule.

Only an argument of the CLI or of a Python call makes one. No stored file, link or page can.
"""

import ast
import importlib
import inspect
import json
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

import numpy as np

from tilescope.kernels.arrays import Array
from tilescope.spec.errors import InputError, misspelling_of
from tilescope.spec.field_text import to_text
from tilescope.spec.problem import Problem
from tilescope.spec.schedule import Schedule
from tilescope.tune.store import digest

Function = Callable[..., Any]
_SCRIPT = "tilescope_own_kernel"  # the module name that a user's script is loaded under
_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_SCRATCH = "tilescope-command-{}-"  # begins the name of a folder for tensors, with the id of its process
_MOST_GLOBAL_LETTERS = 10_000
_MOST_HASHED_BYTES = 1 << 26


class KernelFailure(Exception):
    """This candidate has no time. The message is the reason."""


class ScriptLoaded(BaseException):
    """Ends a script that is only being loaded, at the point where it would start tuning again."""


@dataclass(frozen=True)
class OwnKernel:
    function: str = ""  # FILE.py:NAME or MODULE:NAME
    command: tuple[str, ...] = ()
    folder: str = ""  # that it is run in
    import_path: tuple[str, ...] = ()
    version: str = ""  # if the user gave one
    # A script may have moved on since it first tuned, which is as far as a worker runs it. So these travel:
    line: int = 0  # at which the function is defined
    plain_globals: str = "{}"  # those that it reads, as a Python literal


def own_kernel(
    function: Function | str | None, command: str | Sequence[str] | None, version: str
) -> OwnKernel:
    """For a function that only this process holds, such as a closure, `function` comes back empty."""
    if function is not None and command is not None:
        raise InputError("give a function or a command, not both")
    if command is not None:
        try:
            words = tuple(shlex.split(command) if isinstance(command, str) else map(os.fspath, command))
        except ValueError as error:
            raise InputError(f"command cannot be split into words ({error}); check its quotes") from None
        if not words:
            raise InputError("command is empty; give a program and its arguments")
        return OwnKernel(command=words, folder=os.getcwd(), version=version)
    if not (isinstance(function, str) or callable(function)):
        raise InputError(f"function is a {type(function).__name__}; give a function, or FILE.py:NAME")
    address = function if isinstance(function, str) else _address(function)
    kernel = OwnKernel(address, folder=os.getcwd(), import_path=tuple(sys.path), version=version)
    if isinstance(function, str) or not address:
        return kernel
    return replace(kernel, line=function.__code__.co_firstlineno, plain_globals=_plain_globals(function))


def is_loading_script() -> bool:
    return getattr(sys.modules.get(_SCRIPT), "_tilescope_loading", False)


def _address(function: Function) -> str:
    module = inspect.getmodule(function) if inspect.isfunction(function) else None
    file = getattr(module, "__file__", None) or ""
    if module is None or not os.path.isfile(file) or getattr(module, function.__name__, None) is not function:
        return ""
    return f"{module.__name__ if module.__package__ else os.path.abspath(file)}:{function.__name__}"


def _plain_globals(function: Function) -> str:
    """The numbers, texts and small containers of them that it, or a helper beside it, names."""
    scope, codes, found = function.__globals__, [function.__code__], {}
    for code in codes:
        inner = [each for each in code.co_consts if inspect.iscode(each)]
        for name in (scope.keys() - {"__name__", "__file__"}).intersection(code.co_names):
            if inspect.isfunction(value := scope[name]) and value.__globals__ is scope:
                inner.append(value.__code__)
            elif type(value) in (bool, int, float, str, tuple, list, dict, type(None)):
                with suppress(ValueError, SyntaxError):
                    if len(text := repr(value)) <= _MOST_GLOBAL_LETTERS:
                        found[name] = ast.literal_eval(text)
        codes += [each for each in inner if each not in codes]
    return repr(dict(sorted(found.items())))


@cache
def load_function(kernel: OwnKernel) -> Function:
    place, _, name = kernel.function.rpartition(":")
    if not place or not name.isidentifier():
        raise InputError(f"function is {kernel.function[:80]!r}; write it as FILE.py:NAME or MODULE:NAME")
    sys.path += [entry for entry in (*kernel.import_path, kernel.folder) if entry not in sys.path]
    try:
        module = (
            _load_script(Path(place).expanduser())
            if place.endswith(".py")
            else importlib.import_module(place)
        )
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot load {place}: {type(error).__name__}: {error}") from None
    if not callable(function := getattr(module, name, None)):
        raise InputError(f"{place} has no function {name}; define it at the top level, before tuning starts")
    if kernel.line and inspect.isfunction(function) and function.__code__.co_firstlineno != kernel.line:
        raise InputError(f"{place} defines {name} twice, or has been edited; give each function its own name")
    getattr(function, "__globals__", {}).update(ast.literal_eval(kernel.plain_globals))
    loaded: Function = function
    return loaded


def _load_script(path: Path) -> Any:
    spec = spec_from_file_location(_SCRIPT, path.resolve())
    assert spec and spec.loader
    module: Any = module_from_spec(spec)
    sys.modules[_SCRIPT], module._tilescope_loading = module, True
    sys.path.insert(0, str(path.resolve().parent))
    with suppress(ScriptLoaded):  # compiled here, since cached bytecode can miss an edit within a second
        exec(compile(path.read_bytes(), module.__file__, "exec"), vars(module))
    module._tilescope_loading = False
    return module


def takes_tensors(function: Function) -> bool:
    parameters = list(inspect.signature(function).parameters.values())
    needed = [
        each for each in parameters if each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD
    ]
    try:
        inspect.signature(function).bind(*range(max(len(needed), 2))[:3])
    except TypeError:
        raise InputError("function must take (problem, schedule) or (problem, schedule, tensors)") from None
    return len(needed) == 3


def function_version(kernel: OwnKernel, function: Function) -> str:
    """Follows its file, and the modules it loaded from that folder. A closure's state cannot be followed."""
    if kernel.version or not kernel.function:
        return kernel.version or uuid.uuid4().hex
    own = Path(getattr(inspect.getmodule(function), "__file__", None) or kernel.function.rpartition(":")[0])
    files = {Path(file) for module in list(sys.modules.values()) if (file := vars(module).get("__file__"))}
    libraries = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    near = [
        file
        for file in files
        if file.is_relative_to(own.parent) and not any(map(file.is_relative_to, libraries))
    ]
    name = kernel.function.rpartition(":")[2]
    return digest(name, kernel.plain_globals, *map(_content, sorted({own, *near})))


def command_version(kernel: OwnKernel) -> str:
    """Follows its words, and the files that they name."""
    if not (program := shutil.which(kernel.command[0])):
        raise InputError(f"command {kernel.command[0][:80]!r} is not a program; check its path and its mode")
    return kernel.version or digest(*kernel.command, *map(_content, [program, *kernel.command[1:]]))


def _content(path: str | Path) -> bytes:
    if not os.path.isfile(path):
        return b""
    status = os.stat(path)
    return Path(path).read_bytes() if status.st_size < _MOST_HASHED_BYTES else b"%d" % status.st_mtime_ns


def read_result(result: Any) -> tuple[float, Any]:
    """A function returns a time in microseconds, alone or with its output."""
    time, output = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    with suppress(TypeError, ValueError):
        if not isinstance(time, bool) and 0 < float(time) < math.inf:
            return float(time), output
    raise KernelFailure(f"It gave {time!r:.60} where a positive time in microseconds was due")


class Command:
    """Takes the same arguments as a function. Tensors go by file, if its words ask for them."""

    def __init__(self, words: Sequence[str]) -> None:
        self._words = words
        self.takes_tensors = any("{inputs}" in word or "{output}" in word for word in words)

    def __call__(
        self,
        problem: Problem,
        schedule: Schedule,
        tensors: Mapping[str, Array] | None,
        parameters: Mapping[str, Any],
    ) -> tuple[Any, Array | None]:
        request = {"problem": problem.model_dump(), "schedule": schedule.model_dump(exclude_none=True)}
        with tempfile.TemporaryDirectory(prefix=_SCRATCH.format(os.getpid())) as folder:
            files = {"inputs": f"{folder}/inputs.npz", "output": f"{folder}/output.npy"} if tensors else {}
            if tensors:  # NumPy's files have no bf16
                plain: Any = {
                    name: a.astype(np.float32) if a.dtype.kind == "V" else a for name, a in tensors.items()
                }
                np.save(files["output"], plain.pop("out"))
                np.savez(files["inputs"], **plain)
            known = {**request["problem"], **request["schedule"], **parameters, **files}
            words = [_PLACEHOLDER.sub(partial(_filled, known), word) for word in self._words]
            text = json.dumps({"version": 1, **request, "parameters": parameters, **files})
            done = subprocess.run(words, input=text, capture_output=True, text=True, errors="replace")
            if done.returncode:
                cause = f"signal {-done.returncode}" if done.returncode < 0 else f"status {done.returncode}"
                raise KernelFailure(f"Crashed with {cause}: {_last_line(done.stderr)}".removesuffix(": "))
            return _last_line(done.stdout), np.load(files["output"], allow_pickle=False) if tensors else None


def remove_scratch(pid: int) -> None:
    """The tensors of a command that was killed, along with the process that started it."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_SCRATCH.format(pid)}*"):
        shutil.rmtree(folder, ignore_errors=True)


def _filled(known: Mapping[str, Any], found: re.Match[str]) -> str:
    """Braces round any other word are the command's own, as in an awk program."""
    name = found[1]
    if name in known:
        return to_text(known[name])
    if name in Schedule.model_fields:
        raise KernelFailure(f"The command has {found[0]}, which this candidate does not set")
    names = {each.lower(): each for each in known}
    if len(name) > 3 and (meant := misspelling_of(name, names)):
        raise KernelFailure(f"The command has {found[0]}; did you mean {{{names[meant]}}}?")
    return found[0]


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2][:300]
