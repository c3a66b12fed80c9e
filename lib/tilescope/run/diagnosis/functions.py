"""Diagnoses a kernel that is a Python function, by calling it on the probes."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tilescope.check.call import AttentionCall
from tilescope.kernels.arrays import numbers
from tilescope.run.diagnosis.cases import read_case
from tilescope.run.diagnosis.dumps import by_our_names, readings
from tilescope.run.diagnosis.files import diagnose_files, probe_notes, probes_for
from tilescope.run.diagnosis.probes import Probes
from tilescope.run.diagnosis.verdict import Diagnosis, Finding, diagnose_cases, read_precision
from tilescope.spec.errors import InputError, suggest

# Options that are probed too if the function names them, with a value and the probes that it matters to.
_OPTIONS = {"window": (40, ("decode", "edge", "window")), "softcap": (4.0, ("prefill", "sharp"))}
_OPTIONAL = ("cos", "sin", "interleaved", "k_new", "v_new", "slot_mapping")


def diagnose(
    kernel: Any, problem: Any = None, /, *, precision: str | None = None, **fields: Any
) -> Diagnosis:
    """`kernel` is a function, a dump as a dict of arrays, or one or more files. See docs/diagnose.md.

    For a function, `problem` and `fields` are what `make_experiment` takes, or an Attention.
    """
    precision = read_precision(precision)
    if not callable(kernel):
        sources = [*(kernel if isinstance(kernel, list | tuple) else [kernel]), *filter(None, [problem])]
        return diagnose_files(sources, precision=precision, **fields)
    named, takes_all = _parameters(kernel)
    tiles = {name: fields.pop(name, None) for name in ("tile_q", "tile_kv", "split_kv")}
    defaults: dict[str, Any] = {"append": "slot_mapping" in named, "rope": "half" if "cos" in named else None}
    probes = probes_for(problem, **defaults | fields)
    extra = [name for name in _OPTIONS if name in named and name not in probes.problem.model_fields_set]
    is_dense, cases, crash = "k" in named and "block_table" not in named, [], ""
    for name, arguments in _inputs(probes, extra):
        try:
            returned = (_call_by_sequence if is_dense else _call)(kernel, named, takes_all, arguments)
        except Exception as error:
            if name != "empty":
                error.add_note(f"The kernel was running the probe {name!r}.")
                raise
            crash = f"On an empty sequence the kernel raised {type(error).__name__}: {error}"
        else:
            cases.append(read_case(name, by_our_names(arguments | returned | tiles)[0], "NHD"))
    found = diagnose_cases(cases, precision).noting(*probe_notes(cases), *filter(None, [crash]))
    if crash and not is_dense and found.status != "unknown":
        return replace(found, status="known", faults=(*found.faults, Finding.of("empty-sequence", ["empty"])))
    return found


def _parameters(kernel: Callable[..., Any]) -> tuple[dict[str, bool], bool]:
    """Whether each named parameter is required, and whether there is a **kwargs."""
    parameters = inspect.signature(kernel).parameters.values()
    named = {
        each.name: each.default is each.empty
        for each in parameters
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
    }
    return named, any(each.kind == each.VAR_KEYWORD for each in parameters)


def _inputs(probes: Probes, extra: list[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    yield from probes
    for option in extra if probes.problem.causal else set(extra) - {"window"}:
        value, wanted = _OPTIONS[option]
        with_option = replace(probes, problem=probes.problem.replace(**{option: value}))
        yield from ((f"{option}-{name}", arguments) for name, arguments in with_option if name in wanted)


def _call(
    kernel: Any, named: Mapping[str, bool], takes_all: bool, arguments: dict[str, Any]
) -> dict[str, Any]:
    for name, required in named.items():
        if required and name not in arguments and name not in _OPTIONAL:
            raise InputError(
                f"the kernel needs {name!r}, which a probe does not have; {suggest(name, arguments)}"
            )
    chosen: dict[str, Any] = {name: None for name, required in named.items() if required}
    for name, value in arguments.items():
        # An option that is off keeps the function's own default, such as 0 or -1.
        if (name in named or takes_all) and (value is not None or name not in named or named[name]):
            chosen[name] = value.copy() if isinstance(value, np.ndarray) else value  # it may write to them
    with np.errstate(all="ignore"):
        result = kernel(**chosen)
    out, lse = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    return {
        "out": numbers("what the kernel returned", out),
        "lse": None if lse is None else numbers("lse", lse),
    }


def _call_by_sequence(
    kernel: Any, named: Mapping[str, bool], takes_all: bool, arguments: dict[str, Any]
) -> dict[str, Any]:
    """For a kernel with no pages: q [q_len, heads, width], k and v [kv_len, kv_heads, width]."""
    call: AttentionCall = readings(by_our_names(arguments)[0], "NHD")["NHD"]
    paged = ("k_cache", "v_cache", "block_table", "kv_lens", "q_lens", "k_scale", "v_scale")
    shared = {name: value for name, value in arguments.items() if name not in paged}
    results = []
    for sequence in range(call.problem.batch):
        (k, v), tokens = call.cache.read(call.slots(sequence)), call.token_range(sequence)
        own: dict[str, Any] = {name: shared[name][tokens] for name in ("q", "cos", "sin") if name in shared}
        own |= {"k": k, "v": v, "bias": None if call.bias is None else call.bias[tokens, : len(k)]}
        results.append(_call(kernel, named, takes_all, shared | own))
    parts = {name: [result[name] for result in results] for name in ("out", "lse")}
    return {name: None if rows[0] is None else np.concatenate(rows) for name, rows in parts.items()}
