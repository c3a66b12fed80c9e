"""Mistakes around the scheduler: in the result cache, the router and the sampler."""

from collections.abc import Callable
from collections.abc import Sequence as Listed
from functools import partial
from typing import Any

import numpy as np

from tilescope.app.blocks import Block, cell, table
from tilescope.app.learn.exhibit import Exhibit
from tilescope.app.learn.pictures import bars
from tilescope.serving import mistakes
from tilescope.serving.classes import STANDARD, load_classes, route
from tilescope.serving.keys import ResultCache
from tilescope.serving.sampling import Sampling, verify

_TARGET, _NEXT, _DRAFT = np.array([[0.6, 0.3, 0.1], [0.2, 0.3, 0.5], [0.2, 0.3, 0.5]])
_ROOM = "Routing and sampling"
_DRAWS = 4000
_LENGTHS = (40, 256, 257)


def _answers(on: bool) -> list[tuple[str, str, str]]:
    results: ResultCache[str] = ResultCache(60)
    key, found = mistakes.joined_key if on else results.key, []
    for asker, (prompt, context) in (("the first", ("a||b", "c")), ("the second", ("a", "b||c"))):
        results.put(key(prompt, context), f"the answer to {asker}", 0)
        found.append((prompt, context, results.get(key(prompt, context), 0) or ""))
    return found


def _routed(on: bool, lengths: Listed[int]) -> list[str]:
    classes = load_classes("router")
    places = (mistakes.route_by_name if on else route)([""], [0] * len(lengths), lengths, classes)
    return [(*classes, STANDARD)[place].name for place in places]


def _first_tokens(rule: Callable[..., list[int]]) -> list[float]:
    """How often each token comes first."""
    random, sampling = np.random.default_rng(0), Sampling(temperature=1)
    drafted = ([sampling.pick(_DRAFT, random)] for _ in range(_DRAWS))
    made = [rule(tokens, [_DRAFT], [_TARGET, _NEXT], sampling, random)[0] for tokens in drafted]
    return list(np.bincount(made, minlength=len(_TARGET)) / _DRAWS)


def _sampler_mark(faulty: Callable[..., list[int]], on: bool) -> list[Block]:
    shares = {
        "The draft, q": _DRAFT,
        "The target, p": _TARGET,
        f"{_DRAWS:,} draws": _first_tokens(faulty if on else verify),
    }
    drawn = {
        name: (dict(zip("ABC", found, strict=True)), "{:.2f}".format, colour)
        for (name, found), colour in zip(shares.items(), ("overhead", "task", "measured"), strict=True)
    }
    return [bars("tokens", "Token", drawn)]


def _sampled(faulty: Callable[..., list[int]], **words: Any) -> Exhibit:
    return Exhibit(
        room=_ROOM,
        mark=partial(_sampler_mark, faulty),
        faulty_code=faulty,
        reports=(),
        smallest=lambda on: f"A comes {_first_tokens(faulty if on else verify)[0]:.0%} of the time",
        smallest_input=(
            "Three tokens. The target gives them 0.6, 0.3 and 0.1, and the draft 0.2, 0.3 and 0.5."
        ),
        fix=(
            "Accept with probability min(1, p / q). On a rejection, draw from max(0, p − q), scaled to "
            "add up to 1."
        ),
        **words,
    )


EXHIBITS = [
    Exhibit(
        "joined_key",
        "Two questions share one cached answer",
        _ROOM,
        "The result cache hashes the prompt, two bars and the context. Text may hold bars of its own, "
        "so different pairs give one key, and a user gets somebody else's answer.",
        lambda on: [
            table(
                "answers",
                ["Prompt", "Context", "Gets"],
                [[cell(a, code=True), cell(b, code=True), got] for a, b, got in _answers(on)],
                align="lll",
            )
        ],
        "The prompt a||b with the context c; then the prompt a with the context b||c.",
        lambda on: _answers(on)[1][2],
        "Test texts are plain words.",
        mistakes.joined_key,
        "Hash a form that says where each part ends, such as a JSON list.",
        (),
    ),
    Exhibit(
        "unused_threshold",
        "The router never reads its threshold",
        _ROOM,
        "Short prompts are meant for a small model. The threshold is declared, but the router looks "
        "only at names, so every unnamed request pays for the large one.",
        lambda on: [
            table(
                "routes",
                ["Prompt tokens", "Class"],
                [[str(n), name] for n, name in zip(_LENGTHS, _routed(on, _LENGTHS), strict=True)],
                align="rl",
            )
        ],
        "A prompt of 40 tokens that names no class.",
        lambda on: _routed(on, [40])[0],
        "The answers are still right. Only the bill is wrong.",
        mistakes.route_by_name,
        "Route by name first, and then by length.",
        (),
    ),
    _sampled(
        mistakes.verify_as_sketched,
        name="target_twice",
        title="The target is compared with itself",
        story=(
            "A draft token is tested on two of the target's own probabilities, one position apart. The "
            "draft's never enter, so the text drifts towards whatever the draft proposes."
        ),
        hidden_by=(
            "The text still reads well, and many tokens are accepted. Only counting thousands of draws "
            "shows it."
        ),
    ),
    _sampled(
        mistakes.resample_the_target,
        name="resample_target",
        title="A rejected token is drawn again from the target",
        story=(
            "Tokens that the draft favours have already had their full share through acceptance. Drawing "
            "from the whole target after a rejection gives them a second chance."
        ),
        hidden_by=(
            "With greedy decoding, or a draft that equals the target, it gives exactly the right tokens."
        ),
    ),
]
