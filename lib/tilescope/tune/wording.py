"""The sentences that report a tuning, for the terminal, the page and the report alike."""

from collections.abc import Mapping
from statistics import geometric_mean
from typing import Any

from tilescope.sim import Simulation, Simulations, compare, simulate, simulate_all
from tilescope.sim.explain import WORTH_SAYING, format_us
from tilescope.spec.field_text import to_text
from tilescope.spec.schedule import Schedule
from tilescope.tune.device_timings import DEVICE
from tilescope.tune.outcome import Outcome
from tilescope.tune.ties import is_slower
from tilescope.tune.tuning import Tuning

_DISTURBED = 1.5  # times a schedule's own quickest sample


def fields_text(fields: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={to_text(value)}" for name, value in fields.items())


def knobs_of(outcome: Outcome, schedule: Schedule) -> dict[str, Any]:
    """The knobs that were searched, under the target kernel's names."""
    return {outcome.target.name_of(name): getattr(schedule, name) for name in outcome.ranking.space.values}


def knobs_text(outcome: Outcome, schedule: Schedule) -> str:
    knobs = knobs_of(outcome, schedule)
    return fields_text({name: "auto" if value is None else value for name, value in knobs.items()})


def headline(tuning: Tuning) -> str:
    pairs = zip(tuning.outcomes, tuning.table.buckets, strict=True) if tuning.table else ()
    shares = [
        (1 + its.loss) * one.best_us / one.default_us for one, its in pairs if one.best_us and one.default_us
    ]
    if not shares:
        return _result(tuning)
    return (
        f"On average the table takes {geometric_mean(shares):.0%} of the current config's time. "
        f"At {tuning.main.case.label}, which gains most: {_result(tuning)}"
    )


def _result(tuning: Tuning) -> str:
    best, current = tuning.best_us, tuning.default_us
    if best is None:
        return "No candidate worked."
    took = f"{format_us(best)}, {tuning.kind}"
    if current is None:
        before = tuning.baseline
        failed = before.records.get(before.current) if before.current else None
        return f"The winner takes {took}." + " The current config was rejected." * bool(
            failed and failed.reason
        )
    if best == current:
        return f"The current config stays: {took}."
    gap = f"{abs(1 - best / current):.1%} {'less' if best < current else 'more'}"
    return f"The winner takes {took}: {gap} than the current config's {format_us(current)}."


def why(tuning: Tuning) -> str:
    """Where the simulator finds the gain. In a layer, that of the operation which gains most."""
    outcome, before, lead = tuning.main, tuning.baseline, ""
    if tuning.is_layer:
        outcome = before = max(tuning.outcomes, key=lambda each: (each.default_us or 0) - (each.best_us or 0))
        lead = f"{outcome.case.label} gains most. "
    if not outcome.best or not outcome.predicted_us(outcome.best):
        return ""
    winner = simulate(outcome.problem, outcome.best, outcome.machine)
    stays = before is outcome and before.current == outcome.best
    if stays or not before.current or not (before.default_us and before.predicted_us(before.current)):
        return f"In simulation it is b{winner.explanation[1:].partition(';')[0]}."
    comparison = compare(simulate(before.problem, before.current, before.machine), winner)
    sentence = comparison.sentence.removesuffix(" That is within the simulator's error.")
    sentence = sentence.replace("he second", "he winner")
    if tuning.is_measured and comparison.speedup < 1 + WORTH_SAYING:
        return f"{lead}The simulator does not explain it. In simulation: {sentence}"
    return f"{lead}In simulation: {sentence}"


def verdict(tuning: Tuning) -> str:
    """Whether the win is larger than the noise of the timings, or than the simulator's error."""
    outcome, best, current = tuning.main, tuning.best_us, tuning.default_us
    if not outcome.best or not best or not current or best >= current:
        return ""
    if tuning.is_measured:
        if tuning.is_layer or not tuning.baseline.current:
            return ""
        after, before = outcome.samples(outcome.best), tuning.baseline.samples(tuning.baseline.current)
        counts = f"{len(after)} and {len(before)} samples" if len(after + before) > 2 else "one timing each"
        if is_slower(before, after, paired=outcome is tuning.baseline and outcome.final != DEVICE):
            return f"The current config is clearly slower ({counts})."
        return f"The current config cannot be told from the winner ({counts})."
    if (error := _simulation(tuning).error_percent) is None:
        return "Whether the win exceeds the simulator's error is not known."
    size = "larger than" if 100 * (1 - best / current) > error else "within"
    return f"The win is {size} the simulator's error."


def _simulation(tuning: Tuning) -> Simulations | Simulation:
    if tuning.is_layer:
        return simulate_all(
            [(each.case.step, each.problem, each.best) for each in tuning.outcomes], tuning.machine
        )
    return simulate(tuning.main.problem, tuning.best, tuning.machine)


def ties_text(outcome: Outcome) -> str:
    count = sum(map(outcome.entries, outcome.ties)) - 1
    if count < 1:
        return "No other candidate ties with it." if outcome.ties else ""
    others = f"{count} other{'s' * (count > 1)}"
    if outcome.is_measured:
        return f"{others} cannot be told from it."
    return f"{'At least ' * outcome.may_have_more_ties}{others} within {WORTH_SAYING:.0%} in simulation."


def effort(tuning: Tuning) -> str:
    illegal = sum(len(each.ranking.rows) - each.ranking.legal for each in tuning.outcomes)
    text = f"Ranked {tuning.candidates:,} legal schedules" + f" ({illegal:,} more cannot run)" * bool(illegal)
    if partial := [each.ranking.space.size for each in tuning.outcomes if not each.ranking.complete]:
        text += f", found a knob at a time among {sum(partial):,}"
    if tuning.is_measured:
        text += f", and measured {tuning.measured:,}"
    if tuning.reused_samples:
        text += f": {tuning.new_samples:,} new samples, and {tuning.reused_samples:,} from the store"
    return f"{text}. Times are {tuning.times}."


def disturbance(tuning: Tuning) -> str:
    """Says so if a winner's time is far above what the same schedule took at another moment."""
    for outcome in tuning.outcomes:
        if outcome.is_measured and outcome.best and (time := outcome.best_us):
            quickest = min(min(times) for times in outcome.records[outcome.best].times.values())
            if time > _DISTURBED * quickest:
                return (
                    f"The timings were disturbed: the winner of {outcome.case.label} also ran in "
                    f"{format_us(quickest)}. Measure again (--fresh) when the machine is idle."
                )
    return ""


def remarks(tuning: Tuning) -> list[str]:
    """What a reader must know beside the result."""
    found = [*tuning.notes, *filter(None, [disturbance(tuning)])]
    if sampled := [each for each in tuning.outcomes if each.sample]:
        first, more = sampled[0], f" and {len(sampled) - 1} more" * (len(sampled) > 1)
        found.append(
            f"Too large to run here: the times of {first.case.label}{more} are of a sample ({first.sample})."
        )
    main = tuning.main
    if not tuning.is_measured:
        found.append(_simulation(tuning).error_note)
    for outcome in tuning.outcomes:
        if outcome.check and (outcome.check.reason or outcome is main or outcome.case.bucket):
            found.append(
                f"The winner of {outcome.case.label}, run on this CPU: {outcome.check.reason or 'correct'}."
            )
    if not tuning.is_measured and main.best and main.best.kernel == "library":
        found.append("Tiles are priced as in the vendor's library. For your own kernel, choose its profile.")
    return found


def account(tuning: Tuning) -> list[str]:
    """All that there is to say after the headline."""
    sentences = why(tuning), verdict(tuning), ties_text(tuning.main), effort(tuning), *remarks(tuning)
    return list(filter(None, sentences))
