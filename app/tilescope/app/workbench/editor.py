"""The experiment that the Workbench holds, and every way in which a visitor changes it.

A change that is refused leaves it as it was. No text from a visitor is ever used as a path.
"""

import re
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from tilescope.app.panel import Download, Upload
from tilescope.app.workbench.examples import example
from tilescope.run.request import make_experiment, model_fields
from tilescope.run.tensor_files import open_tensors
from tilescope.spec.devices import SCHEMES_WITH
from tilescope.spec.errors import InputError
from tilescope.spec.experiment import LENGTH_FIELDS, Experiment, fields_for
from tilescope.spec.experiment_files import from_link, from_toml, to_toml
from tilescope.spec.machine import Machine
from tilescope.spec.machine_files import parse_machine
from tilescope.spec.models import MODEL_PRESETS, Model, load_model, parse_config
from tilescope.spec.schedule import Schedule

_QUANTISED_CACHES = ("fp8", "int8", "int4")
_DISTRIBUTION = r"(uniform|normal|lognormal) *\(.*|\w+ ?(\.\.|-|–) ?\w+"
_KEPT_WITH_TENSORS = (
    "dtype",
    "layout",
    "page_size",
    "scaling",
    "offset",
    "group",
    "axes",
    *Schedule.model_fields,
)


def has_meaning(name: str, values: Mapping[str, Any]) -> bool:
    """Whether a field can do anything, given the others. One that cannot is hidden, and reset."""
    stored = values.get("cache_dtype") or values.get("dtype", "")
    rules = {
        "scaling": stored in _QUANTISED_CACHES,
        "offset": stored == "int8",
        "rope_dtype": values.get("latent_dim"),
        "v_dim": not values.get("latent_dim"),
        "page_size": values.get("cache") != "contiguous",
        "smoothing": values.get("int8_query", True),
    }
    if values["op"] == "matmul":
        rules |= dict.fromkeys(("group", "symmetric"), stored.startswith("w")) | {
            "static": stored.endswith("a8")
        }
        rules["m"] = values.get("expert_rows") is None
    if values["op"] == "devices":
        rules["chunks"] = values.get("scheme") in SCHEMES_WITH["chunks"]
    return bool(rules.get(name, True))


def _parts_of(model: Model, op: str) -> dict[str, dict[str, Any]]:
    """The fields of each of a model's parts that is this operation, by the part's name."""
    names = {"attention": [kind.name for kind in model.kinds], "matmul": list(model.matmuls)}.get(op, [])
    if op in ("mla", "experts", "devices"):
        with suppress(InputError):  # it has no such layer
            return {op: model_fields(model, op)}
    return {name: model_fields(model, name) for name in names}


_preset = cache(load_model)


@cache
def _preset_parts(name: str, op: str) -> dict[str, dict[str, Any]]:
    return _parts_of(_preset(name), op)


class Editor:
    def __init__(self) -> None:
        self.experiment = example()
        self.spelled: dict[str, str] = {}  # lengths that were given as a distribution
        self.own_model: Model | None = None
        self.own_machine: Machine | None = None
        self.tensors_name = ""
        self.fixed: frozenset[str] = frozenset()  # fields that the visitor's tensors decide
        self._last_model = self._last_part = ""
        self._by_op: dict[str, Experiment] = {}
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def open(self, experiment: Experiment) -> None:
        self.experiment, self.spelled = experiment, {}
        if isinstance(experiment.machine, Machine):
            self.own_machine = experiment.machine

    def open_link(self, link: str) -> None:
        self.open(from_link(link))

    def open_file(self, file: Upload) -> None:
        try:
            self.open(from_toml(file.path.read_bytes()))
        except InputError as error:
            raise InputError(f"{file.name}: {error}") from None

    def save(self) -> Download:
        """Tensors are named as the visitor's own file is, so that `tilescope run` finds them beside it."""
        tensors = {"tensors": self.tensors_name} if self.experiment.tensors else {}
        return Download("experiment.toml", to_toml(self.experiment.replace(**tensors)))

    def change(self, **fields: Any) -> None:
        """`machine` and `tensors` may be paths here, so no control passes a visitor's text for them."""
        before = self.experiment
        if clashes := sorted(self.fixed & fields.keys() if before.tensors else ()):
            raise InputError(f"{self.tensors_name} decides {clashes[0]}; go back to random data to change it")
        values = dict(before.problem) | fields
        declared = fields_for(values["op"])
        idle = {
            name: declared[name].default
            for name in before.problem.model_fields_set & declared.keys() - {"page_size", "m"}
            if not has_meaning(name, values)
        }
        redrawn = self.spelled if {"batch", "seed"} & fields.keys() else {}
        self.experiment = before.change(**idle | redrawn | fields)
        for name in fields.keys() & LENGTH_FIELDS:
            self.spelled.pop(name, None)
            given = fields[name]
            if isinstance(given, str) and re.fullmatch(_DISTRIBUTION, given.strip().lower()):
                self.spelled[name] = given.strip()

    def start_from(self, fields: dict[str, Any]) -> None:
        self.open(Experiment(machine=self.experiment.machine).change(**fields))

    def switch_op(self, op: str) -> None:
        """Each operation keeps its own settings. The machine is shared."""
        present = self._by_op[self.experiment.problem.op] = self.experiment
        earlier = self._by_op.get(op)
        self.open((earlier or Experiment().change(op=op)).replace(machine=present.machine))

    # Models.

    def models(self) -> list[str]:
        """Those that have a part of the present operation."""
        names = [*([self.own_model.name] if self.own_model else []), *MODEL_PRESETS]
        return [name for name in dict.fromkeys(names) if self.parts(name)]

    def model(self, name: str) -> Model:
        return self.own_model if self.own_model and self.own_model.name == name else _preset(name)

    def parts(self, name: str) -> dict[str, dict[str, Any]]:
        op = self.experiment.problem.op
        return (
            _parts_of(self.own_model, op) if self.model(name) is self.own_model else _preset_parts(name, op)
        )

    def present_part(self) -> tuple[str, str]:
        """The model and part whose shapes the experiment has: the last one chosen, if it still fits."""
        problem = self.experiment.problem
        found = [
            (name, part)
            for name in self.models()
            for part, fields in self.parts(name).items()
            if all(getattr(problem, field) == value for field, value in fields.items())
        ]
        last = self._last_model, self._last_part
        return min(found, key=lambda pair: (pair != last, pair[0] != last[0]), default=("", ""))

    def use_model(self, name: str, part: str = "") -> None:
        if name:
            parts = self.parts(name)
            part = part or (self._last_part if self._last_part in parts else next(iter(parts)))
            leaves_ring = self.experiment.flat().get("cache") == "ring" and not parts[part].get("window")
            self.change(**parts[part] | ({"cache": "paged"} if leaves_ring else {}))
            self._last_model, self._last_part = name, part

    def add_model(self, model: Model) -> None:
        self.own_model = model
        if not self.parts(model.name):
            self.switch_op("attention")
        self.use_model(model.name)

    def upload_config(self, file: Upload) -> None:
        self.add_model(parse_config(file.path.read_bytes(), file.name))

    # The visitor's own machine and tensors.

    def upload_machine(self, file: Upload) -> None:
        content = file.text()
        try:
            self.own_machine = parse_machine(content, Path(file.name).stem)
        except InputError as error:
            raise InputError(f"{file.name}: {error}") from None
        self.change(machine=self.own_machine)

    def upload_tensors(self, file: Upload) -> None:
        folder, before = tempfile.TemporaryDirectory(prefix="tilescope-"), self.experiment
        path = str(shutil.move(file.path, Path(folder.name) / "tensors"))
        try:
            shapes = open_tensors(path, before.axes).fields
            same_op = shapes["op"] == before.problem.op
            kept = {
                name: value for name, value in before.flat().items() if same_op and name in _KEPT_WITH_TENSORS
            }
            experiment = make_experiment(Experiment(machine=before.machine), tensors=path, **kept)
        except InputError as error:
            folder.cleanup()
            raise InputError(str(error).replace(path, file.name)) from None
        self.close()
        self.open(experiment)
        self._folder, self.tensors_name, self.fixed = folder, file.name, frozenset(shapes) - {"scale"}
        self._by_op.clear()

    def close(self) -> None:
        if self._folder:
            self._folder.cleanup()
