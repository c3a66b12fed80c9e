"""Where an error sits: by sequence, head, position, tile and page."""

from collections.abc import Iterator

import numpy as np

from tilescope.check import reference
from tilescope.kernels.arrays import Array
from tilescope.run.diagnosis.cases import Graded

_RUNS_LISTED = 8
_SEQUENCES_TRACED, _ROWS_TRACED = 4, 16
_CLEAR_TRACE = 0.45  # mean cosine between the rows' errors and what some keys add to those rows


def locate(graded: Graded) -> dict[str, str]:
    case, wrong, problem = graded.case, graded.wrong, graded.case.call.problem
    tokens, heads = np.nonzero(wrong)
    worst = np.unravel_index(graded.excess.argmax(), wrong.shape)
    positions, owners = case.plan.tokens["position"], case.owners
    rows = (tokens - (problem.q_lens.cumsum() - problem.q_lens)[owners[tokens]]) * problem.group
    with np.errstate(invalid="ignore"):
        columns = ~((np.abs(graded.got - graded.right) <= graded.tolerance) | (graded.got == graded.right))
    lengths = problem.kv_lens[np.unique(owners[tokens])]
    where = {
        "rows": f"{len(tokens):,} of {wrong.size:,} are wrong" + " in their LSE alone" * graded.by_lse,
        "worst": f"sequence {owners[worst[0]]}, position {positions[worst[0]]:,}, head {worst[1]}",
        "sequences": f"{_runs(owners[tokens], problem.batch)}, of length {_runs(lengths)}",
        "positions": _runs(positions[tokens]),
        "heads": _runs(heads, problem.heads),
        "query tiles": f"{_runs((rows + heads % problem.group) // case.plan.tile_q)} of each sequence, "
        f"at {case.plan.tile_q} rows a tile",
    }
    if not graded.by_lse:
        where["columns"] = _runs(np.flatnonzero(columns.any(axis=(0, 1))), problem.value_dim)
        traces = list(_traces(graded))
        where["pages, KV tiles"] = "; ".join(traces) or "no single page, tile or key accounts for the error"
    if broken := int((~np.isfinite(case.out)).sum()):
        where["not finite"] = f"{broken:,} of {case.out.size:,} outputs"
    if not (case.tiles.tile_q and case.tiles.tile_kv):
        where["tile sizes"] = "Tilescope's defaults, except where tile_q or tile_kv gave the kernel's own"
    return where


def _traces(graded: Graded) -> Iterator[str]:
    """If some keys were dropped, misread or misweighted, a row's error points along what they add to it."""
    case = graded.case
    page_size, tile = case.call.problem.page_size, case.plan.tile_kv
    usable = graded.wrong & np.isfinite(case.out).all(axis=-1)
    for sequence in np.unique(case.owners[usable.any(axis=1)])[:_SEQUENCES_TRACED].tolist():
        rows = np.argwhere(usable & (case.owners == sequence)[:, None])
        if (length := int(case.call.kv_lens[sequence])) < 2:
            continue
        rows = rows[:: -(-len(rows) // _ROWS_TRACED)]
        fits = {size: np.zeros(-(-length // size)) for size in (1, page_size, tile) if size < length}
        for token, head in rows.tolist():
            (score, values), right = case.query(token, head).row, graded.right[token, head]
            adds = reference.softmax(score)[0][:, None] * (values - right)
            error = case.out[token, head] - right
            for size, fit in fits.items():
                groups = np.add.reduceat(adds, np.arange(0, length, size))
                fit += np.abs(groups @ error) / (
                    np.linalg.norm(groups, axis=1) * np.linalg.norm(error) + 1e-300
                )
        size = max(fits, key=lambda size: round(fits[size].max() / len(rows), 2))
        if fits[size].max() / len(rows) >= max(_CLEAR_TRACE, 3 / np.sqrt(len(rows) * len(right))):
            first = int(fits[size].argmax()) * size
            keys = np.arange(first, min(first + size, length))
            pages = keys // page_size
            yield (
                f"sequence {sequence}: key{'s' * (len(keys) > 1)} {_runs(keys)}, "
                f"in logical page {_runs(pages)} (physical {_runs(case.call.block_table[sequence, pages])}) "
                f"and KV tile {_runs(keys // tile)} at {tile} keys a tile"
            )


def _runs(numbers: Array, count: int | None = None) -> str:
    """As in "0-3, 7"."""
    found = np.unique(numbers)
    if len(found) == count and count > 1:
        return f"all {count}"
    runs = np.split(found, np.flatnonzero(np.diff(found) > 1) + 1)
    texts = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
    return ", ".join(texts[:_RUNS_LISTED]) + f" and more, up to {found[-1]}" * (len(texts) > _RUNS_LISTED)
