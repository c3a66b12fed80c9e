"""Attention in NumPy, a tile at a time over the plan that C executes.

It is for stepping through a task, for rounding studies and for injected faults. Every step is a method, so
a fault is a subclass that replaces one of them.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from tilescope.check.call import AttentionCall
from tilescope.check.tolerance import Rounding
from tilescope.kernels.arrays import Array
from tilescope.plan.attention import AttentionPlan
from tilescope.spec.formats import FORMATS

Rescale = Literal["running", "block"]


@dataclass(frozen=True, eq=False)
class Rows:
    """The rows of a query tile, for one KV head. Each array has a value for each row."""

    sequence: int  # whose block table is read
    kv_head: int
    token: Array  # the row of q
    head: Array
    position: Array
    key_begin: Array  # the keys that causality, window and chunk leave
    key_end: Array


class State(NamedTuple):
    """The online softmax so far."""

    maximum: Array  # [row]
    total: Array  # [row]: the sum of exp(score - maximum)
    output: Array  # [row, column]: the sum of exp(score - maximum) * value, not yet divided


@dataclass(frozen=True, eq=False)
class Step:
    """One KV tile of one task, and the state after it."""

    rows: Rows
    positions: Array  # [key]
    slots: Array  # [key]
    scores: Array  # [row, key], -inf where hidden
    weights: Array  # [row, key]: P, as it meets V
    old_factor: Array  # [row]: what the earlier sum and output were multiplied by
    new_factor: Array  # [row]: the same for this tile's; 1 when rescaling against the running maximum
    maximum: Array
    total: Array
    output: Array


@dataclass(frozen=True, eq=False)
class Walk:
    """`rescale` exponentiates a tile against the running maximum, or against the block's own."""

    call: AttentionCall
    plan: AttentionPlan
    rescale: Rescale = "running"
    rounding: Rounding = Rounding()  # noqa: RUF009 (it is frozen)

    def run(self, progress: Callable[[float], None] = lambda share: None) -> tuple[Array, Array]:
        """out [token, head, column] and lse [token, head]."""
        shape = self.call.q.shape[:2]
        out = np.zeros((*shape, self.plan.problem.value_dim), np.float32)
        lse = np.full(shape, -np.inf, np.float32)
        for index, task in enumerate(self.plan.tasks()):
            progress(index / self.plan.task_count)
            for kv_head in range(task["head"], task["head"] + task["heads"]):
                rows = self.rows(task, kv_head)
                at = rows.token, rows.head
                out[at], lse[at] = self.merge((out[at], lse[at]), self.finish(self.absorb(task, rows)))
        out, lse = self.add_sinks(out, lse)
        return _rounded(out, self.rounding.output), lse

    def steps(
        self, task: Any, kv_head: int | None = None, tiles: list[tuple[int, int]] | None = None
    ) -> Iterator[Step]:
        """One of `plan.tasks()`, for one of its KV heads; by default the first. `tiles` replaces its own."""
        rows = self.rows(task, int(task["head"]) if kv_head is None else kv_head)
        query, state = self.load_query(rows), self.start(rows)
        for begin, end in self.kv_tiles(task) if tiles is None else tiles:
            positions = self.key_positions(rows, begin, end)
            slots = self.slots(rows, positions)
            keys, values = self.load_keys(rows, slots)
            with np.errstate(all="ignore"):
                scores = self.change_scores(rows, positions, self.dot(query, keys))
                weights, old, new, state = self.update(state, scores, values)
            yield Step(rows, positions, slots, scores, weights, old, new, *state)

    def absorb(self, task: Any, rows: Rows, tiles: list[tuple[int, int]] | None = None) -> State:
        """The state after the last of `steps`."""
        state = self.start(rows)
        for step in self.steps(task, rows.kv_head, tiles):
            state = State(step.maximum, step.total, step.output)
        return state

    # Finding the data.

    def rows(self, task: Any, kv_head: int) -> Rows:
        group = self.plan.problem.group
        token, within = np.divmod(task["row"] + np.arange(task["rows"]), group)
        tokens = self.plan.tokens[token]
        ranges = tokens["position"], tokens["key_begin"], tokens["key_end"]
        return Rows(int(task["sequence"]), kv_head, tokens["source"], kv_head * group + within, *ranges)

    def kv_tiles(self, task: Any) -> list[tuple[int, int]]:
        _, begin, end, visited = self.plan.kv_tiles(np.array([task]))
        return list(zip(begin[visited].tolist(), end[visited].tolist(), strict=True))

    def key_positions(self, rows: Rows, begin: int, end: int) -> Array:
        if self.call.indices is None:
            return np.arange(begin, end)
        listed = self.call.indices[rows.token[0], begin:end]
        return np.where((rows.key_begin[0] <= listed) & (listed < rows.key_end[0]), listed, -1)

    def slots(self, rows: Rows, positions: Array) -> Array:
        page_size = self.plan.problem.page_size
        pages = self.call.block_table[rows.sequence, positions // page_size].astype(np.int64)
        return np.where((positions < 0) | (pages < 0), -1, pages * page_size + positions % page_size)

    def load_query(self, rows: Rows) -> Array:
        query = self.call.q[rows.token, rows.head].astype(np.float32)
        return _int8_rows(query) if self.plan.problem.q_dtype == "int8" else query

    def load_keys(self, rows: Rows, slots: Array) -> tuple[Array, Array]:
        keys, values = self.call.cache.read(slots)
        return keys[:, rows.kv_head], values[:, rows.kv_head]

    # From keys to scores.

    def dot(self, query: Array, keys: Array) -> Array:
        return np.asarray(query @ keys.T)

    def change_scores(self, rows: Rows, positions: Array, scores: Array) -> Array:
        scores = self.add_bias(rows, positions, self.cap(self.scale(rows, scores)))
        return self.hide(_rounded(scores, self.rounding.scores), self.visible(rows, positions))

    def scale(self, rows: Rows, scores: Array) -> Array:
        if self.call.logn is not None:
            scores = scores * self.call.logn[rows.token, None]
        return scores * self.plan.problem.softmax_scale

    def cap(self, scores: Array) -> Array:
        clamp, softcap = self.plan.problem.clamp, self.plan.problem.softcap
        if clamp:
            scores = scores.clip(*clamp)
        return softcap * np.tanh(scores / softcap) if softcap else scores

    def add_bias(self, rows: Rows, positions: Array, scores: Array) -> Array:
        call, form = self.call, self.plan.problem.alibi
        if form and call.alibi_slopes is not None:
            distance = (positions - (0 if form == "left" else rows.position[:, None])).astype(np.float32)
            if form == "sqrt":
                distance = np.copysign(np.sqrt(np.abs(distance)), distance)
            owner = np.searchsorted(self.plan.problem.q_lens.cumsum(), rows.token, side="right")
            scores = scores + call.alibi_slopes[owner, rows.head, None] * distance
        return scores if call.bias is None else scores + call.bias[rows.token[:, None], positions]

    def visible(self, rows: Rows, positions: Array) -> Array:
        problem = self.plan.problem
        seen = (rows.key_begin[:, None] <= positions) & (positions < rows.key_end[:, None])
        if self.call.mask is not None:
            seen &= self.call.mask[rows.token[:, None], positions]
        if sparse := problem.sparse:
            index = rows.token - self.call.token_range(rows.sequence).start
            classes = sparse.classes(index, sparse.q_images), sparse.classes(positions, sparse.kv_images)
            seen &= sparse.table()[np.ix_(*classes)]
        return np.asarray(seen)

    def hide(self, scores: Array, seen: Array) -> Array:
        return np.where(seen, scores, np.float32(-np.inf))

    # The online softmax.

    def start(self, rows: Rows) -> State:
        count = len(rows.token)
        output = np.zeros((count, self.plan.problem.value_dim), np.float32)
        return State(np.full(count, -np.inf, np.float32), np.zeros(count, np.float32), output)

    def update(self, state: State, scores: Array, values: Array) -> tuple[Array, Array, Array, State]:
        """The tile's weights, the factors on the old and the new terms, and the next state."""
        block_maximum = scores.max(axis=1)
        maximum = np.maximum(state.maximum, block_maximum)
        anchor = maximum if self.rescale == "running" else block_maximum
        exact_weights = self.exp_below(scores, anchor[:, None])
        weights = self.round_weights(exact_weights)
        old, new = self.exp_below(state.maximum, maximum), self.exp_below(anchor, maximum)
        total = old * state.total + new * exact_weights.sum(axis=1)  # as ATB does, from the unrounded P
        output = old[:, None] * state.output + new[:, None] * self.weigh_values(weights, values)
        return weights, old, new, State(maximum, total, output)

    def exp_below(self, scores: Array, maximum: Array) -> Array:
        """exp(scores - maximum), and 0 rather than NaN where a row has seen nothing yet."""
        return np.asarray(np.exp(scores - np.where(maximum == -np.inf, 0, maximum)))

    def round_weights(self, weights: Array) -> Array:
        if self.rounding.weights == "int8":
            return _int8_rows(weights)
        return _rounded(weights, self.rounding.weights)

    def weigh_values(self, weights: Array, values: Array) -> Array:
        return np.asarray(weights @ values)

    def finish(self, state: State) -> tuple[Array, Array]:
        """A task's normalised output and its LSE."""
        with np.errstate(divide="ignore"):
            lse = state.maximum + np.log(state.total)
        return state.output / np.where(state.total == 0, 1, state.total)[:, None], lse

    def merge(self, first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
        """Joins two (output, LSE) over separate keys."""
        maximum = np.maximum(first[1], second[1])
        weights = self.exp_below(first[1], maximum), self.exp_below(second[1], maximum)
        output = weights[0][:, None] * first[0] + weights[1][:, None] * second[0]
        return self.finish(State(maximum, weights[0] + weights[1], output))

    def add_sinks(self, out: Array, lse: Array) -> tuple[Array, Array]:
        if self.call.sinks is None:
            return out, lse
        flat = out.reshape(-1, out.shape[-1])
        sinks = np.broadcast_to(self.call.sinks, lse.shape).ravel()
        merged, merged_lse = self.merge((flat, lse.ravel()), (np.zeros_like(flat), sinks))
        return merged.reshape(out.shape), merged_lse.reshape(lse.shape)


def _rounded(values: Array, name: str) -> Array:
    return values.astype(FORMATS[name].storage).astype(np.float32)


def _int8_rows(values: Array) -> Array:
    step = np.abs(values).max(axis=1, keepdims=True) / 127
    return np.asarray(np.rint(values / np.where(step == 0, 1, step)) * step)
