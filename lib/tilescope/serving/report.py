"""A replay's figures. Every time among them is simulated."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilescope.serving.classes import STANDARD
from tilescope.serving.records import Outcomes, ReplicaLog
from tilescope.serving.replay import Replayed
from tilescope.sim import get_machine
from tilescope.spec.models import Model

_PERCENTILES = (50, 90, 99)
STATISTICS = ("mean", *(f"p{percentile}" for percentile in _PERCENTILES))
LATENCIES = {"ttft_ms": "First token", "tpot_ms": "Per token", "latency_ms": "Whole request"}
_FEW_REQUESTS = 100  # too few to draw conclusions from
_OVERLOAD = 1.1  # the queue outlasts the arrivals by this factor
_MILLION, _HOUR, _DAY = 1e6, 3600, 86400


def summarise(replayed: Replayed) -> dict[str, Any]:
    """The keys of `tilescope replay --json`. A figure that has no value, for want of requests, is None."""
    trace, outcomes, replicas, seconds = (
        replayed.trace,
        replayed.outcomes,
        replayed.replicas,
        replayed.seconds,
    )
    finished = ~np.isnan(outcomes.finish)
    computed = int((~np.isnan(outcomes.admitted)).sum())

    def total(name: str) -> Any:
        return sum(getattr(replica, name) for replica in replicas)

    refusals = sorted(refusal for replica in replicas for refusal in replica.refusals)
    return {
        "trace": trace.name,
        "format": trace.format,
        "trace_s": trace.seconds,
        "machine": get_machine(replayed.scenario.machine).name,
        "simulated": True,
        **_counts_and_latencies(outcomes),
        "failed_in_trace": trace.failed,
        "refusals": [{"line": int(trace.lines[request]), "reason": reason} for request, reason in refusals],
        "prompt_tokens": int(trace.prompts.sum(dtype=np.int64)),
        "reusable_prompt_tokens": trace.reusable_tokens(),
        "cached_prompt_tokens": total("reused_tokens"),
        "output_tokens": total("output_tokens"),
        "duration_s": seconds,
        "requests_per_s": _ratio(int(finished.sum()), seconds),
        "output_tokens_per_s": _ratio(total("output_tokens"), seconds),
        "prefix_hit_rate": _ratio(total("reused_tokens"), total("admitted_tokens")),
        "result_hit_rate": (int(finished.sum()) - computed) / len(trace),
        "draft_acceptance": _ratio(total("accepted"), total("drafted")),
        "waste": _waste(replicas),
        "preemptions": total("preemptions"),
        "steps": total("steps"),
        **costs(replayed, seconds),
        "replicas": [_replica(replica, seconds) for replica in replicas],
        "classes": _classes(replayed),
        "notes": _notes(replayed),
    }


def costs(replayed: Replayed, seconds: float) -> dict[str, float | None]:
    """The bill, if the devices are paid for this long."""
    prices, outcomes, replicas = replayed.scenario.prices, replayed.outcomes, replayed.replicas
    finished = ~np.isnan(outcomes.finish)
    samples = np.array([found.samples for found in (*replayed.scenario.classes, STANDARD)])[outcomes.classes]
    inputs = int(outcomes.prompt[finished].sum(dtype=np.int64))
    outputs = int((outcomes.output * samples)[finished].sum())
    serving, busy_by_model = replayed.scenario.serving, defaultdict[Model, float](float)
    for replica in replicas:
        busy_by_model[replica.model] += replica.busy_seconds
    bill = replayed.devices_paid * prices.device_hour * seconds / _HOUR
    api_bill = api_cost(inputs, outputs, prices.api_input, prices.api_output)
    busy = sum(busy_by_model.values())
    for_prompts = bill * sum(replica.prompt_seconds for replica in replicas) / (busy or 1)
    days = int(finished.sum()) / prices.requests_per_day
    # A day's requests need whole devices for the whole day, however few they are.
    rented = sum(max(1, math.ceil(own / (days or 1) / _DAY)) for own in busy_by_model.values())
    return {
        "cost_per_million_tokens": _ratio(_MILLION * bill, inputs + outputs),
        "cost_per_million_input": _ratio(_MILLION * for_prompts, inputs),
        "cost_per_million_output": _ratio(_MILLION * (bill - for_prompts), outputs),
        "api_cost_per_million_tokens": _ratio(_MILLION * api_bill, inputs + outputs),
        "cost_per_day": _ratio(bill, days),
        "api_cost_per_day": _ratio(api_bill, days),
        "rent_per_day": float(rented * serving.tensor_parallel * 24 * prices.device_hour),
    }


def api_cost(input_tokens: float, output_tokens: float, input_price: float, output_price: float) -> float:
    """Prices are for a million tokens."""
    return (input_tokens * input_price + output_tokens * output_price) / _MILLION


def _counts_and_latencies(outcomes: Outcomes) -> dict[str, Any]:
    requests, refused = len(outcomes.finish), int(np.isnan(outcomes.finish).sum())
    figures: dict[str, Any] = {"requests": requests, "finished": requests - refused, "refused": refused}
    for name in LATENCIES:
        times: NDArray[np.float64] = getattr(outcomes, name)
        found = [times.mean(), *np.percentile(times, _PERCENTILES)] if len(times) else None
        for place, label in enumerate(STATISTICS):
            figures[f"{name}_{label}"] = float(found[place]) if found else None
    return figures


def _waste(replicas: list[ReplicaLog]) -> float | None:
    """The share of the slots in held pages, over time, that hold no token."""
    unused = held = 0.0
    for replica in replicas:
        history = replica.history
        unused += history.column("unused_slots").sum() * history.interval
        pages = history.column("live") + history.column("shared")
        held += pages.sum() * replica.settings.page_size * history.interval
    return _ratio(unused, held)


def _replica(replica: ReplicaLog, seconds: float) -> dict[str, Any]:
    return {
        "name": replica.name,
        "model": replica.model.name,
        "weight_bytes": replica.weight_bytes,
        "cache_bytes": replica.cache_bytes,
        "peak_cache_bytes": replica.peak_cache_bytes,
        "pages": replica.settings.pages,
        "page_size": replica.settings.page_size,
        "peak_pages": -(-replica.peak_pages // replica.tables),
        "page_copies": replica.page_copies,
        "steps": replica.steps,
        "mean_batch": _ratio(replica.sequence_steps, replica.steps),
        "busy": _ratio(replica.busy_seconds, seconds),
    }


def _classes(replayed: Replayed) -> list[dict[str, Any]]:
    scenario, outcomes = replayed.scenario, replayed.outcomes
    return [
        {"name": found.name, "model": (found.model or scenario.model).name}
        | _counts_and_latencies(outcomes.take(chosen))
        for place, found in enumerate((*scenario.classes, STANDARD))
        if scenario.classes and (chosen := outcomes.classes == place).any()
    ]


def _notes(replayed: Replayed) -> list[str]:
    """What a reader should know before trusting the figures."""
    scenario, trace, notes = replayed.scenario, replayed.trace, []
    if len(trace) > _FEW_REQUESTS and trace.seconds and not (trace.arrivals % 60).any():
        notes.append("Every arrival is on a whole minute, as if a spreadsheet had cut off the seconds.")
    last_arrival, last_admitted = replayed.outcomes.arrival[-1], np.fmax.reduce(replayed.outcomes.admitted)
    if len(trace) > _FEW_REQUESTS and last_arrival and last_admitted > _OVERLOAD * last_arrival:
        notes.append(
            "Requests came faster than they were served, so the queue grew; more replicas would help."
        )
    for model in dict.fromkeys(replica.model for replica in replayed.replicas):
        if (scenario.serving.pages or 0) > (fit := scenario.pages_that_fit(model)):
            notes.append(f"Only about {fit:,} pages would fit beside {model.name}'s weights.")
        if model.experts:
            notes.append(f"{model.name}'s experts are priced as if tokens chose them at random.")
        if model.recurrent_layers:
            notes.append(f"{model.name}'s recurrent layers are priced as projections alone, with no state.")
    return notes


def _ratio(amount: float, whole: float) -> float | None:
    return float(amount / whole) if whole else None
