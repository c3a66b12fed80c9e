"""From a kernel's cases to one answer: correct, a known fault, or wrong and unknown."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

import numpy as np

from tilescope.check.diff import ErrorMap, error_map
from tilescope.check.faults.catalogue import faults
from tilescope.run.diagnosis.cases import PRECISIONS, Case, Graded, coarsest, output_format
from tilescope.run.diagnosis.location import locate
from tilescope.run.diagnosis.matching import Evidence, Match, cover, matches
from tilescope.run.diagnosis.probes import EQUAL_SCORES, kind_of
from tilescope.run.progress import Progress, quiet
from tilescope.spec.errors import InputError, suggest
from tilescope.spec.field_text import format_name

_OVERFLOW = "f16-overflow"


@dataclass(frozen=True)
class Finding:
    name: str
    title: str
    fix: str
    reports: tuple[str, ...]
    cases: tuple[str, ...]  # in which it reproduces the output
    settings: dict[str, Any] = field(default_factory=dict)
    alternatives: tuple[str, ...] = ()  # titles of faults that reproduce those outputs too

    @property
    def evidence(self) -> str:
        settings = ", ".join(f"{name} {value}" for name, value in self.settings.items())
        others = "".join(f" So does this one: {title}." for title in self.alternatives)
        return f"This fault{f' ({settings})' * bool(settings)} reproduces {', '.join(self.cases)}.{others}"

    @staticmethod
    def of(name: str, cases: Sequence[str], **details: Any) -> "Finding":
        fault = faults()[name]
        return Finding(name, fault.title, fault.fix, fault.reports, tuple(cases), **details)


@dataclass(frozen=True)
class CaseResult:
    name: str
    rows: int
    wrong_rows: int
    max_error: float | None  # None if an output is not finite


@dataclass(frozen=True, eq=False)
class Diagnosis:
    status: Literal["correct", "known", "unknown"]
    precision: str  # that the tolerance allowed for
    cases: tuple[CaseResult, ...]
    faults: tuple[Finding, ...] = ()
    where: dict[str, str] = field(default_factory=dict)  # in the case that `shown` names
    shown: str = ""
    error_map: ErrorMap | None = field(default=None, repr=False)
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return self.status == "correct"

    @property
    def fault(self) -> str | None:
        """The name of the fault that accounts for most."""
        return self.faults[0].name if self.faults else None

    @property
    def summary(self) -> str:
        if self.ok:
            return f"Correct within what these formats allow ({self.precision})"
        return (
            ". ".join(finding.title for finding in self.faults) or "Wrong, and no known fault reproduces it"
        )

    def __str__(self) -> str:
        return self.summary

    def noting(self, *notes: str) -> "Diagnosis":
        return replace(self, notes=self.notes + notes)

    def to_dict(self) -> dict[str, Any]:
        details = asdict(replace(self, error_map=None))
        del details["error_map"]
        for finding in details["faults"]:
            finding["settings"] = {name: str(value) for name, value in finding["settings"].items()}
        return {"ok": self.ok, "summary": self.summary, "fault": self.fault, **details}


def read_precision(given: str | None) -> str | None:
    """Our name for it, from any usual spelling."""
    precision = None if given is None else format_name(str(given))
    if precision not in (None, *PRECISIONS):
        raise InputError(f"precision is {given!r}; {suggest(given, PRECISIONS)}")
    return precision


def diagnose_cases(
    cases: Sequence[Case], precision: str | None = None, progress: Progress = quiet
) -> Diagnosis:
    """A kernel is correct only in its evident or stated precision. A fault may show through a coarser one."""
    precision = read_precision(precision)
    first = precision or coarsest([output_format(cases), *(case.input_format for case in cases)])
    names = list(PRECISIONS)
    found = _at_precision(cases, first, progress)
    for coarser in [] if precision or found.status != "unknown" else names[names.index(first) + 1 : -1]:
        other = _at_precision(cases, coarser, progress)
        if other.status == "known":
            return other.noting(
                f"The output is also noisier than {first} explains, so {coarser} was allowed for."
            )
        if other.ok:
            return found.noting(
                f"The error is no larger than rounding to {coarser} would cause. "
                f"If the kernel does that inside, set precision to {coarser}."
            )
    return found


def _at_precision(cases: Sequence[Case], precision: str, progress: Progress) -> Diagnosis:
    graded: list[Graded] = []
    for case in cases:
        progress("Computing the reference", len(graded) / len(cases))
        graded.append(case.graded(precision))
    results = tuple(map(_result, graded))
    failed = [each for each in graded if each.wrong.any()]
    if not failed:
        return Diagnosis("correct", precision, results)

    progress("Trying the known faults", 0.0)
    # One NaN looks like another, so a kernel that returns nothing else for any probe says nothing.
    silent = len(cases) > 1 and not any(np.isfinite(case.out).any() for case in cases)
    passed = [Evidence(each) for each in graded if not each.wrong.any()]
    found = [] if silent else matches([Evidence(each) for each in failed], passed)
    notes: tuple[str, ...] = ()
    overflow = next(filter(_is_only_range, found), None)
    if precision == "f16" and overflow:
        notes = ("Scores past 65,504 overflow, as they must in f16. Keep scores in float32 to avoid that.",)
        if not (failed := [each for each in failed if each.case.name not in overflow.cases]):
            return Diagnosis("correct", precision, results, notes=notes)

    chosen = cover(found, {each.case.name for each in failed}, passed)
    findings = tuple(_finding(rivals, failed) for rivals in chosen or ())
    explained = {name for match in found for name in match.cases} if chosen is None else set()
    shown = next((each for each in failed if each.case.name not in explained), failed[0])
    picture = error_map(shown.case.out, shown.expected, shown.case.plan)
    status: Any = "known" if findings else "unknown"
    return Diagnosis(status, precision, results, findings, locate(shown), shown.case.name, picture, notes)


def _is_only_range(overflow: Match) -> bool:
    """Whether it is the scores that overflow, and only in the probes that are made to be extreme."""
    extreme = set(map(kind_of, overflow.cases)) == set(EQUAL_SCORES)
    return overflow.fault.name == _OVERFLOW and extreme and overflow.settings["held"] != "sum"


def _finding(rivals: list[Match], failed: list[Graded]) -> Finding:
    best = rivals[0]
    cases = [each.case.name for each in failed if each.case.name in best.cases]
    others = tuple(match.fault.title for match in rivals[1:])
    return Finding.of(best.fault.name, cases, settings=best.settings, alternatives=others)


def _result(graded: Graded) -> CaseResult:
    out = graded.case.out
    error = float(np.abs(out - graded.expected.stored.reshape(out.shape)).max())
    return CaseResult(
        graded.case.name, graded.wrong.size, int(graded.wrong.sum()), error if np.isfinite(error) else None
    )
