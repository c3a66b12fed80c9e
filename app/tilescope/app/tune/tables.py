"""The tables of a tuning as plain text, which the terminal, the page and the report each draw."""

from collections.abc import Iterable
from dataclasses import dataclass

from tilescope.app.wording import bytes_text, counted, error_text
from tilescope.sim.explain import format_us
from tilescope.spec.field_text import to_text
from tilescope.spec.schedule import Schedule
from tilescope.tune import wording
from tilescope.tune.front import on_front
from tilescope.tune.outcome import Candidate, Outcome
from tilescope.tune.tuning import Tuning

_STATUS = {"simulated": "not measured", "illegal": "cannot run"}


@dataclass(frozen=True)
class Table:
    title: str
    caption: str
    headings: list[str]
    rows: list[list[str]]
    align: str  # l or r for each column
    opens: list[tuple[Outcome, Schedule | None]]  # what each row stands for


def _time_cell(us: float | None) -> str:
    return "-" if us is None else format_us(us)


def value_cell(value: object) -> str:
    return "auto" if value is None else to_text(value)


def beside_current(tuning: Tuning) -> Table | None:
    main, before = tuning.main, tuning.baseline
    if not main.best or not before.current:
        return None
    sides = [(before, before.current), (main, main.best)]
    fields = [outcome.case.storage | wording.knobs_of(outcome, schedule) for outcome, schedule in sides]
    rows = [[name, *(value_cell(side.get(name)) for side in fields)] for name in fields[1]]
    if tuning.is_measured:
        rows.append(["Measured", *(_time_cell(outcome.time_us(schedule)) for outcome, schedule in sides)])
    rows.append(["Simulated", *(_time_cell(outcome.predicted_us(schedule)) for outcome, schedule in sides)])
    caption = f"Of {main.case.label}." * (len(tuning.outcomes) > 1)
    return Table("The winner beside your config", caption, ["", "Current", "Winner"], rows, "lrr", [])


def candidates_table(outcome: Outcome, candidates: Iterable[Candidate]) -> Table:
    knobs, shown = list(outcome.ranking.space.values), list(candidates)
    measured = ["Measured", "Samples"] * outcome.is_measured
    rows = []
    for each in shown:
        status = _STATUS.get(each.status, each.status) if outcome.is_measured or each.reason else each.status
        row = [
            status + ", current" * each.is_current,
            *(value_cell(getattr(each.schedule, name)) for name in knobs),
        ]
        row += [_time_cell(each.measured_us), str(each.samples or "-")] * outcome.is_measured
        rows.append([*row, _time_cell(each.predicted_us), each.reason])
    headings = ["Status", *map(outcome.target.name_of, knobs), *measured, "Simulated", "Reason"]
    align = "l" + "r" * (len(headings) - 2) + "l"
    if not any(each.reason for each in shown):
        headings, rows = headings[:-1], [row[:-1] for row in rows]
    caption = "Finalists show their final, and others their earlier samples." * outcome.is_measured
    return Table("Candidates", caption, headings, rows, align, [(outcome, each.schedule) for each in shown])


def cases_table(tuning: Tuning) -> Table | None:
    """A layer's operations, a dispatch table's buckets, or the kinds of cache."""
    if len(tuning.outcomes) == 1 and not tuning.table:
        return None
    if tuning.front:
        return _caches(tuning)
    return _buckets(tuning) if tuning.table else _winners(tuning)


def _winners(tuning: Tuning) -> Table:
    outcomes = list(tuning.outcomes)
    rows = [
        [
            each.case.label,
            _time_cell(each.default_us),
            _time_cell(each.best_us),
            wording.knobs_text(each, each.best) if each.best else "-",
        ]
        for each in outcomes
    ]
    headings, opens = ["Of", "Current", "Winner", "Schedule"], [(each, each.best) for each in outcomes]
    return Table("Winners", f"Times are {tuning.kind}.", headings, rows, "lrrl", opens)


def _buckets(tuning: Tuning) -> Table:
    assert tuning.table
    pairs = list(zip(tuning.outcomes, tuning.table.buckets, strict=True))
    rows = [
        [
            outcome.case.label,
            _time_cell(outcome.default_us),
            _time_cell(outcome.best_us),
            f"{bucket.loss:.1%}",
            wording.knobs_text(outcome, bucket.schedule),
        ]
        for outcome, bucket in pairs
    ]
    count = len({bucket.schedule for _, bucket in pairs})
    caption = (
        f"{counted(count, 'schedule')} for {len(pairs)} buckets. A bucket's loss is how much longer "
        f"its entry takes than its own best. Times are {tuning.kind}."
    )
    headings = ["Up to", "Current", "Own best", "Loss", "Entry"]
    return Table(
        "Dispatch table", caption, headings, rows, "lrrrl", [(one, its.schedule) for one, its in pairs]
    )


def _caches(tuning: Tuning) -> Table:
    everyone = tuning.front
    points = sorted(everyone, key=lambda point: point.time_us)
    rows = [
        [
            point.outcome.case.label + ", current" * (point.outcome is tuning.baseline),
            _time_cell(point.time_us),
            bytes_text(point.memory_bytes),
            "-" if point.error is None else error_text(point.error),
            "yes" if on_front(point, everyone) else "",
            wording.knobs_text(point.outcome, point.outcome.ties[0]),
        ]
        for point in points
    ]
    caption = (
        "On the front, nothing else is as good in time, memory and error at once. "
        "The winner is the fastest that loses no more accuracy than your cache."
    )
    headings = ["Cache", tuning.kind.capitalize(), "Memory", "Error", "On the front", "Schedule"]
    opens: list[tuple[Outcome, Schedule | None]] = [(point.outcome, point.outcome.best) for point in points]
    return Table("Time against memory and error", caption, headings, rows, "lrrrll", opens)


def rewrites_table(tuning: Tuning) -> Table | None:
    found = [(outcome, rewrite) for outcome in tuning.outcomes for rewrite in outcome.rewrites]
    rows = [
        [
            f"{outcome.case.label}: " * (len(tuning.outcomes) > 1) + rewrite.change,
            f"{rewrite.saving:.0%}",
            _time_cell(rewrite.predicted_us),
            wording.fields_text(
                {name: getattr(rewrite.schedule, name) for name in outcome.target.rewrites[rewrite.change]}
            ),
        ]
        for outcome, rewrite in found
    ]
    caption = f"{tuning.profile.name} has no knob for these, so they are in no export. All are simulated."
    headings = ["Change to the kernel", "Saves", "Simulated", "With"]
    opens: list[tuple[Outcome, Schedule | None]] = [(outcome, rewrite.schedule) for outcome, rewrite in found]
    return Table("Gains that need a rewrite", caption, headings, rows, "lrrl", opens) if found else None
