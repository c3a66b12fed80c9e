"""The mark that a fault leaves on an output, as a map."""

from collections.abc import Iterator, Sequence

import numpy as np

from tilescope.app.blocks import Block, axis, grid
from tilescope.app.learn.pictures import figures, titled
from tilescope.check.diff import ErrorMap, error_map, judge
from tilescope.check.expect import expect_attention
from tilescope.check.faults.host import Host
from tilescope.check.faults.trial import Trial
from tilescope.kernels.arrays import Array

_RIGHT, _BITS, _WRONG, _BROKEN, _GAP = range(5)
_KINDS = {
    _RIGHT: ("right", "empty"),
    _BITS: ("right, but other last bits", "partial"),
    _WRONG: ("wrong", "error"),
    _BROKEN: ("NaN or infinite", "ink"),
}


def _kinds_of(error: Array, excess: Array) -> Array:
    return np.select([excess <= 1, error == np.inf], [_RIGHT, _BROKEN], _WRONG)


def error_picture(errors: ErrorMap) -> Block:
    cells = _kinds_of(errors.kernel, errors.excess).T
    high, wide = errors.cell
    x = axis("output row: by sequence, KV head, then token", high)
    return grid("errors", cells, x, axis("column", wide), kinds=_KINDS, height=230)


def trial_picture(trial: Trial, kind: type[Host]) -> Iterator[Block]:
    """The trial has one KV head, and is small enough that a cell of the map is one number."""
    walk, right = trial.walk(kind), trial.walk()
    (out, lse), expected = walk.attend_all(), expect_attention(walk.call)
    verdict, errors = judge(out, expected, lse), error_map(out, expected, walk.plan)
    cells = _kinds_of(errors.kernel, errors.excess)
    if verdict.ok and walk.split_length() != right.split_length():
        cells[(out != right.attend_all()[0]).reshape(cells.shape)] = _BITS
    assert expected.lse is not None
    with np.errstate(all="ignore"):
        lse_error = np.where(lse.ravel() == expected.lse, 0, np.abs(lse.ravel() - expected.lse))
        lse_error = np.nan_to_num(lse_error, nan=np.inf, posinf=np.inf)
        lse_cells = _kinds_of(lse_error, np.where(lse_error > 0, lse_error / expected.lse_tolerance, 0))
    cells = np.vstack([cells.T, np.full_like(lse_cells, _GAP), lse_cells])

    needed, visited = right.tiles_visited(), walk.tiles_visited()
    error = "NaN" if verdict.kernel_error == np.inf else f"{verdict.kernel_error:.2g}"
    yield figures(
        ("Against float64", "✓ Right" if verdict.ok else "✗ Wrong", "", "good" if verdict.ok else "bad"),
        ("Largest error of the output", error),
        ("Tiles visited", f"{visited:,}", f"a right kernel visits {needed:,}"),
    )
    yield titled("The output, with a column for each query row", _map(cells, trial))


def _map(cells: Array, trial: Trial) -> Block:
    rows = trial.problem.q_lens * trial.problem.heads
    middles: Sequence[float] = (rows.cumsum() - rows / 2).tolist()
    names = [
        (middle, f"sequence of {length}")
        for middle, length in zip(middles, trial.problem.kv_lens, strict=True)
    ]
    side = axis("output", names=[(len(cells) / 2 - 1, "output"), (len(cells) - 0.5, "LSE")])
    spaced = np.insert(cells, rows.cumsum()[:-1], _GAP, axis=1)
    across = axis(
        "each sequence's new tokens in order, two heads each",
        names=[(at + n, name) for n, (at, name) in enumerate(names)],
    )
    return grid("errors", spaced, across, side, kinds=_KINDS, height=270)
