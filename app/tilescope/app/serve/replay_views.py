"""What a finished replay shows: its result line, and the views that need no further work."""

from collections.abc import Callable
from typing import Any

from tilescope.app.blocks import Block, bar, box, card, cell, columns, plot, stat, table, text
from tilescope.app.serve.desk import ReplayDesk
from tilescope.app.serve.figures import latency_figure, throughput_figure
from tilescope.app.wording import counted, share_text, time_text
from tilescope.serving.records import DeviceLog
from tilescope.serving.report import LATENCIES, STATISTICS
from tilescope.serving.settings import Prices
from tilescope.serving.sweep import SweepPoint

Summary = dict[str, Any]
_DAYS = 365


def ms_text(ms: float | None) -> str:
    return time_text(None if ms is None else 1e3 * ms)


def dollars(amount: float | None) -> str:
    return "–" if amount is None else f"${amount:,.2f}" if amount >= 1 or not amount else f"${amount:#.3g}"


def _share(share: float | None) -> str:
    return "–" if share is None else share_text(share)


def result_line(found: Summary) -> Block:
    refused = found["refused"]
    stats = box(
        "stats",
        stat(
            "Finished",
            f"{found['finished']:,} of {found['requests']:,}",
            f"{refused:,} refused" if refused else "none refused",
            "bad" if refused else "",
            "finished",
        ),
        *(
            stat(
                f"{LATENCIES[name]}, simulated",
                ms_text(found[f"{name}_mean"]),
                f"mean; p99 {ms_text(found[f'{name}_p99'])}",
                key=name,
            )
            for name in ("ttft_ms", "tpot_ms")
        ),
        stat(
            "Throughput, simulated",
            f"{found['output_tokens_per_s'] or 0:,.0f}",
            "output tokens a second",
            key="throughput",
        ),
        stat(
            "A million tokens",
            dollars(found["cost_per_million_tokens"]),
            f"{dollars(found['api_cost_per_million_tokens'])} from the API",
            key="cost",
        ),
    )
    words = [
        f"{ms_text(1e3 * found['duration_s'])} on {found['machine']}, in {counted(found['steps'], 'step')}.",
        f"The prefix cache held {_share(found['prefix_hit_rate'])} of the prompts' tokens, "
        f"{_share(found['waste'])} of held slots were unused, and there were "
        f"{counted(found['preemptions'], 'preemption')}.",
        f"The result cache gave {_share(found['result_hit_rate'])} of the answers."
        * bool(found["result_hit_rate"]),
        *found["notes"],
    ]
    return box(
        "summary", stats, box("sentence", text(" ".join(words), key="why")), key="result", state="done"
    )


def refusals(found: Summary) -> Block | None:
    rows = [[f"{one['line']:,}", cell(one["reason"], wrap=True)] for one in found["refusals"]]
    caption = f"They could not finish even alone. The first {len(rows)} are listed."
    where = "Request" if found["format"] == "generated" else "Line"
    return (
        card("Refused requests", caption, table("refusals", [where, "Reason"], rows, align="rl"))
        if rows
        else None
    )


def latency(found: Summary, curves: Any, device: DeviceLog, picker: Block | None) -> list[Block | None]:
    groups = [("All", found), *((f"{row['name']}, on {row['model']}", row) for row in found["classes"])]
    rows = [
        [
            group * first,
            f"{row['requests']:,}" * first,
            title,
            *(ms_text(row[f"{name}_{label}"]) for label in STATISTICS),
        ]
        for group, row in groups
        for first, (name, title) in zip((True, False, False), LATENCIES.items(), strict=True)
    ]
    rates = [
        (
            "Reusable prompt tokens",
            found["reusable_prompt_tokens"] / max(found["prompt_tokens"], 1),
            "in the trace",
        ),
        ("Prefix hit rate", found["prefix_hit_rate"], "of admitted prompt tokens"),
        ("Result hit rate", found["result_hit_rate"], "of requests"),
        ("Draft tokens kept", found["draft_acceptance"], "of those proposed"),
        ("Waste", found["waste"], "of held slots, over time"),
    ]
    return [
        columns(
            card("Latency", "Each request's times, sorted.", plot("latencies", latency_figure(curves), 250)),
            card(
                "Throughput",
                f"Of {device.model.name}.",
                plot("rate", throughput_figure(device), 250),
                tools=[picker],
            ),
        ),
        box("figures", *(stat(label, _share(share), note) for label, share, note in rates), key="rates"),
        card(
            "Percentiles",
            "Simulated.",
            table("percentiles", ["Class", "Requests", "", *STATISTICS], rows, align="lrlrrrr"),
        ),
    ]


def cost(found: Summary, desk: ReplayDesk) -> list[Block | None]:
    prices, own, api = desk[Prices], found["cost_per_day"], found["api_cost_per_day"]
    rows = [
        ["A million input tokens", dollars(found["cost_per_million_input"]), dollars(prices.api_input)],
        ["A million output tokens", dollars(found["cost_per_million_output"]), dollars(prices.api_output)],
        [
            "A million tokens of this trace",
            dollars(found["cost_per_million_tokens"]),
            dollars(found["api_cost_per_million_tokens"]),
        ],
        [f"A day of {prices.requests_per_day:,} such requests", dollars(own), dollars(api)],
        ["A year of such days", dollars(own and _DAYS * own), dollars(api and _DAYS * api)],
    ]
    busy = ", ".join(f"{device['model']} {_share(device['busy'])}" for device in found["devices"])
    verdict = ""
    if own is not None and api:
        rent = found["rent_per_day"]
        verdict = (
            f"At this load, self-hosting costs {abs(1 - own / api):.1%} {'less' if own <= api else 'more'}. "
        )
        verdict += f"Devices kept all day for these requests alone would cost {dollars(rent)}"
        verdict += (
            f", which the API's bill reaches at {prices.requests_per_day * rent / api:,.0f} requests a day."
            if rent > api
            else "."
        )
    caption = f"Devices are paid from the first arrival to the last token. They were busy: {busy}."
    costs = table("costs", ["", "Self-hosted, simulated", "API"], rows, align="lrr")
    controls = box("fields", *desk.controls(*Prices.model_fields))
    return [
        columns(
            card("Cost beside an API", caption, costs, text(verdict, key="saving")),
            card("Prices", "", controls),
            widths=[2, 1],
        )
    ]


def sweep_table(points: list[SweepPoint], adopt: Callable[[SweepPoint], None]) -> list[Block | None]:
    dearest = max((point.cost_per_million_tokens or 0 for point in points if point.meets), default=0) or 1
    rows = [
        [
            str(point.page_size),
            point.cache_dtype,
            str(point.max_seqs),
            f"{point.load:.3g}×" if point.meets else cell("misses", "bad"),
            ms_text(point.ttft_ms),
            ms_text(point.tpot_ms),
            f"{point.refused:,}",
            bar(
                (point.cost_per_million_tokens or 0) / dearest,
                "simulated",
                dollars(point.cost_per_million_tokens),
            )
            if point.meets
            else "–",
        ]
        for point in points
    ]
    best = points[0]
    verdict = (
        f"Cheapest: pages of {best.page_size}, a {best.cache_dtype} cache and at most {best.max_seqs} "
        "sequences. "
        f"It meets the target at up to {best.load:.3g} times the trace's rate. Click a row to use it. "
        "Real model shows what a narrow cache format costs in accuracy."
    )
    headings = [
        "Page size",
        "Cache",
        "Batch limit",
        "Highest load",
        "First token",
        "Per token",
        "Refused",
        "A million tokens",
    ]
    return [
        text(
            verdict if best.meets else "No setting meets this target at any load.",
            "" if best.meets else "bad",
            "best",
        ),
        table(
            "sweep_points",
            headings,
            rows,
            align="rlrrrrrl",
            chosen=0 if best.meets else None,
            on=lambda row: adopt(points[row]),
        ),
    ]
