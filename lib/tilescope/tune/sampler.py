"""Hands out the samples of one problem: from the store if they are there, or else from a bench."""

import json
import os
import random
from collections.abc import Sequence

from tilescope.run.progress import Progress
from tilescope.spec.experiment import Experiment
from tilescope.spec.schedule import Schedule
from tilescope.tune.bench import Bench, hung
from tilescope.tune.outcome import Outcome, Record
from tilescope.tune.store import Sample, Store, digest

SEARCH = "search"  # the phase whose samples any later search may use
FINAL = "final"


def schedule_key(schedule: Schedule) -> str:
    return schedule.model_dump_json(exclude_none=True)


def problem_key(experiment: Experiment) -> str:
    """Everything but the schedule and the simulated machine. A field added later leaves it as it was."""
    fields = experiment.model_dump(
        mode="json", exclude={"schedule", "tiles", "machine"}, exclude_defaults=True
    )
    fields["problem"] = {"op": experiment.problem.op} | fields.get("problem", {})
    if experiment.tensors:
        status = os.stat(os.path.expanduser(experiment.tensors))
        fields["tensors"] = [os.path.abspath(experiment.tensors), status.st_size, status.st_mtime_ns]
    return json.dumps(fields, separators=(",", ":"))


def joint_phase(purpose: str, schedules: Sequence[Schedule]) -> str:
    """Timings that are compared closely must be interleaved, so they serve only the same field again."""
    return f"{purpose} {digest(*sorted(map(schedule_key, schedules)))}"


class Sampler:
    """A search asks for the same samples when it is run again. That is all there is to resuming.

    Schedules that were first timed between the same two finals are a generation. Once a final has followed,
    they are closed: a wider search makes do with their stored samples, and times them only in its own final.
    """

    def __init__(
        self, outcome: Outcome, bench: Bench, store: Store, subject: int, session: str, timeout: float,
        progress: Progress,
    ) -> None:  # fmt: skip
        self._outcome, self._bench, self._store = outcome, bench, store
        self._subject, self._session, self._timeout, self._progress = subject, session, timeout, progress
        self._stored = {SEARCH: store.samples(subject, SEARCH)}
        # Failures with nothing that works beside them point to the set-up, which may have been mended.
        self._has_worked = any(samples[0].time_us for samples in self._stored[SEARCH].values())
        self._finals: dict[str, None] = {}  # their phases, the oldest first
        self._generations: dict[str, int] = {}
        for phase, key in store.phases(subject):
            if phase == SEARCH:
                self._generations[key] = len(self._finals)
            elif phase.startswith(FINAL):
                self._finals[phase] = None
        self._report = "", 0.0
        self.seconds = 0.0  # that the samples handed out have cost, now or when they were stored

    def report(self, stage: str, share: float) -> None:
        self._report = stage, share
        self._progress(stage, share)

    def timed_before(self) -> list[Schedule]:
        return [
            Schedule(**json.loads(key)) for key, samples in self._stored[SEARCH].items() if samples[0].time_us
        ]

    def generation(self, schedule: Schedule) -> int:
        return self._generations.get(schedule_key(schedule), len(self._finals))

    def is_closed(self, schedule: Schedule) -> bool:
        return self.generation(schedule) < len(self._finals)

    def has_phase(self, phase: str) -> bool:
        return bool(self._stored_in(phase))

    def repeatable(self, schedules: Sequence[Schedule]) -> list[Schedule]:
        """Those for whom `again` has another sample."""
        records, stored = self._outcome.records, self._stored[SEARCH]
        return [
            each
            for each in schedules
            if not self.is_closed(each) or len(records[each].times[SEARCH]) < len(stored[schedule_key(each)])
        ]

    def recall_failures(self) -> None:
        """One that failed in an earlier final stays rejected, though it might get through another."""
        records = {schedule_key(each): record for each, record in self._outcome.records.items()}
        for phase in self._finals:
            for key, (*_, last) in self._stored_in(phase).items():
                if key in records and last.reason and self._still_holds(last):
                    records[key].reason = last.reason

    def round(self, schedules: Sequence[Schedule], phase: str, repeat: int) -> list[Schedule]:
        """Gives each its `repeat`-th sample, in an order that changes. Returns those that still work."""
        for schedule in random.Random(repeat).sample(list(schedules), len(schedules)):
            self._record(schedule, phase, repeat)
        return [schedule for schedule in schedules if not self._outcome.records[schedule].reason]

    def again(self, schedules: Sequence[Schedule]) -> dict[Schedule, float]:
        """One more sample of each in the search, however many it has. Those that fail are left out."""
        records = self._outcome.records
        for schedule in random.Random(len(records)).sample(list(schedules), len(schedules)):
            self._record(schedule, SEARCH, len(records.get(schedule, Record()).times.get(SEARCH, ())))
        return {each: records[each].times[SEARCH][-1] for each in schedules if not records[each].reason}

    def _record(self, schedule: Schedule, phase: str, repeat: int) -> None:
        record = self._outcome.records.get(schedule) or Record()
        if record.reason or len(record.times.get(phase, ())) > repeat:
            return
        sample = self._sample(schedule, phase, repeat)
        record.reason, self._outcome.records[schedule] = sample.reason, record
        self.seconds += sample.seconds
        if sample.time_us:
            record.times.setdefault(phase, []).append(sample.time_us)
            record.storage_error = sample.storage_error

    def _stored_in(self, phase: str) -> dict[str, list[Sample]]:
        if phase not in self._stored:
            self._stored[phase] = self._store.samples(self._subject, phase)
        return self._stored[phase]

    def _sample(self, schedule: Schedule, phase: str, repeat: int) -> Sample:
        key, outcome = schedule_key(schedule), self._outcome
        stored = self._stored_in(phase).get(key, [])
        if repeat < len(stored) and self._still_holds(stored[repeat]):
            outcome.reused_samples += 1
            return stored[repeat]
        self._progress(*self._report)
        sample = self._bench.sample(
            outcome.case.experiment, schedule, outcome.target.parameters(schedule), self._while_waiting
        )
        self._store.add(self._subject, phase, key, repeat, sample, self._session)
        outcome.new_samples += 1
        return sample

    def _still_holds(self, sample: Sample) -> bool:
        other_timeout = sample.reason.startswith("Hung") and sample.reason != hung(self._timeout)
        return not sample.reason or (self._has_worked and not other_timeout)

    def _while_waiting(self, stage: str, share: float) -> None:
        self._progress(*((stage, share) if stage else self._report))
