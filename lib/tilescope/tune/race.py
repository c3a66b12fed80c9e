"""Finds the fastest candidate by measuring few: a screening, heats in which losers drop out, and a final.

Every decision follows from the samples alone, never from the clock, so a resumed search takes the same path.
"""

from collections.abc import Sequence
from math import exp

import numpy as np

from tilescope.spec.schedule import Schedule
from tilescope.tune.outcome import Outcome
from tilescope.tune.sampler import SEARCH, Sampler, joint_phase
from tilescope.tune.surrogate import Surrogate
from tilescope.tune.ties import MARGIN, is_slower, paces, tied_for_first

_OPENING = 12, 20  # candidates that the simulator alone picks: one in 24, within these bounds
_BATCH = 6  # candidates that are picked together after that
_MOST = 64  # screened, when there is no budget
_WORTH_TRYING = 0.01  # the least share of the time that a further candidate must promise to save
_SCREENING_SECONDS = 20.0  # of samples, after which a slow kernel's screening ends
_MOST_FAILURES = 24  # beyond one for each candidate that worked
_HOPELESS = 3.0  # times the best: too slow to fill a place in the final
_QUALIFYING = 1.2  # times the best, in the quicker of two samples
_HEATS = range(2, 6)  # the samples that they take
_HEAT_MARGIN = 0.05  # is added, over the heats so far
_FINALISTS = 4  # the fastest in the heats
_FAVOURITES = 2  # join them: survivors that would be preferred in a draw
_FINAL_ROUNDS = 7, 12, 18, 25  # after which it may end; each look is a chance to be wrong
_STAGE_SECONDS = 4.0  # of samples, after which the heats or the final have only their fewest rounds


class Race:
    def __init__(self, outcome: Outcome, sampler: Sampler, budget: int | None) -> None:
        self._outcome, self._sampler, self._budget = outcome, sampler, budget
        self._scores: dict[Schedule, float] = {}  # times from the screening, less the computer's drift

    def run(self) -> None:
        outcome = self._outcome
        self._screen()
        if not self._budget:  # what other searches have timed costs nothing to consider
            self._score([each for each in self._sampler.timed_before() if outcome.may_win(each)], False)
        while not outcome.ties and (field := self._standing()):  # again only if every finalist fails
            self._final(self._heats(self._qualifiers(field)))

    def _qualifiers(self, field: list[Schedule]) -> list[Schedule]:
        """Close to the best with or without the drift taken out, since the pacer can be disturbed too."""
        plain = {each: min(self._times(each)[:2]) for each in field}
        quickest, found = min(plain.values()), []
        for place, each in enumerate(field):
            ratio = min(self._scores[each] / self._scores[field[0]], plain[each] / quickest)
            if ratio <= (_HOPELESS if place < _FINALISTS else _QUALIFYING):
                found.append(each)
        return found

    def _works(self, schedule: Schedule) -> bool:
        return not self._outcome.records[schedule].reason

    def _times(self, schedule: Schedule, phase: str = SEARCH) -> list[float]:
        return self._outcome.records[schedule].times[phase]

    def _standing(self) -> list[Schedule]:
        field = [each for each in self._scores if self._works(each) and self._outcome.may_win(each)]
        return sorted(field, key=self._scores.__getitem__)

    def _screen(self) -> None:
        outcome, ranking = self._outcome, self._outcome.ranking
        most = self._budget or _MOST
        count = most if outcome.is_listed else int(np.clip(ranking.legal // 24, *_OPENING))
        surrogate, tried = Surrogate(ranking), dict[int, Schedule]()
        times: dict[int, float] = {}
        while len(times) < most and len(tried) < 2 * len(times) + _MOST_FAILURES:
            picks, promise = surrogate.pick(times, set(tried), min(count, most - len(times)))
            is_enough = promise < _WORTH_TRYING or bool(times and self._sampler.seconds > _SCREENING_SECONDS)
            if not picks or (is_enough and not self._budget):
                break
            self._sampler.report(
                f"Screening {len(picks)} candidates", 0.6 * len(times) / (len(times) + count)
            )
            tried |= {place: ranking.schedule(place) for place in picks}
            self._score([*filter(None, [outcome.current]), *tried.values()], True)
            times = {place: self._scores[each] for place, each in tried.items() if self._works(each)}
            count = _BATCH

    def _score(self, schedules: Sequence[Schedule], with_pacer: bool) -> None:
        """The leader is timed again beside a later batch, to show how the computer's speed has changed."""
        batch = [each for each in dict.fromkeys(schedules) if each not in self._outcome.records]
        pacers, phase = self._standing()[:with_pacer], joint_phase("pace", batch)
        number = len(self._scores)
        for repeat in range(2):
            batch = self._sampler.round(batch, SEARCH, repeat)
            pacers = self._sampler.round(pacers, phase, repeat)
            scores = {each: min(self._times(each)) for each in batch}
            drift = min(self._times(pacers[0], phase)) / self._scores[pacers[0]] if pacers else 1.0
            self._scores |= {each: time / drift for each, time in scores.items()}
            for each in batch:
                self._outcome.records[each].batch = number

    def _heats(self, field: list[Schedule]) -> list[Schedule]:
        """Returns those that were not shown to be slower, and at least a final's worth, fastest first."""
        deadline = self._sampler.seconds + _STAGE_SECONDS
        for heat, repeat in enumerate(_HEATS, 1):
            if len(field) <= _FINALISTS or self._sampler.seconds > deadline:
                break
            self._sampler.report(f"Racing {len(field)} candidates", 0.6 + 0.2 * heat / len(_HEATS))
            for owed in range(1, repeat + 1):
                field = self._sampler.round(field, SEARCH, owed)
            if not field:
                break
            times = np.log(
                [[self._scores[each], *self._times(each)[_HEATS[0] : repeat + 1]] for each in field]
            )
            times -= np.median(times, axis=0)
            # Other programs only ever add time, so the slowest sample says least.
            order = np.argsort(np.sort(times)[:, :-1].mean(axis=1), kind="stable")
            least_gap = (times - np.median(times[order[:3]], axis=0)).min(axis=1)
            margin = MARGIN + _HEAT_MARGIN / heat
            field = [
                field[at] for rank, at in enumerate(order) if rank < _FINALISTS or least_gap[at] <= margin
            ]
        return field

    def _final(self, survivors: Sequence[Schedule]) -> None:
        """Fresh samples, which had no part in choosing the finalists. The reported times are these."""
        outcome = self._outcome
        baseline = [outcome.current] if outcome.current else []
        rivals = sorted((each for each in survivors if each != outcome.current), key=outcome.preference)
        finalists = sorted([*survivors[:_FINALISTS], *rivals[:_FAVOURITES]], key=outcome.preference)
        field = list(dict.fromkeys([*baseline, *finalists]))
        phase, deadline = joint_phase("final", field), self._sampler.seconds + _STAGE_SECONDS
        for repeat in range(_FINAL_ROUNDS[-1]):
            self._sampler.report("Confirming the winner", 0.8 + 0.2 * repeat / _FINAL_ROUNDS[-1])
            field = self._sampler.round(field, phase, repeat)
            if not (contenders := [each for each in field if outcome.may_win(each)]):
                return
            timings = [self._times(each, phase) for each in contenders]
            if repeat + 1 in _FINAL_ROUNDS:
                tied = tied_for_first(timings, paired=True)
                spread = exp(np.ptp(paces(timings, paired=True)[tied]))
                if self._sampler.seconds > deadline or spread <= 1 + MARGIN:
                    break
                field = list(dict.fromkeys([*baseline, *(contenders[at] for at in sorted(tied))]))
        outcome.settle(phase, contenders, paired=True)
        # Those for whom the final had no room were not beaten, unless their heats say so.
        heats = self._times(outcome.ties[0])
        others = [
            each for each in survivors if self._works(each) and phase not in outcome.records[each].times
        ]
        outcome.ties += [each for each in others if not is_slower(self._times(each), heats, paired=True)]
