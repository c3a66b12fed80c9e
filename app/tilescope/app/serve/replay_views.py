"""What a finished replay shows: its result line, and the views that need no further work."""

from typing import Any

from tilescope.app.blocks import Block, box, card, cell, columns, plot, stat, table, text
from tilescope.app.serve import advice
from tilescope.app.serve.advice import dollars
from tilescope.app.serve.desk import ReplayDesk
from tilescope.app.serve.figures import latency_figure, throughput_figure
from tilescope.app.wording import bytes_text, counted, micro, share_text
from tilescope.serving.records import ReplicaLog
from tilescope.serving.report import LATENCIES, STATISTICS
from tilescope.serving.settings import Prices

Summary = dict[str, Any]
_DAYS = 365


def ms_text(ms: float | None) -> str:
    return micro(advice.ms_text(ms))


def _share(share: float | None) -> str:
    return "–" if share is None else share_text(share)


def result_line(found: Summary) -> Block:
    refused, fullest = found["refused"], max(found["replicas"], key=lambda one: one["peak_cache_bytes"])
    stats = box(
        "stats",
        stat(
            "Finished",
            f"{found['finished']:,}",
            f"{refused:,} more were refused" if refused else "requests; none refused",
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
            "output tokens/s",
            key="throughput",
        ),
        stat(
            "Cache held",
            bytes_text(fullest["peak_cache_bytes"]),
            f"at most, of {bytes_text(fullest['cache_bytes'])}",
            key="memory",
            hint=f"On one device, beside {bytes_text(fullest['weight_bytes'])} of weights",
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
        f"and {_share(found['waste'])} of held slots were unused. The replay had "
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


def latency(found: Summary, curves: Any, replica: ReplicaLog, picker: Block | None) -> list[Block | None]:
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
                f"Of {replica.name}.",
                plot("rate", throughput_figure(replica), 250),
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
    shares = sorted(replica["busy"] or 0 for replica in found["replicas"])
    busy = " to ".join(dict.fromkeys(map(share_text, (shares[0], shares[-1]))))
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
    caption = f"Devices are paid from the first arrival to the last token, and were busy {busy} of that time."
    costs = table("costs", ["", "Self-hosted, simulated", "API"], rows, align="lrr")
    controls = box("fields", *desk.controls(*Prices.model_fields))
    return [
        columns(
            card("Cost beside an API", caption, costs, text(verdict, key="saving")),
            card("Prices", "", controls),
            widths=[2, 1],
        )
    ]
