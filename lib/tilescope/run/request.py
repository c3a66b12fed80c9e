"""From what a user names (a file, a link, a model, some fields) to one Experiment."""

from pathlib import Path
from typing import Any

from tilescope.layers.from_model import devices_fields, experts_fields
from tilescope.layers.mla_model import mla_fields
from tilescope.layers.original import PRESETS
from tilescope.run.tensor_files import open_tensors
from tilescope.spec.attention import Attention
from tilescope.spec.errors import InputError, suggest
from tilescope.spec.experiment import Experiment
from tilescope.spec.experiment_files import from_link, load_experiment
from tilescope.spec.models import Model, load_model

# What a model decides, and so what choosing another one must replace.
_MODEL_FIELDS = (
    *("heads", "kv_heads", "head_dim", "v_dim", "latent_dim", "window", "chunk", "top_k"),
    *("scale", "softcap", "sinks", "alibi", "logn"),
)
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
    """
    base = _open(source)
    if model is not None:
        op = str(fields.get("op", base.problem.op)).lower()
        wants_matmul, layer = op == "matmul", layer or (op if op in _LAYER_FIELDS else None)
        fields = (
            model_fields(model if isinstance(model, Model) else load_model(model), layer, wants_matmul)
            | fields
        )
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
    problem: Attention = model.kind(layer).attention()
    return {"op": "attention"} | {field: getattr(problem, field) for field in _MODEL_FIELDS}


def _open(source: str | Path | Experiment | None) -> Experiment:
    if source is None or isinstance(source, Experiment):
        return source or Experiment()
    if isinstance(source, str) and (name := source.strip().lower().replace("_", "-")) in PRESETS:
        return Experiment().change(**PRESETS[name])
    if isinstance(source, str) and name.startswith("mla-") and not Path(source).exists():
        raise InputError(f"there is no preset or file {source!r}: {suggest(name, PRESETS)}")
    is_link = isinstance(source, str) and (source.startswith(("http://", "https://", "?", "v=")))
    return from_link(str(source)) if is_link else load_experiment(source)
