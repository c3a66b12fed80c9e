"""Generates a trace."""

from collections.abc import Sequence

import numpy as np

from tilescope.plan.tiling import unroll
from tilescope.serving.classes import RequestClass
from tilescope.serving.trace import Trace
from tilescope.spec.errors import InputError
from tilescope.spec.limits import MAX_LENGTH
from tilescope.spec.value import Value, knob

_BLOCK_TOKENS = 16
_MAX_BLOCKS = 1 << 27


class Workload(Value):
    """Lengths are log-normal. With classes, each gets an equal share, at its own typical lengths."""

    requests: int = knob(400, "Requests to generate", ge=1, le=1 << 25)
    rate: float = knob(20.0, "Mean arrivals in a second", unit="per s", ge=1e-6, le=1e9)
    burstiness: float = knob(
        1.0, "Deviation of the gaps over their mean: 0 is even, 1 is Poisson", ge=0, le=10
    )
    prompt_tokens: int = knob(512, "Median of a prompt's own part", unit="tokens", ge=1, le=MAX_LENGTH)
    output_tokens: int = knob(192, "Median output", unit="tokens", ge=1, le=MAX_LENGTH)
    spread: float = knob(0.6, "Deviation of the logarithm of a length", ge=0, le=3)
    prefix_tokens: int = knob(256, "A system prompt that comes first", unit="tokens", ge=0, le=MAX_LENGTH)
    prefixes: int = knob(4, "Different system prompts; each class has one", ge=1, le=1 << 20)
    repeats: float = knob(0.0, "Share of requests that repeat an earlier one exactly", ge=0, le=1)


def generate_trace(workload: Workload, classes: Sequence[RequestClass] = (), seed: int = 0) -> Trace:
    random, count = np.random.default_rng(seed), workload.requests
    variance = max(workload.burstiness**2, 1e-12)
    gaps = random.gamma(1 / variance, variance / workload.rate, count)
    chosen = random.permutation(count) % (len(classes) or workload.prefixes)
    medians = np.array([[workload.prompt_tokens, workload.output_tokens]])
    if classes:
        typical_outputs = (min(found.max_output * 0.75, 4 * workload.output_tokens) for found in classes)
        medians = np.column_stack([[found.typical_prompt for found in classes], list(typical_outputs)])[
            chosen
        ]
    lengths = np.rint(medians * random.lognormal(0, workload.spread, (count, 2))).clip(1, MAX_LENGTH)

    original = np.arange(count)  # of which each request is a copy
    for request in np.flatnonzero(random.random(count) < workload.repeats).tolist():
        original[request] = original[random.integers(max(request, 1))]
    chosen, (prompts, outputs) = chosen[original], lengths[original].T.astype(np.int32)
    prompts += workload.prefix_tokens

    # Only what is met again needs ids: a system prompt, and all of a request that is repeated.
    prefix_blocks = workload.prefix_tokens // _BLOCK_TOKENS
    counts = np.where(np.bincount(original)[original] > 1, -(-prompts // _BLOCK_TOKENS), prefix_blocks)
    if counts.sum() > _MAX_BLOCKS:
        raise InputError(
            f"the workload would share over {_MAX_BLOCKS * _BLOCK_TOKENS:,} tokens; lower requests"
        )
    owner, place = unroll(counts.astype(np.int64))
    author = np.where(place < prefix_blocks, -1 - chosen[owner], original[owner])
    return Trace(
        "a generated workload", "generated", gaps.cumsum() - gaps[0], prompts, outputs,
        np.arange(1, count + 1, dtype=np.int32), (chosen * bool(classes)).astype(np.int16),
        tuple(found.name for found in classes) or ("",),
        author * MAX_LENGTH + place, counts.cumsum(), _BLOCK_TOKENS,
    )  # fmt: skip
