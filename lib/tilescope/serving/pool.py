"""The block pool: which pages are free, who holds the others, and which can be found again by content."""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import islice

PAGE_STATES = ("free", "cached", "live", "shared")
_NO_KEY = -1


class BlockPool:
    """A page is free; or live, with one holder; or shared, with more; or cached: no holder, but a key.

    Cached pages are given out once no free one is left, the least recently used first.
    """

    def __init__(self, pages: int) -> None:
        self.pages = pages
        self.available = pages  # free or cached
        self.shared = 0
        self.ref_counts: list[int] = []  # of the pages used so far, so that a vast pool costs nothing
        self.page_of: dict[int, int] = {}  # by key
        self._key_of: list[int] = []
        self._free: list[int] = []
        self._cached: OrderedDict[int, None] = OrderedDict()

    def counts(self) -> tuple[int, int, int, int]:
        """Of pages in each of PAGE_STATES."""
        cached = len(self._cached)
        return self.available - cached, cached, self.pages - self.available - self.shared, self.shared

    def states(self) -> list[int]:
        """The place in PAGE_STATES of each page used so far."""
        return [
            min(count, 2) + 1 if count else int(page in self._cached)
            for page, count in enumerate(self.ref_counts)
        ]

    def allocate(self, count: int) -> list[int]:
        """The caller has checked that this many are `available`."""
        free, ref_counts = self._free, self.ref_counts
        if len(free) < count:
            self._refill(count - len(free))
        kept = len(free) - count
        pages = free[kept:]
        del free[kept:]
        pages.reverse()
        for page in pages:
            ref_counts[page] = 1
        self.available -= count
        return pages

    def share(self, pages: Iterable[int]) -> None:
        """Adds a holder to pages that are live or cached."""
        ref_counts = self.ref_counts
        for page in pages:
            holders = ref_counts[page] = ref_counts[page] + 1
            if holders == 1:
                del self._cached[page]
                self.available -= 1
            elif holders == 2:
                self.shared += 1

    def release(self, pages: list[int]) -> None:
        """From the last page back, so that the start of a prefix stays cached longest."""
        ref_counts, key_of, free, still_held = self.ref_counts, self._key_of, self._free, 0
        for page in reversed(pages):
            holders = ref_counts[page] = ref_counts[page] - 1
            if holders:
                still_held += 1
                self.shared -= holders == 1
            elif key_of[page] == _NO_KEY:
                free.append(page)
            else:
                self._cached[page] = None
        self.available += len(pages) - still_held

    def publish(self, pages: Iterable[int], keys: Iterable[int]) -> None:
        """Makes full pages findable. If two pages have one content, the first keeps the key."""
        page_of, key_of = self.page_of, self._key_of
        for page, key in zip(pages, keys, strict=True):
            if key_of[page] == _NO_KEY and page_of.setdefault(key, page) == page:
                key_of[page] = key

    def _refill(self, missing: int) -> None:
        used = len(self.ref_counts)
        fresh = min(missing, self.pages - used)
        self.ref_counts += [0] * fresh
        self._key_of += [_NO_KEY] * fresh
        cached, page_of, key_of = self._cached, self.page_of, self._key_of
        evicted = list(islice(cached, missing - fresh))
        for page in evicted:
            del cached[page], page_of[key_of[page]]
            key_of[page] = _NO_KEY
        self._free[:0] = [*reversed(evicted), *reversed(range(used, used + fresh))]
