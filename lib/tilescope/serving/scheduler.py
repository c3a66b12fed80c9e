"""Decides what each step computes. It has no tensors and no clock, so a replay or a model can drive it."""

from collections import deque

from tilescope.serving.block_tables import BlockTables
from tilescope.serving.sequence import Batch, Chunk, Sequence
from tilescope.serving.settings import Policy
from tilescope.spec.limits import MAX_LENGTH


class Scheduler:
    """Continuous batching, first come first served: `add` sequences, then `schedule` and `complete` in turn.

    Running sequences take their share of the token budget first, and waiting prompts get the rest in chunks.
    When pages run out, the newest sequence is preempted, and later computed again.
    """

    def __init__(self, policy: Policy, windows: tuple[int | None, ...] = (None,)) -> None:
        assert policy.pages, "the caller sizes the pool"
        self.policy = policy
        self.tables = BlockTables(policy.pages, policy.page_size, windows, policy.prefix_cache)
        self.pool = self.tables.pool
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.prompt_tokens = self.reused_tokens = 0  # of the sequences admitted so far
        self.hit_rate = 0.0
        self.peak_seats = 0
        self._seats = 0  # running sequences, and the forks that they will make
        self._slides = self.tables.slides

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, sequence: Sequence) -> str:
        """Queues a sequence. Returns why it is refused, or "" if it is not."""
        stride = self.policy.max_tokens
        while self._slides and stride > 1 and self._peak_pages(sequence, stride) > self.pool.pages:
            stride //= 2  # with a window, a smaller chunk needs fewer pages
        for sample in (sequence, *sequence.forks):
            sample.stride = stride
        if not (reason := self.refusal(sequence)):
            self.waiting.append(sequence)
        return reason

    def refusal(self, sequence: Sequence) -> str:
        """Why it could not finish even alone."""
        policy, samples = self.policy, 1 + len(sequence.forks)
        if not sequence.prompt:
            return "its prompt is empty"
        if sequence.limit > (longest := policy.max_context or MAX_LENGTH):
            return f"its prompt and output are {sequence.limit:,} tokens, and max_context is {longest:,}"
        if samples > policy.max_seqs:
            return f"it asks for {samples:,} samples, and max_seqs is {policy.max_seqs:,}"
        if (needed := self._peak_pages(sequence, sequence.stride)) > self.pool.pages:
            pages = -(-needed // len(self.tables.windows))
            return (
                f"it needs {pages:,} pages of {policy.page_size:,} tokens, and the pool has {policy.pages:,}"
            )
        return ""

    def schedule(self) -> Batch:
        """The next step's batch, with its pages taken. While `busy`, it is never empty."""
        batch = Batch([], [], [], [], [])
        budget = self.continue_running(batch, self.policy.max_tokens)
        if self.waiting and not batch.preempted:
            self.admit(batch, budget)
        return batch

    def continue_running(self, batch: Batch, budget: int) -> int:
        """Gives each running sequence its turn, and returns the token budget that is left."""
        decodes = batch.decodes
        for sequence in self.running:  # which preemption shortens from its end
            if not budget:
                break
            if not sequence.plain:
                chunk = self._next_chunk(sequence, budget)
                if chunk.end <= sequence.room or self._make_room(sequence, chunk.end, batch):
                    batch.chunks.append(chunk)
                    budget -= chunk.tokens
            elif sequence.computed < sequence.room or self._make_room(sequence, sequence.length, batch):
                decodes.append(sequence)
                budget -= 1
        return budget

    def admit(self, batch: Batch, budget: int) -> None:
        """Starts waiting sequences, in order, while tokens, seats and pages last."""
        while self.waiting and budget and self._has_seat() and self.tables.start(self.waiting[0]):
            sequence = self._seat_next(batch)
            chunk = Chunk(sequence, min(sequence.length - sequence.computed, budget, sequence.stride))
            grown = self.tables.grow(sequence, chunk.end, batch.copies)
            assert grown, "`start` found room for all its tokens"
            batch.chunks.append(chunk)
            budget -= chunk.tokens

    def steady_steps(self, batch: Batch) -> int:
        """For how many steps this same batch would be scheduled, unless a request arrives."""
        decodes, size = batch.decodes, self.policy.page_size
        if batch.chunks or batch.preempted or batch.copies:
            return 1
        steps = min([sequence.limit - sequence.length for sequence in decodes])
        if self._slides:  # pages come back as windows move, which may let a waiting sequence in
            steps = min(steps, size)
        # Each sequence takes a page once in every `size` steps, the fullest first.
        rounds, further = divmod(self.pool.available // len(self.tables.windows), len(decodes))
        if rounds * size < steps:
            slack = sorted([sequence.room - sequence.computed for sequence in decodes])
            steps = min(steps, rounds * size + slack[further])
        return steps

    def repeat(self, batch: Batch, steps: int) -> None:
        """Makes the batch stand for up to `steady_steps` steps, so that a replay need not take each."""
        batch.steps, grow = steps, self.tables.grow
        for sequence in batch.decodes:
            if sequence.computed + steps > sequence.room:
                grow(sequence, sequence.computed + steps, batch.copies)

    def complete(self, batch: Batch) -> list[Sequence]:
        """Records that the batch ran, and returns the sequences that it finished."""
        steps, finished = batch.steps, []
        for sequence in batch.decodes:
            sequence.computed += steps
            sequence.length = length = sequence.computed + 1
            if length >= sequence.limit:
                finished.append(sequence)
        for chunk in batch.chunks:
            finished += self._complete_chunk(chunk)
        if self._slides:
            for sequence in self.running:
                self.tables.slide(sequence)
        if finished:
            self._seats -= len(finished)
            for sequence in finished:
                self.running.remove(sequence)
            for sequence in finished:
                self.retire(sequence)
        return finished

    def retire(self, sequence: Sequence) -> None:
        self.tables.release(sequence)

    def count_reuse(self, prompt: int, reused: int) -> None:
        self.prompt_tokens += prompt
        self.reused_tokens += reused
        self.hit_rate = self.reused_tokens / self.prompt_tokens

    def unused_slots(self) -> int:
        """In the pages that are held: slots to which no token of a running sequence has been given."""
        size, tails = self.policy.page_size, {}  # by last page, which forks may share
        for sequence in self.running:
            if table := sequence.tables[0]:
                unused = len(table) * size - sequence.length
                tails[table[-1]] = unused if unused > 0 else 0
        return sum(tails.values()) * len(self.tables.windows)

    def _peak_pages(self, sequence: Sequence, stride: int) -> int:
        return self.tables.pages_needed(sequence.limit - 1, stride)  # the last token is never stored

    def _has_seat(self) -> bool:
        return self._seats + len(self.waiting[0].forks) < self.policy.max_seqs

    def _seat_next(self, batch: Batch) -> Sequence:
        sequence = self.waiting.popleft()
        self.running.append(sequence)
        batch.admitted.append(sequence)
        self._seats += 1 + len(sequence.forks)
        self.peak_seats = max(self.peak_seats, self._seats)
        if sequence.reused is None:
            sequence.reused = sequence.computed
            self.count_reuse(sequence.prompt, sequence.reused)
        return sequence

    def _next_chunk(self, sequence: Sequence, budget: int) -> Chunk:
        most, known = min(budget, sequence.stride), sequence.length - sequence.computed
        if known > 1 or sequence.length == sequence.prompt:
            return Chunk(sequence, min(known, most))
        drafts = min(sequence.draft_tokens, most - 1, sequence.limit - sequence.length - 1)
        return Chunk(sequence, 1 + drafts, drafts)

    def _make_room(self, sequence: Sequence, end: int, batch: Batch) -> bool:
        """Preempts the newest sequences until this one can grow. False if it had to go itself."""
        while not self.tables.grow(sequence, end, batch.copies):
            victim = self.running.pop()
            self.tables.name_pages(victim)
            self.tables.release(victim)
            victim.computed, victim.plain = 0, False
            self._seats -= 1 + len(victim.forks)
            self.waiting.appendleft(victim)
            batch.preempted.append(victim)
            if victim is sequence:
                return False
        return True

    def _complete_chunk(self, chunk: Chunk) -> list[Sequence]:
        sequence = chunk.sequence
        sequence.computed += chunk.tokens - chunk.drafts + chunk.accepted
        if sequence.computed < sequence.length:
            return []
        if chunk.drafts:
            self.tables.roll_back(sequence)
        samples = [sequence, *sequence.forks]
        if sequence.forks:
            for fork in sequence.forks:
                self.tables.fork(sequence, fork)
                fork.reused = 0
            place = self.running.index(sequence) + 1
            self.running[place:place], sequence.forks = sequence.forks, []
        for sample in samples:
            sample.length, sample.plain = sample.computed + 1, not sample.draft_tokens
        return [sample for sample in samples if sample.length >= sample.limit]


class StaticScheduler(Scheduler):
    """A batch starts when the last has ended. Each sequence keeps room for `max_context` tokens till then."""

    def __init__(self, policy: Policy, windows: tuple[int | None, ...] = (None,)) -> None:
        assert policy.max_context, "the caller sizes the caches"
        super().__init__(policy.replace(prefix_cache=False), (None,) * len(windows))
        self._reserved = policy.max_context - 1
        self._ended: list[Sequence] = []

    def refusal(self, sequence: Sequence) -> str:
        if sequence.forks:
            return "several samples of one prompt share pages, which needs continuous batching"
        return super().refusal(sequence)

    def admit(self, batch: Batch, budget: int) -> None:
        if self.running:
            return
        needed = self.tables.pages_needed(self._reserved, 1)
        while self.waiting and self._has_seat() and needed <= self.pool.available:
            self.tables.start(self.waiting[0])
            self.tables.grow(self._seat_next(batch), self._reserved, batch.copies)
        self.continue_running(batch, budget)

    def retire(self, sequence: Sequence) -> None:
        self._ended.append(sequence)
        while self._ended and not self.running:
            super().retire(self._ended.pop())

    def unused_slots(self) -> int:
        used = sum(min(sequence.length, sequence.room) for sequence in self.running)
        held = (self.pool.pages - self.pool.available) * self.policy.page_size
        return held - used * len(self.tables.windows)

    def _peak_pages(self, sequence: Sequence, stride: int) -> int:
        return self.tables.pages_needed(self._reserved, 1)


def make_scheduler(policy: Policy, windows: tuple[int | None, ...] = (None,)) -> Scheduler:
    return (StaticScheduler if policy.batching == "static" else Scheduler)(policy, windows)
