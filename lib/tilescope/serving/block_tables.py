"""Block tables: how sequences take, share, copy and give back the pool's pages."""

from itertools import count, takewhile

from tilescope.serving.pool import BlockPool
from tilescope.serving.sequence import Sequence

_PRIVATE_KEYS = 1 << 128  # above any content's key
_GROUP = 3 << 160  # added to a key for each group of layers, since their pages hold different values


class BlockTables:
    """A sequence has one table for each entry of `windows`: a group of layers, all equally large.

    A group with a window gives back the pages that fall out of it.
    """

    def __init__(
        self, pages: int, page_size: int, windows: tuple[int | None, ...], prefix_cache: bool
    ) -> None:
        self.pool = BlockPool(pages * len(windows))
        self.page_size, self.windows, self.prefix_cache = page_size, windows, prefix_cache
        self.slides = any(windows)
        self._private_keys = count(_PRIVATE_KEYS)

    def pages_needed(self, tokens: int, stride: int) -> int:
        """The most that a sequence holds on its way to `tokens`, in steps of up to `stride`."""
        size, whole = self.page_size, -(-tokens // self.page_size)
        if not self.slides:
            return whole * len(self.windows)
        return sum(
            whole if window is None else min(whole, -(-(window + stride - 2) // size) + 1)
            for window in self.windows
        )

    def reusable_pages(self, sequence: Sequence) -> int:
        """Leading pages that may come from the cache. The last token is computed, for its logits."""
        return min(len(sequence.keys), (sequence.length - 1) // self.page_size)

    def cached_pages(self, sequence: Sequence) -> int:
        """The longest prefix of which each group still has all the pages that the next token sees."""
        keys, known = sequence.keys, self.pool.page_of
        if not keys or not self.prefix_cache:
            return 0
        pages = self.reusable_pages(sequence)
        for group, window in enumerate(self.windows):
            if window is None:
                pages = len([*takewhile(known.__contains__, _in_group(keys[:pages], group))])
        if not self.slides:
            return pages
        # A window needs only the pages that it sees. A missing one shortens the prefix, and moves the window.
        sliding = [(group, window) for group, window in enumerate(self.windows) if window]
        page = pages - 1
        while page >= 0:
            seeing = [
                group for group, window in sliding if page >= self._unseen(pages * self.page_size, window)
            ]
            if not seeing:
                break
            if any(keys[page] + group * _GROUP not in known for group in seeing):
                pages = page
            page -= 1
        return pages

    def start(self, sequence: Sequence) -> bool:
        """Gives it its cached prefix, if the pool then has room for the rest of the tokens it has."""
        pool, pages = self.pool, self.cached_pages(sequence)
        reused = pages * self.page_size
        dropped = [self._unseen(reused, window) for window in self.windows]
        found = [
            [*map(pool.page_of.__getitem__, _in_group(sequence.keys[first:pages], group))]
            for group, first in enumerate(dropped)
        ]
        short = self.pages_needed(sequence.length, sequence.stride) - pool.available
        if short > 0 and short > sum([len(table) - pool.count_cached(table) for table in found]):
            return False
        for table in found:
            pool.share(table)
        sequence.tables = [[-1] * first + table for first, table in zip(dropped, found, strict=True)]
        sequence.dropped, sequence.published = dropped, pages
        sequence.computed = sequence.room = reused
        return True

    def grow(self, sequence: Sequence, end: int, copies: list[tuple[int, int]]) -> bool:
        """Makes the slots up to `end` the sequence's own to write, or returns False and changes nothing."""
        pool, tables, size = self.pool, sequence.tables, self.page_size
        held = len(tables[0])
        missing = -(-end // size) - held
        if sequence.room < held * size and not self._unshare(sequence, missing, copies):
            return False
        if missing * len(tables) > pool.available:
            return False
        for table in tables:
            table += pool.allocate(missing)
        sequence.room = (held + missing) * size
        if sequence.published < len(sequence.keys):
            # A step writes all its keys before it reads any, so its own batch may already share these.
            self._publish(sequence, min(end, sequence.length))
        return True

    def fork(self, parent: Sequence, child: Sequence) -> None:
        """The child shares all the parent's pages."""
        for table, first in zip(parent.tables, parent.dropped, strict=True):
            self.pool.share(table[first:])
        child.tables, child.dropped = [list(table) for table in parent.tables], list(parent.dropped)
        child.published = min(parent.published, len(child.keys))
        child.computed = child.room = parent.room = parent.computed  # the next write finds the page shared

    def roll_back(self, sequence: Sequence) -> None:
        """Gives back the pages that held only rejected draft tokens."""
        kept = -(-sequence.computed // self.page_size)
        if kept < len(sequence.tables[0]):
            for table in sequence.tables:
                self.pool.release(table[kept:])
                del table[kept:]
            sequence.room = kept * self.page_size

    def slide(self, sequence: Sequence) -> None:
        """Gives back the pages that no later token will see."""
        for group, window in enumerate(self.windows):
            first, unseen = sequence.dropped[group], self._unseen(sequence.computed, window)
            if unseen > first:
                self._publish(sequence, sequence.computed)
                table = sequence.tables[group]
                self.pool.release(table[first:unseen])
                table[first:unseen] = [-1] * (unseen - first)
                sequence.dropped[group] = unseen

    def release(self, sequence: Sequence) -> None:
        """Gives back all its pages. Full ones with a key stay cached."""
        self._publish(sequence, sequence.computed)
        pool, keyed = self.pool, len(sequence.keys)
        cacheable = min(sequence.cacheable, sequence.computed // self.page_size)
        for table, first in zip(sequence.tables, sequence.dropped, strict=True):
            if cacheable > keyed:
                pool.release(table[cacheable:])
                pool.release_unwanted(table[keyed:cacheable])
                del table[keyed:]
            pool.release(table[first:])
        sequence.tables, sequence.dropped, sequence.room = [], [], 0

    def name_pages(self, sequence: Sequence) -> None:
        """A trace does not say what most pages hold. These keys let a sequence find its own again."""
        unnamed = sequence.computed // self.page_size - len(sequence.keys)
        sequence.keys = sequence.keys + [next(self._private_keys) for _ in range(unnamed)]

    def slots(self, table: list[int], start: int, end: int) -> list[int]:
        """Where the tokens at these positions are stored."""
        size = self.page_size
        return [table[position // size] * size + position % size for position in range(start, end)]

    def _unseen(self, position: int, window: int | None) -> int:
        """Leading pages that lie wholly before the window of the token at `position`."""
        return 0 if window is None else max(0, position + 1 - window) // self.page_size

    def _unshare(self, sequence: Sequence, missing: int, copies: list[tuple[int, int]]) -> bool:
        """Copy on write, of the part-filled page that a fork shares."""
        pool = self.pool
        shared = [table for table in sequence.tables if pool.sharers[table[-1]]]
        if len(shared) + missing * len(sequence.tables) > pool.available:
            return False
        for table in shared:
            source, (table[-1],) = table[-1], pool.allocate(1)
            copies.append((source, table[-1]))
            pool.release([source])
        return True

    def _publish(self, sequence: Sequence, tokens: int) -> None:
        full = min(tokens // self.page_size, len(sequence.keys))
        if self.prefix_cache and full > sequence.published:
            for group, table in enumerate(sequence.tables):
                first = max(sequence.published, sequence.dropped[group])
                self.pool.publish(table[first:full], _in_group(sequence.keys[first:full], group))
            sequence.published = full


def _in_group(keys: list[int], group: int) -> list[int]:
    return [key + group * _GROUP for key in keys] if group else keys
