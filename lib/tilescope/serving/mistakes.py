"""Known mistakes in serving, for the museum. Each function stands in for one right one, which it names."""

from collections.abc import Sequence as Listed

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray

from tilescope.serving.block_tables import BlockTables
from tilescope.serving.classes import RequestClass, class_named
from tilescope.serving.keys import digest, page_keys
from tilescope.serving.sampling import Probabilities, Sampling
from tilescope.serving.scheduler import Scheduler
from tilescope.serving.sequence import Batch, Chunk, Sequence


def never_free(scheduler: Scheduler, sequence: Sequence) -> None:
    """For `Scheduler.retire`: the sequence is forgotten, and its pages with it."""
    sequence.tables = []


def prompts_only(scheduler: Scheduler, batch: Batch, budget: int) -> int:
    """For `Scheduler.continue_running`: only a sequence with some prompt left gets a turn."""
    for sequence in scheduler.running:
        tokens = min(sequence.prompt - sequence.computed, budget)
        if tokens and scheduler.tables.grow(sequence, sequence.computed + tokens, batch.copies):
            batch.chunks.append(Chunk(sequence, tokens))
            budget -= tokens
    return budget


def refuse_nothing(scheduler: Scheduler, sequence: Sequence) -> str:
    """For `Scheduler.refusal`: whatever does not fit now is taken to fit later."""
    return ""


def rate_on_hits(scheduler: Scheduler, prompt: int, reused: int) -> None:
    """For `Scheduler.count_reuse`: a miss is counted, but the rate is worked out only after a hit."""
    scheduler.prompt_tokens += prompt
    if reused:
        scheduler.reused_tokens += reused
        scheduler.hit_rate = scheduler.reused_tokens / scheduler.prompt_tokens


def from_row_zero(tables: BlockTables, table: list[int], start: int, end: int) -> list[int]:
    """For `BlockTables.slots`: each write finds the right page, and starts at its first row."""
    size = tables.page_size
    return [table[at // size] * size + at - max(start, at - at % size) for at in range(start, end)]


def consecutive_slots(tables: BlockTables, table: list[int], start: int, end: int) -> list[int]:
    """For `BlockTables.slots`: only the first token is looked up in the table."""
    first = table[start // tables.page_size] * tables.page_size + start % tables.page_size
    return list(range(first, first + end - start))


def reuse_everything(tables: BlockTables, sequence: Sequence) -> int:
    """For `BlockTables.reusable_pages`: even the page that holds the last token."""
    return len(sequence.keys)


def whole_prompt_keys(tokens: Listed[int], page_size: int, adapter: str = "") -> list[int]:
    """For `page_keys`: one hash of the whole prompt names all its pages."""
    return [digest(adapter, tokens, page) for page in range(len(tokens) // page_size)]


def keys_without_adapter(tokens: Listed[int], page_size: int, adapter: str = "") -> list[int]:
    """For `page_keys`: the tokens are hashed, but not the weights that turned them into keys and values."""
    return page_keys(tokens, page_size)


def joined_key(*parts: object) -> int:
    """For `ResultCache.key`: the parts are joined by a mark that they may hold themselves."""
    return digest("||".join(map(str, parts)))


def route_by_name(
    names: Listed[str], named: ArrayLike, prompts: ArrayLike, classes: Listed[RequestClass]
) -> NDArray[np.int16]:
    """For `route`: a class's max_prompt is declared, and never read."""
    return np.array([class_named(classes, name) for name in names], np.int16).take(np.asarray(named))


def verify_as_sketched(
    drafted: Listed[int],
    draft: Listed[Probabilities],
    target: Listed[Probabilities],
    sampling: Sampling,
    random: Generator,
) -> list[int]:
    """For `verify`: both probabilities are the target's, one position apart, and the draft's are not used."""
    for place, token in enumerate(drafted):
        if random.random() * target[place][token] >= target[place + 1][token]:
            return [*drafted[:place], sampling.pick(target[place], random)]
    return [*drafted, sampling.pick(target[len(drafted)], random)]


def resample_the_target(
    drafted: Listed[int],
    draft: Listed[Probabilities],
    target: Listed[Probabilities],
    sampling: Sampling,
    random: Generator,
) -> list[int]:
    """For `verify`: the test is right, but a rejection draws from p, and not from what p has over q."""
    for place, token in enumerate(drafted):
        if random.random() * draft[place][token] >= target[place][token]:
            return [*drafted[:place], sampling.pick(target[place], random)]
    return [*drafted, sampling.pick(target[len(drafted)], random)]
