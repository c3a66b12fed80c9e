"""Runs a tuning session: ranks each case, measures it where it can, and keeps every sample."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from dataclasses import replace
from statistics import median

import numpy as np

from tilescope.run.progress import Progress, quiet
from tilescope.run.result import machine_of
from tilescope.sim import resolve
from tilescope.sim.timings import Timings
from tilescope.spec.errors import InputError
from tilescope.spec.experiment import Experiment
from tilescope.spec.experiment_files import to_toml
from tilescope.spec.schedule import Schedule
from tilescope.tune import buckets
from tilescope.tune.bench import POLL_SECONDS, Benches, ProcessBench
from tilescope.tune.cases import Case, list_cases, profile_for
from tilescope.tune.device_timings import DEVICE, take_timings, timings_of
from tilescope.tune.entry import find_rewrites, rank_case
from tilescope.tune.outcome import Outcome
from tilescope.tune.race import Race
from tilescope.tune.sampler import Sampler, joint_phase, problem_key, schedule_key
from tilescope.tune.search import Search
from tilescope.tune.space import current_schedule
from tilescope.tune.store import Sample, Session, Store, digest
from tilescope.tune.trial import Identity
from tilescope.tune.tuning import Tuning
from tilescope.tune.whole_layer import layer_notes
from tilescope.tune.wording import headline

_TABLE_ROUNDS = 7
_CHECK_SECONDS = 600.0


class Stopped(Exception):
    """Raise this from `progress` to end a search. Its samples are kept."""


class Tuner:
    """`benches` measure the cases. With none, `timings` decide; and without those, the simulator."""

    def __init__(
        self, experiment: Experiment, search: Search, store: Store, *, benches: Benches | None = None,
        is_own_kernel: bool = False, timings: Timings | None = None, session: str = "", fresh: bool = False,
    ) -> None:  # fmt: skip
        machine = machine_of(experiment)
        profile = profile_for(experiment, search, machine.kind)
        self._store, self._benches, self._timings, self._fresh = store, benches, timings, fresh
        self._is_own_kernel = is_own_kernel
        self._cases = list_cases(experiment, search, profile, bool(benches) and not is_own_kernel)
        self._subjects: dict[tuple[str, Identity], int] = {}
        tensors = experiment.tensors and os.path.abspath(os.path.expanduser(experiment.tensors))
        self._stored = (
            to_toml(experiment.replace(tensors=tensors)),
            search.model_dump_json(exclude_defaults=True),
        )
        session = session or f"{experiment.problem.op}-{machine.name}-{digest(*self._stored)[:6]}"
        self.tuning = Tuning(experiment, search, profile, machine, session, bool(benches or timings))
        self.tuning.times, self.tuning.store = f"simulated on {machine.name}", store.path

    def run(self, progress: Progress = quiet) -> Tuning:
        tuning = self.tuning
        if not self._timings:  # those leave nothing to resume, and may be refused
            self._save_session("unfinished", "")
        if self._benches:
            self._measure(self._benches, progress)
        elif self._timings:
            self._read_timings(self._timings, progress)
        else:
            self._simulate(progress)
        for outcome in self._worth_rewriting():
            if not outcome.is_listed:
                outcome.rewrites = find_rewrites(outcome, progress)
        tuning.notes += layer_notes(tuning)
        self._save_session("finished", headline(tuning))
        return tuning

    def _worth_rewriting(self) -> list[Outcome]:
        """Of a table, also the bucket with the fewest and longest sequences, where splits gain most."""
        tuning = self.tuning
        if tuning.is_layer:
            return tuning.outcomes
        main, sizes = tuning.main, [each.case.bucket for each in tuning.outcomes if each.case.bucket]
        sparsest = sorted(sizes, key=lambda size: (size[0], -size[1]))[:1]
        return [each for each in tuning.outcomes if each is main or each.case.bucket in sparsest]

    def _save_session(self, state: str, summary: str) -> None:
        needs_more = self._is_own_kernel or bool(self._timings)
        self._store.save_session(
            Session(self.tuning.session, *self._stored, needs_more, state, summary, time.time())
        )

    def _rank(self, case: Case, listed: Sequence[Schedule], needs_data: bool, progress: Progress) -> Outcome:
        tuning = self.tuning
        op = case.experiment.problem.op
        target = tuning.profile.operation(op)
        if self._is_own_kernel and Schedule.applies("kernel", op, tuning.machine.kind):
            target = target.replace(fixed={"kernel": "custom"} | target.fixed)
        outcome = rank_case(
            case, target, tuning.machine, listed,
            is_measured=tuning.is_measured, needs_data=needs_data, progress=self._of_case(case, progress),
        )  # fmt: skip
        tuning.outcomes.append(outcome)
        return outcome

    def _of_case(self, case: Case, progress: Progress) -> Progress:
        place, count = [each.label for each in self._cases].index(case.label), len(self._cases)
        prefix = f"{case.label}: " * (count > 1)
        return lambda stage, share: progress(prefix + stage, (place + share) / count)

    def _simulate(self, progress: Progress) -> None:
        tuning = self.tuning
        for case in self._cases:
            self._rank(case, tuning.search.candidates, False, progress).settle_by_simulation()
        if self._cases[0].bucket:
            winners = buckets.winners(tuning.outcomes)
            self._make_table(winners, buckets.simulated_times(tuning.outcomes, winners))
        self._check_winners(progress)

    def _check_winners(self, progress: Progress) -> None:
        tuning = self.tuning
        checked = tuning.outcomes if self._cases[0].storage else [tuning.main]
        if self._cases[0].bucket:
            checked = tuning.outcomes[:1]  # the smallest
        with closing(ProcessBench(None, _CHECK_SECONDS)) as bench:
            identity = bench.identify(progress)
            for outcome in checked:
                self._check(outcome, bench, identity, progress)

    def _check(self, outcome: Outcome, bench: Benches, identity: Identity, progress: Progress) -> None:
        """Runs a simulated winner here, to see whether it is right and what its formats lose."""
        schedule = resolve(outcome.problem, outcome.best, outcome.machine)
        scratch = replace(outcome, records={})
        try:
            with self._sampling(scratch, bench, identity, progress) as sampler:
                sampler.report("Checking the winner on this CPU", 0.9)
                sampler.round([schedule], "check", 0)
        except InputError as error:
            self.tuning.notes.append(f"The winner of {outcome.case.label} was not checked: {error}.")
        outcome.check = scratch.records.get(schedule)

    def _read_timings(self, timings: Timings, progress: Progress) -> None:
        tuning = self.tuning
        tuning.times = f"measured on {tuning.machine.name}, from your timings"
        unused = int(np.isfinite(timings.measured_us).sum())
        for case in self._cases:
            times = timings_of(case, timings)
            unused -= sum(map(len, times.values()))
            outcome = self._rank(case, list(times), False, progress)
            given = case.experiment.schedule
            take_timings(
                outcome,
                times,
                current_schedule(outcome.problem, given, outcome.target, tuning.machine, case.allowed),
            )
            version = digest(*(f"{schedule_key(each)} {repeats}" for each, repeats in times.items()))
            subject = self._store.subject(problem_key(case.experiment), version, tuning.machine.name)
            for schedule, repeats in times.items():
                for repeat, time_us in enumerate(repeats):
                    self._store.add(
                        subject, DEVICE, schedule_key(schedule), repeat, Sample(time_us), tuning.session
                    )
        if unused > 0:
            tuning.notes.append(f"Timings of another problem were left out: {unused:,} of the rows.")
        if self._cases[0].bucket:
            winners = buckets.winners(tuning.outcomes)
            self._make_table(winners, [[each.time_us(one) for one in winners] for each in tuning.outcomes])

    def _measure(self, benches: Benches, progress: Progress) -> None:
        tuning, identity = self.tuning, benches.identify(progress)
        tuning.times = f"measured {'by your kernel ' * self._is_own_kernel}on {identity.cpu}"
        if self._is_own_kernel and tuning.machine.name != "cpu":
            tuning.times = f"measured by your kernel, ranked as on {tuning.machine.name}"
            identity = replace(identity, cpu=f"{identity.cpu}, with {tuning.machine.name}")
        tuning.notes += filter(None, [benches.note])
        if not identity.checked:
            tuning.notes.append("Your kernel takes no tensors, so its output was not checked.")
        for case in self._cases:
            self._rank(case, tuning.search.candidates, identity.checked, progress)

        def race(outcome: Outcome, progress: Progress) -> None:
            with self._sampling(outcome, benches, identity, progress) as sampler:
                Race(outcome, sampler, tuning.search.budget).run()

        _for_each(tuning.outcomes, race, benches.count, progress)
        if self._cases[0].bucket and tuning.ok:
            self._measure_table(benches, identity, progress)

    def _measure_table(self, benches: Benches, identity: Identity, progress: Progress) -> None:
        """Times the most useful winners in every bucket, interleaved with that bucket's own."""
        outcomes, winners = self.tuning.outcomes, buckets.winners(self.tuning.outcomes)
        simulated = buckets.simulated_times(outcomes, winners)
        shared = list(range(len(winners)))
        if len(winners) > buckets.MOST_SHARED:
            shared = buckets.cover(simulated, buckets.MOST_SHARED, enough=0)
        times = np.full(simulated.shape, np.nan)

        def time_shared(outcome: Outcome, progress: Progress) -> None:
            row = outcomes.index(outcome)
            fitting = [winners[column] for column in shared if np.isfinite(simulated[row, column])]
            field = list(dict.fromkeys([outcome.ties[0], *fitting]))
            phase, scratch = joint_phase("table", field), replace(outcome, records={})
            with self._sampling(scratch, benches, identity, progress) as sampler:
                for repeat in range(_TABLE_ROUNDS):
                    sampler.report("Timing the other buckets' winners", repeat / _TABLE_ROUNDS)
                    field = sampler.round(field, phase, repeat)
            outcome.new_samples, outcome.reused_samples = scratch.new_samples, scratch.reused_samples
            for schedule in field:
                times[row, winners.index(schedule)] = median(scratch.records[schedule].times[phase])

        _for_each(outcomes, time_shared, benches.count, progress)
        self._make_table(winners, times)

    def _make_table(self, schedules: list[Schedule], times: object) -> None:
        tuning = self.tuning
        tuning.table = buckets.build_table(
            tuning.outcomes, schedules, np.array(times, float), tuning.search.configs, tuning.times
        )

    @contextmanager
    def _sampling(
        self, outcome: Outcome, benches: Benches, identity: Identity, progress: Progress
    ) -> Iterator[Sampler]:
        """A second process on the same problem waits here, and then finds its samples taken."""
        tuning, progress = self.tuning, self._of_case(outcome.case, progress)
        key = problem_key(outcome.case.experiment), identity
        if key not in self._subjects:
            self._subjects[key] = self._store.subject(
                key[0], identity.kernel_version, identity.cpu, self._fresh
            )
        subject = self._subjects[key]
        with (
            self._store.turn(subject, lambda: progress("Waiting for another process on this problem", 0.0)),
            benches.lend(progress) as bench,
        ):
            yield Sampler(
                outcome, bench, self._store, subject, tuning.session, tuning.search.timeout, progress
            )


def _for_each(
    outcomes: Sequence[Outcome], work: Callable[[Outcome, Progress], None], lanes: int, progress: Progress
) -> None:
    """`progress` is only ever called on this thread, and whatever it raises ends all lanes."""
    if lanes == 1:
        for outcome in outcomes:
            work(outcome, progress)
        return
    latest, ended = ["Starting"], threading.Event()

    def relay(stage: str, share: float) -> None:
        latest[0] = stage
        if ended.is_set():
            raise Stopped

    with ThreadPoolExecutor(lanes) as pool:
        pending = {pool.submit(work, outcome, relay) for outcome in outcomes}
        try:
            while pending:
                done, pending = wait(pending, POLL_SECONDS, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                progress(latest[0], 1 - len(pending) / len(outcomes))
        finally:
            ended.set()
            pool.shutdown(cancel_futures=True)
