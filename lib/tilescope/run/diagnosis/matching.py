"""Which known faults reproduce a kernel's wrong outputs. Being near is not enough."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tilescope.check.faults.catalogue import faults
from tilescope.check.faults.fault import Fault, Query
from tilescope.check.faults.host import Host
from tilescope.kernels.arrays import Array
from tilescope.run.diagnosis.cases import Graded

_WRONG_TOKENS, _RIGHT_TOKENS = 16, 6  # of each case, that a fault must reproduce
_MOST_LEFT = 0.4  # of the error, that may remain once the fault is allowed for
_TILE = 256  # keys, where a fault does not depend on the tile


@dataclass(frozen=True, eq=False)
class Match:
    fault: Fault
    settings: dict[str, Any]
    shares: dict[str, float]  # of the error that remains, in each case that it reproduces

    @property
    def cases(self) -> set[str]:
        return set(self.shares)

    @property
    def left(self) -> float:
        return float(np.mean(list(self.shares.values())))


class Evidence:
    """A case, and the tokens on which faults are tried."""

    def __init__(self, graded: Graded) -> None:
        self.graded, self.case = graded, graded.case
        self._host = Host.of(self.case.call, self.case.call.problem.group, _TILE)  # a task for each token
        tasks = self._host.plan.tasks()
        self._tasks = tasks[np.argsort(tasks["row"])]

    @cached_property
    def queries(self) -> list[Query]:
        """The worst token first. The rest are spread over the sequences."""
        worst = self.graded.excess.max(axis=1)
        shuffled = np.random.default_rng(0).permutation(len(worst))
        tokens = [int(worst.argmax())]
        for chosen, count in ((worst > 1, _WRONG_TOKENS), (worst <= 1, _RIGHT_TOKENS)):
            listed = shuffled[chosen[shuffled]]
            firsts = listed[np.unique(self.case.owners[listed], return_index=True)[1]]
            tokens += list(dict.fromkeys([*firsts.tolist(), *listed[:count].tolist()]))[:count]
        return [
            self.case.query(token, int(self.graded.excess[token].argmax())) for token in dict.fromkeys(tokens)
        ]

    def share_left(self, fault: Fault, settings: dict[str, Any]) -> float | None:
        """Of the error, once the fault is allowed for. None if it does not reproduce the output."""
        walk, shares = fault.walk(self.case.call, self._host.plan, **settings), []
        for query in self.queries:
            is_wrong, best = self.graded.wrong[query.token].any(), np.inf
            for cut in fault.cuts(query, walk):
                best = min(best, self._compare(walk, query, cut))
                if best < (0.05 if is_wrong else np.inf):
                    break
            if best == np.inf:
                return None
            shares += [best] if is_wrong else []
        left = float(np.median(shares or [0]))
        return left if left <= _MOST_LEFT else None

    @np.errstate(all="ignore")
    def _compare(self, walk: Host, query: Query, cut: Any) -> float:
        """On the KV heads that are most and least wrong. inf is a mismatch."""
        graded, token, group = self.graded, query.token, self.case.call.problem.group
        left = error = 0.0
        for kv_head in {query.head // group, int(graded.excess[token].argmin()) // group}:
            at = token, slice(kv_head * group, (kv_head + 1) * group)
            out, lse = walk.attend(self._tasks[token], kv_head, cut)
            made, got, right = lse[:, None] if graded.by_lse else out, graded.got[at], graded.right[at]
            if not graded.by_lse:  # a sum that vanished leaves 0 or NaN, depending on a guard
                vanished = (lse == -np.inf) & right.any(axis=1) & ~np.isfinite(got).any(axis=1)
                made = np.where(vanished[:, None], np.nan, made)
            if (_broken(made) != _broken(got)).any():
                return np.inf
            gap, size = _finite(made - got), np.abs(_finite(made)).max(axis=1, keepdims=True)
            room = 2 * graded.tolerance[at].max(axis=1, keepdims=True) + 8 * graded.roundoff * size
            empty_rows_differ = graded.by_lse and ((made == -np.inf) != (got == -np.inf)).any()
            if (np.abs(gap) > room).any() or empty_rows_differ:
                return np.inf
            left, error = left + float((gap**2).sum()), error + float((_finite(got - right) ** 2).sum())
        return float(np.sqrt(left / error)) if error else 0.0


def _broken(rows: Array) -> Array:
    return np.asarray((~np.isfinite(rows)).any(axis=1))


def _finite(values: Array) -> Array:
    return np.where(np.isfinite(values), values, 0)


def matches(failures: Sequence[Evidence], passed: Sequence[Evidence]) -> list[Match]:
    """The faults that reproduce some of the failures. It stops at a failure that none reproduces."""
    found: list[Match] = []
    for count, failure in enumerate(failures):
        found = [_tried_on(match, [failure]) for match in found]
        if any(failure.case.name in match.cases for match in found):
            continue
        fresh = [
            _tried_on(match, failures[:count])
            for fault in faults().values()
            for settings in (fault.settings(failure.queries[0]) if fault.settings else ())
            if (match := _tried_on(Match(fault, settings, {}), [failure])).cases
            # NaN is weak evidence, so the fault must also account for the cases that had none.
            and (match.left > 0 or _allows(match, passed))
        ]
        if not fresh:
            break
        found += fresh
    return found


def _tried_on(match: Match, failures: Sequence[Evidence]) -> Match:
    shares = {each.case.name: each.share_left(match.fault, match.settings) for each in failures}
    return replace(
        match, shares=match.shares | {name: left for name, left in shares.items() if left is not None}
    )


def cover(found: Sequence[Match], names: set[str], passed: Sequence[Evidence]) -> list[list[Match]] | None:
    """Few faults that between them reproduce every failed case, or None.

    Each comes first in a list, before any other faults that reproduce the same cases as well.
    """
    chosen = []
    while names:
        most = max((len(match.cases & names) for match in found), default=0)
        if not most:
            return None
        best, *rest = sorted((match for match in found if len(match.cases & names) == most), key=_preference)
        rivals = {
            match.fault: match
            for match in rest
            if match.fault is not best.fault and match.cases >= best.cases
        }
        chosen.append([best, *(match for match in rivals.values() if _allows(match, passed))])
        names = names - best.cases
    return chosen


def _allows(match: Match, passed: Sequence[Evidence]) -> bool:
    return all(each.share_left(match.fault, match.settings) is not None for each in passed)


def _preference(match: Match) -> tuple[float, int]:
    """The closer fit; then the fault that assumes less about the kernel."""
    return round(match.left, 1), match.fault.assumes
