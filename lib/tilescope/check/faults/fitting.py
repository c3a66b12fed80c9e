"""Works out, from one wrong row, how an unknown kernel must have cut its keys. The walk then checks it."""

from collections.abc import Iterator

import numpy as np

from tilescope.check.faults.fault import Query
from tilescope.check.faults.host import Cut
from tilescope.kernels.arrays import Array

_MOST_PADDING = 1024  # keys past the end that a tile may hold
_MOST_SPLITS = 128
_UNITS = 1, 8, 16, 32, 64, 128, 256  # in whole numbers of which kernels share out their keys
_BEST = 3  # cuts that are handed on, since one row may fit several equally well


def _running_sums(rows: Array) -> Array:
    return np.concatenate([np.zeros((1, *rows.shape[1:])), rows.cumsum(axis=0)])


def _weights(query: Query, floor: float = -np.inf) -> tuple[Array, float]:
    """exp(score - top) for each key, and for a key that scores `floor`."""
    score = query.row[0]
    top = max(score.max(initial=-np.inf), floor, np.finfo(float).min)
    return np.exp(score - top), float(np.exp(floor - top))


@np.errstate(all="ignore")
def revived_range(query: Query, floor: float) -> Cut:
    """The keys that were visited, if each hidden one among them scored `floor`."""
    (weights, revived), (score, values), got = _weights(query, floor), query.row, query.got[query.head]
    weights = np.pad(
        np.where(score == -np.inf, revived, weights), (0, _MOST_PADDING), constant_values=revived
    )
    values = np.pad(values, ((0, _MOST_PADDING), (0, 0)))
    # Over the right range, the sum of weight * (value - got) is 0. That is a difference of running sums.
    pull, total = _running_sums(weights[:, None] * (values - got)), _running_sums(weights)
    begins = np.unique([0, *range(max(0, query.begin - _MOST_PADDING), query.begin + 1)])
    ends = np.union1d(np.arange(query.end, query.end + _MOST_PADDING)[: len(total) - query.end],
                      np.arange(query.kv_len, len(total)))  # fmt: skip
    lower, upper = pull[begins] - pull[query.begin], pull[ends] - pull[query.begin]
    squares = (lower**2).sum(axis=1)[:, None] + (upper**2).sum(axis=1) - 2 * lower @ upper.T
    misfit = np.nan_to_num(np.abs(squares) / (total[ends] - total[begins, None]) ** 2, nan=np.inf)
    first, last = np.unravel_index(misfit.argmin(), misfit.shape)
    return Cut((int(begins[first]), max(int(ends[last]), int(begins[first]) + 1)))


@np.errstate(all="ignore")
def window_length(query: Query) -> int:
    """How many of the latest keys were seen."""
    weights, values = _weights(query)[0][: query.end][::-1], query.row[1][: query.end][::-1]
    outputs = (weights[:, None] * values).cumsum(axis=0) / weights.cumsum()[:, None]
    misfit = np.nan_to_num(np.abs(outputs - query.got[query.head]).sum(axis=1), nan=np.inf)
    return int(misfit.argmin()) + 1 if len(misfit) else 1


@np.errstate(all="ignore")
def split_borders(query: Query, power: float) -> list[Cut]:
    """Where the splits lie, if each was weighted by its sum to this power."""
    weights, got = _weights(query)[0], query.got[query.head]
    sums, outputs = _running_sums(weights), _running_sums(weights[:, None] * query.row[1])
    schemes = list(dict.fromkeys(_schemes(query)))
    if not schemes:
        return []
    # Every scheme's splits, end to end.
    starts = np.cumsum([0, *(len(borders) - 1 for borders in schemes[:-1])])
    begin = np.concatenate([borders[:-1] for borders in schemes])
    end = np.concatenate([borders[1:] for borders in schemes])
    mass = sums[end] - sums[begin]
    gain = np.where(mass > 1e-12, mass ** (power - 1), 0)
    columns = slice(0, 16)  # enough to tell schemes apart
    merged = np.add.reduceat(gain[:, None] * (outputs[end, columns] - outputs[begin, columns]), starts)
    misfit = np.abs(merged / np.add.reduceat(gain * mass, starts)[:, None] - got[columns]).sum(axis=1)
    return [Cut(schemes[at], merged=True) for at in np.argsort(misfit)[:_BEST]]


def _schemes(query: Query) -> Iterator[tuple[int, ...]]:
    """Borders within the keys that are seen: splits of one length, or in two parts, or of one count."""
    begin, end = query.begin, query.end

    def within(borders: Array) -> tuple[int, ...]:
        return (begin, *sorted({border for border in borders.tolist() if begin < border < end}), end)

    if end - begin < 2:
        return
    yield from ((begin, border, end) for border in range(begin + 1, end))
    shortest = max(1, (end - begin) // _MOST_SPLITS)
    origins = {0, begin, *(begin - begin % unit for unit in _UNITS)}
    for length in {*range(shortest, end), query.split_kv or end}:
        for origin in origins if length % 8 == 0 else {0, begin}:
            yield within(np.arange(begin - (begin - origin) % length, end, length))
    for unit in {*_UNITS, query.call.problem.page_size, query.tile_kv or 1}:
        for first, last in {(0, end), (0, query.kv_len), (begin - begin % unit, end)}:
            units = -(-(last - first) // unit)
            for count in {*range(2, 17), 32}:
                part = np.arange(count)
                yield within(first + unit * (part * units // count))
                yield within(first + unit * np.rint(part * units / count).astype(int))
                yield within(first + unit * (part * (units // count) + np.minimum(part, units % count)))
                yield within(first + unit * part * (units // count))
