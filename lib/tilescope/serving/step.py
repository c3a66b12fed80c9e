"""A serving step as a list of named Problems. Prices, memory and views of a step all start from this list."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tilescope.layers.llama import weight_matmul
from tilescope.serving.sharding import shard_model
from tilescope.spec.formats import FormatName
from tilescope.spec.models import LayerKind, Model
from tilescope.spec.problem import Attention, Matmul, MatmulFormat, Problem, RowOp, Transfer


class Part(NamedTuple):
    name: str
    problem: Problem
    times: int  # in a step: once in each layer that has it


class Lengths(NamedTuple):
    """Of one sequence in one step."""

    q_len: int
    kv_len: int
    sampled: int  # last positions whose logits are needed


def phase(q_len: int, sampled: int) -> str:
    """Each phase's sequences go to an attention kernel of their own, as in serving engines."""
    return "decode" if q_len == 1 else "verify" if sampled > 1 else "prefill"


@dataclass(frozen=True)
class ServedModel:
    """A model as one device holds it."""

    whole: Model
    weights: MatmulFormat = "bf16"
    cache_dtype: FormatName = "bf16"
    page_size: int = 16
    devices: int = 1  # that share it, by tensor parallelism

    @cached_property
    def model(self) -> Model:
        return shard_model(self.whole, self.devices)

    def step(self, sequences: Sequence[Lengths]) -> list[Part]:
        parts = self.token_parts(sum(lengths.q_len for lengths in sequences))
        for name in ("decode", "verify", "prefill"):
            if chosen := [lengths for lengths in sequences if phase(lengths.q_len, lengths.sampled) == name]:
                q_lens, kv_lens, _ = zip(*chosen, strict=True)
                for kind in self.model.kinds:
                    problem = self.attention(kind, batch=len(chosen), q_len=q_lens, kv_len=kv_lens)
                    parts.append(Part(f"{name}, {kind.name} attention", problem, len(kind.layers)))
        return parts + self.head_parts(sum(lengths.sampled for lengths in sequences))

    def attention(self, kind: LayerKind, **lengths: Any) -> Attention:
        """Its price includes writing the new keys and values."""
        return kind.attention(dtype=self.cache_dtype, page_size=self.page_size, **lengths)

    def token_parts(self, tokens: int) -> list[Part]:
        """All that depends only on the number of new tokens."""
        counted: Counter[tuple[str, Problem]] = Counter()
        for name, problem, times in self._layer_parts(tokens):
            counted[name, problem] += times
        return [Part(name, problem, times) for (name, problem), times in counted.items() if times]

    def head_parts(self, rows: int) -> list[Part]:
        """The output head stays in 16 bits when the layers are quantised."""
        vocabulary = self.model.vocab_size
        if not rows or not vocabulary:
            return []
        dtype = "bf16" if self.weights.startswith("w") else self.weights
        return [
            Part("lm_head", weight_matmul(rows, vocabulary, self.model.hidden_size, dtype), 1),
            *self._collective("all_gather", rows * self.devices, vocabulary, 1),
            Part(
                "sampling", RowOp(kind="softmax", rows=rows, width=vocabulary * self.devices, dtype="f32"), 1
            ),
        ]

    @property
    def weight_bytes(self) -> int:
        total = 0.0
        for name, problem, times in self.token_parts(1) + self.head_parts(1):
            if isinstance(problem, Matmul):
                copies = problem.matrices
                if name == "lm_head" and not self.model.tied_embeddings:
                    copies = 2  # the embedding table is as large
                scale_bits = 16 / problem.group if problem.group else 0
                total += times * copies * problem.n * problem.k * (problem.weight_bits + scale_bits) / 8
        return int(total)

    def kind_bytes(self, kind: LayerKind) -> int:
        """Of one token in the cache of all layers of this kind. An indexer's keys stay in 16 bits."""
        return kind.caching_layers * (
            self.attention(kind).bytes_per_token + 2 * kind.index_dim * kind.kv_heads
        )

    @property
    def bytes_per_token(self) -> int:
        return sum(map(self.kind_bytes, self.model.kinds))

    def table_kinds(self) -> list[LayerKind]:
        """The kind of layer behind each of a sequence's block tables.

        Pages are all of one size, so a kind that stores several times as much as another has several tables.
        """
        kinds = [kind for kind in self.model.kinds if kind.caching_layers]
        if len({reach(kind) for kind in kinds}) == 1:
            return kinds[:1]
        unit = max(min(map(self.kind_bytes, kinds)), self.bytes_per_token / 16)
        return [kind for kind in kinds for _ in range(max(1, round(self.kind_bytes(kind) / unit)))]

    def _layer_parts(self, tokens: int) -> Iterator[Part]:
        model, experts = self.model, self.model.experts
        norm: Any = f"{model.norm}_norm"
        residual = RowOp(kind=norm, rows=tokens, width=model.hidden_size, residual="before")
        yield Part("norm", residual, 2 * model.layers)
        yield from self._collective("all_reduce", tokens, model.hidden_size, 2 * model.layers)
        for kind in model.kinds:
            # A recurrent layer's own projections are not known, so the commonest kind's stand in for them.
            layers = len(kind.layers) + len(model.recurrent_layers) * (kind is model.kinds[0])
            for name, n, k in kind.matmuls:
                yield Part(name, weight_matmul(tokens, n, k, self.weights), layers)
            if kind.rope:
                width = (kind.heads + kind.kv_heads) * (kind.rope.dim + kind.rope.dim % 2)
                yield Part("rope", RowOp(kind="rope", rows=tokens, width=width), len(kind.layers))

        expert_layers = len(experts.layers) if experts else 0
        yield from self._mlp("", tokens, model.layers - expert_layers)
        if experts:
            yield Part("router", weight_matmul(tokens, *model.matmuls["router"], "bf16"), expert_layers)
            yield from self._mlp("shared_", tokens, expert_layers)
            scores = RowOp(kind="softmax", rows=tokens, width=experts.count, dtype="f32")
            yield Part("route", scores, expert_layers)
            rows = typical_rows(tokens, experts.per_token, experts.count)
            moved = Transfer(rows=sum(rows), width=model.hidden_size)
            yield Part("dispatch and combine", moved, 2 * expert_layers)
            yield from self._mlp("expert_", sum(rows), expert_layers, expert_rows=rows)

    def _collective(self, kind: Any, rows: int, width: int, times: int) -> Iterator[Part]:
        """Fewer tokens than devices are still shared evenly, so a row is priced as several narrow ones."""
        if (devices := self.devices) > 1:
            shape = {"rows": rows * devices, "width": -(-width // devices)}
            yield Part(kind, Transfer(collective=kind, devices=devices, algorithm="direct", **shape), times)

    def _mlp(self, prefix: str, rows: int, layers: int, **groups: Any) -> Iterator[Part]:
        shapes, gated = self.model.matmuls, self.model.gated_mlp
        if prefix + "down" in shapes:
            for name in (prefix + ("gate_up" if gated else "up"), prefix + "down"):
                yield Part(name, weight_matmul(rows, *shapes[name], self.weights, **groups), layers)
            activation = RowOp(kind="activation", rows=rows, width=shapes[name][1], gated=gated)
            yield Part(prefix + "activation", activation, layers)


def typical_rows(tokens: int, per_token: int, experts: int) -> tuple[int, ...]:
    """The rows of each expert if tokens choose at random: evenly spaced quantiles of a binomial count."""
    chance = per_token / experts
    if chance >= 1:
        return (tokens,) * experts
    counts = np.arange(tokens)
    log_odds = np.append(0, np.log((tokens - counts) / (counts + 1) * chance / (1 - chance)).cumsum())
    below = np.exp(log_odds - log_odds.max()).cumsum()
    rows = np.searchsorted(below, (np.arange(experts) + 0.5) / experts * below[-1])[::-1].copy()
    # The quantiles add up to nearly all the rows; the busiest experts make up the difference.
    missing = tokens * per_token - int(rows.sum())
    rows[: abs(missing)] += np.sign(missing)
    return tuple(rows.tolist())


def reach(kind: LayerKind) -> int | None:
    """No token of this kind sees further back."""
    return kind.window or kind.chunk
