"""The schedules of a layer's operations as flat fields, such as q_up.tile_n.

The experiment's own schedule is that of the layer's MAIN operations, so their fields need no prefix.
"""

from collections.abc import Mapping
from typing import Any

from tilescope.spec.errors import InputError, suggest
from tilescope.spec.field_text import from_text
from tilescope.spec.layers import Layer
from tilescope.spec.schedule import Schedule

Tiles = tuple[tuple[str, Schedule], ...]  # by operation, in the layer's order


def schedule_fields(op: str) -> list[str]:
    """The fields of a Schedule that an operation has, on any kind of machine."""
    kinds = ("cpu", "ascend", "gpu")
    return [name for name in Schedule.model_fields if any(Schedule.applies(name, op, kind) for kind in kinds)]


def split_field(layer: object, name: str) -> tuple[str, str]:
    """A flat name's operation and field, which may be `tile`: the whole tile, in PyPTO's order."""
    step, _, field = name.partition(".")
    if not isinstance(layer, Layer):
        raise InputError(
            f"{name[:60]} sets a tile inside a layer, but this is a single operation; leave it out"
        )
    if step not in layer.OPERATIONS:
        raise InputError(f"the layer has no operation {step[:60]!r}: {suggest(step, layer.OPERATIONS)}")
    op = layer.OPERATIONS[step]
    known = schedule_fields(op) if op == "attention" else [*schedule_fields(op), "tile"]
    if field not in known:
        raise InputError(f"{step} has no field {field[:60]!r}: {suggest(field, known)}")
    return step, field


def changed_tiles(layer: object, tiles: Tiles | None, given: Mapping[str, Any]) -> Tiles | None:
    """`tiles` with the flat fields of `given` set, as values or as text."""
    operations: dict[str, str] = getattr(layer, "OPERATIONS", {})
    fields = {step: schedule.model_dump(exclude_none=True) for step, schedule in tiles or ()}
    for name, value in given.items():
        step, field = split_field(layer, name)
        if isinstance(value, str):
            value = from_text(name, Schedule.model_fields["c1" if field == "tile" else field], value)
        changes = _whole_tile(step, operations[step], value) if field == "tile" else {field: value}
        fields.setdefault(step, {}).update(changes)
    built = []
    for step in filter(fields.__contains__, operations):
        try:
            if set_fields := {name: value for name, value in fields[step].items() if value is not None}:
                built.append((step, Schedule(**set_fields)))
        except InputError as error:
            raise InputError(f"{step}.{error}") from None
    return tuple(built) or None


def flat_tiles(tiles: Tiles | None) -> dict[str, Any]:
    """Every field that is set, by its flat name."""
    return {
        f"{step}.{name}": value for step, tile in tiles or () for name, value in tile if value is not None
    }


def _whole_tile(step: str, op: str, sizes: Any) -> dict[str, Any]:
    """The Schedule fields that a tile in PyPTO's order stands for."""
    if sizes is None:
        return dict.fromkeys(("tile_m", "tile_n", "tile_k", "l0"))
    names = "mL0, mL1, kL0, kL1, nL0, nL1" if op == "matmul" else "rows, columns"
    if not isinstance(sizes, list | tuple) or len(sizes) != names.count(",") + 1:
        raise InputError(f"{step}'s tile takes {names.count(',') + 1} sizes: {names}")
    if op != "matmul":
        return {"tile_m": sizes[0], "tile_n": sizes[1]}
    return {"tile_m": sizes[1], "tile_k": sizes[3], "tile_n": sizes[5], "l0": (sizes[0], sizes[4], sizes[2])}
