"""Where the difference between two simulated times comes from."""

from dataclasses import dataclass

from tilescope.plan.buffers import format_fields
from tilescope.sim.breakdown import PARTS
from tilescope.sim.explain import (
    WORTH_SAYING,
    describe_resource,
    format_us,
)
from tilescope.sim.lists import Simulations
from tilescope.sim.simulation import Simulation


@dataclass(frozen=True)
class Comparison:
    speedup: float  # of the second over the first
    differences: dict[str, float]  # microseconds that the second takes more, by part or by step; they add up
    beyond_error: bool | None  # whether the gap exceeds the simulator's error; None if that is unknown
    sentence: str


def compare(first: Simulation | Simulations, second: Simulation | Simulations) -> Comparison:
    subject, words = "The second", dict(PARTS)
    if isinstance(first, Simulation) and isinstance(second, Simulation):
        before, after = first.breakdown.parts, second.breakdown.parts
        resources = dict.fromkeys(describe_resource(side.breakdown.resource) for side in (first, second))
        words["work"] = f"work on the busiest resource ({', then '.join(resources)})"
        changed = {name: value for name, value in second.schedule if value != getattr(first.schedule, name)}
        if 0 < len(changed) <= 3 and None not in changed.values():
            subject = f"With {format_fields(changed)}, the second"
    else:
        before, after = (_step_times(side) for side in (first, second))
    differences = {name: after.get(name, 0) - before.get(name, 0) for name in before | after}
    gap = second.predicted_us - first.predicted_us
    errors = [side.error_percent for side in (first, second) if side.error_percent is not None]
    beyond = abs(gap) / first.predicted_us * 100 > max(errors) if len(errors) == 2 else None
    sentence = f"The two are within {WORTH_SAYING:.0%} of each other."
    if abs(gap) >= WORTH_SAYING * first.predicted_us:
        largest = sorted(differences, key=lambda name: -abs(differences[name]))[:3]
        causes = []
        for name in largest:
            if abs(change := differences[name]) >= 0.1 * abs(gap):
                direction = "more" if change > 0 else "less"
                causes.append(f"{format_us(abs(change))} {direction} in {words.get(name, name)}")
        size = f"{abs(gap) / first.predicted_us:.0%} {'more' if gap > 0 else 'less'} time"
        sentence = f"{subject} takes {size}: {'; '.join(causes)}."
        sentence += " That is within the simulator's error." * (beyond is False)
    return Comparison(first.predicted_us / second.predicted_us, differences, beyond, sentence)


def _step_times(side: Simulation | Simulations) -> dict[str, float]:
    steps = side.steps if isinstance(side, Simulations) else {side.problem.op: side}
    hidden = {"overlap": -side.hidden_us} if isinstance(side, Simulations) and side.link_us else {}
    return {name: step.predicted_us for name, step in steps.items()} | hidden
