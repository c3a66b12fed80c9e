"""Finds the fastest candidate by measuring few: a screening, heats in which losers drop out, and a final.

Every decision follows from the samples alone, never from the clock, so a resumed search takes the same path.
"""

from math import log, sqrt
from statistics import fmean

import numpy as np

from tilescope.spec.schedule import Schedule
from tilescope.tune.outcome import Outcome
from tilescope.tune.sampler import Sampler, joint_phase
from tilescope.tune.screening import Screening
from tilescope.tune.ties import MARGIN, SURE, noise, paces, tied_for_first

_HOPELESS = 3.0  # times the best: too slow to be timed again
_QUALIFYING = 1.12  # times the best, in the screening: these all run in the first heat
_HEATS = 5
_CHANCE = 1.6  # deviations: 1 time in 20
_FINALISTS = 3
_WIDEST_TIE = 0.05  # a finalist further behind is worth more rounds, to tell it apart
_FAR = 0.1  # and so is any other that is this far behind
_QUIET_ROUNDS = 5  # of a final whose noise is within the margin
_FINAL_ROUNDS = 7, 12, 18, 25  # after which any other may end; each look is a chance to be wrong
_STAGE_SECONDS = 4.0  # of samples, after which the heats or the final have only their fewest rounds


class Race:
    def __init__(self, outcome: Outcome, sampler: Sampler, budget: int | None) -> None:
        self._outcome, self._sampler = outcome, sampler
        self._screening = Screening(outcome, sampler, budget)
        # Logs of times against those of the same round: one from the screening, and one from each heat.
        self._laps: dict[Schedule, list[float]] = {}
        self._noise = 0.0

    def run(self) -> None:
        self._screening.run()
        # Again only if every finalist fails.
        while not self._outcome.ties and (field := self._screening.within(_HOPELESS)):
            self._laps = {each: [log(self._screening.scores[each])] for each in field}
            self._heats()
            if self._laps:
                self._final()

    def _pace(self, schedule: Schedule) -> float:
        laps = self._laps[schedule]
        slowest = min(laps) + 3 * self._noise  # other programs only ever add time, so more says nothing
        return fmean(min(lap, slowest) for lap in laps)

    def _gaps(self, leader: Schedule, doubt: float) -> dict[Schedule, float]:
        """The least by which each may be slower than `leader`, fastest first."""
        lead, count, gaps = self._pace(leader), len(self._laps[leader]), {}
        # A single lap may have been as disturbed as any that has been run again.
        worst = max(laps[0] - self._pace(each) for each, laps in self._laps.items())
        for each in sorted(self._laps, key=self._pace):
            laps = len(self._laps[each])
            error = doubt * self._noise * sqrt(1 / count + 1 / laps)
            gaps[each] = self._pace(each) - lead - max(error, worst if laps == 1 else 0)
        return gaps

    def _in_doubt(self) -> list[Schedule]:
        """The leader, those that may yet beat it, and those far behind that would still count as ties."""
        leader = min(self._laps, key=self._pace)
        hopes, proofs = self._gaps(leader, _CHANCE), self._gaps(leader, SURE)
        far = self._pace(leader) + _FAR
        return [
            each
            for each in hopes
            if each == leader or hopes[each] < 0 or (proofs[each] <= MARGIN and self._pace(each) > far)
        ]

    def _heats(self) -> None:
        """Times again only those in doubt. Equals need not be told apart."""
        deadline = self._sampler.seconds + _STAGE_SECONDS
        for heat in range(_HEATS):
            if len(self._laps) <= _FINALISTS or self._sampler.seconds > deadline:
                return
            field = self._in_doubt() if heat else self._screening.within(_QUALIFYING, _FINALISTS)
            if len(field) == 1:
                return
            self._sampler.report(f"Racing {len(field)} candidates", 0.6 + 0.2 * heat / _HEATS)
            times = self._sampler.again(field)
            for failed in set(field) - set(times):
                del self._laps[failed]
            drift = np.median([log(time) - self._pace(each) for each, time in times.items()] or [0])
            for each, time in times.items():
                self._laps[each].append(log(time) - float(drift))
            self._noise = noise(list(self._laps.values()))

    def _finalists(self) -> list[Schedule]:
        """The fastest, and the one that would be preferred among those level with them."""
        outcome = self._outcome
        gaps = self._gaps(min(self._laps, key=self._pace), _CHANCE)
        level = [each for each, gap in gaps.items() if gap <= MARGIN / 4 and each != outcome.current]
        favourite = sorted(level, key=outcome.preference)[:1]
        return sorted(list(dict.fromkeys([*favourite, *gaps]))[:_FINALISTS], key=outcome.preference)

    def _final(self) -> None:
        """Fresh samples, which had no part in choosing the finalists. The reported times are these."""
        outcome = self._outcome
        baseline = [outcome.current] if outcome.current else []
        field = list(dict.fromkeys([*baseline, *self._finalists()]))
        onlookers = [each for each in baseline if not outcome.may_win(each)]
        phase, deadline = joint_phase("final", field), self._sampler.seconds + _STAGE_SECONDS
        for rounds in range(1, _FINAL_ROUNDS[-1] + 1):
            self._sampler.report("Confirming the winner", 0.8 + 0.2 * rounds / _FINAL_ROUNDS[-1])
            field = self._sampler.round(field, phase, rounds - 1)
            if not (contenders := [each for each in field if each not in onlookers]):
                return
            timings = [outcome.records[each].times[phase] for each in contenders]
            if rounds in _FINAL_ROUNDS or (rounds == _QUIET_ROUNDS and noise(np.log(timings)) <= MARGIN):
                tied = [contenders[at] for at in tied_for_first(timings, paired=True)]
                pace = dict(zip(contenders, paces(timings, paired=True), strict=True))
                # More rounds could change the choice, or what is said of the current config.
                named = {outcome.choose(phase, contenders, paired=True), *set(baseline) & set(tied)}
                is_settled = all(
                    pace[each] - pace[tied[0]] <= (MARGIN if each in named else _WIDEST_TIE) for each in tied
                )
                if is_settled or self._sampler.seconds > deadline:
                    break
                field = [each for each in field if each in (*baseline, *tied)]
        outcome.settle(phase, contenders, paired=True)
        outcome.ties += self._unbeaten(phase)

    def _unbeaten(self, phase: str) -> list[Schedule]:
        """Those for whom the final had no room, unless their laps show them to be slower."""
        outcome, records = self._outcome, self._outcome.records
        # The winner's own were lucky enough to bring it here, so the slowest of its equals sets the bar.
        bar = max([each for each in outcome.ties if each in self._laps] or self._laps, key=self._pace)
        return [
            each
            for each, gap in self._gaps(bar, SURE).items()
            if gap <= MARGIN and phase not in records[each].times and not records[each].reason
            if len(self._laps[each]) > 1 or self._pace(each) <= self._pace(bar) + _FAR
        ]
