"""Which tokens go to which experts, and the way back. It is NumPy: the matmuls between take the time."""

from typing import Any, NamedTuple

import numpy as np

from tilescope.kernels.arrays import F32, Array, broadcast, first_outside, integers, numbers
from tilescope.spec.errors import InputError
from tilescope.spec.experts import Router


class Routing(NamedTuple):
    """Each [tokens, per_token], the best first. Of equal scores, the lower expert comes first."""

    experts: Array
    gates: Array


class ExpertLists(NamedTuple):
    """The rows of a grouped matmul: expert after expert, and within one in the order of the tokens."""

    tokens: Array  # [row]
    rows: Array  # [expert]: how many it has. ATB's running counts are `rows.cumsum()`
    places: Array  # [token, choice]: its row; -1 if it was dropped, or its expert is not owned


def route(logits: Any, per_token: int, bias: Any = None, **settings: Any) -> Routing:
    """`settings` are fields of a Router. `bias` [experts] takes part in the choice, but not in the gates."""
    logits = _scores("logits", logits)
    router = Router(experts=logits.shape[1], per_token=per_token, **settings)
    if bias is not None:
        bias = broadcast("bias", bias, logits.shape[1:], "experts")
    return route_by(router, logits, bias)


def route_by(router: Router, logits: Array, bias: Array | None) -> Routing:
    logits = logits.astype(np.float64)  # in float32, the scores of large logits would tie
    if router.scoring == "sigmoid":
        with np.errstate(over="ignore"):
            scores = 1 / (1 + np.exp(-logits))
    else:
        scores = np.exp(logits - logits.max(axis=1, keepdims=True))
        scores /= scores.sum(axis=1, keepdims=True)
    merit = scores if bias is None else scores + bias
    if router.top_groups:
        merit = np.where(_in_best_groups(router, merit), merit, -np.inf)
    experts = _best(merit, router.per_token)
    gates = np.take_along_axis(scores, experts, axis=1)
    if router.normalise:
        gates /= gates.sum(axis=1, keepdims=True) + 1e-20
    return Routing(experts, (gates * router.gate_scale).astype(F32))


def group_top_k(scores: Any, groups: int, top_groups: int, group_best: int = 1) -> Array:
    """`scores` [tokens, experts], with 0 outside each token's best groups."""
    scores = _scores("scores", scores)
    router = Router(
        experts=scores.shape[1], per_token=1, groups=groups, top_groups=top_groups, group_best=group_best
    )
    return np.where(_in_best_groups(router, scores.astype(np.float64)), scores, 0).astype(F32)


def expert_lists(chosen: Any, experts: int, owned: Any = None, limit: int | None = None) -> ExpertLists:
    """From each token's experts, [tokens, per_token]. With `owned`, only those get lists, in that order.

    An expert takes at most `limit` rows, and drops its later tokens.
    """
    chosen, experts = integers("chosen", chosen, 2), Router(experts=experts, per_token=1).experts
    mine = np.arange(experts) if owned is None else integers("owned", owned, 1)
    for name, given in (("chosen", chosen.ravel()), ("owned", mine)):
        if (at := first_outside(given, 0, experts)) is not None:
            raise InputError(f"{name} holds {given[at]}, but experts go from 0 to {experts - 1}")
    if limit is not None and (not isinstance(limit, int | np.integer) or limit < 0):
        raise InputError(f"limit is {limit!r}; give a whole number of rows, or None")
    local = np.full(experts, len(mine))  # the others sort last
    local[mine] = np.arange(len(mine))
    if (local[mine] != np.arange(len(mine))).any():
        raise InputError("owned names an expert twice; give each once")
    keys = local[chosen.ravel()]
    rows = np.bincount(keys, minlength=len(mine) + 1)[:-1]
    order = keys.argsort(kind="stable")[: rows.sum()]
    if limit is not None:
        order = order[np.arange(len(order)) - (rows.cumsum() - rows).repeat(rows) < limit]
        rows = rows.clip(max=min(limit, chosen.size))
    places = np.full(chosen.size, -1)
    places[order] = np.arange(len(order))
    return ExpertLists(order // max(chosen.shape[1], 1), rows, places.reshape(chosen.shape))


def combine(results: Any, places: Any, gates: Any) -> Array:
    """Each token's sum of its experts' `results` [row, width], weighted by `gates`: [tokens, width]."""
    results, places = numbers("results", results), integers("places", places, 2)
    if results.ndim != 2 or first_outside(places.ravel(), -1, len(results)) is not None:
        raise InputError(f"results has shape {results.shape}, but must be [rows, width], with every place")
    gates = broadcast("gates", gates, places.shape, "tokens, per_token", finite=False)
    if not len(results):
        return np.zeros((len(places), results.shape[1]), F32)
    taken, dropped = results.take(places, axis=0).astype(F32, copy=False), places < 0
    taken[dropped] = gates[dropped] = 0
    total: Array = np.einsum("tc,tcw->tw", gates, taken)
    return total


def entering_tokens(scores: Array, capacity: float | None, threshold: float | None) -> Array:
    """Of a mixture-of-depths block, in order: those above the threshold, or else the best share."""
    if capacity is None:
        return np.flatnonzero(scores > np.float64(threshold))
    count = max(1, int(round(capacity * len(scores), 6)))  # 0.29 times 100 is just under 29
    return np.sort(_best(scores, count))


def _scores(name: str, given: Any) -> Array:
    array = numbers(name, given)
    if array.ndim != 2 or not array.shape[1] or not np.isfinite(array).all():
        raise InputError(f"{name} must be finite numbers [tokens, experts]; it has shape {array.shape}")
    return array


def _best(values: Array, count: int) -> Array:
    return np.argsort(-values, axis=-1, kind="stable")[..., :count]


def _in_best_groups(router: Router, merit: Array) -> Array:
    size = router.experts // router.groups
    ranked = np.sort(merit.reshape(len(merit), router.groups, size), axis=-1)
    best = _best(ranked[..., -router.group_best :].sum(axis=-1), router.top_groups or router.groups)
    kept = np.zeros((len(merit), router.groups), bool)
    np.put_along_axis(kept, best, True, axis=1)
    return kept.repeat(size, axis=1)
