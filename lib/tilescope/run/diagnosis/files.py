"""Probes go out as one file. Their outputs, or the dump of a failure, come back as others."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from os import PathLike
from typing import Any

import numpy as np
import safetensors.numpy

from tilescope.check.faults.catalogue import faults
from tilescope.kernels.arrays import as_array
from tilescope.run.array_files import read_arrays
from tilescope.run.diagnosis.cases import Case, read_case
from tilescope.run.diagnosis.dumps import by_our_names, check_name, number, refuse_unused
from tilescope.run.diagnosis.probes import Probes, place_of, purpose_of
from tilescope.run.diagnosis.verdict import Diagnosis, diagnose_cases
from tilescope.run.progress import Progress, quiet
from tilescope.run.request import make_experiment
from tilescope.run.tensor_files import MAX_TENSOR_BYTES
from tilescope.spec.attention import Attention
from tilescope.spec.errors import InputError, suggest
from tilescope.spec.experiment import Experiment
from tilescope.spec.formats import FORMATS
from tilescope.spec.reading import FilePath, about, check_version, plain_name
from tilescope.spec.saving import save_bytes

VERSION = 1
Source = FilePath | Mapping[str, Any]


def probes_for(problem: Any = None, /, *, append: bool = False, rope: Any = None, **fields: Any) -> Probes:
    """The probes of a problem. `problem` and `fields` are what `make_experiment` takes, or an Attention."""
    source = Experiment(problem=problem) if hasattr(problem, "op") else problem
    pairing: Any = rope.strip().lower() if isinstance(rope, str) else rope
    chosen: Any = make_experiment(source, **fields).problem
    return Probes(chosen, append, pairing)


def write_probes(path: FilePath, problem: Any = None, /, **fields: Any) -> list[str]:
    """Saves a problem's probes, and returns their names. The suffix chooses the format."""
    if (suffix := str(path).lower().rpartition(".")[2]) not in ("npz", "safetensors"):
        raise InputError(f"the probes' file is {path}; end its name in .npz or .safetensors")
    content, names = probe_file(probes_for(problem, **fields), suffix)
    save_bytes(path, content)
    return names


def probe_file(probes: Probes, suffix: str = "npz") -> tuple[bytes, list[str]]:
    """The content of a file of probes, and their names."""
    arrays: dict[str, Any] = {"version": np.array(VERSION)}
    names, size = [], 0
    for probe, arguments in probes:
        names.append(probe)
        for name, value in arguments.items():
            if value is not None:
                array = np.asarray(value, order="C")
                is_fp8 = array.dtype == FORMATS["fp8"].storage  # as bytes, as vLLM keeps it
                arrays[f"{probe}.{name}"] = array.view(np.uint8) if is_fp8 else array
                size += array.nbytes
        if size > MAX_TENSOR_BYTES:
            raise InputError(
                f"the probes would pass {MAX_TENSOR_BYTES:,} bytes; use fewer heads, or a smaller window"
            )
    if suffix == "safetensors":
        return safetensors.numpy.save(arrays), names
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue(), names


def read_probes(path: FilePath) -> dict[str, dict[str, Any]]:
    """Each probe's arguments, by name. Single numbers come as Python's."""
    return {
        probe: {name: array.item() if array.ndim == 0 else array for name, array in arrays.items()}
        for probe, arrays in _by_probe(_read([path])).items()
    }


def diagnose_files(
    sources: Sequence[Source],
    *,
    precision: str | None = None,
    order: str | None = None,
    progress: Progress = quiet,
    **settings: Any,
) -> Diagnosis:
    """Diagnoses the arrays of all `sources` together. `settings` add to them, or replace single numbers."""
    arrays = _read(sources)
    given = {check_name(name): value for name, value in settings.items() if value is not None}
    probes, cases, notes = _by_probe(arrays), [], []
    for name, members in (probes or {"dump": arrays}).items():
        arguments, unknown = by_our_names(members)
        refuse_unused(unknown, arguments | given)
        if unknown:
            notes.append(f"These arrays were not used: {', '.join(unknown[:8]):.200}.")
        if probes and "q" not in arguments:
            with_inputs = [other for other, held in probes.items() if "q" in held]
            fix = suggest(name, with_inputs) if with_inputs else "give the probes' file too"
            raise InputError(f"there is an output for {name!r:.40}, but not its inputs; {fix}")
        if "out" not in arguments:
            notes.append(f"The probe {name!r:.40} has no output, so it was left out.")
            continue
        with about(name[:40]) if probes else nullcontext():
            cases.append(read_case(name, arguments | given, order or ("NHD" if purpose_of(name) else None)))
    if not cases:
        wanted = (
            f"one array for each probe, named as in {next(iter(probes)):.40}.out" if probes else "it as out"
        )
        raise InputError(f"the kernel's output is missing; add {wanted}")
    if any(map(purpose_of, probes)):
        notes += probe_notes(cases)
    else:
        notes.append(_reading(cases[0]))
    return diagnose_cases(cases, precision, progress).noting(*dict.fromkeys(notes))


def probe_notes(cases: Sequence[Case]) -> Iterator[str]:
    """What the probes left untested, and what they show that is no error."""
    problems = [case.call.problem for case in cases]
    options = [name for name in ("window", "softcap") if not any(getattr(each, name) for each in problems)]
    if all(each.q_lens.max() == 1 for each in problems):
        options.append("several new tokens")
    if options:
        yield f"Not probed, since the problem has none: {', '.join(options)}."
    outputs = {case.name: case.out for case in cases if not case.call.problem.bias}  # that differs by batch
    if {"alone", "decode"} <= outputs.keys():
        alone = outputs["alone"]
        if not np.array_equal(alone, outputs["decode"][-len(alone) :], equal_nan=True):
            fault = faults()["batch-dependent-bits"]
            yield f"{fault.title} ({fault.name}): one sequence gave other bits alone. {fault.fix}"


def _reading(case: Case) -> str:
    """How a dump was understood, in a sentence."""
    problem: Attention = case.call.problem
    options = [
        f"{name} {value}" for name in ("window", "chunk", "softcap") if (value := getattr(problem, name))
    ]
    return (
        f"Read as order {case.order}: "
        f"{problem.dtype} pages of {problem.page_size} tokens and {problem.kv_heads} KV "
        f"heads, {'causal' if problem.causal else 'not causal'}, "
        f"{', '.join([f'scale {problem.softmax_scale:.5g}', *options])}."
    )


def _read(sources: Sequence[Source]) -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    for source in sources:
        if not isinstance(source, str | PathLike | Mapping):
            raise InputError(
                f"cannot diagnose a {type(source).__name__}; give a function, a dict of arrays or a file"
            )
        more = source if isinstance(source, Mapping) else read_arrays(source, MAX_TENSOR_BYTES)
        for name in sorted(arrays.keys() & more.keys()):
            if as_array(name, arrays[name]).tobytes() != as_array(name, more[name]).tobytes():
                raise InputError(f"two of the files hold different arrays called {name:.60}; keep one")
        arrays |= more
    with about("the probes"):
        check_version(number(arrays, "version", VERSION), VERSION)
    arrays.pop("version", None)
    return arrays


def _by_probe(arrays: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Each probe's arrays; empty for a dump. An array that has only a probe's name is its output."""
    probes: dict[str, dict[str, Any]] = {}
    if any(plain_name(name) in ("q", "query") for name in arrays):
        return probes
    for name, array in arrays.items():
        probe, dot, member = name.replace("/", ".").rpartition(".")
        if not dot and purpose_of(name.partition("_")[0]):  # decode_out, as a keyword of numpy.savez must be
            probe, dot, member = name.partition("_")
        probes.setdefault(probe if dot else name, {})[member if dot else "out"] = array
    if not any("." in name or "/" in name for name in arrays):
        return {}
    return {name: probes[name] for name in sorted(probes, key=place_of)}  # safetensors keeps no order
