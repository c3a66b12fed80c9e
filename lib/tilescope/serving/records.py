"""What a replay keeps: a few numbers for each request, and a bounded history of each replica."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilescope.serving.pool import PAGE_STATES
from tilescope.serving.settings import Serving
from tilescope.spec.models import Model

HISTORY = ("step", *PAGE_STATES, "unused_slots", "running", "output_tokens")
MOST_LANES = 1 << 17  # first requests whose preemptions are kept
_MOST_SAMPLES = 1024
_FIRST_INTERVAL = 2.0**-13  # seconds


@dataclass(frozen=True, eq=False)
class Outcomes:
    """Arrays over requests, in the order of the trace. Times are simulated seconds, and NaN if refused."""

    arrival: NDArray[np.float64]
    admitted: NDArray[np.float64]  # NaN also for an answer from the result cache
    first_token: NDArray[np.float64]
    finish: NDArray[np.float64]
    prompt: NDArray[np.int32]  # with its class's retrieved context
    output: NDArray[np.int32]  # of each sample, within its class's limit
    classes: NDArray[np.int16]  # places among the scenario's; one past the last is STANDARD
    replica: NDArray[np.int32]  # places among the replay's

    def take(self, chosen: Any) -> "Outcomes":
        return Outcomes(**{name: array[chosen] for name, array in vars(self).items()})

    @property
    def ttft_ms(self) -> NDArray[np.float64]:
        """Time to the first token, of each request that finished."""
        return 1e3 * (self.first_token - self.arrival)[~np.isnan(self.finish)]

    @property
    def tpot_ms(self) -> NDArray[np.float64]:
        """Mean time for a later token, of each request that computed more than one."""
        chosen = ~np.isnan(self.admitted) & (self.output > 1)
        return 1e3 * (self.finish - self.first_token)[chosen] / (self.output[chosen] - 1)

    @property
    def latency_ms(self) -> NDArray[np.float64]:
        """Time to the last token, of each request that finished."""
        return 1e3 * (self.finish - self.arrival)[~np.isnan(self.finish)]


@dataclass(eq=False)
class History:
    """Rows of HISTORY, one at each multiple of `interval`, which doubles to keep their number down."""

    rows: list[list[int]] = field(default_factory=list)
    interval: float = _FIRST_INTERVAL
    next_time: float = 0.0

    def hold(self, row: list[int], until: float) -> None:
        """Records that things stay as in `row` until that time."""
        while self.next_time < until:
            self.rows.append(row)
            if len(self.rows) == _MOST_SAMPLES:
                self.rows, self.interval = self.rows[::2], 2 * self.interval
            self.next_time = len(self.rows) * self.interval

    @property
    def times(self) -> NDArray[np.float64]:
        return np.arange(len(self.rows), dtype=np.float64) * self.interval

    def column(self, name: str) -> NDArray[np.int64]:
        place = HISTORY.index(name)
        return np.array([row[place] for row in self.rows], np.int64)


@dataclass(eq=False)
class ReplicaLog:
    """The totals and the history of one replica of one model."""

    name: str
    model: Model
    settings: Serving  # with nothing left open
    tables: int  # a sequence has this many; the pool has as many pages for each of `settings.pages`
    weight_bytes: int  # like the next, on each of the replica's tensor-parallel devices
    page_bytes: int
    history: History = field(default_factory=History)
    steps: int = 0
    busy_seconds: float = 0.0
    prompt_seconds: float = 0.0  # each step's time is shared out by tokens
    sequence_steps: int = 0  # the sum of the steps' batch sizes
    output_tokens: int = 0
    peak_pages: int = 0
    peak_seats: int = 0  # sequences that ran at once
    admitted_tokens: int = 0
    reused_tokens: int = 0
    preemptions: int = 0
    page_copies: int = 0
    drafted: int = 0
    accepted: int = 0
    refusals: list[tuple[int, str]] = field(default_factory=list)  # the first few: request, reason
    gaps: list[tuple[int, float, float]] = field(default_factory=list)  # request, preempted, admitted again

    @property
    def cache_bytes(self) -> int:
        return (self.settings.pages or 0) * self.page_bytes

    @property
    def peak_cache_bytes(self) -> int:
        """The most that sequences held at once."""
        return self.peak_pages * self.page_bytes // self.tables
