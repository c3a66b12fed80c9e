"""What a server is told: how it schedules, what it stores, and what things cost."""

from typing import Literal, Self

from pydantic import model_validator

from tilescope.spec.errors import InputError
from tilescope.spec.formats import FormatName
from tilescope.spec.limits import MAX_BATCH, MAX_LENGTH
from tilescope.spec.links import MAX_DEVICES
from tilescope.spec.problem import MatmulFormat
from tilescope.spec.value import Value, knob

MAX_PAGES = 1 << 27
MAX_DRAFT = 16
MAX_REPLICAS = 256
MAX_STEP_TOKENS = 1 << 20


class Policy(Value):
    """The scheduler's settings, which a replay and a real model share."""

    batching: Literal["continuous", "static"] = knob(
        "continuous",
        "static runs a batch to its end, each sequence in a contiguous cache of the longest length",
    )
    pages: int | None = knob(None, "Pages in the pool; as many as fit if not given", ge=1, le=MAX_PAGES)
    page_size: int = knob(16, "Tokens in a page", unit="tokens", ge=1, le=1 << 16)
    max_tokens: int = knob(2048, "New tokens in one step, at most", unit="tokens", ge=1, le=MAX_STEP_TOKENS)
    max_seqs: int = knob(256, "Sequences that run at once, at most", ge=1, le=MAX_BATCH)
    max_context: int | None = knob(
        None,
        "Longer requests are refused; the model's context if not given",
        unit="tokens",
        ge=2,
        le=MAX_LENGTH,
    )
    prefix_cache: bool = knob(True, "Keep full pages for later prompts that start the same way")
    result_ttl: float = knob(0.0, "An answer is reused for this long; 0 reuses none", unit="seconds", ge=0)
    draft_tokens: int = knob(
        0, "Tokens that a draft proposes in each step", unit="tokens", ge=0, le=MAX_DRAFT
    )

    @model_validator(mode="after")
    def _check_static(self) -> Self:
        if self.batching == "static" and self.draft_tokens:
            raise InputError("draft_tokens needs continuous batching; leave one of the two out")
        return self


class Serving(Policy):
    """A simulated server."""

    weights: MatmulFormat = knob("bf16", "Format of the weights, or the bits of weights and activations")
    cache_dtype: FormatName = knob("bf16", "Number format of the KV cache")
    tensor_parallel: int = knob(
        1, "Devices that share each layer, by heads and inner columns", ge=1, le=MAX_DEVICES
    )
    replicas: int = knob(1, "Copies of the server, which take the requests in turn", ge=1, le=MAX_REPLICAS)
    memory_share: float = knob(0.9, "Share of the device's memory that the server may take", gt=0, le=1)
    acceptance: float = knob(0.7, "Chance that a draft token is accepted", ge=0, le=1)
    draft_cost: float = knob(0.1, "With no draft model: a draft step's share of a decode step", ge=0, le=1)
    host_us: float = knob(0.0, "Time that the host adds to each step", unit="us", ge=0, le=1e7)
    load: float = knob(1.0, "Requests arrive this many times as fast as in the trace", ge=1e-6, le=1e6)
    seed: int = knob(0, "Of a generated workload, and of which draft tokens are accepted", ge=0, lt=1 << 63)


class Stretch(Value):
    """The part of a trace file that is replayed."""

    start: float = knob(0.0, "Leave out what arrives sooner after the first request", unit="seconds", ge=0)
    duration: float | None = knob(None, "Replay only this much; all if not given", unit="seconds", gt=0)


class Prices(Value):
    """What devices cost, and an API to compare them with."""

    device_hour: float = knob(2.5, "Price of one device for an hour", unit="$", ge=0, le=1e9)
    api_input: float = knob(3.0, "An API's price for a million input tokens", unit="$", ge=0, le=1e9)
    api_output: float = knob(15.0, "An API's price for a million output tokens", unit="$", ge=0, le=1e9)
    requests_per_day: int = knob(5000, "Requests in a day, for the daily bill", ge=1, le=1 << 40)


class Target(Value):
    """The latencies and the accuracy that a sweep's settings must keep to."""

    ttft_ms: float = knob(1000.0, "Target time to the first token", unit="ms", gt=0)
    tpot_ms: float = knob(50.0, "Target time per output token", unit="ms", gt=0)
    percentile: float = knob(90.0, "Share of requests that must meet each target", unit="%", gt=0, le=100)
    max_error: float = knob(5.0, "Most that the cache's format may change attention's output", unit="%", ge=0)
    sweep_requests: int = knob(
        1000, "A sweep replays this many requests, where the trace is busiest", ge=2, le=1 << 20
    )
