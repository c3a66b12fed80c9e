"""A plan as nested loops, with the trips of each and the bytes that a core loads and stores inside it."""

from dataclasses import dataclass
from math import prod

import numpy as np

from tilescope.plan.attention import AttentionPlan
from tilescope.plan.grid import GridPlan
from tilescope.plan.tile_map import Plan, visited_totals
from tilescope.plan.tiling import ceil_div, cells_touched
from tilescope.spec.formats import FORMATS
from tilescope.spec.problem import Matmul

_SUM_BYTES = 4  # partial results are float32 or int32
_ATTENTION_ORDERS = {
    "heads": ("sequence", "heads", "queries", "splits"),
    "queries": ("sequence", "queries", "heads", "splits"),
    "splits": ("sequence", "splits", "heads", "queries"),
}


@dataclass(frozen=True)
class Line:
    """A loop or a statement. A loop's bytes are those of everything inside it."""

    depth: int
    text: str
    runs: int  # of the statement, or of the loop's body, over the whole problem
    total_bytes: int = 0
    trips: float | None = None  # of a loop, each time that it is entered; the mean, if they differ
    role: str = ""  # "task" for a loop whose trips cores share; "load", "matrix", "vector" or "store"

    @property
    def bytes_each(self) -> float:
        return self.total_bytes / max(self.runs, 1)


class _Nest:
    def __init__(self) -> None:
        self._lines: list[Line] = []
        self._open = [1]  # runs of each enclosing loop's body

    def loop(self, text: str, runs: int, role: str = "") -> None:
        self._lines.append(Line(len(self._open) - 1, text, runs, 0, runs / max(self._open[-1], 1), role))
        self._open.append(runs)

    def do(self, text: str, role: str, total_bytes: int = 0, runs: int | None = None) -> None:
        runs = self._open[-1] if runs is None else runs
        self._lines.append(Line(len(self._open) - 1, text, runs, total_bytes, None, role))

    def close(self, loops: int | None = None) -> None:
        """By default, all of them."""
        del self._open[-loops if loops else 1 :]

    def lines(self) -> list[Line]:
        summed = []
        for place, line in enumerate(self._lines):
            total = line.total_bytes
            for inner in self._lines[place + 1 :]:
                if inner.depth <= line.depth:
                    break
                total += inner.total_bytes
            summed.append(Line(line.depth, line.text, line.runs, total, line.trips, line.role))
        return summed


def loop_nest(plan: Plan, float_bytes: int = 4) -> list[Line]:
    """`float_bytes` is the size of a query's or a result's element: 4 in the C kernels.

    Bytes are those that the loops ask for. Caches may serve a repeated load, which the simulator models.
    """
    nest = _Nest()
    if isinstance(plan, AttentionPlan):
        _attention(nest, plan, float_bytes)
    elif isinstance(plan.problem, Matmul):
        _matmul(nest, plan, plan.problem, float_bytes)
    else:
        _rows(nest, plan)
    return nest.lines()


def format_nest(lines: list[Line]) -> str:
    texts = ["  " * line.depth + line.text for line in lines]
    width = max(map(len, texts))
    rows = [f"{'':{width}} {'trips':>7} {'runs':>9} {'bytes each':>12} {'bytes in all':>14}"]
    for text, line in zip(texts, lines, strict=True):
        trips = "" if line.trips is None else f"{round(line.trips, 1):,g}"
        moved = f" {line.bytes_each:12,.0f} {line.total_bytes:14,}" if line.total_bytes else ""
        rows.append(f"{text:{width}} {trips:>7} {line.runs:9,}{moved}")
    return "\n".join(rows)


def _attention(nest: _Nest, plan: AttentionPlan, float_bytes: int) -> None:
    problem, tiles, splits = plan.problem, plan.tiles, plan.tiles.splits
    if plan.schedule.order == "longest":
        nest.loop("for each task, the longest first:", plan.task_count, "task")
    else:
        _attention_task_loops(nest, plan)
    heads, (steps, keys) = problem.kv_heads, visited_totals(plan)
    query_bytes = 1 if problem.q_dtype == "int8" else float_bytes
    rows = int(tiles.rows.max(initial=0))
    loaded = int((tiles.rows * splits).sum()) * heads * problem.head_dim * query_bytes
    nest.do(f"load Q [{rows} × {problem.head_dim}]", "load", loaded)
    nest.loop(f"for each KV tile of {plan.tile_kv} keys that the mask leaves:", steps * plan.head_blocks)
    if plan.task_heads > 1:
        nest.loop("for each KV head of the task:", steps * heads)
    for plane in problem.planes:
        name = plane.name.upper() if len(plane.name) == 1 else plane.name
        text = f"load {name} [{plan.tile_kv} × {plane.width}], {plane.format.name}"
        nest.do(text, "load", keys * heads * plane.row_bytes)
    nest.do("S = Q · Kᵀ", "matrix")
    nest.do("m = max(m, max S);  P = exp(S − m);  rescale l and O;  l += sum P", "vector")
    nest.do("O += P · V", "matrix")
    nest.close(1 + (plan.task_heads > 1))

    result_bytes = heads * problem.value_dim * float_bytes
    partial_bytes = (
        int((tiles.rows * splits)[splits > 1].sum()) * heads * (problem.value_dim + 1) * _SUM_BYTES
    )
    stored = int(tiles.rows[splits == 1].sum()) * result_bytes + partial_bytes
    nest.do(f"store O / l [{rows} × {problem.value_dim}]", "store", stored)
    nest.close()
    if partial_bytes:
        nest.loop("for each result that was split:", int((splits > 1).sum()) * plan.head_blocks, "task")
        nest.do("load its partial results", "load", partial_bytes)
        nest.do("store their weighted sum", "store", int(tiles.rows[splits > 1].sum()) * result_bytes)


def _attention_task_loops(nest: _Nest, plan: AttentionPlan) -> None:
    tiles, splits = plan.tiles, plan.tiles.splits
    sequences, owner = np.unique(tiles.sequence, return_inverse=True)
    reach = np.zeros(len(sequences), np.int64)  # the splits that any of a sequence's query tiles meets
    np.maximum.at(reach, owner, cells_touched(0, tiles.key_end, tiles.split).clip(1))
    lengths = np.unique(tiles.split[splits > 1])
    texts = {
        "sequence": "for each sequence:",
        "heads": f"for each {'KV head' if plan.task_heads == 1 else f'block of {plan.task_heads} KV heads'}:",
        "queries": f"for each query tile of {plan.tile_q} rows:",
        "splits": f"for each split of {lengths[0] if len(lengths) == 1 else 'the'} keys:",
    }
    entered: set[str] = set()
    for axis in _ATTENTION_ORDERS[plan.schedule.order or "heads"]:
        if axis == "splits" and not len(lengths):
            continue
        entered.add(axis)
        if "queries" in entered:
            runs = int(splits.sum()) if "splits" in entered else len(tiles)
        else:
            runs = int(reach.sum()) if "splits" in entered else len(sequences)
        nest.loop(texts[axis], runs * (plan.head_blocks if "heads" in entered else 1), "task")


def _grid_task_loops(nest: _Nest, plan: GridPlan) -> None:
    axes = [(f"{plan.tile[0]} rows", plan.grid[0]), (f"{plan.tile[1]} columns", plan.grid[1])]
    (outer, outers), (inner, inners) = axes[::-1] if plan.schedule.order == "columns" else axes
    band = min(plan.schedule.swizzle or 1, outers)
    if plan.batch > 1:
        nest.loop("for each product:", plan.batch, "task")
    bands = plan.batch * ceil_div(outers, band)
    nest.loop(f"for each {f'band of {band} tiles' if band > 1 else 'tile'} of {outer}:", bands, "task")
    nest.loop(f"for each tile of {inner}:", bands * inners, "task")
    if band > 1:
        nest.loop("for each tile of the band:", plan.batch * outers * inners, "task")


def _matmul(nest: _Nest, plan: GridPlan, problem: Matmul, float_bytes: int) -> None:
    (rows, columns, splits), (height, width, depth) = plan.grid, plan.tile
    _grid_task_loops(nest, plan)
    if splits > 1:
        nest.loop(f"for each split of {depth} inputs:", plan.task_count, "task")
    steps = problem.k // depth * ceil_div(depth, plan.tile_k) + ceil_div(problem.k % depth, plan.tile_k)
    nest.loop(f"for each step of {plan.tile_k} inputs:", plan.batch * rows * columns * steps)
    x_bits = plan.batch * columns * problem.m * problem.k * problem.activation_bits
    w_bits = plan.batch * rows * problem.n * problem.k * problem.weight_bits
    nest.do(f"load x [{height} × {plan.tile_k}], {problem.activation_bits} bits", "load", x_bits // 8)
    nest.do(f"load w [{width} × {plan.tile_k}], {problem.weight_bits} bits", "load", w_bits // 8)
    nest.do("y += x · wᵀ", "matrix")
    nest.close(1)
    outputs = plan.batch * problem.m * problem.n
    stored = outputs * (splits * _SUM_BYTES if splits > 1 else float_bytes)
    nest.do(f"store y [{height} × {width}]", "store", stored)
    nest.close()
    if splits > 1:
        nest.loop("for each tile of y:", plan.batch * rows * columns, "task")
        nest.do("load its partial results", "load", stored)
        nest.do("store their sum", "store", outputs * float_bytes)


def _rows(nest: _Nest, plan: GridPlan) -> None:
    problem = plan.problem
    assert not isinstance(problem, Matmul)
    _grid_task_loops(nest, plan)
    size, shape = FORMATS[problem.dtype].bytes_for(prod(plan.extents)), f"[{plan.tile[0]} × {plan.tile[1]}]"
    nest.do(f"load {shape}, {problem.dtype}", "load", size)
    if problem.op == "row":
        nest.do(problem.kind.replace("_", " "), "vector")
    nest.do(f"store {shape}", "store", size)
