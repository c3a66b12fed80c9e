"""`tilescope diagnose`: writes probes for a kernel, or names the fault in its outputs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Group, Parameter

from tilescope.app.terminal import MODEL_HELP, Switch, labelled, print_json, progress_bar
from tilescope.app.value_flags import Flag, field_flag, flags_type, given_flags, text_flag
from tilescope.spec.attention import Attention
from tilescope.spec.errors import InputError
from tilescope.spec.field_text import read_fields
from tilescope.spec.saving import check_writable
from tilescope.spec.schedule import Schedule

_LABEL_WIDTH = 18
_TILES = ("tile_q", "tile_kv", "split_kv")
_FIELDS = Attention.model_fields | {name: Schedule.model_fields[name] for name in _TILES}
_BOTH, _WRITING, _READING = (
    Group(title, sort_key=place)
    for place, title in enumerate(["Both for probes and for a dump", "Writing probes", "Reading outputs"])
)


def _fields(group: Group, *names: str) -> list[Flag]:
    return [field_flag(name, _FIELDS[name], group) for name in names]


_OPTION_FLAGS = _fields(_BOTH, "window", "chunk", "softcap", "scale", "causal", "latent_dim")
_PROBE_FLAGS = [
    text_flag("model", MODEL_HELP, _WRITING),
    text_flag("layer", "The model's kind of attention layer", _WRITING),
    *_fields(_WRITING, "heads", "kv_heads", "head_dim", "v_dim", "page_size", "sinks", "bias"),
    text_flag("dtype", "Number format of the cache [f32, f16, bf16, fp8, int8; default f16]", _WRITING),
    text_flag(
        "q_len", "New tokens in every sequence; 1 for a decode kernel. They vary if not given", _WRITING
    ),
    field_flag("append", _FIELDS["bias"], _WRITING, "The kernel also writes the new tokens to the cache"),
    text_flag("rope", "The kernel also turns the queries, with this pairing [half, interleaved]", _WRITING),
]
_KERNEL_FLAGS = [
    text_flag(
        "precision",
        "What the kernel rounds to inside; that of its arrays if not given [f32, f16, bf16, int8, fp8]",
        _READING,
    ),
    text_flag(
        "order",
        "Axes of a dump's cache; worked out if not given [NHD, HND, vllm, flashinfer, flashinfer-HND]",
        _READING,
    ),
    *_fields(_READING, *_TILES),
]

if TYPE_CHECKING:
    from tilescope.run.diagnosis.verdict import Diagnosis

    OptionFlags = Any
    ProbeFlags = Any
    KernelFlags = Any
else:
    OptionFlags = flags_type("OptionFlags", _OPTION_FLAGS)
    ProbeFlags = flags_type("ProbeFlags", _PROBE_FLAGS)
    KernelFlags = flags_type("KernelFlags", _KERNEL_FLAGS)


def diagnose(
    *files: Path,
    output: Annotated[Path | None, Parameter(alias="-o")] = None,
    json: Switch = False,
    options: OptionFlags | None = None,
    probe: ProbeFlags | None = None,
    kernel: KernelFlags | None = None,
) -> int:
    """Name the fault in an attention kernel. With no file, write the probes to run it on.

    tilescope diagnose --model llama-3.1-8b -o probes.npz
    tilescope diagnose probes.npz outputs.npz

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
        _refuse(
            given_flags(probe) | ({"output": output} if output else {}), "is for writing probes; leave it out"
        )
        return _read_outputs(files, json, given_flags(options) | given_flags(kernel))
    _refuse(given_flags(kernel), "is for reading outputs; give their files too")
    if output is None and Path("probes.npz").exists():
        raise InputError("probes.npz is there already; to replace it, name it with -o")
    _write_probes(output or Path("probes.npz"), json, given_flags(options) | given_flags(probe))
    return 0


def _read_outputs(files: tuple[Path, ...], json: bool, given: dict[str, Any]) -> int:
    from tilescope.run.diagnosis.files import diagnose_files  # only here, so that --help does not wait for it

    with progress_bar() as progress:
        found = diagnose_files(files, progress=progress, **read_fields(_FIELDS, given))
    if json:
        print_json(found.to_dict())
    else:
        print(_report(found))
    return 0 if found.ok else 1


def _write_probes(path: Path, json: bool, fields: dict[str, Any]) -> None:
    from tilescope.run.diagnosis.files import write_probes

    check_writable(path)
    names = write_probes(path, **fields)
    if json:
        print_json({"file": str(path), "probes": names})
    else:
        print(_instructions(path, names))


def _refuse(flags: dict[str, Any], reason: str) -> None:
    if flags:
        raise InputError(f"--{next(iter(flags)).replace('_', '-')} {reason}")


def _instructions(path: Path, names: list[str]) -> str:
    from tilescope.run.diagnosis.probes import purpose_of

    return "\n".join([
        f"Wrote {len(names)} probes to {path}:",
        *(f"  {name:8} {purpose_of(name)}" for name in names),
        "Each has NAME.q [tokens, heads, width], NAME.k_cache and NAME.v_cache [pages, page_size, "
        "kv_heads, width],",
        "NAME.block_table, NAME.kv_lens, NAME.q_lens, NAME.scale and its other options.",
        "Run your kernel on each, save its results as NAME.out (and NAME.lse, if it has one), and then run:",
        f"  tilescope diagnose {path} outputs.npz",
    ])  # fmt: skip


def _report(found: "Diagnosis") -> str:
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
    return labelled(lines, _LABEL_WIDTH)
