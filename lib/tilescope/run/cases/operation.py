"""The operands of a row operation or a transfer that is an experiment by itself: a list of one step."""

from typing import Any

import numpy as np

from tilescope.check.row_reference import quantisation, wide
from tilescope.kernels.arrays import Array
from tilescope.kernels.cache import KVCache
from tilescope.kernels.rows import cast
from tilescope.layers.step import Source, Step
from tilescope.plan.tiling import ceil_div
from tilescope.run.cases.random_data import RandomData
from tilescope.run.cases.steps import StepsCase
from tilescope.run.progress import Progress, quiet
from tilescope.run.sample import Sample
from tilescope.run.steps import Tensors
from tilescope.spec.errors import InputError
from tilescope.spec.experiment import Experiment
from tilescope.spec.formats import FORMATS
from tilescope.spec.limits import MAX_WIDTH
from tilescope.spec.problem import RowOp, Transfer
from tilescope.spec.rope import rope_tables

_PAGE_ROWS = 128  # of a cache that rows are moved to
_CALIBRATION_VALUES = 1 << 20


class OperationCase(StepsCase):
    def __init__(self, experiment: Experiment, sample: Sample, progress: Progress = quiet) -> None:
        problem: RowOp | Transfer = sample.problem
        random = RandomData(experiment.data, experiment.seed)
        progress("Making the operands", 0.0)
        name: str = problem.kind
        peers = range(0)
        if isinstance(problem, RowOp):
            shards = [_operands(problem, random)]
        elif problem.collective:
            name, peers, shards = problem.collective, range(problem.devices), _shards(problem, random)
        else:
            shards = [_rows_to_move(problem, random)]
        super().__init__(dict(enumerate(shards)))
        self.step = Step(name, "", "", problem, {role: Source(role) for role in self.tensors}, peers=peers)


def _shards(problem: Transfer, random: RandomData) -> list[Tensors]:
    """What each device brings to a collective: a whole tensor, or its share of one."""
    rows = [problem.rows] * problem.devices
    if problem.collective in ("all_gather", "all_to_all", "send"):
        rows = np.reshape(problem.row_shares, (problem.devices, -1)).sum(axis=1).tolist()
    return [{"x": random.tensor("x", device, (count, problem.width))} for device, count in enumerate(rows)]


def _operands(problem: RowOp, random: RandomData) -> Tensors:
    rows, width, rng = problem.rows, problem.width, random.rng("terms")
    if problem.kind == "dequantize":
        return _codes(problem, rng)
    whole = {
        "residual": problem.residual == "before",
        "add": problem.residual == "after",
        "up": problem.gated,
    }
    tensors = {
        role: cast(random.tensor(role, 0, (rows, width)), dtype=problem.dtype)
        for role, used in ({"x": True} | whole).items()
        if used
    }
    by_column = {"gamma": problem.uses("eps"), "beta": problem.beta, "smoothing": problem.smoothing}
    tensors |= {
        role: rng.uniform(0.5, 1.5, width).astype(np.float32) for role, used in by_column.items() if used
    }
    if problem.kind == "rope":
        if (rotated := problem.rotary_dim or width) > MAX_WIDTH:
            raise InputError(
                f"RoPE would turn {rotated} columns, and a run here may turn {MAX_WIDTH}; set rotary_dim"
            )
        tensors["cos"], tensors["sin"] = rope_tables(rng.integers(1, 1 << 17, rows), rotated)
    if problem.static:  # calibrated on the first rows of x, so that some results saturate
        first = wide(tensors["x"][: max(1, _CALIBRATION_VALUES // width)])
        scale, zero_point = quantisation(first, problem.bits, problem.per, problem.group, problem.symmetric)
        tensors["scale"] = np.resize(scale.astype(np.float32), _terms_shape(problem)).clip(1e-6)
        if not problem.symmetric:
            tensors["zero_point"] = np.resize(zero_point.astype(np.float32), _terms_shape(problem))
    return tensors


def _terms_shape(problem: RowOp) -> tuple[int, int]:
    """Of its scales and zero points."""
    groups = ceil_div(problem.width, problem.group or problem.width)
    return {"channel": (1, problem.width), "tensor": (1, 1)}.get(problem.per, (problem.rows, groups))


def _codes(problem: RowOp, rng: np.random.Generator) -> Tensors:
    """The operands of a dequantisation."""
    are_sums, shape = problem.codes == "int32", _terms_shape(problem)
    top = 1 << (20 if are_sums else 7)
    tensors: dict[str, Array] = {
        "x": rng.integers(-top, top, (problem.rows, problem.width), np.int32 if are_sums else np.int8),
        "scale": (rng.uniform(1, 4, shape) / top).astype(np.float32),
    }
    if not problem.symmetric:
        tensors["zero_point"] = rng.integers(-20, 20, shape).astype(np.float32)
    if are_sums:
        tensors["channel_scale"] = rng.standard_normal(problem.width, np.float32)
    return tensors


def _rows_to_move(problem: Transfer, random: RandomData) -> Tensors:
    """Any destination but plain floats is a cache, whose encoder knows the formats and NZ."""
    quantised = FORMATS[problem.dtype].quantised
    x = cast(
        random.tensor("x", 0, (problem.rows, problem.width)), dtype="f16" if quantised else problem.dtype
    )
    tensors: dict[str, Any] = {"x": x}
    if problem.kind == "join":
        tensors["x"], tensors["right"] = (part.copy() for part in np.hsplit(x, [problem.width // 2]))
    if problem.kind != "scatter" and problem.layout == "nd" and not quantised:
        return tensors
    if problem.width > MAX_WIDTH:
        raise InputError(
            f"width is {problem.width}, but a run here moves up to {MAX_WIDTH} columns to a cache"
        )
    pages, slots = ceil_div(problem.rows, _PAGE_ROWS) + 1, np.arange(problem.rows)
    if problem.kind == "scatter":
        slots = random.rng("slots").choice(pages * _PAGE_ROWS, problem.rows, replace=False)
    elif problem.kind == "transpose":
        slots = slots.reshape(problem.inner_rows, -1).T.ravel()
    cache = KVCache(
        pages, _PAGE_ROWS, 1, problem.width, problem.dtype, problem.layout, latent_dim=problem.width
    )
    cache.fill_nan()
    return tensors | {"cache": cache, "slots": slots}
