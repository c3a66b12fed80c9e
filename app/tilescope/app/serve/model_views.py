"""What a real model shows: its text beside the pool, its formats' losses, and one layer's tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tilescope.app.blocks import Block, axis, box, card, cell, columns, grid, stat, table, text
from tilescope.app.controls import index_control
from tilescope.app.handover import tensors_link
from tilescope.app.serve.pictures import pool_map
from tilescope.app.wording import counted, error_text, share_text
from tilescope.check.reference import scores, softmax
from tilescope.serving.quality import Quality
from tilescope.serving.session import Answer, Frame

_STATES = {"length": "cut off", "stop": "done", "cached": "from the result cache"}
_DRAWN_TOKENS = 512


def figures(frame: Frame | None) -> Block:
    def total(name: str) -> int:
        return sum(getattr(answer, name) for answer in frame.answers) if frame else 0

    figures = {
        "speed": (
            "Measured on this CPU",
            f"{frame.tokens_per_s if frame else 0:,.1f}",
            "tokens a second",
        ),
        "made": (
            "Tokens made",
            f"{total('output_tokens'):,}",
            f"in {counted(frame.steps if frame else 0, 'step')}",
        ),
        "reused": ("Prompt tokens reused", f"{total('reused_tokens'):,}", "from the prefix cache"),
        "kept": ("Draft tokens kept", f"{total('accepted'):,}", f"of {total('drafted'):,}"),
        "preempted": ("Preemptions", f"{total('preemptions'):,}", "when pages ran out"),
    }
    return box(
        "stats",
        *(
            stat(label, value if frame else "–", note, key=key)
            for key, (label, value, note) in figures.items()
        ),
    )


def text_and_pool(frame: Frame) -> list[Block | None]:
    def row(number: int, answer: Answer) -> list[Any]:
        words = (
            cell(f"Refused: {answer.reason}.", "bad", wrap=True)
            if answer.reason
            else cell(answer.text, wrap=True)
        )
        return [str(number), str(answer.prompt + 1), _STATES.get(answer.state, answer.state), words]

    picture = pool_map(frame.page_states, frame.pages, [answer.pages for answer in frame.answers])
    caption = (
        f"{counted(frame.pages, 'page')}. A held page shows the number of its answer, or of the first that "
        "shares it."
    )
    rows = [row(number, answer) for number, answer in enumerate(frame.answers, 1)]
    return [
        card("The pool", caption, picture),
        card("Answers", "", table("answers", ["Answer", "Prompt", "State", "Text"], rows, align="rrll")),
    ]


def formats(found: list[Quality]) -> list[Block | None]:
    def rows_of(part: str) -> Block:
        rows = [
            [
                row.format,
                f"{row.bits:.1f}",
                f"{row.perplexity:,.3f}",
                error_text(row.kl_divergence),
                f"{row.same_top:.1%}",
            ]
            for row in found
            if row.part == part
        ]
        return table(
            f"{part}_quality",
            ["Format", "Bits", "Perplexity", "KL (nats)", "Same top token"],
            rows,
            align="lrrrr",
        )

    note = (
        "KL divergence is the mean distance from the f32 model's prediction at each position. On a short "
        "text it ranks formats more surely than perplexity, which noise can even lower. Bits include scales."
    )
    return [
        columns(
            card("The cache's format", "With f32 weights.", rows_of("cache")),
            card("The weights' format", "With an f32 cache.", rows_of("weights")),
        ),
        text(note, "muted"),
    ]


def real_layer(
    layer: int, show: Callable[[int], None], found: tuple[int, dict[str, Any]]
) -> list[Block | None]:
    layers, tensors = found
    q, k = tensors["q"][:_DRAWN_TOKENS], tensors["k"][:_DRAWN_TOKENS]
    peaks = np.abs(tensors["k"]).max(axis=0)
    weights = softmax(scores(q, k, scale=float(tensors["scale"])), None)[0].mean(axis=1)
    keys = grid(
        "real_keys",
        np.abs(k).reshape(len(k), -1),
        axis("Channel, one KV head after another"),
        axis("Token"),
        height=300,
        scale={"ramp": "value", "low": 0, "high": float(peaks.max()), "label": "|key|", "blank": ""},
    )
    looks = grid(
        "real_weights", np.where(weights > 0, weights, np.nan), axis("Key"), axis("Query"), height=300,
        scale={"ramp": "value", "low": 1e-4, "high": 1, "log": True, "label": "weight", "blank": "masked"},
    )  # fmt: skip
    outliers = (
        f"The largest channel reaches {peaks.max() / max(np.median(peaks), 1e-30):.1f} times the median one."
    )
    sinks = (
        f"The later half of the queries give {share_text(weights[len(q) // 2 :, 0].mean())} of their "
        "weight to the first token."
    )
    tools = box(
        "line", index_control("layer", "Layer", layer, layers, show),
        tensors_link("open_layer", f"layer-{layer}.safetensors", tensors),
    )  # fmt: skip
    return [
        tools,
        columns(
            card("Outliers in the keys", outliers, keys), card("Sinks, averaged over heads", sinks, looks)
        ),
    ]
