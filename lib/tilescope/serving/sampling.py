"""From logits to tokens: temperature, top-k and top-p; and the rule that accepts a draft."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from tilescope.kernels.arrays import Array, numbers
from tilescope.spec.errors import InputError
from tilescope.spec.value import Value, knob

Probabilities = NDArray[np.float64]  # over the vocabulary
_FIRST_LOOK = 512  # likeliest tokens among which top-p is looked for before all are sorted


class Sampling(Value):
    temperature: float = knob(0.0, "Divides the logits; 0 always takes the likeliest token", ge=0, le=1e6)
    top_k: int | None = knob(None, "Keep only this many of the likeliest tokens", ge=1)
    top_p: float = knob(
        1.0, "Then keep the fewest likeliest tokens that hold this much probability", gt=0, le=1
    )
    seed: int = knob(0, "Of this request's draws, which no other request disturbs", ge=0, lt=1 << 63)
    draw: Literal["multinomial", "exponential"] = knob(
        "multinomial", "Search the cumulative sum, or race exponential clocks; the distribution is the same"
    )

    def probabilities(self, logits: Array) -> Probabilities:
        """Of one row. Of tokens that tie at a cut, the first are kept."""
        if not self.temperature:
            weights = np.zeros(len(logits))
            weights[logits.argmax()] = 1
            return weights
        with np.errstate(over="ignore"):
            weights = np.exp((logits.astype(np.float64) - logits.max()) / self.temperature)
        if self.top_k or self.top_p < 1:
            kept = self._kept(weights)
            weights = np.asarray(np.bincount(kept, weights[kept], len(weights)), np.float64)
        return np.asarray(weights / weights.sum())

    def pick(self, weights: Probabilities, random: Generator) -> int:
        """`weights` need not add up to 1."""
        if self.draw == "exponential":
            return int(np.argmax(weights / random.standard_exponential(len(weights)).clip(1e-300)))
        cumulative = weights.cumsum()
        return int(cumulative.searchsorted((1 - random.random()) * cumulative[-1]))

    def next_token(self, logits: Array, random: Generator) -> int:
        return self.pick(self.probabilities(logits), random) if self.temperature else int(logits.argmax())

    def _kept(self, weights: Probabilities) -> NDArray[np.intp]:
        ranked = _likeliest(weights, self.top_k or _FIRST_LOOK)
        wanted = self.top_p * (weights[ranked].sum() if self.top_k else weights.sum())
        if not self.top_k and weights[ranked].sum() < wanted:
            ranked = _likeliest(weights, len(weights))
        return ranked if self.top_p == 1 else ranked[: weights[ranked].cumsum().searchsorted(wanted) + 1]


def _likeliest(weights: Probabilities, count: int) -> NDArray[np.intp]:
    place = max(0, len(weights) - count)
    candidates = np.flatnonzero(weights >= np.partition(weights, place)[place])
    return candidates[np.argsort(-weights[candidates], kind="stable")[:count]]


def verify(
    drafted: Sequence[int],
    draft: Sequence[Probabilities],
    target: Sequence[Probabilities],
    sampling: Sampling,
    random: Generator,
) -> list[int]:
    """The draft tokens that pass, and one more: together they are distributed exactly as the target's are.

    `draft[i]` and `target[i]` are the two models' distributions for the i-th token. The target has one more.
    """
    for place, token in enumerate(drafted):
        p, q = target[place], draft[place]
        if random.random() * q[token] >= p[token]:  # so it passes with probability min(1, p / q)
            left_over = np.maximum(p - q, 0)
            return [*drafted[:place], sampling.pick(left_over if left_over.any() else p, random)]
    return [*drafted, sampling.pick(target[len(drafted)], random)]


def sample(
    logits: Any,
    temperature: Any = 1.0,
    top_k: Any = None,
    top_p: Any = 1.0,
    seed: Any = 0,
    draw: str = "multinomial",
) -> tuple[NDArray[np.int64], Probabilities]:
    """A token for each row of [rows, vocabulary], and the natural log of its probability after the cuts.

    Each setting is one value, or one for each row. With one seed the rows draw in turn from one stream; with
    one each, a row's token does not depend on the other rows.
    """
    logits = numbers("logits", logits)
    if logits.ndim != 2 or not logits.size:
        raise InputError(f"logits has shape {logits.shape}, but must be [rows, vocabulary]")
    logits = logits.astype(np.float64)
    if not np.isfinite(logits.max(axis=1)).all():
        raise InputError("logits must hold no NaN or +inf, and a finite value in each row")
    settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    for name, given in settings.items():
        if np.shape(given) not in ((), (len(logits),)):
            raise InputError(f"{name} has shape {np.shape(given)}; give one value, or {len(logits)}")
        settings[name] = np.broadcast_to(given, len(logits)).tolist()
    tokens, chances, random = np.empty(len(logits), np.int64), np.empty(len(logits)), None
    for row, row_logits in enumerate(logits):
        sampling = Sampling(**{name: given[row] for name, given in settings.items()}, draw=draw)
        random = np.random.default_rng(sampling.seed) if random is None or np.ndim(seed) else random
        weights = sampling.probabilities(row_logits)
        tokens[row] = sampling.pick(weights, random)
        chances[row] = weights[tokens[row]]
    return tokens, np.log(chances)
