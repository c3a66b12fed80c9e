"""One call, with what the kernel under diagnosis returned for it, and which rows of that are wrong."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from tilescope.check.call import AttentionCall
from tilescope.check.diff import Expected
from tilescope.check.expect import expect_attention
from tilescope.check.faults.fault import Query
from tilescope.check.tolerance import Rounding
from tilescope.kernels.arrays import Array, numbers
from tilescope.plan.attention import AttentionPlan
from tilescope.run.diagnosis.dumps import number, readings
from tilescope.run.diagnosis.probes import EQUAL_SCORES, kind_of
from tilescope.spec.errors import InputError
from tilescope.spec.formats import FORMATS, FloatName
from tilescope.spec.schedule import Schedule

# What a kernel may round to, finest first: the format of its scores, P and output, and a factor on the
# tolerance. Other people's float32 gets some room, for their own exponentials and orders of summation.
PRECISIONS: dict[str, tuple[FloatName, float]] = {
    "f32": ("f32", 4), "f16": ("f16", 1), "bf16": ("bf16", 1), "int8": ("bf16", 2), "fp8": ("bf16", 8),
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    call: AttentionCall
    out: Array  # float64 [token, head, column]
    lse: Array | None  # [token, head]
    tiles: Schedule  # the kernel's, as far as the user has said
    order: str  # of the cache's axes
    input_format: str  # the coarser of q's and the cache's
    _graded: dict[str, "Graded"] = field(default_factory=dict, init=False)

    def graded(self, precision: str) -> "Graded":
        if precision not in self._graded:
            rounded, slack = PRECISIONS[precision]
            scores = rounded
            if kind_of(self.name) in EQUAL_SCORES:  # they round alike, whatever their size
                scores, slack = "f32", 1
            expected = expect_attention(self.call, rounding=Rounding(scores, rounded, rounded))
            self._check_answerable(expected)
            assert expected.lse is not None and expected.lse_tolerance is not None
            lse_room = 4 * FORMATS[rounded].roundoff * (1 + np.abs(np.nan_to_num(expected.lse, neginf=0)))
            lse_tolerance = (expected.lse_tolerance + lse_room) * slack
            tolerance = expected.tolerance * slack
            # A row's codes share a step, so small values lose as much as large ones.
            if FORMATS[precision].quantised:
                tolerance = np.broadcast_to(tolerance.max(axis=1, keepdims=True), tolerance.shape)
            expected = replace(expected, tolerance=tolerance, lse_tolerance=lse_tolerance)
            self._graded[precision] = Graded(self, expected, FORMATS[rounded].roundoff * slack)
        return self._graded[precision]

    @cached_property
    def plan(self) -> AttentionPlan:
        return self.call.plan(self.tiles)

    @cached_property
    def owners(self) -> Array:
        """The sequence of each token."""
        return np.arange(self.call.problem.batch).repeat(self.call.problem.q_lens)

    def query(self, token: int, head: int) -> Query:
        _, _, begin, end = self.plan.tokens[token].tolist()
        sequence, tiles = int(self.owners[token]), self.tiles
        return Query(
            self.call, sequence, token, begin, end, self.out[token], head, tiles.tile_kv, tiles.split_kv
        )

    def _check_answerable(self, expected: Expected) -> None:
        if len(broken := np.flatnonzero(~np.isfinite(expected.stored).all(axis=1))):
            sequence = self.owners[broken[0] // self.call.problem.heads]
            raise InputError(
                f"sequence {sequence} has NaN or infinity in its q, or in a slot that holds one of its "
                "tokens, so there is no right answer; look at what wrote them"
            )


@dataclass(frozen=True, eq=False)
class Graded:
    """A case against the reference, allowing for one precision."""

    case: Case
    expected: Expected
    roundoff: float

    @cached_property
    def right(self) -> Array:
        """[token, head, column]. Where only the LSE is wrong, that is the one column."""
        return self._compared(self.expected.stored, self.expected.lse)

    @cached_property
    def got(self) -> Array:
        return self._compared(self.case.out, self.case.lse)

    @cached_property
    def tolerance(self) -> Array:
        return self._compared(self.expected.tolerance, self.expected.lse_tolerance)

    @cached_property
    def excess(self) -> Array:
        """[token, head]: the error as a multiple of the tolerance."""
        return _excess(self.got, self.right, self.tolerance)

    @cached_property
    def wrong(self) -> Array:
        return np.asarray(self.excess > 1)

    @cached_property
    def by_lse(self) -> bool:
        out, expected = self.case.out.reshape(self.expected.stored.shape), self.expected
        return self.case.lse is not None and bool(
            _excess(out, expected.stored, expected.tolerance).max() <= 1
        )

    def _compared(self, out: Array, lse: Any) -> Array:
        return np.asarray(lse if self.by_lse else out).reshape(*self.case.out.shape[:2], -1)


@np.errstate(all="ignore")
def _excess(got: Array, right: Array, tolerance: Array) -> Array:
    ratio = np.where(got == right, 0, np.abs(got - right) / tolerance)
    return np.asarray(np.where(np.isnan(ratio), np.inf, ratio).max(axis=-1))


def read_case(name: str, arguments: Mapping[str, Any], order: str | None = None) -> Case:
    """Where the shapes allow several orders of the cache's axes, the output says which is meant."""
    tiles = Schedule(**{knob: number(arguments, knob) for knob in ("tile_q", "tile_kv", "split_kv")})
    cases = []
    for found, call in readings(arguments, order).items():
        shape = (*call.q.shape[:2], call.problem.value_dim)
        out = _shaped("out", arguments["out"], shape, "[tokens, heads, value width]")
        lse = _shaped("lse", arguments["lse"], shape[:2], "[tokens, heads]") if "lse" in arguments else None
        stored = "bf16" if FORMATS[call.problem.dtype].quantised else call.problem.dtype
        formats = coarsest([stored, _format_of(numbers("q", arguments["q"]))])
        cases.append(Case(name, call, out, lse, tiles, found, formats))
    return min(cases, key=_disagreement) if len(cases) > 1 else cases[0]


def coarsest(precisions: Iterable[str]) -> str:
    return max(precisions, key=list(PRECISIONS).index)


def output_format(cases: Iterable[Case]) -> str:
    """The narrowest format that holds every output. A kernel whose outputs all fit it has rounded them."""
    values = np.concatenate([case.out[np.isfinite(case.out)][: 1 << 16] for case in cases])
    with np.errstate(over="ignore"):
        fitting = (name for name in ("bf16", "f16") if (values.astype(FORMATS[name].storage) == values).all())
        return next(fitting, "f32") if len(np.unique(values)) > 16 else "f32"


def _format_of(array: Array) -> str:
    return next((name for name in ("bf16", "f16") if FORMATS[name].storage == array.dtype), "f32")


def _disagreement(case: Case) -> float:
    """Rounded, so that readings that are equally far off keep their order."""
    with np.errstate(all="ignore"):
        ours = case.call.run()[0]
        error = np.nan_to_num(np.abs(case.out - ours) / (np.abs(case.out) + np.abs(ours)), nan=1)
    return round(float(error.mean()) * 5) + 10 * (not np.isfinite(ours).all())


def _shaped(name: str, given: Any, shape: tuple[int, ...], axes: str) -> Array:
    array = numbers(name, given).astype(np.float64)
    if array.shape == shape[::-1] != shape and name == "lse":  # as FlashAttention returns it
        return array.T
    flat_heads = array.ndim > 1 and array.shape[-1] == np.prod(shape[1:])
    if array.size != np.prod(shape) or not (flat_heads or array.shape[1 - len(shape) :] == shape[1:]):
        raise InputError(f"{name} has shape {array.shape}, but must be {axes} = {list(shape)}")
    return array.reshape(shape)
