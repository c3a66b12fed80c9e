"""The flags that describe an experiment, made from the declarations of its fields."""

from dataclasses import asdict, field, make_dataclass
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Group, Parameter
from pydantic.fields import FieldInfo

from tilescope.run.request import make_experiment
from tilescope.spec.errors import InputError
from tilescope.spec.experiment import LENGTH_FIELDS, PROBLEMS, Experiment, fields_for
from tilescope.spec.field_text import choices, to_text
from tilescope.spec.schedule import Schedule

_TITLES = {
    "attention": "Attention",
    "matmul": "Matmul",
    "row": "Row operation",
    "transfer": "Transfer",
    "mla": "MLA layer",
    "experts": "Experts",
    "devices": "Devices",
}
_TILE_EXAMPLES = "q_up=16,16,256,256,64,64, q_norm=4,1536 or o.split_k=1024"
_GROUPS = {
    title: Group(title, sort_key=place)
    for place, title in enumerate(["Experiment", *_TITLES.values(), "Schedule", "Schedule of an accelerator"])
}


def experiment_from(source: str | None, flags: Any) -> Experiment:
    given = {name: text for name, text in asdict(flags).items() if text is not None} if flags else {}
    for setting in given.pop("tile", ()):
        name, equals, text = setting.partition("=")
        if not equals:
            raise InputError(f"--tile {setting[:60]!r} needs an operation, as in {_TILE_EXAMPLES}")
        name = name.strip().lower().replace("-", "_")
        given[name if "." in name else f"{name}.tile"] = text
    return make_experiment(source, **given)


def _flag(name: str, title: str, text: str, is_switch: bool = False) -> tuple[str, Any, Any]:
    # Values stay text here, so that flags, links and files are all read by the same code.
    parameter = Parameter(
        help=text,
        group=_GROUPS[title],
        show_default=False,
        metavar=None if is_switch else "X",
        allow_leading_hyphen=not is_switch,
    )
    return name, Annotated[(bool if is_switch else str) | None, parameter], field(default=None)


def _describe(name: str, declared: FieldInfo) -> str:
    notes = [] if choices(declared) == [False, True] else [", ".join(choices(declared))]
    if declared.default not in (None, (), False):
        notes.append(f"default {to_text(declared.default)}")
    if name == "kv_len":
        notes.append("one, a list, or uniform(a,b), normal(mean,sd) or lognormal(median,sigma)")
    elif name in LENGTH_FIELDS:
        notes.append("one, or a list")
    detail = "; ".join(filter(None, notes))
    return f"{declared.description} [{detail}]" if detail else str(declared.description)


def _field_flags() -> list[tuple[str, Any, Any]]:
    flags = []
    for name in dict.fromkeys(name for op in PROBLEMS for name in fields_for(op)):
        declared = {op: fields_for(op)[name] for op in PROBLEMS if name in fields_for(op)}
        (op, first), *others = declared.items()
        title, text = _TITLES[op], _describe(name, first)
        if name in Schedule.model_fields:
            title = "Schedule" if Schedule.applies(name, op, "cpu") else "Schedule of an accelerator"
        elif name in Experiment.model_fields:
            title = "Experiment"
        else:
            said = {first.description}
            for other, its in others:
                text += f". {_TITLES[other]}: {_describe(name, its)}" * (its.description not in said)
                said.add(its.description)
        flags.append(_flag(name, title, text, choices(first) == [False, True]))
    return flags


if TYPE_CHECKING:
    ExperimentFlags = Any
else:
    _OWN = [
        _flag("model", "Experiment", "A model preset, a config.json, its folder or a Hub name"),
        _flag(
            "layer",
            "Experiment",
            "The model's kind of attention, one of its matmuls, or a whole layer: mla, experts or devices",
        ),
        _flag("op", "Experiment", f"The operation [{', '.join(PROBLEMS)}; default attention]"),
    ]
    _TILE = Parameter(
        help=f"One operation's tile, or a field of its schedule, as in {_TILE_EXAMPLES}. May be repeated",
        group=_GROUPS["MLA layer"], negative=(), metavar="X",
    )  # fmt: skip
    _OWN.append(("tile", Annotated[list[str] | None, _TILE], field(default=None)))
    _FLAGS = make_dataclass("ExperimentFlags", _OWN + _field_flags(), namespace={"__module__": __name__})
    ExperimentFlags = Parameter(name="*")(_FLAGS)
