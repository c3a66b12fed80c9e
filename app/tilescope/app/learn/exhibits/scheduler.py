"""Mistakes in a scheduler. Each runs the real one, with a single function replaced."""

from collections.abc import Callable, Iterator
from collections.abc import Sequence as Listed
from typing import Any

from tilescope.app.blocks import Block
from tilescope.app.learn.exhibit import Exhibit
from tilescope.app.serve.trials import (
    OWN_PAGES,
    Run,
    Trial,
    count_finished,
    last_reuse,
    last_slots,
    pool_mark,
    reuse_mark,
    slot_mark,
)
from tilescope.serving import mistakes

_VLLM = "https://github.com/vllm-project/vllm/"


def _scheduled(
    trial: Trial,
    mark: Callable[[Run], Iterator[Block]],
    result: Callable[[Run], str],
    reports: Listed[str] = (),
    **words: Any,
) -> Exhibit:
    return Exhibit(
        room="Scheduler", mark=lambda on: mark(trial.run(on)), smallest=lambda on: result(trial.run(on)),
        faulty_code=trial.faulty, reports=tuple(reports), **words,
    )  # fmt: skip


EXHIBITS = [
    _scheduled(
        Trial("retire", mistakes.never_free, [range(start, start + 6) for start in (0, 10, 20)], 2, pages=4),
        pool_mark,
        count_finished,
        name="pages_never_freed",
        title="Pages are never freed",
        story=(
            "Pages are taken when they are first written, and nothing gives them back. The server works "
            "until the pool is used up, and then waits for ever."
        ),
        smallest_input="A pool of 4 pages, and three requests in turn that each need 2.",
        hidden_by="A test's pool is far larger than its few requests need.",
        fix=(
            "Count each page's holders. When the last lets go, the page goes back to the free list or "
            "into the prefix cache."
        ),
    ),
    _scheduled(
        Trial("slots", mistakes.from_row_zero, [range(3)], 4, order=OWN_PAGES),
        slot_mark,
        last_slots,
        name="row_zero",
        title="Every write starts at row 0",
        story=(
            "A write finds the right page and starts at its top. Each decoded token then lands on the "
            "first token of its page, and attention reads rows that were never written."
        ),
        smallest_input="Pages of 4, the table [5, 2] and 3 tokens stored. Three more come, one at a time.",
        hidden_by="A prompt is written in one go from position 0, so a test with no decode step passes.",
        fix="Write by slot: table[position // page_size] * page_size + position % page_size.",
    ),
    _scheduled(
        Trial("slots", mistakes.consecutive_slots, [range(3)], 4, drafts=2, order=OWN_PAGES),
        slot_mark,
        last_slots,
        ["https://github.com/huggingface/text-generation-inference/pull/2711", _VLLM + "pull/16370"],
        name="draft_slots",
        title="Draft tokens run off their page",
        story=(
            "Decoding wrote one token a step, so one look-up was enough. With a draft, several tokens "
            "follow that slot in memory, into a page that is somebody else's."
        ),
        smallest_input="Pages of 4, the table [5, 2] and 3 tokens stored. Three more come in one step.",
        hidden_by=(
            "In a fresh pool a sequence's pages lie side by side, so the next slot is also the right one."
        ),
        fix="Take pages for the whole draft first, and look up every position in the table.",
    ),
    _scheduled(
        Trial("continue_running", mistakes.prompts_only, [range(6)], 5),
        pool_mark,
        count_finished,
        name="no_decode",
        title="The decode step is missing",
        story=(
            "Requests join the batch and their prompts are read, but no later step makes room for their "
            "next token. Each gets one token, and holds its pages for ever."
        ),
        smallest_input="One request with a prompt of 6 tokens, which asks for 5.",
        hidden_by="A test that asks for one token, or looks only at the first batch, passes.",
        fix=(
            "In each step, give every running sequence its token first. Prompts share what is left of the "
            "budget."
        ),
    ),
    _scheduled(
        Trial("refusal", mistakes.refuse_nothing, [range(9), range(2)], pages=2),
        pool_mark,
        count_finished,
        [_VLLM + "issues/39734"],
        name="never_fits",
        title="A request that can never fit blocks the queue",
        story=(
            "The first request in the queue waits for pages, and all the others wait behind it. If it "
            "needs more than the whole pool, nothing ever runs."
        ),
        smallest_input="A pool of two pages of 4. Prompts of 9 and then 2 tokens.",
        hidden_by="Test prompts are short, and the pool is sized for them.",
        fix="Refuse such a request when it arrives, and say why.",
    ),
    _scheduled(
        Trial("reusable_pages", mistakes.reuse_everything, [range(8)] * 2),
        reuse_mark,
        last_reuse,
        ["https://github.com/GeeeekExplorer/nano-vllm/issues/114"],
        name="whole_prompt_hit",
        title="The whole prompt is found in the cache",
        story=(
            "The cache holds keys and values, but not logits. If every token of a prompt is reused, the "
            "step has no token to compute, and nothing to sample from."
        ),
        smallest_input="Pages of 4, and one prompt of 8 tokens sent twice.",
        hidden_by="It needs a repeated prompt whose length is a multiple of the page size.",
        fix="Never reuse the page that holds the last token.",
    ),
    _scheduled(
        Trial("page_keys", mistakes.keys_without_adapter, [range(9)] * 2, adapters=["legal", "medical"]),
        reuse_mark,
        last_reuse,
        [_VLLM + "issues/30320", _VLLM + "issues/3264"],
        name="key_without_adapter",
        title="A page's key leaves out the adapter",
        story=(
            "The same tokens give other keys and values under other weights. The second request reads the "
            "first one's pages, and answers a little wrongly with no error."
        ),
        smallest_input="One prompt of 9 tokens, sent under two adapters.",
        hidden_by="Tests use one adapter, or other prompts for each.",
        fix="Start the chain of hashes from everything besides the tokens that changes a page's content.",
    ),
    _scheduled(
        Trial("page_keys", mistakes.whole_prompt_keys, [[*range(8), ending] for ending in (50, 51, 52)]),
        reuse_mark,
        last_reuse,
        name="whole_prompt_key",
        title="The cache knows only whole prompts",
        story=(
            "One hash of the whole prompt finds its cache. Real prompts share a long start and differ at "
            "the end, so they never hit."
        ),
        smallest_input="Pages of 4. Prompts of 9 tokens, which differ only in the last.",
        hidden_by="The usual test of a cache sends the very same prompt twice.",
        fix="Give each full page a key made from its tokens and the key of the page before.",
    ),
    _scheduled(
        Trial("count_reuse", mistakes.rate_on_hits, [range(start, start + 9) for start in (0, 0, 20, 40)]),
        reuse_mark,
        lambda run: f"a hit rate of {run.rates[-1]:.0%}",
        name="stale_hit_rate",
        title="The hit rate moves only on a hit",
        story=(
            "A miss leaves the reported rate where it was. A cache that has stopped working keeps its "
            "last good figure."
        ),
        smallest_input="A prompt of 9 tokens, the same again, and then two others.",
        hidden_by="A test of a cache tends to end on the hit.",
        fix="Work the rate out after every look-up.",
    ),
]
