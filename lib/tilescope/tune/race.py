"""Finds the fastest candidate by measuring few: a screening, heats in which losers drop out, and a final.

Every decision follows from the samples alone, never from the clock, so a resumed search takes the same path.
"""

from math import log, sqrt
from statistics import fmean

import numpy as np

from tilescope.spec.schedule import Schedule
from tilescope.tune.outcome import Outcome
from tilescope.tune.sampler import FINAL, Sampler, joint_phase
from tilescope.tune.screening import Screening
from tilescope.tune.ties import MARGIN, SURE, noise, paces, tied_for_first

_HOPELESS = 3.0  # times the best: too slow to be timed again
_QUALIFYING = 1.12  # times the best, in the screening: these all run in the first heat
_HEATS = 5
_CHANCE = 1.6  # deviations: 1 time in 20
_FINALISTS = 3
_ANOTHER_DAY = 1.5  # times: by so much the computer's speed may differ from one search to the next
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
        # Again only if all of them fail.
        while not self._outcome.ties and (field := self._screening.within(_HOPELESS)):
            self._laps = {each: [log(self._screening.scores[each])] for each in field}
            self._heats()
            self._sampler.recall_failures()
            while not self._outcome.ties and self._drop_failed():
                self._final()

    def _drop_failed(self) -> bool:
        """Whether any is left."""
        records = self._outcome.records
        self._laps = {each: laps for each, laps in self._laps.items() if not records[each].reason}
        return bool(self._laps)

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
            field = self._sampler.repeatable([each for each in field if each in self._laps])
            if len(field) <= 1:
                return
            self._sampler.report(f"Racing {len(field)} candidates", 0.6 + 0.2 * heat / _HEATS)
            times = self._sampler.again(field)
            if not self._drop_failed():
                return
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
        fastest = list(dict.fromkeys([*favourite, *gaps]))[:_FINALISTS]
        return sorted(dict.fromkeys([*fastest, *self._champions()]), key=outcome.preference)

    def _champions(self) -> list[Schedule]:
        """The best of the latest search, and of those before it. Only a final can compare the two."""
        field, generation = sorted(self._laps, key=self._pace), self._sampler.generation
        newest, limit = max(map(generation, field)), self._pace(field[0]) + log(_ANOTHER_DAY)
        best = {generation(each) == newest: each for each in reversed(field) if self._pace(each) <= limit}
        return list(best.values())

    def _final(self) -> None:
        """Fresh samples, which had no part in choosing the finalists. The reported times are these.

        It ends with no winner if one fails, so that the next in line gets that place.
        """
        outcome = self._outcome
        baseline = [each for each in [outcome.current] if each and not outcome.records[each].reason]
        field = list(dict.fromkeys([*baseline, *self._finalists()]))
        phase, deadline = joint_phase(FINAL, field), self._sampler.seconds + _STAGE_SECONDS
        for rounds in range(1, _FINAL_ROUNDS[-1] + 1):
            self._sampler.report("Confirming the winner", 0.8 + 0.2 * rounds / _FINAL_ROUNDS[-1])
            if self._sampler.round(field, phase, rounds - 1) != field:
                return
            contenders = list(filter(outcome.may_win, field))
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
