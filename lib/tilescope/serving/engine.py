"""The scheduler, driven by a real model on the kernels."""

import time
from collections.abc import Iterator
from collections.abc import Sequence as Listed
from dataclasses import dataclass, field

import numpy as np
from numpy.random import Generator

from tilescope.kernels.arrays import Array
from tilescope.kernels.cache import KVCache
from tilescope.serving.keys import ResultCache, page_keys
from tilescope.serving.network import Feed, Network
from tilescope.serving.sampling import Probabilities, Sampling, verify
from tilescope.serving.scheduler import make_scheduler
from tilescope.serving.sequence import Batch, Chunk, Sequence
from tilescope.serving.settings import Policy
from tilescope.spec.errors import InputError
from tilescope.spec.limits import MAX_BATCH, MAX_LENGTH

_POOL_TOKENS = 1 << 14  # if the policy gives no pages; a page takes memory only once it is written
_STATIC_CONTEXT = 1024


@dataclass(eq=False)
class Generation:
    """One answer, which grows as the engine steps."""

    prompt: list[int]
    sampling: Sampling
    random: Generator
    sequence: Sequence
    adapter: str
    stop: frozenset[int]
    tokens: list[int] = field(default_factory=list)
    finish: str = ""  # "length", "stop", "cached" or "refused"
    reason: str = ""  # why it was refused
    result_key: int = 0
    preemptions: int = 0
    drafted: int = 0
    accepted: int = 0


@dataclass(frozen=True)
class _Span:
    """Tokens of one sequence that a pass computes."""

    sequence: Sequence
    start: int
    tokens: list[int]
    rows: int  # last ones whose logits are wanted


class Engine:
    """`submit` requests, then call `step` while `busy`; or call `generate`.

    A draft made from the same checkpoint reads the target's cache. Another model gets caches of its own.
    """

    def __init__(
        self,
        network: Network,
        policy: Policy | None = None,
        cache_dtype: str = "f32",
        draft: Network | None = None,
    ) -> None:
        policy, model = policy or Policy(), network.model
        if draft and draft.model.vocab_size != model.vocab_size:
            raise InputError(f"{draft.model.name} cannot draft for {model.name}: their vocabularies differ")
        if draft and draft.windows != network.windows:
            raise InputError(f"{draft.model.name} cannot draft for {model.name}: their windows differ")
        pages = policy.pages or -(-_POOL_TOKENS // policy.page_size)
        context = min(model.max_context or MAX_LENGTH, MAX_LENGTH)
        if policy.batching == "static":
            context = min(context, _STATIC_CONTEXT, pages * policy.page_size + 1)
        self.policy = policy.replace(pages=pages, max_context=policy.max_context or context)
        self.network, self.draft = network, draft
        self.scheduler = make_scheduler(self.policy, network.windows)
        shape = self.scheduler.pool.pages, policy.page_size, cache_dtype
        self.caches = network.new_caches(*shape)
        self.draft_caches = (
            draft.new_caches(*shape) if draft and draft.checkpoint is not network.checkpoint else []
        )
        self.results: ResultCache[list[int]] = ResultCache(policy.result_ttl)
        self._generations: dict[Sequence, Generation] = {}
        self._requests = 0

    @property
    def busy(self) -> bool:
        return self.scheduler.busy

    def submit(
        self,
        prompt: Listed[int],
        max_output: int,
        sampling: Sampling | None = None,
        *,
        samples: int = 1,
        draft_tokens: int | None = None,
        adapter: str = "",
        stop: Listed[int] | None = None,
    ) -> list[Generation]:
        """One Generation for each sample. Only requests with the same `adapter` share cached pages.

        `stop` defaults to the checkpoint's end tokens, and `draft_tokens` to the policy's.
        """
        tokens, sampling = self.network.checked_tokens(prompt), sampling or Sampling()
        drafts = Policy(
            draft_tokens=self.policy.draft_tokens if draft_tokens is None else draft_tokens
        ).draft_tokens
        if drafts and not self.draft:
            raise InputError("draft_tokens needs a draft; give the engine one")
        for name, given, most in (("max_output", max_output, MAX_LENGTH), ("samples", samples, MAX_BATCH)):
            if not isinstance(given, int) or not 1 <= given <= most:
                raise InputError(f"{name} is {given!r}; give a whole number from 1 to {most:,}")
        ends = self.network.checkpoint.end_tokens if stop is None else frozenset(stop)
        known, self._requests = page_keys(tokens, self.policy.page_size, adapter), self._requests + 1
        generations = []
        for number in range(samples):
            sequence = Sequence(self._requests - 1, len(tokens), len(tokens) + max_output, known, drafts)
            random = np.random.default_rng([sampling.seed, number])
            generation = Generation(tokens, sampling, random, sequence, adapter, ends)
            generation.result_key = self.results.key(
                tokens, adapter, max_output, dict(sampling), sorted(ends), number
            )
            generations.append(generation)
        self._queue(generations)
        return generations

    def generate(
        self, prompts: Listed[Listed[int]], max_output: int, sampling: Sampling | None = None
    ) -> list[Generation]:
        generations = [self.submit(prompt, max_output, sampling)[0] for prompt in prompts]
        for _ in self.steps():
            pass
        return generations

    def steps(self) -> Iterator[Batch]:
        while self.busy:
            yield self.step()

    def step(self) -> Batch:
        batch = self.scheduler.schedule()
        for sequence in batch.preempted:
            self._generations[sequence].preemptions += 1
        if batch.copies:
            for cache in (*self.caches, *self.draft_caches):
                cache.copy_pages(*zip(*batch.copies, strict=True))
        chunks = batch.everything()
        spans = [self._known_span(chunk) for chunk in chunks]
        proposals = self._propose(chunks, spans)
        for place, (drafted, _) in proposals.items():
            spans[place] = _Span(
                spans[place].sequence, spans[place].start, spans[place].tokens + drafted, 1 + len(drafted)
            )
        for place, (chunk, logits) in enumerate(
            zip(chunks, self._forward(self.network, self.caches, spans), strict=True)
        ):
            if chunk.drafts:
                self._take_verified(chunk, logits, *proposals[place])
            elif chunk.sampled:
                for sequence in (chunk.sequence, *chunk.sequence.forks):
                    generation = self._generations[sequence]
                    self._append(generation, [generation.sampling.next_token(logits[0], generation.random)])
        for sequence in self.scheduler.complete(batch):
            generation = self._generations.pop(sequence)
            generation.finish = "stop" if generation.tokens[-1] in generation.stop else "length"
            self.results.put(generation.result_key, list(generation.tokens), time.monotonic())
        return batch

    def _queue(self, generations: list[Generation]) -> None:
        answers = [self.results.get(generation.result_key, time.monotonic()) for generation in generations]
        if all(answers):
            for generation, answer in zip(generations, answers, strict=True):
                generation.tokens, generation.finish = list(answer or ()), "cached"
            return
        first, *first.forks = (generation.sequence for generation in generations)
        reason = self.scheduler.add(first)
        for generation in generations:
            if reason:
                generation.finish, generation.reason = "refused", reason
            else:
                self._generations[generation.sequence] = generation

    def _known_span(self, chunk: Chunk) -> _Span:
        sequence, generation = chunk.sequence, self._generations[chunk.sequence]
        start, end = sequence.computed, chunk.end - chunk.drafts
        answered = generation.tokens[max(0, start - sequence.prompt) : max(0, end - sequence.prompt)]
        return _Span(sequence, start, generation.prompt[start:end] + answered, min(chunk.sampled, 1))

    def _propose(
        self, chunks: list[Chunk], known: list[_Span]
    ) -> dict[int, tuple[list[int], list[Probabilities]]]:
        """Draft tokens and their distributions, by the place of their chunk."""
        proposals: dict[int, tuple[list[int], list[Probabilities]]] = {
            place: ([], []) for place, chunk in enumerate(chunks) if chunk.drafts
        }
        # A cache of the draft's own must get every token, the last drafted one too, whoever later shares it.
        own = bool(self.draft_caches)
        spans = {
            place: _Span(span.sequence, span.start, span.tokens, int(place in proposals))
            for place, span in enumerate(known)
            if own or place in proposals
        }
        while spans and self.draft:
            logits = self._forward(self.draft, self.draft_caches or self.caches, list(spans.values()))
            following = {}
            for (place, span), row in zip(spans.items(), logits, strict=True):
                if span.rows:
                    generation, (drafted, chances) = self._generations[span.sequence], proposals[place]
                    chances.append(generation.sampling.probabilities(row[0]))
                    drafted.append(generation.sampling.pick(chances[-1], generation.random))
                    if (more := len(drafted) < chunks[place].drafts) or own:
                        following[place] = _Span(
                            span.sequence, span.start + len(span.tokens), drafted[-1:], int(more)
                        )
            spans = following
        return proposals

    def _forward(self, network: Network, caches: list[KVCache], spans: list[_Span]) -> list[Array]:
        """The logits of each span."""
        feed = Feed([], [], [], [], [], [], [])
        for span in spans:
            feed.tokens.extend(span.tokens)
            feed.positions.extend(range(span.start, span.start + len(span.tokens)))
            feed.q_lens.append(len(span.tokens))
            feed.kv_lens.append(span.start + len(span.tokens))
            feed.rows.extend(range(len(feed.tokens) - span.rows, len(feed.tokens)))
        for group in range(len(network.windows)):
            rows, slots = [span.sequence.tables[group] for span in spans], []
            table = np.full((len(spans), max(map(len, rows))), -1, np.int32)
            for place, (span, row) in enumerate(zip(spans, rows, strict=True)):
                table[place, : len(row)] = row
                slots += self.scheduler.tables.slots(row, span.start, feed.kv_lens[place])
            feed.tables.append(table)
            feed.slots.append(np.array(slots))
        logits = network.forward(feed, caches)
        if not np.isfinite(logits.max(initial=0)):
            raise InputError(
                f"{network.model.name} gave logits that are not finite; try weights in f32 or bf16"
            )
        return np.split(logits, np.cumsum([span.rows for span in spans[:-1]], dtype=int))

    def _take_verified(
        self, chunk: Chunk, logits: Array, drafted: list[int], chances: list[Probabilities]
    ) -> None:
        generation = self._generations[chunk.sequence]
        target = [generation.sampling.probabilities(row) for row in logits]
        tokens = verify(drafted, chances, target, generation.sampling, generation.random)
        chunk.accepted = self._append(generation, tokens) - 1
        generation.drafted += len(drafted)
        generation.accepted += len(tokens) - 1

    def _append(self, generation: Generation, tokens: list[int]) -> int:
        """Up to the first end token. Returns how many that is."""
        sequence, size = generation.sequence, self.policy.page_size
        kept = next((count for count, token in enumerate(tokens, 1) if token in generation.stop), len(tokens))
        generation.tokens += tokens[:kept]
        length = sequence.prompt + len(generation.tokens)
        if generation.tokens[-1] in generation.stop:
            sequence.limit = length
        if length // size > len(sequence.keys):
            sequence.keys = page_keys(
                generation.prompt + generation.tokens, size, generation.adapter, sequence.keys
            )
        return kept
