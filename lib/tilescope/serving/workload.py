"""Generates a trace."""

from collections.abc import Sequence

import numpy as np

from tilescope.plan.tiling import unroll
from tilescope.serving.classes import RequestClass
from tilescope.serving.trace import MAX_BLOCK_IDS, Trace
from tilescope.sim.pipeline import Floats
from tilescope.spec.errors import InputError
from tilescope.spec.limits import MAX_LENGTH
from tilescope.spec.value import Value, knob

_BLOCK_TOKENS = 16


class Workload(Value):
    """A trace to generate. Lengths are log-normal. Classes get equal shares, at their own lengths."""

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
    count, prefix_blocks = workload.requests, workload.prefix_tokens // _BLOCK_TOKENS
    _check_blocks(count * prefix_blocks)
    random, variance = np.random.default_rng(seed), max(workload.burstiness**2, 1e-12)
    gaps = random.gamma(1 / variance, variance / workload.rate, count)
    prefix = random.permutation(count) % (len(classes) or workload.prefixes)  # with classes, also the class
    medians = _medians(workload, classes)[prefix if classes else 0]
    lengths = np.rint(medians * random.lognormal(0, workload.spread, (count, 2))).clip(1, MAX_LENGTH)

    original = np.arange(count)  # of which each request is a copy
    for request in np.flatnonzero(random.random(count) < workload.repeats).tolist():
        original[request] = original[random.integers(max(request, 1))]
    prefix, (prompts, outputs) = prefix[original], lengths[original].T.astype(np.int32)
    prompts += workload.prefix_tokens

    # Only what is met again needs ids: a system prompt, and all of a request that is repeated.
    counts = np.where(np.bincount(original)[original] > 1, -(-prompts // _BLOCK_TOKENS), prefix_blocks)
    _check_blocks(int(counts.sum()))
    owner, place = unroll(counts.astype(np.int64))
    author = np.where(place < prefix_blocks, -1 - prefix[owner], original[owner])
    return Trace(
        name="the generated workload",
        format="generated",
        arrivals=gaps.cumsum() - gaps[0],
        prompts=prompts,
        outputs=outputs,
        lines=np.arange(count, dtype=np.int32),
        classes=prefix.astype(np.int16) if classes else np.zeros(count, np.int16),
        class_names=tuple(found.name for found in classes) or ("",),
        blocks=author * MAX_LENGTH + place,
        block_ends=counts.cumsum(),
        block_tokens=_BLOCK_TOKENS,
    )


def _medians(workload: Workload, classes: Sequence[RequestClass]) -> Floats:
    """[class, 2]: of the prompt and the output. A class's answers come near its limit, within reason."""
    own = [(one.typical_prompt, min(0.75 * one.max_output, 4 * workload.output_tokens)) for one in classes]
    return np.array(own or [(workload.prompt_tokens, workload.output_tokens)], np.float64)


def _check_blocks(count: int) -> None:
    if count > MAX_BLOCK_IDS:
        raise InputError(
            f"the workload would share over {MAX_BLOCK_IDS * _BLOCK_TOKENS:,} tokens; lower requests, "
            "prefix_tokens or repeats"
        )
