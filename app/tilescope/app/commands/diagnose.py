"""`tilescope diagnose`: writes probes for a kernel, or names the fault in its outputs."""

import json as json_format
import textwrap
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Group, Parameter

from tilescope.app.terminal import progress_bar
from tilescope.run.diagnosis.files import diagnose_files, write_probes
from tilescope.run.diagnosis.probes import purpose_of
from tilescope.run.diagnosis.verdict import Diagnosis
from tilescope.spec.errors import InputError

_LABEL_WIDTH, _LINE_WIDTH = 17, 110
_Switch = Annotated[bool | None, Parameter(negative=())]


@Parameter(name="*", group=Group("Both for probes and for a dump", sort_key=1))
@dataclass
class Options:
    window: int | None = None
    "A query sees this many keys, its own included."
    chunk: int | None = None
    "A query sees only its own chunk of this size."
    softcap: float | None = None
    "Scores become softcap * tanh(score / softcap)."
    scale: float | None = None
    "Softmax scale; head_dim ** -0.5 if not given."
    causal: bool | None = None
    "A query sees no later key; on unless switched off."
    latent_dim: int | None = None
    "MLA: a value is this many leading columns of its key."


@Parameter(name="*", group=Group("Writing probes", sort_key=2))
@dataclass
class Shape:
    model: str | None = None
    "A model preset, a config.json, its folder or a Hub name."
    layer: str | None = None
    "The model's kind of attention layer."
    heads: int | None = None
    kv_heads: int | None = None
    head_dim: int | None = None
    v_dim: int | None = None
    page_size: int | None = None
    dtype: str | None = None
    "Of the cache: f32, f16, bf16, fp8 or int8."
    q_len: int | None = None
    "New tokens in every sequence; 1 for a decode kernel. They vary if this is not given."
    sinks: _Switch = None
    "Each head has one more logit, with no value."
    bias: _Switch = None
    "The kernel takes an additive mask."
    append: _Switch = None
    "The kernel also writes the new tokens to the cache."
    rope: Literal["half", "interleaved"] | None = None
    "The kernel also turns the queries, with this pairing."


@Parameter(name="*", group=Group("Reading outputs", sort_key=3))
@dataclass
class Kernel:
    precision: str | None = None
    "What it rounds to inside: f32, f16, bf16, int8 or fp8. Taken from its arrays if not given."
    order: str | None = None
    "Of a dump's cache: NHD, HND, vllm, flashinfer or flashinfer-HND. Worked out if not given."
    tile_q: int | None = None
    "Its query tile, in rows."
    tile_kv: int | None = None
    "Its KV tile, in keys."
    split_kv: int | None = None
    "Its keys in a split; 0 if it does not split."


def diagnose(
    *files: Path,
    output: Annotated[Path | None, Parameter(alias="-o")] = None,
    json: Annotated[bool, Parameter(negative=())] = False,
    options: Options | None = None,
    shape: Shape | None = None,
    kernel: Kernel | None = None,
) -> int:
    """Name the fault in an attention kernel. With no file, write the probes to run it on.

    Parameters
    ----------
    files
        The probes and your outputs, or the dump of a failure, as .npz or .safetensors.
    output
        Where the probes go; probes.npz if not given.
    json
        Print JSON.
    """
    if files:
        _refuse(_given(shape) | ({"output": output} if output else {}), "is for writing probes; leave it out")
        with progress_bar() as progress:
            found = diagnose_files(files, progress=progress, **_given(options), **_given(kernel))
        print(json_format.dumps(found.to_dict(), indent=2) if json else _report(found))
        return 0 if found.ok else 1
    _refuse(_given(kernel), "is for reading outputs; give their files too")
    path = output or Path("probes.npz")
    if output is None and path.exists():
        raise InputError("probes.npz is there already; to replace it, name it with -o")
    names = write_probes(path, **_given(options), **_given(shape))
    print(json_format.dumps({"file": str(path), "probes": names}) if json else _instructions(path, names))
    return 0


def _given(flags: Any) -> dict[str, Any]:
    return {name: value for name, value in asdict(flags).items() if value is not None} if flags else {}


def _refuse(flags: dict[str, Any], reason: str) -> None:
    if flags:
        raise InputError(f"--{next(iter(flags)).replace('_', '-')} {reason}")


def _instructions(path: Path, names: list[str]) -> str:
    return "\n".join([
        f"Wrote {len(names)} probes to {path}:",
        *(f"  {name:8} {purpose_of(name)}" for name in names),
        "Each has NAME.q [tokens, heads, width], NAME.k_cache and NAME.v_cache [pages, page_size, "
        "kv_heads, width],",
        "NAME.block_table, NAME.kv_lens, NAME.q_lens, NAME.scale and its other options.",
        "Run your kernel on each, save its results as NAME.out (and NAME.lse, if it has one), and then run:",
        f"  tilescope diagnose {path} outputs.npz",
    ])  # fmt: skip


def _report(found: Diagnosis) -> str:
    lines = [("Verdict", f"{found.summary}.")]
    for finding in found.faults:
        lines += [("Evidence", f"{finding.name}: {finding.evidence}"), ("Fix", finding.fix)]
        lines += [("Reported in", " ".join(finding.reports))]
    for case in found.cases:
        error = "not finite" if case.max_error is None else f"largest error {case.max_error:.2g}"
        state = f"{case.wrong_rows:,} of {case.rows:,} rows wrong" if case.wrong_rows else "right"
        lines.append((f"  {case.name}", f"{state}; {error}"))
    if found.where:
        lines += [
            ("Where", f"in {found.shown}"),
            *((f"  {label}", words) for label, words in found.where.items()),
        ]
    lines += [("Note", note) for note in found.notes]
    return "\n".join(
        textwrap.fill(
            words, _LINE_WIDTH, initial_indent=f"{label} ".ljust(_LABEL_WIDTH + 1),
            subsequent_indent=" " * (_LABEL_WIDTH + 1), break_on_hyphens=False, break_long_words=False,
        )
        for label, words in lines
    )  # fmt: skip
