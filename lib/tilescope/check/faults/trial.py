"""Inputs that are made to expose faults, or to hide them."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from tilescope.check.call import AttentionCall
from tilescope.check.faults.host import Host
from tilescope.check.faults.pool import Pool, exact_in_16_bits
from tilescope.kernels.arrays import Array
from tilescope.spec.attention import Attention

Scores = Literal["normal", "sharp", "edge", "outliers", "low", "high"]
SCORE_LEVELS = 300.0, 3e3, 2.4e4, 6.1e4, 1.2e5  # of successive sequences; each passes a popular "infinity"
_KEY_SIZE = 4.0  # of the columns that carry a planted score


@dataclass(frozen=True)
class Trial:
    problem: Attention
    scores: Scores = "normal"
    unused: float = 0.0  # what slots with no token hold
    shuffled: bool = True  # or else the block table counts up
    full_pool: bool = False  # the last slot of the pool holds a token
    zero_rows: bool = False  # some keys and values are all 0
    tile_q: int = 16
    tile_kv: int = 16
    split: int = 0
    seed: int = 0

    def change(self, **changes: Any) -> "Trial":
        """Takes fields of the problem too."""
        shape = {name: changes.pop(name) for name in list(changes) if name in Attention.model_fields}
        if "kv_len" in shape:
            shape["batch"] = np.size(shape["kv_len"])
        return replace(self, problem=self.problem.replace(**shape), **changes)

    def walk(self, kind: type[Host] = Host) -> Host:
        return kind.of(self.build()[0], self.tile_q, self.tile_kv, split=self.split)

    def build(self) -> tuple[AttentionCall, Pool]:
        problem, rng = self.problem, np.random.default_rng(self.seed)
        q, k, v = zip(*(self._sequence(at) for at in range(problem.batch)), strict=True)
        pool = Pool.holding(problem, self._table(rng), k, v, self.unused)
        sinks = exact_in_16_bits(rng.normal(1, 1, problem.heads)) if problem.sinks else None
        queries, bias = exact_in_16_bits(np.concatenate(q)), self._bias(rng) if problem.bias else None
        return AttentionCall(problem, queries, pool.cache(), pool.table, bias=bias, sinks=sinks), pool

    def _sequence(self, index: int) -> tuple[Array, Array, Array]:
        problem = self.problem
        q_len, kv_len = int(problem.q_lens[index]), int(problem.kv_lens[index])
        # Counted from the end, so that the last sequence is the same in any batch.
        rng = np.random.default_rng([self.seed, kv_len, problem.batch - index])
        q = rng.standard_normal((q_len, problem.heads, problem.head_dim), np.float32)
        q *= (3 if self.scores == "sharp" else 1) / (problem.head_dim**0.5 * problem.softmax_scale)
        k = rng.standard_normal((kv_len, problem.kv_heads, problem.head_dim), np.float32)
        v = k[..., : problem.latent_dim] if problem.latent_dim else None
        if v is None:
            v = rng.standard_normal((kv_len, problem.kv_heads, problem.value_dim), np.float32)

        # Scores are planted in columns that are not part of MLA's value.
        planted = slice(min(problem.latent_dim or 0, problem.head_dim - 1), None)
        per_score = 1 / (_KEY_SIZE * len(range(problem.head_dim)[planted]) * problem.softmax_scale)
        if self.scores in ("low", "high"):  # equal keys give equal scores, however a kernel rounds them
            level = SCORE_LEVELS[index % len(SCORE_LEVELS)] * (-1 if self.scores == "low" else 1)
            v += 2
            q[:], k[..., planted] = 0, _KEY_SIZE
            q[..., planted] = np.clip(level * per_score, -6e4, 6e4)
        elif self.scores == "edge":  # the keys on both sides of a mask's edge hold nearly all the weight
            first_seen = kv_len - (problem.window or kv_len)
            near = np.isin(np.arange(kv_len), [0, *range(first_seen - 2, first_seen + 2), kv_len - 1])
            k[..., planted] = _KEY_SIZE * near[:, None, None]
            q *= 0.25
            q[..., planted] = (np.log(max(kv_len, 1)) + 1) * per_score
        elif self.scores == "outliers":
            q[..., :2], k[..., :2] = 7.5, rng.uniform(6.5, 7.9, k[..., :2].shape)
        if self.zero_rows and index % 2 and kv_len > 1:
            k[kv_len - 2], v[kv_len - 2] = 0, 0
        return q, k, v

    def _table(self, rng: np.random.Generator) -> Array:
        """The first and last page of the pool are spare, since kernels send their padding there."""
        counts = -(-self.problem.kv_lens // self.problem.page_size)
        used = np.arange(max(1, counts.max())) < counts[:, None]
        table = np.full(used.shape, -1, np.int32)
        table[used] = np.arange(used.sum()) + 1
        if self.shuffled:  # first pages come first, so a kernel that counts on from one stays in the pool
            starts = int(used[:, 0].sum())
            table[used[:, 0], 0] = rng.permutation(starts) + 1
            table[:, 1:][used[:, 1:]] = rng.permutation(int(used[:, 1:].sum())) + starts + 1
        if self.full_pool and used[0, 0]:
            table[0, 0] = used.sum() + 1
        return table

    def _bias(self, rng: np.random.Generator) -> Array:
        """Every third token sees no early key, as with left padding, and one sees no key at all."""
        problem = self.problem
        cached = (problem.kv_lens - problem.q_lens).repeat(problem.q_lens)
        bias = exact_in_16_bits(rng.standard_normal((len(cached), max(1, problem.kv_lens.max()))))
        if self.scores != "normal":
            return np.zeros_like(bias)
        bias[::3][np.arange(bias.shape[1]) < cached[::3, None] * 0.6] = -np.inf
        bias[problem.q_lens[: problem.batch // 2 + 1].sum() - 1] = -np.inf
        return bias


def showcase(kv_len: tuple[int, ...] = (45, 70, 23), **changes: Any) -> Trial:
    """A batch that is small enough to see row by row."""
    small = Attention(heads=2, kv_heads=1, head_dim=32, page_size=16, dtype="f32")
    return Trial(small).change(**{"kv_len": kv_len, "q_len": 12} | changes)


def by_hand(
    kind: type[Host],
    values: Any,
    keys: Any = None,
    *,
    query: Any = (1.0,),
    table: Any = None,
    unused: float = 0.0,
    tile: int = 4,
    split: int = 0,
    batch: int = 1,
    **fields: Any,
) -> Host:
    """A walk over one head with scale 1, in pages of 4. Keys are 0 unless given, so scores are equal."""
    count, width = len(values), len(query)
    v = np.array(values, np.float32).reshape(count, 1, np.size(values) // count if count else 1)
    k = np.zeros((count, 1, width)) if keys is None else np.reshape(keys, (count, 1, width))
    shape = {"heads": 1, "kv_heads": 1, "head_dim": width, "v_dim": v.shape[-1], "page_size": 4, "scale": 1.0}
    problem = Attention(**shape | {"dtype": "f32", "kv_len": count, "batch": batch} | fields)
    pages = np.array([table or list(range(max(1, -(-count // 4))))] * batch, np.int32)
    pool = Pool.holding(problem, pages, [k] * batch, [v] * batch, unused, exact=True)
    q = np.tile(np.array(query, np.float32), (int(problem.q_lens.sum()), 1, 1))
    return kind.of(AttentionCall(problem, q, pool.cache(), pages), 64, tile, split=split)


def answer(walk: Host) -> list[float]:
    return [float(value) for value in walk.attend_all()[0].ravel()]
