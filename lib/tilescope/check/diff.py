"""An output against what was expected of it: the verdict, and a map of where the error sits."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tilescope.kernels.arrays import Array
from tilescope.plan.attention import AttentionPlan
from tilescope.plan.grid import GridPlan
from tilescope.plan.tiling import Ints, ceil_div

MAP_ROWS, MAP_COLUMNS = 256, 128  # an error map has at most this many cells


@dataclass(frozen=True, eq=False)
class Expected:
    """The float64 results for some rows of an output, which is seen as [row, column].

    A row is a (token, head) of attention, or a (batch, m) of a matmul.
    """

    rows: Ints  # those that are checked
    exact: Array  # [checked row, column], from the inputs as they were given
    stored: Array  # the same from the inputs as their formats hold them: what the kernel must return
    tolerance: Array  # of each element of `stored`
    storage_excess: float = 0.0  # the worst change to an input, as a multiple of what its format allows
    lse: Array | None = None  # [checked row]
    lse_tolerance: Array | None = None


@dataclass(frozen=True)
class Verdict:
    """Errors are the largest absolute ones. An excess is a multiple of what is allowed: 1 or less passes."""

    ok: bool
    summary: str
    kernel_error: float  # what the kernel added to its stored inputs
    storage_error: float  # what storing the inputs lost
    total_error: float
    output_size: float  # the largest magnitude in the exact output
    kernel_excess: float
    storage_excess: float
    tolerance: float  # at the worst element
    worst: tuple[int, ...]  # its index in the output
    checked_rows: int
    rows: int


def judge(output: Array, expected: Expected, lse: Array | None = None) -> Verdict:
    """Rows that `expected` leaves out must still be finite."""
    table = output.reshape(-1, output.shape[-1])
    got = table[expected.rows]
    kernel_errors = _distance(got, expected.stored)
    excess = _excess(kernel_errors, expected.tolerance)
    kernel_excess, tolerance = 0.0, 0.0
    worst: list[int] = []
    if excess.size:
        row, column = np.unravel_index(excess.argmax(), excess.shape)
        kernel_excess, tolerance = float(excess[row, column]), float(expected.tolerance[row, column])
        worst = [int(index) for index in (*np.unravel_index(expected.rows[row], output.shape[:-1]), column)]
    lse_excess = 0.0
    if lse is not None and expected.lse is not None and expected.lse_tolerance is not None:
        lse_errors = _distance(lse.ravel()[expected.rows], expected.lse)
        lse_excess = float(_excess(lse_errors, expected.lse_tolerance).max(initial=0))
    not_finite = int((~np.isfinite(table)).sum())

    if expected.storage_excess == np.inf:
        fault = "a stored input is NaN or infinite; it may be too large for its format"
    elif expected.storage_excess > 1:
        fault = f"storing changed an input {expected.storage_excess:.3g} times as much as its format allows"
    elif not_finite:
        fault = f"{not_finite:,} of {table.size:,} outputs are NaN or infinite"
        if np.isinf(expected.stored).any():
            fault += ", since the result is too large for its format; use bf16 or f32"
    elif kernel_excess > 1:
        fault = f"the output at {worst} is off by {kernel_excess:.3g} times what rounding explains"
    elif lse_excess > 1:
        fault = f"an LSE is off by {lse_excess:.3g} times what rounding explains"
    else:
        fault = ""
    summary = f"Wrong: {fault}" if fault else "Correct within what these formats allow"
    output_size = float(np.abs(expected.exact).max(initial=0))
    if not fault and 0 < output_size < 2 * expected.tolerance.max(initial=0):
        summary += ", which for some outputs of this data is almost anything"
    return Verdict(
        ok=not fault,
        summary=summary,
        kernel_error=np.inf if not_finite else float(kernel_errors.max(initial=0)),
        storage_error=float(_distance(expected.stored, expected.exact).max(initial=0)),
        total_error=np.inf if not_finite else float(_distance(got, expected.exact).max(initial=0)),
        output_size=output_size,
        kernel_excess=np.inf if not_finite else max(kernel_excess, lse_excess),
        storage_excess=expected.storage_excess,
        tolerance=tolerance,
        worst=tuple(worst),
        checked_rows=len(expected.rows),
        rows=len(table),
    )


@dataclass(frozen=True, eq=False)
class ErrorMap:
    """The output laid out so that each tile is a rectangle. A cell holds the worst of its elements.

    Attention's rows go by sequence, KV head, token, then head in the group; a matmul's by batch, then m.
    A cell is NaN where nothing was checked, and inf where the output was not finite.
    """

    kernel: Array  # [cell row, cell column]: what the kernel added
    storage: Array  # what storage lost
    excess: Array  # `kernel` as a multiple of its tolerance
    shape: tuple[int, int]  # of the output, in rows and columns
    cell: tuple[int, int]  # rows and columns that a cell covers
    row_borders: Ints  # the first row of each tile
    column_borders: Ints


def error_map(output: Array, expected: Expected, plan: AttentionPlan | GridPlan) -> ErrorMap:
    table = output.reshape(-1, output.shape[-1])
    rows, columns = table.shape
    if isinstance(plan, AttentionPlan):
        places = _attention_places(plan, expected.rows)
        starts = tile_map_row(plan, np.arange(plan.own_tiles)[:, None], np.arange(plan.problem.kv_heads))
        row_borders, column_borders = np.sort(starts, axis=None), np.zeros(1, np.int64)
    else:
        places, height = expected.rows, plan.extents[0]
        tops, _ = plan.row_tile(np.arange(plan.grid[0]))
        row_borders = (np.arange(0, rows, height)[:, None] + tops).ravel()
        column_borders = np.arange(0, columns, plan.tile[1])
    cell = max(1, ceil_div(rows, MAP_ROWS)), ceil_div(columns, MAP_COLUMNS)

    def pooled(values: Array) -> Array:
        narrow = np.maximum.reduceat(values, np.arange(0, columns, cell[1]), axis=1)
        cells = np.full((ceil_div(rows, cell[0]), narrow.shape[1]), np.nan)
        np.fmax.at(cells, places // cell[0], narrow)
        return cells

    kernel_errors = _distance(table[expected.rows], expected.stored)
    return ErrorMap(
        kernel=pooled(kernel_errors),
        storage=pooled(_distance(expected.stored, expected.exact)),
        excess=pooled(_excess(kernel_errors, expected.tolerance)),
        shape=(rows, columns),
        cell=cell,
        row_borders=row_borders,
        column_borders=column_borders,
    )


def tile_map_row(plan: AttentionPlan, tile: Any, kv_head: Any) -> Ints:
    """The row of the error map at which a query tile starts, for one KV head."""
    return _map_row(plan, plan.tiles.sequence[tile], kv_head, plan.tiles.row[tile])


def _attention_places(plan: AttentionPlan, output_rows: Ints) -> Ints:
    problem = plan.problem
    token, head = np.divmod(output_rows, problem.heads)
    ends = problem.q_lens.cumsum()
    sequence = np.searchsorted(ends, token, side="right")
    index = token - (ends - problem.q_lens)[sequence]
    return _map_row(plan, sequence, head // problem.group, index * problem.group + head % problem.group)


def _map_row(plan: AttentionPlan, sequence: Any, kv_head: Any, row: Any) -> Ints:
    rows = plan.problem.q_lens * plan.problem.group
    before = (rows.cumsum() - rows) * plan.problem.kv_heads
    return np.asarray(before[sequence] + kv_head * rows[sequence] + row)


def _distance(got: Array, wanted: Array) -> Array:
    """NaN is infinitely far from everything, and -inf is no distance from itself."""
    with np.errstate(invalid="ignore"):
        distance = np.abs(got.astype(np.float64, copy=False) - wanted)
    distance[np.isnan(distance)] = np.inf
    distance[got == wanted] = 0
    return np.asarray(distance)


def _excess(errors: Array, tolerance: Array) -> Array:
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = np.where(errors == 0, 0.0, errors / tolerance)
    return np.where(np.isnan(ratio), np.inf, ratio)
