"""The block pool: which pages are free, who holds the others, and which can be found again by content."""

from collections import OrderedDict
from collections.abc import Iterable

PAGE_STATES = ("free", "cached", "live", "shared")
_FREE, _CACHED, _LIVE, _SHARED = range(len(PAGE_STATES))
_NO_KEY = -1


class BlockPool:
    """A page is free; or live, with one holder; or shared, with more; or cached: no holder, but content.

    Cached pages are given out once no free one is left, the least recently used first. The lists cover
    only the pages used so far, so that a vast pool costs nothing.
    """

    def __init__(self, pages: int) -> None:
        self.pages = pages
        self.available = pages  # free or cached
        self.shared = 0
        self.sharers: list[int] = []  # a page's reference count, less its first holder
        self.page_of: dict[int, int] = {}  # by key
        self._key_of: list[int] = []
        self._free: list[int] = []  # the next to be given out comes last
        self._cached: OrderedDict[int, list[int] | None] = OrderedDict()  # or a run, under its first page

    def counts(self) -> tuple[int, int, int, int]:
        """The number of pages in each of PAGE_STATES."""
        free = len(self._free) + self.pages - len(self.sharers)
        return free, self.available - free, self.pages - self.available - self.shared, self.shared

    def states(self) -> list[int]:
        """The place in PAGE_STATES of each page used so far."""
        states = [_SHARED if sharers else _LIVE for sharers in self.sharers]
        for state, pages in ((_FREE, self._free), (_CACHED, self.cached())):
            for page in pages:
                states[page] = state
        return states

    def cached(self) -> list[int]:
        """The cached pages, in the order in which they would be given out."""
        return [page for first, run in self._cached.items() for page in reversed(run or [first])]

    def count_cached(self, pages: list[int]) -> int:
        """How many of these nobody holds, so that sharing them leaves fewer `available`."""
        return sum(map(self._cached.__contains__, pages))

    def allocate(self, count: int) -> list[int]:
        """Takes pages for one holder. The caller has checked that this many are `available`."""
        free = self._free
        if len(free) < count:
            self._refill(count - len(free))
        self.available -= count
        if count == 1:
            return [free.pop()]
        kept = len(free) - count
        pages = free[kept:]
        del free[kept:]
        pages.reverse()
        return pages

    def share(self, pages: Iterable[int]) -> None:
        """Adds a holder to pages that are held or cached."""
        sharers, cached = self.sharers, self._cached
        for page in pages:
            if page in cached:
                del cached[page]
                self.available -= 1
            else:
                self.shared += not sharers[page]
                sharers[page] += 1

    def release(self, pages: list[int]) -> None:
        """Takes a holder from each, from the last back, so that a prefix's start stays cached longest."""
        self.available += len(pages)
        if not self.page_of and not self.shared:  # so all of them become free
            self._free += reversed(pages)
            return
        sharers, key_of, free, cached = self.sharers, self._key_of, self._free, self._cached
        for page in reversed(pages):
            if sharers[page]:
                sharers[page] -= 1
                self.shared -= not sharers[page]
                self.available -= 1
            elif key_of[page] == _NO_KEY:
                free.append(page)
            else:
                cached[page] = None

    def release_unwanted(self, pages: list[int]) -> None:
        """As `publish` and `release`, at once, for unshared pages whose content nobody will ask for."""
        self.available += len(pages)
        self._cached[pages[0]] = pages

    def publish(self, pages: Iterable[int], keys: Iterable[int]) -> None:
        """Makes full pages findable. If two pages have one content, the first keeps the key."""
        page_of, key_of = self.page_of, self._key_of
        for page, key in zip(pages, keys, strict=True):
            if key_of[page] == _NO_KEY and page_of.setdefault(key, page) == page:
                key_of[page] = key

    def _refill(self, missing: int) -> None:
        """Adds to the free list: pages that were never used, and then evicted ones."""
        cached, page_of, key_of = self._cached, self.page_of, self._key_of
        found: list[int] = []
        if (used := len(key_of)) < self.pages:
            found += range(used, min(used + missing, self.pages))
            self.sharers += [0] * len(found)
            key_of += [_NO_KEY] * len(found)
            missing -= len(found)
        while missing:
            page, run = cached.popitem(False)
            if run is None:
                del page_of[key_of[page]]
                key_of[page] = _NO_KEY
                found.append(page)
                missing -= 1
                continue
            taken = run[-missing:]
            found += reversed(taken)
            del run[-missing:]
            missing -= len(taken)
            if run:
                cached[page] = run
                cached.move_to_end(page, last=False)
        found.reverse()
        self._free[:0] = found
