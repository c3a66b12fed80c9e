import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tilescope.serving.keys import ResultCache, page_keys
from tilescope.serving.pool import BlockPool
from tilescope.serving.scheduler import Scheduler, make_scheduler
from tilescope.serving.sequence import Sequence
from tilescope.serving.settings import Policy


def sequence(tokens, output=1, page_size=4, adapter="", **more):
    tokens = list(tokens)
    return Sequence(0, len(tokens), len(tokens) + output, page_keys(tokens, page_size, adapter), **more)


def drain(scheduler):
    finished = []
    while scheduler.busy:
        batch = scheduler.schedule()
        assert batch.everything()
        finished += scheduler.complete(batch)
    return finished


def test_draft_tokens_follow_the_table_onto_a_new_page():
    scheduler = Scheduler(Policy(pages=6, page_size=4))
    taken = scheduler.pool.allocate(6)
    scheduler.pool.release([5, 2])
    scheduler.add(drafting := sequence(range(3), output=9, draft_tokens=2))
    scheduler.complete(scheduler.schedule())
    assert (taken, drafting.tables) == ([0, 1, 2, 3, 4, 5], [[5]])

    batch = scheduler.schedule()
    assert drafting.tables == [[5, 2]]
    assert scheduler.tables.slots(drafting.tables[0], 3, batch.chunks[0].end) == [23, 8, 9]
    scheduler.complete(batch)  # with the whole draft rejected
    assert (drafting.tables, scheduler.pool.available) == ([[5]], 1)


@pytest.mark.parametrize(("adapter", "reused"), [("", 4), ("other", 0)])
def test_a_prompt_sent_twice_still_computes_a_token(adapter, reused):
    scheduler = Scheduler(Policy(pages=8, page_size=4))
    scheduler.add(sequence(range(8)))
    drain(scheduler)
    scheduler.add(again := sequence(range(8), adapter=adapter))
    assert scheduler.schedule().chunks[0].tokens == 8 - reused
    assert (again.reused, scheduler.hit_rate) == (reused, reused / 16)


def test_a_page_is_reused_only_after_the_same_earlier_pages():
    assert page_keys([1, 2, 7, 8], 2)[1] != page_keys([3, 4, 7, 8], 2)[1]
    assert page_keys([1, 2, 7, 8, 9], 2) == page_keys([1, 2, 7, 8], 2, known=page_keys([1, 2], 2))


def test_a_request_that_can_never_fit_is_refused_and_the_next_finishes():
    scheduler = Scheduler(Policy(pages=2, page_size=4))
    assert scheduler.add(sequence(range(9))) == "it needs 3 pages of 4 tokens, and the pool has 2"
    assert "3 pages" in scheduler.add(sequence(range(2), output=8))
    fitting = [sequence(range(2)), sequence(range(8)), sequence(range(2), output=7)]
    assert [scheduler.add(one) for one in fitting] == ["", "", ""]
    assert drain(scheduler) == fitting


def test_decodes_and_prompt_chunks_share_the_token_budget():
    scheduler = Scheduler(Policy(pages=64, page_size=4, max_tokens=8))
    scheduler.add(sequence(range(3), output=9))
    scheduler.add(sequence(range(50, 70), output=2))
    sizes = []
    for _ in range(5):
        batch = scheduler.schedule()
        sizes.append([chunk.tokens for chunk in batch.everything()])
        scheduler.complete(batch)
    assert sizes == [[3, 5], [1, 7], [1, 7], [1, 1], [1, 1]]


def test_the_least_recently_used_page_goes_first_and_a_prefix_from_its_end():
    pool = BlockPool(4)
    for keys in ([10, 11], [20, 21]):
        pool.publish(pages := pool.allocate(2), keys)
        pool.release(pages)
    pool.share([pool.page_of[10]])
    pool.release([pool.page_of[10]])
    pool.allocate(2)
    assert set(pool.page_of) == {10, 20}


def test_a_window_lets_a_long_sequence_run_in_a_small_pool():
    scheduler = Scheduler(Policy(pages=4, page_size=4), (8,))
    assert scheduler.add(long := sequence(range(100), output=100)) == ""
    assert drain(scheduler) == [long]
    assert "needs 50 pages" in Scheduler(Policy(pages=4, page_size=4)).add(sequence(range(100), output=100))


def test_a_static_batch_keeps_its_caches_and_its_door_shut_until_all_end():
    scheduler = make_scheduler(Policy(batching="static", pages=8, page_size=4, max_context=17))
    short, long, late = (sequence(range(3), output) for output in (1, 6, 1))
    for one in (short, long, late):
        scheduler.add(one)
    assert scheduler.complete(scheduler.schedule()) == [short]
    assert (scheduler.pool.available, scheduler.unused_slots()) == (0, 32 - 4)
    assert drain(scheduler) == [long, late]
    assert scheduler.pool.available == 8


def test_results_expire_and_no_two_pairs_share_a_key():
    results = ResultCache(ttl=10)
    assert results.key("a||b", "c") != results.key("a", "b||c")
    results.put(key := results.key("a", "b"), "answer", now=5)
    assert [results.get(key, now) for now in (4, 5, 14.9, 15)] == [None, "answer", "answer", None]


class Serving(RuleBasedStateMachine):
    """Stands in for a model: each slot holds the tokens up to its own, and every read checks that."""

    @initialize(
        pages=st.integers(2, 12),
        page_size=st.sampled_from([1, 2, 4]),
        max_tokens=st.sampled_from([1, 3, 7, 64]),
        max_seqs=st.sampled_from([1, 3, 8]),
        windows=st.sampled_from([(None,), (None,), (1,), (5,), (3, None), (2, 6, None)]),
        batching=st.sampled_from(["continuous"] * 5 + ["static"]),
    )
    def start(self, windows, **policy):
        self.scheduler = make_scheduler(Policy(max_context=24, **policy), windows)
        self.size, self.windows, self.memory, self.tokens = policy["page_size"], windows, {}, {}

    @rule(
        stem=st.integers(0, 9),
        tail=st.lists(st.integers(0, 1), min_size=1, max_size=5),
        output=st.integers(1, 9),
        drafts=st.sampled_from([0, 0, 3]),
        samples=st.sampled_from([1, 1, 3]),
    )
    def add(self, stem, tail, output, drafts, samples):
        tokens = [7] * stem + tail
        drafts *= self.scheduler.policy.batching == "continuous"
        first, *first.forks = family = [
            sequence(tokens, output, self.size, draft_tokens=drafts) for _ in range(samples)
        ]
        if not self.scheduler.add(first):
            self.tokens |= {one: list(tokens) for one in family}

    @precondition(lambda self: self.scheduler.busy)
    @rule(luck=st.integers(0, 99), times=st.integers(1, 6))
    def steps(self, luck, times):
        for turn in range(times):
            if self.scheduler.busy:
                self.step(luck + turn)
                self.pages_add_up()

    def step(self, luck):
        scheduler, memory, size = self.scheduler, self.memory, self.size
        batch = scheduler.schedule()
        if luck % 2 and not batch.chunks:
            scheduler.repeat(batch, scheduler.steady_steps(batch))
        chunks = batch.everything()
        assert 0 < sum(chunk.tokens for chunk in chunks) <= scheduler.policy.max_tokens
        assert len(scheduler.running) <= scheduler.policy.max_seqs
        memory |= {
            to * size + row: memory.get(source * size + row)
            for source, to in batch.copies
            for row in range(size)
        }

        written, reads = set(), []
        for place, chunk in enumerate(chunks):
            one, end = chunk.sequence, chunk.end + batch.steps - 1
            chunk.accepted = luck % (chunk.drafts + 1)
            self.tokens[one] += [(luck + place) % 2] * (chunk.accepted + batch.steps - 1)
            fed = self.tokens[one] + ["rejected"] * chunk.drafts
            for group, (table, window) in enumerate(zip(one.tables, self.windows, strict=True)):
                first = max(0, one.computed + 1 - (window or end))
                assert -1 not in table[first // size :]
                for position, slot in enumerate(scheduler.tables.slots(table, first, end), first):
                    reads.append((slot, (group, fed[: position + 1])))
                    if position >= one.computed:
                        assert slot not in written
                        written.add(slot)
                        memory[slot] = reads[-1][1]
            for number, sample in enumerate((one, *one.forks) if chunk.sampled else ()):
                self.tokens[sample].append((luck + number) % 2)
                sample.keys = page_keys(self.tokens[sample], size)
        assert all(memory.get(slot) == content for slot, content in reads)
        for one in scheduler.complete(batch):
            assert len(self.tokens.pop(one)) == one.limit

    @invariant()
    def pages_add_up(self):
        scheduler, pool = self.scheduler, self.scheduler.pool
        holders = [0] * pool.pages
        for one in (*scheduler.running, *getattr(scheduler, "_ended", ())):
            held = [page for table in one.tables for page in table if page >= 0]
            assert len(set(held)) == len(held)
            for page in held:
                holders[page] += 1
        used = len(pool.sharers)
        assert [max(count - 1, 0) for count in holders] == pool.sharers + [0] * (pool.pages - used)
        assert not any(holders[used:])
        assert sorted([*pool._free, *pool._cached]) == [page for page in range(used) if not holders[page]]
        free, cached, live, shared = pool.counts()
        assert (free + cached, live, shared) == (
            holders.count(0),
            holders.count(1),
            sum(n > 1 for n in holders),
        )

    def teardown(self):
        if hasattr(self, "scheduler"):
            for luck in range(100_000):
                if not self.scheduler.busy:
                    break
                self.step(luck)
            assert not self.tokens
            assert self.scheduler.pool.available == self.scheduler.pool.pages


TestNoPageIsLeakedOrOwnedTwice = Serving.TestCase
TestNoPageIsLeakedOrOwnedTwice.settings = settings(max_examples=150, stateful_step_count=25)
