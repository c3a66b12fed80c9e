"""The result of a tuning session, over all of its cases."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tilescope.spec.dispatch import DispatchTable
from tilescope.spec.errors import InputError
from tilescope.spec.experiment import Experiment
from tilescope.spec.machine import Machine
from tilescope.spec.schedule import Schedule
from tilescope.tune import front
from tilescope.tune.outcome import Outcome
from tilescope.tune.profile import Profile
from tilescope.tune.search import Search


@dataclass(eq=False)
class Tuning:
    """`best`, `ties` and the times are those of `main`; in a whole layer, the times are sums."""

    experiment: Experiment
    search: Search
    profile: Profile
    machine: Machine
    session: str
    is_measured: bool
    times: str = ""  # such as "simulated on h100"
    store: Path | None = None
    outcomes: list[Outcome] = field(default_factory=list)
    table: DispatchTable | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def kind(self) -> str:
        return "measured" if self.is_measured else "simulated"

    @property
    def is_layer(self) -> bool:
        return len({outcome.case.step for outcome in self.outcomes}) > 1

    @property
    def front(self) -> list[front.Point]:
        """Each kind of cache that was searched; `front.on_front` says which are not beaten."""
        return front.points(self.outcomes) if self.outcomes[0].case.storage else []

    @property
    def main(self) -> Outcome:
        """The winning kind of cache; a layer's main operation; or the bucket that gains most."""
        if points := self.front:
            return front.choose(points).outcome
        if self.table:
            return max(self.outcomes, key=lambda each: (each.default_us or 0) / (each.best_us or 1))
        return next((each for each in self.outcomes[::-1] if each.case.is_main), self.outcomes[0])

    @property
    def ok(self) -> bool:
        """Every case has a winner, and no check of a simulated one found it wrong."""
        wrong = [each for each in self.outcomes if each.check and each.check.reason.startswith("Wrong")]
        return all(each.best for each in self.outcomes) and not wrong

    @property
    def best(self) -> Schedule | None:
        return self.main.best

    @property
    def ties(self) -> list[Schedule]:
        """The winner, and then those that cannot be told from it."""
        main = self.main
        return [each for each in main.ties for _ in range(main.entries(each))]

    @property
    def best_us(self) -> float | None:
        return _total([each.best_us for each in self.outcomes]) if self.is_layer else self.main.best_us

    @property
    def baseline(self) -> Outcome:
        """The case that holds the user's current config."""
        return self.outcomes[0] if self.outcomes[0].case.storage else self.main

    @property
    def default_us(self) -> float | None:
        return (
            _total([each.default_us for each in self.outcomes]) if self.is_layer else self.baseline.default_us
        )

    @property
    def candidates(self) -> int:
        """Legal schedules that were ranked, the current config among them."""
        return sum(
            each.ranking.legal + (each.current is not None and not each.is_ranked(each.current))
            for each in self.outcomes
        )

    @property
    def measured(self) -> int:
        return sum(each.measured for each in self.outcomes)

    @property
    def new_samples(self) -> int:
        return sum(each.new_samples for each in self.outcomes)

    @property
    def reused_samples(self) -> int:
        return sum(each.reused_samples for each in self.outcomes)

    @property
    def best_experiment(self) -> Experiment:
        """The experiment with its winning schedules, and its winning cache."""
        main = self.main
        if main.best is None:
            raise InputError("no candidate worked, so there is no winner to export")
        experiment = self.experiment.change(**main.case.storage)
        if main.case.bucket:
            batch, length = main.case.bucket
            experiment = experiment.change(**({"batch": batch, "kv_len": length} if length else {"m": batch}))
        tiles, own = dict(experiment.tiles or ()), experiment.schedule
        for each in self.outcomes if self.is_layer else [main]:
            if each.best and each.case.step in ("", "attention"):
                own = each.best
            elif each.best:
                tiles[each.case.step] = each.best
        steps = getattr(experiment.problem, "OPERATIONS", ())
        return experiment.replace(
            schedule=own, tiles=tuple((step, tiles[step]) for step in steps if step in tiles) or None
        )

    def summary(self) -> dict[str, Any]:
        """Plain values for JSON."""
        main, points = self.main, self.front
        return _describe(main) | {
            "ok": self.ok,
            "ties": [_knobs(each) for each in self.ties],
            "default": _knobs(self.baseline.current),
            "best_us": self.best_us,
            "default_us": self.default_us,
            "times": self.times,
            "candidates": self.candidates,
            "measured": self.measured,
            "new_samples": self.new_samples,
            "reused_samples": self.reused_samples,
            "machine": self.machine.name,
            "profile": self.profile.name,
            "session": self.session,
            "notes": self.notes,
            "cases": [_describe(each) for each in self.outcomes] if len(self.outcomes) > 1 else [],
            "table": self.table and self.table.model_dump(exclude_none=True),
            "front": [
                point.outcome.case.storage
                | {"time_us": point.time_us, "memory_bytes": point.memory_bytes, "storage_error": point.error}
                | {"on_front": front.on_front(point, points)}
                for point in points
            ],
        }


def _total(times: list[float | None]) -> float | None:
    return None if None in times else sum(filter(None, times))


def _knobs(schedule: Schedule | None) -> dict[str, Any] | None:
    return schedule.model_dump(exclude_none=True) if schedule else None


def _describe(outcome: Outcome) -> dict[str, Any]:
    return {
        "case": outcome.case.label,
        "best": _knobs(outcome.best),
        "parameters": outcome.best and outcome.target.parameters(outcome.best),
        "ties": [_knobs(each) for each in outcome.ties],
        "best_us": outcome.best_us,
        "default_us": outcome.default_us,
        "sample": outcome.sample or None,
        "illegal": len(outcome.ranking.rows) - outcome.ranking.legal,
        "rejected": [
            {"schedule": _knobs(schedule), "reason": record.reason}
            for schedule, record in outcome.records.items()
            if record.reason
        ],
        "rewrites": [vars(each) | {"schedule": _knobs(each.schedule)} for each in outcome.rewrites],
    }
