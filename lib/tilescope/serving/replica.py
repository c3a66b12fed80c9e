"""One simulated copy of the server: the scheduler, with a clock that the simulator moves."""

import math
import random
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tilescope.serving.classes import STANDARD
from tilescope.serving.keys import ResultCache, block_page_keys
from tilescope.serving.pricing import pricer_for
from tilescope.serving.records import MOST_LANES, Outcomes, ReplicaLog
from tilescope.serving.scenario import Scenario
from tilescope.serving.scheduler import make_scheduler
from tilescope.serving.sequence import Batch, Sequence
from tilescope.serving.step import Lengths, reach
from tilescope.serving.trace import Trace
from tilescope.sim import get_machine
from tilescope.spec.models import Model

_LISTED_REFUSALS = 20
_READ_AHEAD = 4096  # requests turned into Python numbers at once
_NO_MORE = (math.inf, -1, 0, 0, 0, 0)  # what `_arrivals` ends with


class Replica:
    """Serves `requests`, which are places in the trace in order of arrival, and fills in their `outcomes`."""

    def __init__(
        self,
        scenario: Scenario,
        model: Model,
        number: int,
        trace: Trace,
        outcomes: Outcomes,
        requests: NDArray[np.intp],
    ) -> None:
        self.served, machine = scenario.served(model), get_machine(scenario.machine)
        lengths = outcomes.prompt[requests].astype(np.int64) + outcomes.output[requests]
        self.settings = settings = scenario.settings_for(model, lengths)
        windows = tuple(map(reach, self.served.table_kinds()))
        self.scheduler = make_scheduler(settings, windows)
        name = f"{model.name} #{number + 1}" if settings.replicas > 1 else model.name
        memory = scenario.weight_bytes(model), scenario.page_bytes(model)
        self.log = ReplicaLog(name, model, settings, len(windows), *memory)
        self.now = 0.0
        self.requests = len(requests)
        self.taken = 0  # requests that have been refused, answered from the cache or queued
        self._pricer, draft = pricer_for(self.served, machine), scenario.draft_for(model)
        self._draft_pricer = pricer_for(draft, machine) if draft else None
        self._trace, self._outcomes, self._requests = trace, outcomes, requests
        self._classes = (*scenario.classes, STANDARD)
        self._host_us, self._speculates = settings.host_us, scenario.speculates
        self._random = random.Random(settings.seed + number)
        self._results: ResultCache[bool] = ResultCache(settings.result_ttl)
        self._preempted_at: dict[Sequence, float] = {}

    def batches(self) -> Iterator[tuple[Batch, float]]:
        """Runs to the end. Gives each batch and its seconds, while `now` is still its start."""
        scheduler, log, history = self.scheduler, self.log, self.log.history
        waiting, backlog = scheduler.waiting, self.settings.max_seqs
        arrivals = self._arrivals()
        coming = next(arrivals)
        while True:
            # No step admits more than the backlog, so the rest of a long queue can stay in the trace.
            while coming[0] <= self.now and len(waiting) < backlog:
                self._take(*coming)
                coming = next(arrivals)
            if not scheduler.busy:
                if coming is _NO_MORE:
                    break
                self.now = coming[0]
                if history.next_time < self.now:
                    history.hold(self._sample(), self.now)
                continue
            batch = scheduler.schedule()
            if batch.chunks:
                seconds = self._price_mixed(batch)
            else:  # an arrival changes nothing while others wait
                seconds = self._price_run(batch, min(history.next_time, math.inf if waiting else coming[0]))
            yield batch, seconds
            self._finish(batch, seconds)
        history.hold(self._sample(), history.next_time + history.interval / 2)
        log.admitted_tokens, log.reused_tokens = scheduler.prompt_tokens, scheduler.reused_tokens

    def _arrivals(self) -> Iterator[tuple[float, int, int, int, int, int]]:
        """The arguments of `_take` for each request."""
        outcomes, trace = self._outcomes, self._trace
        recurring = np.broadcast_to(0, self.requests)
        if len(trace.blocks) and self.scheduler.tables.prefix_cache:
            recurring = (
                trace if self.requests == len(trace) else trace.take(self._requests)
            ).recurring_blocks()
        for start in range(0, self.requests, _READ_AHEAD):
            some = self._requests[part := slice(start, start + _READ_AHEAD)]
            sizes = outcomes.prompt[some], outcomes.output[some], outcomes.classes[some], recurring[part]
            yield from zip(*(array.tolist() for array in (outcomes.arrival[some], some, *sizes)), strict=True)
        yield _NO_MORE

    def _take(
        self, arrival: float, request: int, prompt: int, output: int, place: int, recurring: int
    ) -> None:
        """Answers a request from the result cache, refuses it or queues it.

        `place` is that of its class. Of its blocks, only the `recurring` first are also in other requests.
        """
        self.taken += 1
        if (key := self._result_key(request)) and self._results.get(key, arrival):
            self._outcomes.first_token[request] = self._outcomes.finish[request] = arrival
            return
        request_class, settings, trace = self._classes[place], self.settings, self._trace
        drafts = request_class.drafts(settings)
        sequence = Sequence(request, prompt, prompt + output, [], drafts)
        for _ in range(1, request_class.samples):
            sequence.forks.append(Sequence(request, prompt, prompt + output, [], drafts))
        if reason := self.scheduler.add(sequence):
            if len(self.log.refusals) < _LISTED_REFUSALS:
                self.log.refusals.append((request, reason))
        elif self.scheduler.tables.prefix_cache and len(blocks := trace.blocks_of(request)):
            own = prompt - request_class.context_tokens  # retrieved context comes last, and is never shared
            if not (sequence.forks or self.scheduler.tables.slides):  # these may look for any of their pages
                sequence.cacheable = min(own, len(blocks) * trace.block_tokens) // settings.page_size
                blocks = blocks[:recurring]
            sequence.keys = block_page_keys(blocks, trace.block_tokens, own, settings.page_size)
            for fork in sequence.forks:
                fork.keys = sequence.keys

    def _result_key(self, request: int) -> int | None:
        """Its key in the result cache. Only a prompt that has ids for all its blocks has one."""
        if not self._results.ttl:
            return None
        blocks, prompt = self._trace.blocks_of(request), int(self._trace.prompts[request])
        if len(blocks) * self._trace.block_tokens < prompt:
            return None
        return self._results.key(blocks.tolist(), prompt, int(self._outcomes.classes[request]))

    def _price_run(self, batch: Batch, deadline: float) -> float:
        """Repeats a batch of decodes until something changes or the deadline passes. Gives the seconds."""
        pasts, host = [sequence.computed for sequence in batch.decodes], self._host_us
        first, left = self._pricer.decode(pasts) + host, (deadline - self.now) * 1e6
        if first >= left or (steps := math.ceil(min(self.scheduler.steady_steps(batch), left / first))) == 1:
            return first / 1e6
        # As the sequences grow, each step takes a little longer than the last.
        growth = (self._pricer.decode(pasts, steps - 1) + host - first) / (steps - 1)
        while (steps - 1) * (first + growth * (steps - 2) / 2) >= left:
            steps -= 1
        self.scheduler.repeat(batch, steps)
        return steps * (first + growth * (steps - 1) / 2) / 1e6

    def _price_mixed(self, batch: Batch) -> float:
        """The seconds of a step with prompts or drafts. It also draws how much of each draft is accepted."""
        pasts, chunks = [sequence.computed for sequence in batch.decodes], batch.chunks
        lengths = [(chunk.tokens, chunk.end, chunk.sampled) for chunk in chunks]
        total = self._pricer.mixed(pasts, lengths) + self._host_us
        if self._speculates and (drafting := [chunk for chunk in chunks if chunk.drafts]):
            pasts = [chunk.sequence.computed for chunk in drafting]
            draft_step = (self._draft_pricer or self._pricer).decode(pasts)
            share = 1 if self._draft_pricer else self.settings.draft_cost
            total += max(chunk.drafts for chunk in drafting) * share * draft_step
            for chunk in drafting:
                while chunk.accepted < chunk.drafts and self._random.random() < self.settings.acceptance:
                    chunk.accepted += 1
        if self._draft_pricer:  # a draft model reads each prompt too
            prompts = [chunk for chunk in chunks if chunk.sequence.draft_tokens and not chunk.drafts]
            total += self._draft_pricer.mixed([], [Lengths(chunk.tokens, chunk.end, 0) for chunk in prompts])
        return total / 1e6

    def _finish(self, batch: Batch, seconds: float) -> None:
        log, pool, outcomes, end = self.log, self.scheduler.pool, self._outcomes, self.now + seconds
        if log.history.next_time < end:
            log.history.hold(self._sample(), end)
        log.steps += batch.steps
        log.busy_seconds += seconds
        log.sequence_steps += batch.steps * (len(batch.decodes) + len(batch.chunks))
        log.output_tokens += batch.steps * len(batch.decodes)
        if (held := pool.pages - pool.available) > log.peak_pages:
            log.peak_pages = held
        if batch.chunks or batch.preempted or batch.copies:
            self._note_events(batch, seconds)
        self.now = end
        for sequence in self.scheduler.complete(batch):
            outcomes.finish[sequence.request] = end
            if key := self._result_key(sequence.request):
                self._results.put(key, True, end)

    def _note_events(self, batch: Batch, seconds: float) -> None:
        log, outcomes = self.log, self._outcomes
        log.page_copies += len(batch.copies)
        for sequence in batch.preempted:
            log.preemptions += 1
            self._preempted_at[sequence] = self.now
        for sequence in batch.admitted:
            log.peak_seats = self.scheduler.peak_seats
            if (since := self._preempted_at.pop(sequence, None)) is None:
                outcomes.admitted[sequence.request] = self.now
            elif sequence.request < MOST_LANES:
                log.gaps.append((sequence.request, since, self.now))
        tokens, prompt_tokens = len(batch.decodes), 0
        for chunk in batch.chunks:
            sequence, tokens = chunk.sequence, tokens + chunk.tokens
            if chunk.drafts:
                log.drafted, log.accepted = log.drafted + chunk.drafts, log.accepted + chunk.accepted
            if sampled := chunk.sampled:
                log.output_tokens += 1 + chunk.accepted + len(sequence.forks)
            if sequence.length == sequence.prompt:
                prompt_tokens += chunk.tokens
                if sampled:
                    outcomes.first_token[sequence.request] = self.now + seconds
        log.prompt_seconds += seconds * prompt_tokens / tokens

    def _sample(self) -> list[int]:
        """A row of HISTORY."""
        scheduler, log = self.scheduler, self.log
        return [
            log.steps,
            *scheduler.pool.counts(),
            scheduler.unused_slots(),
            len(scheduler.running),
            log.output_tokens,
        ]
