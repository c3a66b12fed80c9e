"""The flags that describe an experiment, for `tilescope run` and `tilescope tune`."""

from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Group, Parameter

from tilescope.app.terminal import MODEL_HELP
from tilescope.app.value_flags import Flag, describe, field_flag, flags_type, given_flags, text_flag
from tilescope.spec.errors import InputError
from tilescope.spec.experiment import LENGTH_FIELDS, OP_TITLES, PROBLEMS, Experiment, fields_for
from tilescope.spec.schedule import Schedule

_FIRST = ("batch", "kv_len", "q_len", "heads", "kv_heads", "head_dim", "dtype")  # those that most runs set
_TILE_EXAMPLES = "q_up=16,16,256,256,64,64, q_norm=4,1536 or o.split_k=1024"
_GROUPS = {
    title: Group(title, sort_key=place)
    for place, title in enumerate(
        ["Experiment", *OP_TITLES.values(), "Schedule", "Schedule of an accelerator"]
    )
}


def experiment_from(source: str | None, flags: Any) -> Experiment:
    """The experiment that a command's argument and its `ExperimentFlags` describe."""
    from tilescope.run.request import make_experiment  # only here, so that --help does not wait for it

    given = given_flags(flags)
    for setting in given.pop("tile", ()):
        name, equals, text = setting.partition("=")
        if not equals:
            raise InputError(f"--tile {setting[:60]!r} needs an operation, as in {_TILE_EXAMPLES}")
        name = name.strip().lower().replace("-", "_")
        given[name if "." in name else f"{name}.tile"] = text
    return make_experiment(source, **given)


def _own_flags() -> list[Flag]:
    """Those that are no field."""
    layer = "The model's kind of attention, one of its matmuls, or a whole layer: mla, experts or devices"
    tile = Parameter(
        help=f"One operation's tile, or a field of its schedule, as in {_TILE_EXAMPLES}. May be repeated",
        group=_GROUPS["MLA layer"],
        negative=(),
        metavar="X",
    )
    return [
        text_flag("model", MODEL_HELP, _GROUPS["Experiment"]),
        text_flag("layer", layer, _GROUPS["Experiment"]),
        text_flag("op", f"The operation [{', '.join(PROBLEMS)}; default attention]", _GROUPS["Experiment"]),
        ("tile", Annotated[list[str] | None, tile]),
    ]


def _flag_of(name: str) -> Flag:
    """It is listed under the first operation that has the field, with a line for each other meaning."""
    (op, first), *others = [(op, fields_for(op)[name]) for op in PROBLEMS if name in fields_for(op)]
    lines = {(first.description, first.default): describe(first)}
    for other, declared in others:
        meaning = declared.description, declared.default
        lines.setdefault(meaning, f"{OP_TITLES[other]}: {describe(declared)}")
    if name in LENGTH_FIELDS:
        lines["forms", None] = "As 4k, a list, 1k..8k, normal(mean,sd) or lognormal(median,sigma)"
    title = "Experiment" if name in Experiment.model_fields else OP_TITLES[op]
    if name in Schedule.model_fields:
        title = "Schedule" if Schedule.applies(name, op, "cpu") else "Schedule of an accelerator"
    return field_flag(name, first, _GROUPS[title], "\n".join(lines.values()))


if TYPE_CHECKING:
    ExperimentFlags = Any
else:
    _NAMES = dict.fromkeys([*_FIRST, *(name for op in PROBLEMS for name in fields_for(op))])
    ExperimentFlags = flags_type("ExperimentFlags", [*_own_flags(), *map(_flag_of, _NAMES)])
