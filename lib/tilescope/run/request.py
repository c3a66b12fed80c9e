"""From what a user names (a file, a link, a model, some fields) to one Experiment."""

import os
from pathlib import Path
from typing import Any

from tilescope.layers.from_model import devices_fields, experts_fields, mla_fields
from tilescope.layers.original import PRESETS
from tilescope.run.tensor_files import open_tensors
from tilescope.spec.errors import InputError, suggest
from tilescope.spec.experiment import Experiment
from tilescope.spec.experiment_files import from_link, load_experiment
from tilescope.spec.models import MODEL_PRESETS, Model, load_model, names_a_model
from tilescope.spec.models.kinds import ATTENTION_FIELDS

_LAYER_FIELDS = {"mla": mla_fields, "experts": experts_fields, "devices": devices_fields}


def make_experiment(
    source: str | Path | Experiment | None = None,
    /,
    *,
    model: str | Path | Model | None = None,
    layer: str | None = None,
    **fields: Any,
) -> Experiment:
    """Starts from an experiment, file, link or preset; then takes a model's layer; then sets `fields`.

    A field may be a value, or text as a flag takes it. With `tensors`, the file's shapes are set too.
    A model may also stand in the place of `source`.
    """
    if isinstance(source, str | Path) and not _is_link(source) and names_a_model(source):
        if model is not None:
            raise InputError(f"{source} is a model, and so is {model}; give one")
        source, model = None, source
    base = _open(source)
    if model is not None:
        op = str(fields.get("op", base.problem.op)).lower()
        layer = layer or (op if op in _LAYER_FIELDS else None)
        wants_matmul = op == "matmul" or ("m" in fields and not layer)
        model = model if isinstance(model, Model) else load_model(model)
        fields = model_fields(model, layer, wants_matmul) | fields
    elif layer is not None:
        raise InputError("layer picks a part of a model; give a model too")
    if not (path := fields.get("tensors", base.tensors)):
        return base.change(**fields)
    axes = fields.get("axes", base.axes)
    file = open_tensors(path, Experiment().change(axes=axes).axes)
    experiment = base.change(**file.fields | fields)
    file.check_agrees(experiment)
    return experiment


def model_fields(model: Model, layer: str | None = None, matmul: bool = False) -> dict[str, Any]:
    """The fields that make an experiment one of a model's kinds of attention layer, or one of its matmuls."""
    name = (layer or "").lower()
    if name in _LAYER_FIELDS:
        return _LAYER_FIELDS[name](model)
    if name in model.matmuls:
        n, k = model.matmuls[name]
        return {"op": "matmul", "n": n, "k": k}
    if matmul:
        raise InputError(f"layer must name a matmul of {model.name}; {suggest(name, model.matmuls)}")
    kinds = [kind.name for kind in model.kinds]
    if name and not name.isdigit() and name not in kinds:
        raise InputError(f"{model.name} has no layer {layer!r}; {suggest(name, [*kinds, *model.matmuls])}")
    problem = model.kind(layer).attention()
    return {"op": "attention"} | {field: getattr(problem, field) for field in ATTENTION_FIELDS}


def _open(source: str | Path | Experiment | None) -> Experiment:
    if source is None or isinstance(source, Experiment):
        return source or Experiment()
    if isinstance(source, Path):
        return load_experiment(source)
    if _is_link(source):
        return from_link(source)
    if (name := source.strip().lower().replace("_", "-")) in PRESETS:
        return Experiment().change(**PRESETS[name])
    if "/" in name or name.endswith(".toml") or os.path.exists(source):
        return load_experiment(source)
    raise InputError(f"there is no preset or file {source!r}: {suggest(name, [*PRESETS, *MODEL_PRESETS])}")


def _is_link(source: str | Path) -> bool:
    return isinstance(source, str) and source.startswith(("http://", "https://", "?", "v="))
