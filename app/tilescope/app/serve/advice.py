"""A sweep's result in words and rows, which the command and the page share."""

from tilescope.app.wording import bytes_text, counted, share_text
from tilescope.serving.settings import Prices, Target
from tilescope.serving.sweep import Swept
from tilescope.serving.sweep_point import SweepPoint
from tilescope.sim.explain import format_us

HEADINGS = (
    *("Cache", "Page size", "Batch limit", "Replicas", "Requests/s", "First token", "Per token"),
    *("Cache held", "Error", "Refused", "$/1M tokens"),
)
ROWS_CAPTION = (
    "One replica at the highest load that meets the target with no growing queue. Times are simulated."
)


def ms_text(ms: float | None) -> str:
    return "-" if ms is None else format_us(1e3 * ms)


def dollars(amount: float | None) -> str:
    return "-" if amount is None else f"${amount:,.2f}" if amount >= 1 or not amount else f"${amount:#.3g}"


def settings_of(point: SweepPoint) -> dict[str, int | str | None]:
    """What a server must be told, by the names of its settings."""
    return {
        name: getattr(point, name) for name in ("page_size", "cache_dtype", "max_seqs", "pages", "replicas")
    }


def advice(swept: Swept, prices: Prices) -> list[tuple[str, str]]:
    """The recommendation and what it costs, or why there is none: a label and a sentence for each."""
    target, best = swept.target, swept.best
    if not best:
        return [("Result", _why_none(swept))]
    memory = (
        f"On each device the weights take {bytes_text(best.weight_bytes)}, and sequences held at most "
        f"{bytes_text(best.peak_cache_bytes)} of a {bytes_text(best.cache_bytes)} cache."
    )
    latency = (
        f"{latencies(target, best.ttft_ms, best.tpot_ms)}, simulated over {swept.best_requests:,} of them."
        + " That misses the target, even with twice the replicas; raise sweep_requests." * (not best.meets)
    )
    traffic = (
        f"The busiest {target.sweep_requests:,} requests come at {_rate(swept.peak_requests_per_s)} a "
        f"second. One replica meets the target up to {_rate(swept.points[0].requests_per_s)}"
        + (" there, but less over a longer time." if best.replicas > swept.points[0].replicas else ".")
    )
    return [
        (
            "Use",
            f"Pages of {best.page_size} tokens, a cache in {best.cache_dtype} and a batch limit of "
            f"{best.max_seqs}, on {counted(best.replicas, 'replica')}.",
        ),
        ("Traffic", traffic),
        ("Memory", memory),
        ("Latency", latency),
        (
            "Accuracy",
            f"{best.cache_dtype} changes attention's output by {share_text(best.attention_error)}, measured "
            f"on Gaussian data; the limit is {target.max_error:g}%.",
        ),
        (
            "Cost",
            f"{dollars(best.devices * prices.device_hour)} an hour for {counted(best.devices, 'device')}, "
            f"which on those requests is {dollars(best.cost_per_million_tokens)} a million tokens.",
        ),
        *[("Refused", f"{counted(best.refused, 'request')}; a replay gives the reasons.")]
        * bool(best.refused),
    ]


def row(point: SweepPoint) -> list[str]:
    """Under HEADINGS."""
    carried = (f"{point.replicas:,}", _rate(point.requests_per_s)) if point.meets else ("misses", "-")
    return [
        *(point.cache_dtype, str(point.page_size), str(point.max_seqs), *carried),
        *(ms_text(point.ttft_ms), ms_text(point.tpot_ms), bytes_text(point.peak_cache_bytes)),
        *(share_text(point.attention_error), f"{point.refused:,}"),
        dollars(point.cost_per_million_tokens if point.meets else None),
    ]


def _rate(per_second: float) -> str:
    return f"{per_second:,.0f}" if per_second >= 100 else f"{per_second:.3g}"


def latencies(target: Target, ttft_ms: float, tpot_ms: float) -> str:
    return (
        f"{target.percentile:g}% of requests get a first token within {ms_text(ttft_ms)} and later ones "
        f"within {ms_text(tpot_ms)}"
    )


def _why_none(swept: Swept) -> str:
    target, points = swept.target, swept.points
    if met := swept.best_of_each_format():
        return (
            f"Only formats past max_error meet the latency targets. The most exact is {met[0].cache_dtype}, "
            f"which changes attention's output by {share_text(met[0].attention_error)}."
        )
    if not (served := [point for point in points if point.ttft_ms]):
        return "Every request is refused; a replay gives the reasons."
    quickest = min(point.ttft_ms for point in served), min(point.tpot_ms for point in served)
    return (
        f"No setting meets the target at any load. On an idle server, {latencies(target, *quickest)}, "
        "simulated. Relax the target, or try tensor_parallel, smaller weights or a faster machine."
    )
