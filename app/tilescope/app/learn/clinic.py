"""The "diagnose my kernel" page: probes to download, files to upload, and the answer."""

import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from tilescope.app.blocks import Block, box, button, card, cell, choice, entry, group, table, text, upload
from tilescope.app.controls import field_control
from tilescope.app.jobs import Jobs
from tilescope.app.learn.exhibit import report_links
from tilescope.app.learn.marks import error_picture
from tilescope.app.learn.pictures import titled
from tilescope.app.learn.sections import heading, prose
from tilescope.app.panel import Download, Upload
from tilescope.app.wording import error_text
from tilescope.run.diagnosis.cases import PRECISIONS
from tilescope.run.diagnosis.files import diagnose_files, probe_file, probes_for
from tilescope.run.diagnosis.probes import purpose_of
from tilescope.run.diagnosis.verdict import Diagnosis
from tilescope.run.tensor_files import MAX_TENSOR_BYTES
from tilescope.spec.attention import Attention
from tilescope.spec.errors import InputError
from tilescope.spec.experiment import fields_for
from tilescope.spec.field_text import from_text

_SHAPE = (
    "heads",
    "kv_heads",
    "head_dim",
    "latent_dim",
    "page_size",
    "dtype",
    "window",
    "softcap",
    "scale",
    "q_len",
)
_OF_A_DUMP = {
    "window": "Window", "softcap": "Soft cap", "scale": "Softmax scale", "latent_dim": "Latent width",
    "tile_q": "Query tile", "tile_kv": "KV tile", "split_kv": "Split",
}  # fmt: skip
_ORDERS = "NHD", "HND", "vllm", "flashinfer", "flashinfer-HND"
_MOST_FILES = 4
_STORY = """
    Run your own paged attention kernel on inputs that are made to expose faults, on any device, and bring
    back its outputs. Or bring a failure that you already have. No code is uploaded, only arrays.
"""
_PROBES = """
    The file holds arrays such as decode.q, decode.k_cache, decode.block_table and decode.kv_lens for each
    probe. Save your kernel's result for each as decode.out, and so on.
"""
_BRING = """
    Add the probes and your outputs. Or add a dump with q, k_cache, v_cache, block_table, kv_lens and out,
    under those names or vLLM's or FlashInfer's, and with k_scale and v_scale for fp8.
"""


class Clinic:
    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs
        self._shape: dict[str, Any] = {}
        self._settings: dict[str, Any] = {}
        self._files: dict[str, Path] = {}
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def close(self) -> None:
        self._files = {}
        if self._folder:
            self._folder.cleanup()
            self._folder = None

    def blocks(self) -> list[Block]:
        download = button("probes", "Download the probes", self._probes, style="primary")
        shape = group("Your kernel's shapes and options", *map(self._shape_control, _SHAPE), folded=True)
        files = box(
            "line",
            upload("add", "Add a file…", ".npz,.safetensors", MAX_TENSOR_BYTES, self._add),
            text(", ".join(self._files)),
            button("clear", "Remove them", self.close) if self._files else None,
        )
        settings = group("What the files do not say", *self._setting_controls(), folded=True)
        cards = (
            card("1. Take the probes", "", prose(_PROBES), shape, box("line", download)),
            card("2. Bring the results", "", prose(_BRING), files, settings),
            card("3. The answer", "", *self._answer()) if self._files else None,
        )
        return [box("reading", heading("Diagnose my kernel"), prose(_STORY), *cards)]

    def _shape_control(self, name: str) -> Block:
        def keep(given: Any) -> None:
            self._shape[name] = given

        if name == "q_len":
            return entry(
                name, "New tokens", self._shape.get(name, ""), keep, placeholder="several numbers of them"
            )
        field = Attention.model_fields[name]
        return field_control(name, field, self._shape.get(name, field.default), keep, without=("int4",))

    def _probes(self) -> Download:
        fields = {name: given for name, given in self._shape.items() if given != ""}
        return Download("probes.npz", probe_file(probes_for(**fields))[0])

    def _setting_controls(self) -> Iterator[Block]:
        def keep(name: str, given: str) -> None:
            is_number = name in _OF_A_DUMP and given.strip()
            self._settings[name] = (
                from_text(name, fields_for("attention")[name], given) if is_number else given
            )

        for name, label, options in (
            ("precision", "Rounds to", PRECISIONS),
            ("order", "Cache layout", _ORDERS),
        ):
            labels = {"": "auto"} | {option: option for option in options}
            yield choice(name, label, labels, self._settings.get(name, ""), partial(keep, name))
        for name, label in _OF_A_DUMP.items():
            yield entry(f"dump_{name}", label, str(self._settings.get(name, "")), partial(keep, name))

    def _add(self, file: Upload) -> None:
        if file.name not in self._files and len(self._files) >= _MOST_FILES:
            raise InputError(
                f"there are {_MOST_FILES} files already; remove them, or put the arrays in fewer"
            )
        self._folder = self._folder or tempfile.TemporaryDirectory(prefix="tilescope-")
        if older := self._files.pop(file.name, None):
            older.unlink()
        self._files[file.name] = Path(tempfile.mkdtemp(dir=self._folder.name)) / "arrays"
        shutil.move(file.path, self._files[file.name])

    def _answer(self) -> Iterator[Block | None]:
        settings = {name: given for name, given in self._settings.items() if str(given).strip()}
        job = self._jobs.ask(diagnose_files, [str(path) for path in self._files.values()], **settings)
        if job.value:
            yield from answer_blocks(job.value)
            return
        status = job.status
        for name, path in self._files.items():
            status = status.replace(str(path), name)
        yield prose(status, "bad" if job.error else "muted", "status")


def answer_blocks(found: Diagnosis) -> Iterator[Block | None]:
    summary = text(f"{'✓' if found.ok else '✗'} {found.summary}.", "good" if found.ok else "bad")
    yield box("claim", summary, key="diagnosis")
    for finding in found.faults:
        yield prose(f"{finding.evidence} {finding.fix}")
        yield report_links(finding.reports)
    yield from (text(note, "muted") for note in found.notes)
    if found.error_map:
        places = [
            [cell(label.capitalize(), "muted"), cell(words, wrap=True)]
            for label, words in found.where.items()
        ]
        yield titled(
            f"Where the error sits in {found.shown}",
            error_picture(found.error_map),
            table("where", [], places),
        )
    rows = [
        [
            case.name,
            cell(purpose_of(case.name), "muted", wrap=True),
            cell(f"{case.wrong_rows:,} of {case.rows:,}", "bad" if case.wrong_rows else ""),
            "NaN" if case.max_error is None else error_text(case.max_error),
        ]
        for case in found.cases
    ]
    yield table("cases", ["Input", "", "Wrong rows", "Largest error"], rows, align="llrr")
