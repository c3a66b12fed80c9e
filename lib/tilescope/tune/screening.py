"""The first stage of a race: one sample of each candidate that the surrogate finds promising."""

from collections.abc import Sequence

import numpy as np

from tilescope.spec.schedule import Schedule
from tilescope.tune.outcome import Outcome
from tilescope.tune.sampler import SEARCH, Sampler, joint_phase
from tilescope.tune.surrogate import Surrogate

_OPENING = 16, 24  # candidates that the simulator alone picks: one in 40, within these bounds
_BATCH = 4  # candidates that are picked together after that
_MOST = 24, 64  # screened when there is no budget: one in 8, within these bounds
_WORTH_TRYING = 0.015  # the least share of the time that a further candidate must promise to save
_SECONDS = 20.0  # of samples, after which a slow kernel's screening ends
_MOST_FAILURES = 24  # beyond one for each candidate that worked
_SURPRISE = 1.15  # times what the simulator gives, at its batch's usual rate: it may have been disturbed


class Screening:
    def __init__(self, outcome: Outcome, sampler: Sampler, budget: int | None) -> None:
        self._outcome, self._sampler, self._budget = outcome, sampler, budget
        self.scores: dict[Schedule, float] = {}  # microseconds, less the computer's drift

    def run(self) -> None:
        outcome, ranking = self._outcome, self._outcome.ranking
        most = self._budget or (_MOST[1] if outcome.is_listed else int(np.clip(ranking.legal // 8, *_MOST)))
        count = most if outcome.is_listed else int(np.clip(ranking.legal // 40, *_OPENING))
        surrogate, tried = Surrogate(ranking), dict[int, Schedule]()
        times: dict[int, float] = {}
        spent = 0
        while spent < most and len(tried) < 2 * len(times) + _MOST_FAILURES:
            picks, promise = surrogate.pick(times, set(tried), min(count, most - spent))
            is_enough = promise < _WORTH_TRYING or bool(times and self._sampler.seconds > _SECONDS)
            if not picks or (is_enough and not self._budget):
                break
            share = 0.6 * len(times) / (len(times) + count)
            self._sampler.report(f"Screening {len(picks)} candidates", share)
            tried |= {place: ranking.schedule(place) for place in picks}
            self._score([*filter(None, [outcome.current]), *tried.values()], with_pacer=True)
            times = {place: self.scores[each] for place, each in tried.items() if self._works(each)}
            count, spent = _BATCH, len(times)
            if self._budget:  # which is for rivals: not for the current config, nor for one listed twice
                spent = len({tried[place] for place in times} - {outcome.current})
        if not self._budget:  # what other searches have timed costs nothing to consider
            self._score([each for each in self._sampler.timed_before() if outcome.may_win(each)], False)

    def within(self, ratio: float, fewest: int = 0) -> list[Schedule]:
        """Those within `ratio` of the best, and at least the `fewest` fastest; fastest first.

        It is enough to be so with or without the drift taken out, since the pacer can be disturbed too.
        """
        field = self._standing()
        plain = {each: self._outcome.records[each].times[SEARCH][0] for each in field}
        return [
            each
            for place, each in enumerate(field)
            if place < fewest
            or min(self.scores[each] / self.scores[field[0]], plain[each] / min(plain.values())) <= ratio
        ]

    def _works(self, schedule: Schedule) -> bool:
        return not self._outcome.records[schedule].reason

    def _standing(self) -> list[Schedule]:
        field = [each for each in self.scores if self._works(each) and self._outcome.may_win(each)]
        return sorted(field, key=self.scores.__getitem__)

    def _score(self, schedules: Sequence[Schedule], with_pacer: bool) -> None:
        """The leader is timed again beside a later batch, to show how the computer's speed has changed."""
        outcome, sampler, number = self._outcome, self._sampler, len(self.scores)
        batch = [each for each in dict.fromkeys(schedules) if each not in outcome.records]
        phase = joint_phase("pace", batch)
        # The computer's speed today says nothing about samples from an earlier search.
        is_paced = sampler.has_phase(phase) or not all(map(sampler.is_closed, batch))
        pacers, times = self._standing()[: with_pacer and is_paced], sampler.again(batch)
        pacers, newest = sampler.round(pacers, phase, 0), max(map(sampler.generation, batch), default=0)
        drift = outcome.records[pacers[0]].times[phase][0] / self.scores[pacers[0]] if pacers else 1.0
        if drift > _SURPRISE and sampler.round(pacers, phase, 1):
            drift = min(outcome.records[pacers[0]].times[phase]) / self.scores[pacers[0]]
        for each, time in sampler.again(sampler.repeatable(self._surprises(times))).items():
            times[each] = min(time, times[each])
        for each, time in times.items():
            self.scores[each] = time / drift if sampler.generation(each) == newest else time
            outcome.records[each].batch = number

    def _surprises(self, times: dict[Schedule, float]) -> list[Schedule]:
        rates = {each: time / (self._outcome.predicted_us(each) or time) for each, time in times.items()}
        usual = np.quantile(list(rates.values()) or [0], 0.25)
        return [each for each, rate in rates.items() if rate > _SURPRISE * usual]
