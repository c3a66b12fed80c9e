"""The schedules worth listing for one problem: a profile's values, less those that change nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, get_args

from tilescope.plan.columns import TUPLE_WIDTHS
from tilescope.sim import resolve
from tilescope.spec.errors import InputError
from tilescope.spec.field_text import from_text, to_text
from tilescope.spec.machine import Machine
from tilescope.spec.problem import Attention, Matmul, Problem
from tilescope.spec.schedule import AttentionOrder, MatmulOrder, Schedule
from tilescope.tune.profile import MAX_VALUES, Knob, Operation
from tilescope.tune.search import powers_of_two, read_span, split_values

Row = tuple[Any, ...]  # a value for each knob of a Space
_SPLITS = ("split_kv", "split_k")
_FOLLOWERS = (*TUPLE_WIDTHS, "stages", "warps")  # unless they are knobs, they follow from the tile
_MASKS = ("window", "chunk", "top_k", "tree", "sparse", "bias")


@dataclass(frozen=True, eq=False)
class Space:
    values: dict[str, list[Any]]  # by knob, which is a field of Schedule
    base: Schedule  # the fields that are not knobs

    @property
    def size(self) -> int:
        return prod(map(len, self.values.values()))

    def schedule(self, row: Row) -> Schedule:
        return self.base.model_copy(update=dict(zip(self.values, row, strict=True)))

    def row(self, schedule: Schedule) -> Row:
        return tuple(getattr(schedule, name) for name in self.values)


def fixed_fields(problem: Problem, target: Operation) -> dict[str, Any]:
    if not isinstance(problem, Attention):
        return target.fixed
    if not target.masks and (masks := [name for name in _MASKS if getattr(problem, name)]):
        raise InputError(f"this profile's kernel has no mask, so it cannot serve {masks[0]}; use another")
    return target.fixed | ({"tile_kv": problem.as_stored().page_size} if target.page_is_tile else {})


def current_schedule(
    problem: Problem, given: Schedule, target: Operation, machine: Machine, allowed: Mapping[str, list[Any]]
) -> Schedule:
    """The user's config as the target kernel would run it, with each of its knobs filled in."""
    defaults = {
        name: _useful(name, knob, problem)[-1] if knob.divides else knob.default
        for name, knob in target.knobs.items()
    }
    defaults |= {name: values[0] for name, values in allowed.items() if len(values) == 1}
    own = given.over(Schedule(**defaults)).replace(**fixed_fields(problem, target))
    filled = resolve(problem, own, machine)
    return own.replace(**{name: getattr(filled, name) for name in (*target.knobs, "kernel")})


def build_space(
    problem: Problem, current: Schedule, target: Operation, allowed: Mapping[str, list[Any]]
) -> Space:
    """`allowed` holds the user's own values for some knobs, which are taken as they are."""
    values = {name: _useful(name, knob, problem) for name, knob in target.knobs.items()}
    for name, listed in allowed.items():
        if name in target.knobs and target.knobs[name].divides:
            _check_divides(name, listed, _extents(problem)[name])
    values |= allowed
    base = current.replace(**dict.fromkeys(_FOLLOWERS) | fixed_fields(problem, target))
    return Space(values, base)


def listed_space(listed: Sequence[Schedule], fixed: Mapping[str, Any]) -> Space:
    """Of candidates that were given one by one. Its knobs are the fields that any of them sets."""
    values = {name: [getattr(schedule, name) for schedule in listed] for name in Schedule.model_fields}
    for name, value in fixed.items():
        if others := set(values.pop(name)) - {None, value}:
            raise InputError(f"a candidate has {name}={to_text(others.pop())}, but this kernel's is {value}")
    knobs = {name: list(dict.fromkeys(each)) for name, each in values.items() if set(each) - {None}}
    return Space(knobs, Schedule(**fixed))


def read_values(name: str, text: str, op: str, offered: list[Any]) -> list[Any]:
    """The values of a knob that a user typed. A range picks among those `offered`."""
    if span := read_span(name, text):
        sizes = offered or powers_of_two(*span)
        found = [size for size in sizes if isinstance(size, int) and span[0] <= size <= span[1]]
    else:
        items = text.split(";") if name in TUPLE_WIDTHS else split_values(text)
        found = [from_text(name, Schedule.model_fields[name], item) for item in items[: MAX_VALUES + 1]]
    if not 0 < len(found) <= MAX_VALUES:
        raise InputError(
            f"{name}={text[:60]} leaves no value, or over {MAX_VALUES:,}; list some, as in 32,64"
        )
    found = [getattr(Schedule(**{name: value}), name) for value in found]
    orders = get_args(AttentionOrder if op == "attention" else MatmulOrder)
    if name == "order" and (wrong := set(found) - {None, *orders}):
        raise InputError(f"order {min(wrong)!r} does not apply to {op}; use one of {', '.join(orders)}")
    return list(dict.fromkeys(found))


def _extents(problem: Problem) -> dict[str, Any]:
    """What each knob cuts. Past that, its values all do the same."""
    if isinstance(problem, Attention):
        stored = problem.as_stored()
        rows = max(1, int(stored.q_lens.max()) * stored.group)
        keys, width = stored.top_k or int(stored.kv_lens.max()), stored.value_dim
        return {
            "tile_q": rows, "tile_kv": keys, "split_kv": keys, "task_heads": stored.kv_heads,
            "c1": (rows, rows, stored.head_dim, stored.head_dim, keys, keys), "v1": (rows, keys),
            "c2": (rows, rows, keys, keys, width, width), "v2": (rows, width),
        }  # fmt: skip
    if isinstance(problem, Matmul):
        sizes = {"tile_m": problem.m, "tile_n": problem.n, "tile_k": problem.k, "split_k": problem.k}
        return sizes | {"l0": (problem.m, problem.n, problem.k)}
    return {"tile_m": problem.rows, "tile_n": problem.width}


def _useful(name: str, knob: Knob, problem: Problem) -> list[Any]:
    extent = _extents(problem).get(name)
    if knob.parts:
        parts = [_up_to(sizes, reach) for sizes, reach in zip(knob.parts, extent or (), strict=True)]
        tiles = knob.replace(parts=parts).listed()
        # A cube tile's L1 size holds its L0 size.
        return [tile for tile in tiles if len(tile) != 6 or all(tile[at] <= tile[at + 1] for at in (0, 2, 4))]
    values = [getattr(Schedule(**{name: value}), name) for value in knob.values]
    if not isinstance(extent, int):
        return values
    if name in _SPLITS:
        return [size for size in values if size < extent] or values[:1]
    if knob.divides:
        return sorted({size for size in (*values, min(extent, max(values))) if extent % size == 0} or {1})
    return _up_to(values, extent)


def _up_to(sizes: Any, extent: int) -> list[int]:
    """Those below the extent, and the first that covers it."""
    covering = min((size for size in sizes if size >= extent), default=extent)
    return [size for size in sizes if size <= covering]


def _check_divides(name: str, sizes: list[Any], extent: int) -> None:
    if wrong := [size for size in sizes if size and extent % size]:
        raise InputError(f"{name}={to_text(wrong[0])} must divide {extent} in this kernel; use a divisor")
