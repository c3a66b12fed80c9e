"""Keys of pages and of whole answers, and the cache of those answers."""

import hashlib
import json
from collections import OrderedDict
from collections.abc import Sequence
from functools import lru_cache
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

_Answer = TypeVar("_Answer")
_KEPT_ANSWERS = 1 << 16
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def digest(*parts: object) -> int:
    """JSON marks where each part ends, so no two different lists of parts are written alike."""
    return int.from_bytes(hashlib.blake2b(json.dumps(parts).encode(), digest_size=16).digest())


def page_keys(
    tokens: Sequence[int], page_size: int, adapter: str = "", known: Sequence[int] = ()
) -> list[int]:
    """One for each full page. Each covers its page, all the pages before it, and the adapter."""
    keys = list(known)
    for start in range(len(keys) * page_size, len(tokens) - page_size + 1, page_size):
        keys.append(digest(keys[-1] if keys else adapter, tokens[start : start + page_size]))
    return keys


def block_page_keys(blocks: NDArray[np.int64], block_tokens: int, prompt: int, page_size: int) -> list[int]:
    """The same for a trace, which names the content of a prompt's leading blocks and not its tokens."""
    tokens = min(prompt, len(blocks) * block_tokens)
    return _block_page_keys(blocks.tobytes(), block_tokens, tokens // page_size, page_size)


@lru_cache(maxsize=32)  # most prompts start with one of a few system prompts
def _block_page_keys(ids: bytes, block_tokens: int, pages: int, page_size: int) -> list[int]:
    blocks = np.frombuffer(ids, np.uint64)
    places = np.arange(1, len(blocks) + 1, dtype=np.uint64)
    chained = _scramble(_scramble(blocks) + places * _GOLDEN).cumsum()
    ends = np.arange(1, pages + 1) * page_size
    # A block's pages get keys that count up, which a dict finds far sooner than scattered ones.
    keys: list[int] = (chained[(ends - 1) // block_tokens] + np.arange(pages, dtype=np.uint64)).tolist()
    return keys


def _scramble(numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Near numbers land far apart, and no two land together."""
    for _ in range(2):
        numbers = (numbers ^ (numbers >> np.uint64(31))) * _GOLDEN
    return numbers ^ (numbers >> np.uint64(31))


class ResultCache(Generic[_Answer]):
    """Whole answers, each for `ttl` seconds from when it was finished. The oldest make way."""

    def __init__(self, ttl: float) -> None:
        self.ttl = ttl
        self._entries: OrderedDict[int, tuple[float, _Answer]] = OrderedDict()

    def key(self, *parts: object) -> int:
        """`parts` are all that the answer depends on."""
        return digest(*parts)

    def get(self, key: int, now: float) -> _Answer | None:
        entry = self._entries.get(key)
        return entry[1] if entry and entry[0] <= now < entry[0] + self.ttl else None

    def put(self, key: int, answer: _Answer, now: float) -> None:
        if self.ttl and self.get(key, now) is None:
            self._entries.pop(key, None)
            self._entries[key] = now, answer
            if len(self._entries) > _KEPT_ANSWERS:
                self._entries.popitem(last=False)
