"""The sentences that explain a simulated time, and the single change to a schedule that helps most."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from tilescope.plan.buffers import format_fields
from tilescope.plan.links import plan_links
from tilescope.plan.tiling import round_up
from tilescope.sim.breakdown import PARTS, Breakdown
from tilescope.sim.estimates import estimate
from tilescope.sim.links import link_us
from tilescope.sim.pipeline import Floats
from tilescope.spec.limits import MAX_TILE
from tilescope.spec.machine import KernelName, Machine
from tilescope.spec.problem import Attention, Matmul, Problem, Transfer
from tilescope.spec.schedule import AttentionOrder, MatmulOrder, Schedule

WORTH_SAYING = 0.01  # share of the time below which a change or a difference is not reported
_DERIVED = ("l0", "c1", "c2", "v1", "v2", "stages", "warps")  # follow the tile, unless the user set them
_SIZES = {"tile_q": MAX_TILE, "tile_kv": MAX_TILE, "tile_m": MAX_TILE, "tile_n": MAX_TILE, "tile_k": MAX_TILE}
_COUNTS = {
    "stages": 16,
    "warps": 32,
    "swizzle": 64,
    "task_heads": 64,
    "l1_reuse": 64,
    "n_buffer": 64,
    "unroll": 64,
}
_SWITCHES = ("overlap", "producer", "combine_axis")
_MAX_TILES_TRIED = 1 << 20  # query tiles in one candidate
_MOST_WAVES_SPLIT = 32  # of query tiles; with more, the last wave is too small a part for a split to help


@dataclass(frozen=True)
class Change:
    field: str
    value: Any
    schedule: Schedule  # with the change made
    predicted_us: float
    saving: float  # share of the present time


def format_us(time: float) -> str:
    scale, unit = (1e6, "s") if time >= 1e6 else (1e3, "ms") if time >= 1e3 else (1, "us")
    return f"{float(f'{time / scale:.3g}'):g} {unit}"


def single_changes(
    problem: Problem, given: Schedule, resolved: Schedule, machine: Machine, predicted_us: float
) -> list[Change]:
    """Each legal change of one field, the fastest first."""
    base = resolved.model_copy(update={name: getattr(given, name) for name in _DERIVED})
    moves = [
        (name, value) for name, values in _options(problem, resolved, machine).items() for value in values
    ]
    moves = [(name, value) for name, value in moves if value != getattr(resolved, name)]
    tried = [base.model_copy(update={name: value}) for name, value in moves]
    return _fastest_first(moves, tried, estimate(problem, tried, machine).predicted_us, predicted_us)


def _fastest_first(
    moves: Iterable[tuple[str, Any]], tried: list[Schedule], times: Floats, predicted_us: float
) -> list[Change]:
    changes = [
        Change(name, value, schedule, time, 1 - time / predicted_us)
        for (name, value), schedule, time in zip(moves, tried, times.tolist(), strict=True)
        if np.isfinite(time)
    ]
    return sorted(changes, key=lambda change: change.predicted_us)


def _options(problem: Problem, resolved: Schedule, machine: Machine) -> dict[str, list[Any]]:
    options: dict[str, list[Any]] = {}
    for name, most in (_SIZES | _COUNTS).items():
        if (size := getattr(resolved, name)) is not None and Schedule.applies(name, problem.op, machine.kind):
            nearby = {size // 2, size * 2} | (
                {size - 1, size + 1} if name == "stages" else {size // 4, size * 4}
            )
            options[name] = sorted(value for value in nearby if 1 <= value <= most)
    options |= {name: [False, True] for name in _SWITCHES if getattr(resolved, name) is not None}
    if isinstance(problem, Attention):
        keys, rows = int(problem.kv_lens.max()), int(problem.q_lens.sum()) * problem.group
        options["tile_q"] = [size for size in options["tile_q"] if rows // size <= _MAX_TILES_TRIED]
        crowded = rows // (resolved.tile_q or 1) > _MOST_WAVES_SPLIT * machine.cores
        splits = {
            round_up(max(keys // parts, 1), resolved.tile_kv) for parts in (2, 4, 16, 64) if not crowded
        }
        options["split_kv"] = [0, *sorted(splits)] if resolved.pipeline != "dispatched" else []
        options["order"] = list(get_args(AttentionOrder)[::3])
    elif isinstance(problem, Matmul):
        splits = {round_up(max(problem.k // parts, 1), resolved.tile_k) for parts in (2, 4, 8)}
        options |= {"split_k": [0, *sorted(splits)], "order": list(get_args(MatmulOrder))}
    if resolved.pipeline == "dispatched":
        options["pipeline"] = ["skewed"]
        for name in ("c1", "c2", "v1", "v2"):
            options[name] = _scaled(getattr(resolved, name) or ())
    return options


def _scaled(tile: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Each axis halved and doubled. A cube tile's L0 and L1 sizes go together, and L1's also alone."""
    axes = (
        [(0,), (1,)]
        if len(tile) == 2
        else [axis for at in range(0, len(tile), 2) for axis in ((at, at + 1), (at + 1,))]
    )
    return [
        tuple(max(int(size * factor), 1) if place in axis else size for place, size in enumerate(tile))
        for axis in axes
        for factor in (0.5, 2)
    ]


def describe_resource(resource: str) -> str:
    if resource in ("main memory", "shared cache"):
        return f"the bandwidth of {'the ' * (resource == 'shared cache')}{resource}"
    return "arithmetic" if resource == "arithmetic" else f"the {resource} pipe"


def explain(breakdown: Breakdown, changes: list[Change]) -> str:
    parts, bound = breakdown.parts, breakdown.bound
    cause = PARTS.get(bound) or describe_resource(bound)
    detail = f"{parts.get(bound, parts['work']) / sum(parts.values()):.0%} of the time"
    if bound == "idle":
        detail += (
            f", with {breakdown.tasks:,} task{'s' * (breakdown.tasks != 1)} for {breakdown.slots:,} slots"
        )
    advice = f"no single change to the schedule saves {WORTH_SAYING:.0%}"
    if changes:
        best = changes[0]
        advice = (
            _advice(format_fields({best.field: best.value}), sum(parts.values()), best.predicted_us) or advice
        )
    return f"Bound by {cause} ({detail}); {advice}."


def link_changes(
    problem: Transfer, schedule: Schedule, machine: Machine, predicted_us: float
) -> list[Change]:
    """The fastest first. No schedule changes a collective's messages, so these fields are the problem's."""
    moves = {"algorithm": "direct" if problem.algorithm == "ring" else "ring", "dtype": "int8"}
    tried = [problem.replace(**{name: value}) for name, value in moves.items()]
    times = estimate(tried, schedule, machine).predicted_us
    return _fastest_first(moves.items(), [schedule] * len(moves), times, predicted_us)


def explain_links(problem: Transfer, changes: list[Change], machine: Machine, predicted_us: float) -> str:
    """For a collective that its messages bound."""
    sizes = plan_links(problem).round_bytes
    waiting, sending = link_us(machine, len(sizes), 0), link_us(machine, 0, sizes.sum(dtype=float))
    rounds = f"{len(sizes):,} round{'s' * (len(sizes) > 1)}"
    cause = f"the latency of {rounds} of messages" if waiting > sending else "the bandwidth of the links"
    advice = f"no other algorithm or format saves {WORTH_SAYING:.0%}"
    if changes:
        best = changes[0]
        words = f"{best.value} on the links" if best.field == "dtype" else f"{best.field}={best.value}"
        advice = _advice(words, predicted_us, best.predicted_us) or advice
    return f"Bound by {cause} ({max(waiting, sending) / predicted_us:.0%} of the time); {advice}."


def _advice(change: str, before_us: float, after_us: float) -> str:
    """Empty if the change saves too little to mention."""
    if (saving := 1 - after_us / before_us) < WORTH_SAYING:
        return ""
    return f"{change} helps most, saving {saving:.0%} (from {format_us(before_us)} to {format_us(after_us)})"


def describe_error(machine: Machine, family: KernelName, tile_chosen: bool = False) -> str:
    """`tile_chosen`: the schedule is the user's own, for attention on an accelerator."""
    found = machine.accuracy.get(family)
    if found is None or found.borrowed_from:
        text = f"There is no measurement of this kind of kernel on {machine.name} to check this time against"
        if family == "custom_attention":
            text += ", nor of the effect of attention's tiles"
        if found:
            text += f"; on {found.borrowed_from}, which lends its constants, the error is {found.error:.0f}%"
        return text + "."
    shapes = "held-out timings" if found.held_out else "timings that it was fitted to"
    text = f"The simulator's mean error is {found.error:.0f}% on {found.rows:,} {shapes}"
    text += f" ({found.source})." if found.source else "."
    return text + " There is no measurement to check the effect of attention's tiles against." * tile_chosen
