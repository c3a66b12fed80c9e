"""An Experiment: a problem, a schedule and a machine, with the data to run them on."""

from collections.abc import Mapping
from functools import cache
from os import PathLike, fspath
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, field_validator, model_validator
from pydantic.fields import FieldInfo

from tilescope.spec.devices import ShardedLayer
from tilescope.spec.errors import InputError, suggest
from tilescope.spec.experts import ExpertsLayer
from tilescope.spec.field_text import from_text
from tilescope.spec.layers import Layer
from tilescope.spec.lengths import parse_lengths
from tilescope.spec.limits import MAX_BATCH, MAX_LENGTH, MAX_THREADS
from tilescope.spec.machine import Machine
from tilescope.spec.machine_files import load_machine, machine_names
from tilescope.spec.mla import MlaLayer
from tilescope.spec.problem import Attention, Matmul, Problem, RowOp, Transfer
from tilescope.spec.schedule import Schedule
from tilescope.spec.step_fields import Tiles, changed_tiles, flat_tiles, split_field
from tilescope.spec.value import Value, knob, tags_of

DataKind = Literal["gaussian", "outliers", "large"]
PROBLEMS: dict[str, type[Problem | Layer]] = {
    "attention": Attention,
    "matmul": Matmul,
    "row": RowOp,
    "transfer": Transfer,
    "mla": MlaLayer,
    "experts": ExpertsLayer,
    "devices": ShardedLayer,
}
OP_TITLES = {
    "attention": "Attention",
    "matmul": "Matmul",
    "row": "Row operation",
    "transfer": "Transfer",
    "mla": "MLA layer",
    "experts": "Experts",
    "devices": "Devices",
}
LENGTH_FIELDS = ("q_len", "kv_len", "shared_prefix")
_TABLE_DEPENDS_ON = ("op", "batch", "kv_len", "q_len", "page_size", "cache", "head_keep", "shared_prefix")
_Page = Annotated[int, Field(ge=-1, lt=1 << 31)]


class Experiment(Value):
    """Files, links, flags and controls all see it as one flat set of fields: see `change` and `flat`."""

    problem: Problem | Layer = Field(default_factory=Attention, discriminator="op")
    schedule: Schedule = Field(default_factory=Schedule)  # in a layer, of its MAIN operations
    tiles: Tiles | None = None  # of a layer's other operations
    machine: Machine | str = knob("cpu", "The machine that is simulated: a name, or a machine file")
    data: DataKind = knob("gaussian", "Random data: plain, with outlier channels, or with large scores")
    seed: int = knob(0, "Of the data, the order of pages, and drawn lengths", ge=0, lt=1 << 63)
    tensors: str | None = knob(
        None, "Your own .npz or .safetensors file, in place of random data", ops=("attention", "matmul")
    )
    axes: Literal["bnsd", "bsnd"] | None = knob(
        None, "Order of batch, heads (n), tokens (s) and width (d) in that file", ops=("attention",)
    )
    block_table: tuple[tuple[_Page, ...], ...] | None = knob(
        None, "Each sequence's physical pages, as in 5,2;7,0; shuffled if not given", ops=("attention",)
    )
    threads: int | None = knob(None, "Threads of the C kernel; all cores if not given", ge=1, le=MAX_THREADS)

    @field_validator("machine", mode="before")
    @classmethod
    def _read_machine(cls, given: Any) -> Any:
        """A file is read at once, so that from here on it travels by content."""
        if isinstance(given, str) and given.strip().lower() in machine_names():
            return given.strip().lower()
        return load_machine(given) if isinstance(given, str | PathLike) else given

    @field_validator("tensors", mode="before")
    @classmethod
    def _path_as_text(cls, given: Any) -> Any:
        return fspath(given) if isinstance(given, PathLike) else given

    @model_validator(mode="after")
    def _check_parts_agree(self) -> Self:
        op = self.problem.op
        for part in (self.schedule, self):
            for name in part.model_fields_set:
                if getattr(part, name) is not None and name not in fields_for(op) and name not in _PARTS:
                    raise InputError(f"{name} does not apply when op is {op!r}; leave it out")
        for name in flat_tiles(self.tiles):
            if split_field(self.problem, name)[0] == "attention":
                raise InputError("tiles cannot hold attention's tile; that is the experiment's schedule")
        if self.block_table is not None and isinstance(self.problem, Attention):
            _check_table(self.problem, self.block_table)
        return self

    def flat(self) -> dict[str, Any]:
        """The fields that differ from their defaults. `Experiment().change(**flat)` gives this back."""
        fields: dict[str, Any] = {"op": self.problem.op}
        for part in (self.problem, self.schedule, self):
            fields |= part.model_dump(exclude_defaults=True, exclude=set(_PARTS))
        return fields | flat_tiles(self.tiles)

    def value_of(self, name: str) -> Any:
        if "." in name:
            step, field = split_field(self.problem, name)
            return self.value_of(field) if step == "attention" else flat_tiles(self.tiles).get(name)
        owner = _owner(name, self.problem.op)
        return getattr(self if owner == "self" else getattr(self, owner), name)

    def change(self, /, **given: Any) -> "Experiment":
        """A copy with any fields of its problem, its schedule or its own changed, as values or as text.

        A new `op` starts from that operation's defaults. A list of lengths sets the batch, and a new batch
        repeats or cuts the old lists. In a layer, `q_up.tile_n` is a field of one operation's schedule.
        """
        op = self._op_for(given)
        same_op = op == self.problem.op
        given = {name.removeprefix("attention."): found for name, found in given.items()}
        inner = {name: given.pop(name) for name in list(given) if "." in name}
        parts: dict[str, dict[str, Any]] = {
            "problem": _set_fields(self.problem) if same_op else {},
            "schedule": _set_fields(self.schedule) if same_op else {},
            "self": {name: found for name, found in _set_fields(self).items() if name in fields_for(op)},
        }
        for name, found in given.items():
            if name != "op":
                owner = _owner(name, op)
                is_text = isinstance(found, str) and name not in LENGTH_FIELDS
                parts[owner][name] = from_text(name, fields_for(op)[name], found) if is_text else found
        if "expert_rows" in given and "m" not in given and parts["problem"]["expert_rows"] is not None:
            parts["problem"].pop("m", None)
        if "kv_len" in fields_for(op):
            _settle_lengths(parts["problem"], given, Experiment(seed=parts["self"].get("seed", 0)).seed)
        problem = PROBLEMS[op](**parts["problem"])
        moved = any(getattr(problem, name, 0) != getattr(self.problem, name, 0) for name in _TABLE_DEPENDS_ON)
        if moved and "block_table" not in given:
            parts["self"].pop("block_table", None)
        if tiles := changed_tiles(problem, self.tiles if same_op else None, inner):
            parts["self"]["tiles"] = tiles
        return Experiment(problem=problem, schedule=Schedule(**parts["schedule"]), **parts["self"])

    def _op_for(self, given: Mapping[str, Any]) -> str:
        if "op" in given:
            if (op := str(given["op"]).strip().lower()) not in PROBLEMS:
                raise InputError(f"unknown op {given['op']!r}: {suggest(op, PROBLEMS)}")
            return op
        if self.problem == Attention() and {"m", "n", "k"} & given.keys():
            return "matmul"
        return self.problem.op


_PARTS = ("problem", "schedule", "tiles")


@cache
def fields_for(op: str) -> Mapping[str, FieldInfo]:
    """Every field that an experiment on this operation has, by its flat name."""
    fields = {name: field for name, field in PROBLEMS[op].model_fields.items() if name != "op"}
    kind = PROBLEMS[op]
    scheduled = kind.OPERATIONS[kind.MAIN[0]] if issubclass(kind, Layer) else op
    for model, tag in ((Schedule, scheduled), (Experiment, op)):
        for name, field in model.model_fields.items():
            if name not in _PARTS and tag in (tags_of(field)["ops"] or [tag]):
                fields[name] = field
    return fields


def _owner(name: str, op: str) -> str:
    if name == "op" or name in PROBLEMS[op].model_fields:
        return "problem"
    if name in fields_for(op):
        return "schedule" if name in Schedule.model_fields else "self"
    if others := [other for other in PROBLEMS if name in fields_for(other)]:
        owners = " or ".join(map(repr, others))
        raise InputError(f"{name} applies when op is {owners}, but op is {op!r}; leave it out, or set op")
    raise InputError(f"unknown key {name[:60]!r}: {suggest(name, fields_for(op))}")


def _set_fields(value: Value) -> dict[str, Any]:
    return {name: getattr(value, name) for name in value.model_fields_set}


def _settle_lengths(fields: dict[str, Any], given: Mapping[str, Any], seed: int) -> None:
    batch = Attention(batch=fields.get("batch", 1)).batch
    for name in LENGTH_FIELDS:
        lengths = fields.get(name)
        if isinstance(lengths, str):
            new_tokens = fields.get("q_len", 1) if name == "kv_len" else 1
            lowest = Attention(batch=np.size(new_tokens), q_len=new_tokens, causal=False).q_lens.max()
            lengths = fields[name] = parse_lengths(name, lengths, batch, seed, int(lowest))
        if name in given and "batch" not in given and isinstance(lengths, tuple | list | np.ndarray):
            batch = fields["batch"] = max(1, len(lengths))
    for name in LENGTH_FIELDS:
        if name not in given and isinstance(fields.get(name), tuple):
            fields[name] = np.resize(fields[name], min(batch, MAX_BATCH))


def _check_table(problem: Attention, table: tuple[tuple[int, ...], ...]) -> None:
    if problem.cache != "paged" or problem.head_keep or problem.shared_prefix:
        raise InputError("block_table needs a plain paged cache, with no head_keep or shared_prefix")
    if len(table) != problem.batch:
        raise InputError(f"block_table has {len(table)} rows, but batch is {problem.batch}; give one each")
    places: dict[int, int] = {}
    for sequence, (row, kv_len, q_len) in enumerate(zip(table, problem.kv_lens, problem.q_lens, strict=True)):
        pages = -(-kv_len // problem.page_size)
        unseen = (
            max(0, kv_len - q_len - min(problem.window or MAX_LENGTH, MAX_LENGTH) + 1) // problem.page_size
        )
        if len(row) < pages or -1 in row[unseen:pages]:
            raise InputError(f"block_table: sequence {sequence} needs {pages} pages for its {kv_len} tokens")
        for place, page in enumerate(row[:pages]):
            if page >= 0 and places.setdefault(page, place) != place:
                raise InputError(f"block_table: page {page} is shared, but at different positions")
