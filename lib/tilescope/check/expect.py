"""What a call must return, worked out with the reference in blocks that bound its memory."""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from tilescope.check import reference
from tilescope.check.call import AttentionCall, MatmulCall
from tilescope.check.diff import Expected
from tilescope.check.storage import cache_excess, offset_sizes, weights_excess
from tilescope.check.tolerance import UNIT, Rounding, attention_tolerance, dot_tolerance, matmul_tolerance
from tilescope.kernels.arrays import Array
from tilescope.plan.tiling import Ints
from tilescope.spec.problem import Matmul

_BLOCK = 1 << 20  # elements of K that are worked on at once
_SCORE_BLOCK = 1 << 19  # scores, likewise; with more, each temporary is fresh memory from the system
FEWEST_SCORE_ROWS = 32  # however many the keys: with fewer, the time goes into reading them again and again

Originals = Callable[[int], tuple[Array, Array]]


def expect_attention(
    call: AttentionCall,
    originals: Originals | None = None,
    tokens: Ints | None = None,
    rounding: Rounding | None = None,
    progress: Callable[[float], None] = lambda share: None,
) -> Expected:
    """`tokens` are the rows of q to check, in order; the default is all.

    `originals(sequence)` gives its k and v from before they were stored, of which the cache kept the last
    kv_len. Without it, the stored values count as exact.
    """
    problem = call.problem
    tokens = np.arange(len(call.q)) if tokens is None else tokens
    shape = (len(tokens), problem.heads)
    exact, stored = np.zeros((2, *shape, problem.value_dim))
    tolerance = np.zeros(exact.shape, np.float32)
    lse, lse_tolerance = np.zeros((2, *shape))
    excess = 0.0

    owners = np.searchsorted(problem.q_lens.cumsum(), tokens, side="right")
    for sequence in np.unique(owners).tolist():
        places = np.flatnonzero(owners == sequence)
        slots = call.slots(sequence)
        held = call.cache.read(slots)
        given = originals(sequence) if originals else held
        if originals:
            excess = max(excess, cache_excess(call.cache, given, held, slots >= 0))
        chosen = tokens[places] - call.token_range(sequence).start
        # Heads with many scores go one by one, since those of several would be copied to regroup them.
        for_each_key = max(problem.head_dim, len(places) * problem.group)
        for kv_heads in _slices(problem.kv_heads, len(slots) * for_each_key):
            blocks = _score_blocks(len(places), kv_heads, problem.group, len(given[0]))
            # One float64 copy of the keys at a time: it is the largest thing here.
            keys = _HeadBlock(call, sequence, kv_heads, held)
            for some, heads in blocks:
                at = places[some], heads
                stored[at], lse[at], tolerance[at], lse_tolerance[at] = keys.bounded(
                    chosen[some], heads, rounding
                )
                progress((places[0] + some.stop * kv_heads.stop / problem.kv_heads) / len(tokens))
            del keys
            if originals:
                keys = _HeadBlock(call, sequence, kv_heads, given)
                for some, heads in blocks:
                    exact[places[some], heads] = keys.exact(chosen[some], heads)
                del keys
        del held, given

    rows = (tokens[:, None] * problem.heads + np.arange(problem.heads)).ravel()
    return Expected(
        rows,
        _table(exact if originals else stored),
        _table(stored),
        _table(tolerance),
        excess,
        lse.ravel(),
        lse_tolerance.ravel(),
    )


def expect_matmul(
    call: MatmulCall,
    originals: tuple[Array, Array],
    rows: Ints | None = None,
    progress: Callable[[float], None] = lambda share: None,
) -> Expected:
    """`originals` are float32 x [batch, m, k] and w [batch, n, k]. `rows` are the rows of x to check."""
    problem = call.problem
    rows = np.arange(problem.m) if rows is None else rows
    given_x, given_w = originals[0][:, rows], originals[1]
    held_x, held_w = call.stored_x(rows), call.stored_w()
    exact, stored = np.zeros((2, problem.batch, len(rows), problem.n))
    tolerance = np.zeros(exact.shape, np.float32)
    excess = 0.0 if np.isfinite(held_x).all() else np.inf
    for product, own, matrix in row_groups(problem, rows):
        x_sizes = _with_zero_point(
            held_x[product, own], problem.activation_bits == 8 and not problem.symmetric
        )
        wide_x = given_x[product, own].astype(np.float64)
        for columns in _slices(problem.n, max(problem.k // 4, len(rows))):
            at = product, own, columns
            given, held = given_w[matrix, columns], held_w[matrix, columns]
            bias = None if call.bias is None else call.bias[columns]
            start = None if call.start is None else call.start[product, rows[own], columns]
            exact[at] = reference.matmul(wide_x, given, bias, start)
            stored[at] = reference.matmul(held_x[product, own], held, bias, start)
            w_sizes = _with_zero_point(held, problem.weight_bits <= 8 and not problem.symmetric)
            added = sum(np.abs(term) for term in (bias, start) if term is not None)
            tolerance[at] = matmul_tolerance(x_sizes, w_sizes, added)
            excess = max(excess, weights_excess(problem, given, held))
            progress((matrix + columns.stop / problem.n) / problem.matrices)
    checked = (np.arange(problem.batch)[:, None] * problem.m + rows).ravel()
    return Expected(checked, _table(exact), _table(stored), _table(tolerance), excess)


def row_groups(problem: Matmul, rows: Ints) -> list[tuple[int, slice, int]]:
    """The product, the part of `rows` (which are in order) and the matrix of w, for each that has rows."""
    if not problem.expert_rows:
        return [(product, slice(None), product) for product in range(problem.batch)]
    ends = np.searchsorted(rows, np.cumsum([0, *problem.expert_rows])).tolist()
    return [
        (0, slice(begin, end), expert) for expert, (begin, end) in enumerate(pairwise(ends)) if begin < end
    ]


def _table(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1])


def _with_zero_point(values: Array, has_zero_point: bool) -> Array:
    """Magnitudes of what a kernel multiplies, when it may subtract the zero points afterwards."""
    sizes = np.abs(values).astype(np.float32, copy=False)
    return sizes + sizes.max(axis=-1, keepdims=True) if has_zero_point else sizes


def _score_blocks(tokens: int, kv_heads: slice, group: int, keys: int) -> list[tuple[slice, slice]]:
    """The tokens and query heads whose scores are worked out together. Only a lone KV head's group is cut."""
    first, last = kv_heads.start * group, kv_heads.stop * group
    rows = max(_SCORE_BLOCK // max(keys, 1), FEWEST_SCORE_ROWS)
    heads = min(group, rows) if last - first == group else last - first
    step = max(rows // heads, 1)
    return [
        (slice(token, min(token + step, tokens)), slice(head, min(head + heads, last)))
        for head in range(first, last, heads)
        for token in range(0, tokens, step)
    ]


class _HeadBlock:
    """The keys and values of some KV heads of one sequence. `heads` are query heads that read them."""

    def __init__(
        self, call: AttentionCall, sequence: int, kv_heads: slice, rows: tuple[Array, Array]
    ) -> None:
        self.call, self.kv_heads, latent_dim = call, kv_heads, call.problem.latent_dim
        self.q = call.q[call.token_range(sequence)]
        self.narrow = rows[0][:, kv_heads], rows[1][:, kv_heads]
        self.k = self.narrow[0].astype(np.float64)
        self.v = self.k[..., :latent_dim] if latent_dim else self.narrow[1].astype(np.float64)
        dropped = len(self.k) - int(call.kv_lens[sequence])
        self.options = call.reference_options(sequence, slice(None), dropped)

    def exact(self, tokens: Ints, heads: slice) -> Array:
        options = self._options(heads) | {"q_dtype": "f32", "sinks": self._sinks(heads)}
        return reference.attention(self.q[:, heads], self.k, self.v, tokens=tokens, **options)[0]

    @np.errstate(over="ignore", invalid="ignore")  # scores past float32 give a NaN bound, which fails
    def bounded(
        self, tokens: Ints, heads: slice, rounding: Rounding | None
    ) -> tuple[Array, Array, Array, Array]:
        """out and lse, then their tolerances."""
        problem, q, options = self.call.problem, self.q[:, heads], self._options(heads)
        score = reference.scores(q, self.k, tokens=tokens, **options)
        weights, lse = reference.softmax(score, self._sinks(heads))
        key_norms, sizes, offsets = self._sizes
        key_norms = key_norms.repeat(q.shape[1] // len(key_norms), axis=0)
        query_norms = np.linalg.norm(q[tokens].astype(np.float32), axis=-1) * abs(problem.softmax_scale)
        if "logn" in options:
            query_norms *= np.abs(options["logn"][tokens, None])
        dot_error, lse_size = dot_tolerance(query_norms[..., None], key_norms, problem.head_dim), np.abs(lse)
        if problem.softcap:
            dot_error += 4 * UNIT * problem.softcap  # tanh is computed to a few units of 1
        if problem.alibi == "left":  # it may be computed as the linear form, plus a constant for each row
            constant = np.abs(options["alibi_slopes"]) * len(self.k)
            dot_error += 4 * UNIT * constant[:, None]
            lse_size += constant
        bounds = attention_tolerance(
            score, weights, lse_size, dot_error, sizes, offsets, rounding or Rounding()
        )
        return reference.weighted_sum(weights, self.v), lse, *bounds

    def _options(self, heads: slice) -> dict[str, Any]:
        slopes = self.options.get("alibi_slopes")
        return self.options if slopes is None else self.options | {"alibi_slopes": slopes[heads]}

    def _sinks(self, heads: slice) -> Array | None:
        return None if self.call.sinks is None else self.call.sinks[heads]

    @cached_property
    def _sizes(self) -> tuple[Array, Array, Array | None]:
        """The keys' norms [kv_head, key], and the magnitudes of the values and of their offsets."""
        (k, v), value_offsets = self.narrow, None
        if self.call.problem.has_offset:
            key_offsets, value_offsets = offset_sizes(self.call.cache, self.kv_heads, k, v)
            k = np.abs(k) + key_offsets
        return np.sqrt(np.einsum("khd,khd->hk", k, k)), np.abs(v), value_offsets


def _slices(count: int, size_of_each: int) -> Iterator[slice]:
    step = max(1, _BLOCK // max(1, size_of_each))
    return (slice(begin, min(begin + step, count)) for begin in range(0, count, step))
