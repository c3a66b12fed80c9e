"""Finds the fastest candidate by measuring few: a screening, heats in which losers drop out, and a final.

Every decision follows from the samples alone, never from the clock, so a resumed search takes the same path.
"""

from collections.abc import Sequence
from statistics import median

import numpy as np

from tilescope.spec.schedule import Schedule
from tilescope.tune.outcome import Outcome
from tilescope.tune.sampler import SEARCH, Sampler, joint_phase
from tilescope.tune.surrogate import Surrogate
from tilescope.tune.ties import MARGIN, is_slower, tied_for_first

_BATCH = 4  # candidates that are screened together
_FEWEST, _MOST = 12, 64  # screened, when there is no budget
_WORTH_TRYING = 0.01  # the least share of the time that a further candidate must promise to save
_SCREENING_US = 20e6  # of samples, after which a slow kernel's screening ends
_MOST_FAILURES = 24  # beyond one for each candidate that worked
_HOPELESS = 3.0  # times the leaders, in one sample
_EARLY_MARGIN = 0.2  # is added over the square of the samples so far
_HEATS = 3
_FINALISTS = 4
_FINAL_ROUNDS = 7, 21
_FINAL_US = 2e6  # of samples, after which the final has no more than its fewest rounds


class Race:
    def __init__(self, outcome: Outcome, sampler: Sampler, budget: int | None) -> None:
        self._outcome, self._sampler, self._budget = outcome, sampler, budget

    def run(self) -> None:
        outcome = self._outcome
        self._screen()
        # What other searches have timed costs nothing to consider.
        earlier = [each for each in self._sampler.timed_before() if outcome.may_win(each)]
        self._sampler.round(earlier, SEARCH, 0)
        survivors = self._heats(
            [each for each in outcome.records if self._works(each) and outcome.may_win(each)]
        )
        while survivors and not outcome.ties:  # again only if every finalist fails
            self._final(survivors)
            survivors = list(filter(self._works, survivors))

    def _works(self, schedule: Schedule) -> bool:
        return not self._outcome.records[schedule].reason

    def _times(self, schedule: Schedule, phase: str = SEARCH) -> list[float]:
        return self._outcome.records[schedule].times[phase]

    def _screen(self) -> None:
        outcome, ranking = self._outcome, self._outcome.ranking
        baseline = [outcome.current] if outcome.current else []
        most = self._budget or _MOST
        fewest = self._budget or (_MOST if outcome.is_listed else _FEWEST)
        surrogate, tried = Surrogate(ranking), set[int]()
        times: dict[int, float] = {}
        while len(times) < most and len(tried) < 2 * len(times) + _MOST_FAILURES:
            picks, promise = surrogate.pick(times, tried, min(_BATCH, most - len(times)))
            spent = 3 * sum(times.values()) > _SCREENING_US and not self._budget
            if not picks or spent or (len(times) >= fewest and promise < _WORTH_TRYING):
                break
            self._sampler.report(
                f"Screening candidate {len(tried) + 1}", 0.6 * len(times) / (len(times) + fewest)
            )
            tried.update(picks)
            chosen = {place: ranking.schedule(place) for place in picks}
            self._sampler.round([*baseline, *chosen.values()], SEARCH, 0)
            times |= {place: self._times(each)[0] for place, each in chosen.items() if self._works(each)}

    def _heats(self, field: list[Schedule]) -> list[Schedule]:
        """Returns those that were not shown to be slower, and at least a final's worth, fastest first."""
        first = sorted(self._times(each)[0] for each in field)[:_FINALISTS]
        field = [each for each in field if self._times(each)[0] <= _HOPELESS * median(first)]
        for repeat in range(1, _HEATS + 1):
            self._sampler.report(f"Racing {len(field)} candidates", 0.6 + 0.2 * repeat / _HEATS)
            if not (field := self._sampler.round(field, SEARCH, repeat)):
                break
            # [candidate, round], with each round's level taken out, since a computer's speed drifts.
            times = np.log([self._times(each)[: repeat + 1] for each in field])
            times -= np.median(times, axis=0)
            # Other programs only ever add time, so the slowest sample says least.
            order = np.argsort(np.sort(times)[:, :-1].mean(axis=1), kind="stable")
            least_gap = (times - np.median(times[order[:3]], axis=0)).min(axis=1)
            margin = MARGIN + _EARLY_MARGIN / (repeat + 1) ** 2
            field = [
                field[at] for rank, at in enumerate(order) if rank < _FINALISTS or least_gap[at] <= margin
            ]
        return field

    def _final(self, survivors: Sequence[Schedule]) -> None:
        """Fresh samples, which had no part in choosing the finalists. The reported times are these."""
        outcome = self._outcome
        finalists = sorted(survivors[:_FINALISTS], key=outcome.preference)
        baseline = [outcome.current] if outcome.current and self._works(outcome.current) else []
        field = list(dict.fromkeys([*baseline, *finalists]))
        phase, spent = joint_phase("final", field), 0.0
        for repeat in range(_FINAL_ROUNDS[1]):
            self._sampler.report("Confirming the winner", 0.8 + 0.2 * repeat / _FINAL_ROUNDS[1])
            field = self._sampler.round(field, phase, repeat)
            contenders = [each for each in field if outcome.may_win(each)]
            timings = [self._times(each, phase) for each in contenders]
            spent += sum(times[-1] for times in timings)
            if not contenders:
                return
            if repeat + 1 >= _FINAL_ROUNDS[0]:
                tied = tied_for_first(timings)
                medians = [median(timings[place]) for place in tied]
                if spent > _FINAL_US or max(medians) <= (1 + 2 * MARGIN) * min(medians):
                    break
                field = list(
                    dict.fromkeys([*filter(self._works, baseline), *(contenders[at] for at in tied)])
                )
        outcome.settle(phase, contenders)
        # Those for whom the final had no room were not beaten, unless their heats say so.
        heats = self._times(outcome.ties[0])
        others = [
            each for each in survivors if self._works(each) and phase not in outcome.records[each].times
        ]
        outcome.ties += [each for each in others if not is_slower(self._times(each), heats)]
