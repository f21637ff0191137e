"""The pool of KV pages: reference counts, the prefix cache, and eviction."""

import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Protocol

from fairlane.engine.kv_cache.eviction import EvictionQueue, Retention, lru

_EVICTION_RUN = 16  # pages taken from one owner before the order of owners is looked at again


class PageOwner:
    """A tenant, with the pages that it computed, whether they are in use or cached."""

    __slots__ = ("cached", "heap_entry", "pages", "tenant", "weight")

    def __init__(self, tenant: str = "") -> None:
        self.tenant = tenant
        self.weight = 1.0
        self.pages = 0
        self.cached = EvictionQueue()
        self.heap_entry = 0  # the number of its current entry in the pool's heap of owners; older ones are stale


_NOBODY = PageOwner()  # of empty pages


class EvictionSink(Protocol):
    def save(self, tenant: str, pages: Sequence[int], block_hashes: Sequence[bytes]) -> None:
        """Called before the pages are reused."""


class CacheWatcher(Protocol):
    def cached(self, owner: PageOwner, expiry: float, pages: list[int]) -> None:
        """These pages have joined their owner's order of eviction."""

    def taken(self, pages: list[int]) -> None:
        """These have left it, if they were in it."""


class PagePool:
    """Every page is in use (it has references), cached (none, but it has a block hash) or empty.

    Eviction takes from the owner that has the most pages for its weight, so a flood evicts its own cache.
    """

    def __init__(
        self, page_count: int, page_tokens: int, retention: Retention = lru, *, pages: Sequence[int] | None = None
    ) -> None:
        """It begins with `pages`, or else with every number below `page_count`."""
        pages = range(page_count) if pages is None else pages
        self.evicted_to: EvictionSink | None = None
        self.watcher: CacheWatcher | None = None
        self.on_uncached: Callable[[list[bytes]], None] | None = None  # told the block hashes that leave the cache
        self.page_count = page_count
        self.page_tokens = page_tokens
        self.capacity = len(pages)  # the others are another model's memory
        self.free_pages = len(pages)  # empty or cached
        self._retention = retention
        self._allocated_total = 0  # eviction's clock
        self._ref_counts = [0] * page_count
        self._expiries = [0.0] * page_count
        self._owners = [_NOBODY] * page_count
        self._block_hashes = [b""] * page_count
        self._page_by_hash: dict[bytes, int] = {}
        self._empty = list(reversed(pages))
        self._owner_heap: list[tuple[float, int, PageOwner]] = []  # (-pages / weight, entry number, owner)
        self._entry_numbers = itertools.count(1)
        self._compact_at = 64
        self._min_eviction = min(_EVICTION_RUN, page_count // 4096)  # ahead of need, where it is too little to miss

    @property
    def used_pages(self) -> int:
        return self.capacity - self.free_pages

    @property
    def empty_pages(self) -> int:
        return len(self._empty)

    def __contains__(self, block_hash: bytes) -> bool:
        return block_hash in self._page_by_hash

    def is_used(self, page: int) -> bool:
        return bool(self._ref_counts[page])

    def is_shared(self, page: int) -> bool:
        return self._ref_counts[page] > 1

    def is_cached(self, page: int) -> bool:
        return bool(self._block_hashes[page])

    def block_hashes(self, pages: Iterable[int]) -> list[bytes]:
        return [self._block_hashes[page] for page in pages]

    def count_pages(self, pages: range) -> tuple[int, int]:
        """Those that are in use, and those that have a block hash."""
        span = slice(pages.start, pages.stop)
        return len(pages) - self._ref_counts[span].count(0), len(pages) - self._block_hashes[span].count(b"")

    def add_pages(self, pages: Sequence[int]) -> None:
        self._empty[:0] = reversed(pages)
        self.capacity += len(pages)
        self.free_pages += len(pages)

    def remove_pages(self, pages: Collection[int]) -> None:
        """None of them may be in use."""
        by_owner: dict[PageOwner, list[int]] = {}
        for page in filter(self.is_cached, pages):
            self._owners[page].cached.remove(page)
            by_owner.setdefault(self._owners[page], []).append(page)
        for owner, cached in by_owner.items():
            self._drop_cached(owner, cached)
        self._empty = [page for page in self._empty if page not in pages]
        self.capacity -= len(pages)
        self.free_pages -= len(pages)

    def find_prefix(self, block_hashes: Iterable[bytes]) -> list[int]:
        """The pages of the longest run of `block_hashes`, from the first, that the pool has."""
        pages = []
        for block_hash in block_hashes:
            if (page := self._page_by_hash.get(block_hash)) is None:
                break
            pages.append(page)
        return pages

    def allocate(self, owner: PageOwner, shared: Sequence[int], new: int) -> list[int] | None:
        """Takes the `shared` pages and `new` more, or nothing if the pool has too few."""
        revived = [page for page in shared if not self._ref_counts[page]]
        if new + len(revived) > self.free_pages:
            return None
        for page in revived:
            self._owners[page].cached.remove(page)
        if self.watcher:
            self.watcher.taken(revived)
        for page in shared:
            self._ref_counts[page] += 1
        owner.pages += new
        self.free_pages -= new + len(revived)
        self._allocated_total += new
        self._push_owner(owner)
        while len(self._empty) < new:
            self._evict(max(self._min_eviction, min(new - len(self._empty), _EVICTION_RUN)))
        pages = self._empty[: -new - 1 : -1]
        del self._empty[len(self._empty) - new :]
        for page in pages:
            self._ref_counts[page] = 1
            self._owners[page] = owner
            self._expiries[page] = 0
        return [*shared, *pages]

    def free(self, pages: Sequence[int], reused_tokens: int = 0, tokens: int = 0, *, is_wanted: bool = True) -> None:
        """Drops one sequence's references. `reused_tokens` is how many of its `tokens` came from the cache.

        Pages that are not wanted are evicted first, unless another sequence has wanted them.
        """
        if not pages:
            return
        retention = self._retention(tokens or len(pages) * self.page_tokens, reused_tokens)
        expiry = self._allocated_total + self.capacity * retention if is_wanted else 0
        runs: list[tuple[PageOwner, float, list[int]]] = []
        # A tail is useless without its head, so no page expires before one that follows it, in any sequence.
        for page in reversed(pages):
            if self._expiries[page] > expiry:
                expiry = self._expiries[page]
            self._expiries[page] = expiry
            self._ref_counts[page] -= 1
            if self._ref_counts[page]:
                continue
            self.free_pages += 1
            if not self._block_hashes[page]:
                self._make_empty(page)
            elif runs and runs[-1][1] == expiry and runs[-1][0] is self._owners[page]:
                runs[-1][2].append(page)
            else:
                runs.append((self._owners[page], expiry, [page]))
        for owner, expiry, run in runs:
            owner.cached.add(expiry, run)
            if self.watcher:
                self.watcher.cached(owner, expiry, run)
            self._push_owner(owner)

    def cache(self, page: int, block_hash: bytes) -> None:
        """Adds a full, computed page to the prefix cache. A second page with the same content stays private."""
        if block_hash not in self._page_by_hash:
            self._page_by_hash[block_hash] = page
            self._block_hashes[page] = block_hash

    def uncache(self, pages: Iterable[int]) -> None:
        """For pages that are in use, before their only holder overwrites them."""
        if cached := list(filter(self.is_cached, pages)):
            self._uncache(cached)

    def forget(self, owner: PageOwner) -> None:
        """Takes all of an owner's pages out of the prefix cache."""
        self._uncache([page for page in self._page_by_hash.values() if self._owners[page] is owner])
        for page in owner.cached.pop(self.page_count):
            self._make_empty(page)

    def audit(self, page_tables: Iterable[Sequence[int]]) -> None:
        """Raises unless the pool's counts are exactly what these page tables account for."""
        used = Counter(page for table in page_tables for page in table)
        owned = Counter(owner for owner in self._owners if owner is not _NOBODY)
        cached = [page for owner in owned for page in owner.cached]
        hashed = {block_hash: page for page, block_hash in enumerate(self._block_hashes) if block_hash}
        listed = [*used, *self._empty, *cached]
        checks = {
            "reference counts differ from the page tables": all(
                count == used[page] for page, count in enumerate(self._ref_counts)
            ),
            "a page is lost or listed twice": len(listed) == len(set(listed)) == self.capacity,
            "the count of free pages is wrong": self.free_pages == self.capacity - len(used),
            "a tenant's count of pages is wrong": all(owner.pages == count for owner, count in owned.items()),
            "an empty page has a block hash or an owner": not any(
                self._block_hashes[page] or self._owners[page] is not _NOBODY for page in self._empty
            ),
            "a cached page has no block hash": all(self._block_hashes[page] for page in cached),
            "the two indexes of block hashes disagree": self._page_by_hash == hashed,
        }
        if faults := [fault for fault, passed in checks.items() if not passed]:
            raise RuntimeError(f"page audit failed: {'; '.join(faults)}")

    def _make_empty(self, page: int) -> None:
        self._owners[page].pages -= 1
        self._owners[page] = _NOBODY
        self._empty.append(page)

    def _push_owner(self, owner: PageOwner) -> None:
        """Called when an owner may have moved up the order of eviction. `_evict` notices moves down."""
        if owner.cached:
            owner.heap_entry = next(self._entry_numbers)
            heapq.heappush(self._owner_heap, (-owner.pages / owner.weight, owner.heap_entry, owner))
        if len(self._owner_heap) > self._compact_at:
            self._owner_heap = [entry for entry in self._owner_heap if entry[1] == entry[2].heap_entry]
            heapq.heapify(self._owner_heap)
            self._compact_at = 2 * len(self._owner_heap) + 64

    def _largest_owner(self) -> PageOwner:
        """Of those with cached pages, the one with the most pages for its weight."""
        while True:
            key, number, owner = self._owner_heap[0]
            if number != owner.heap_entry or not owner.cached:
                heapq.heappop(self._owner_heap)
            elif key != -owner.pages / owner.weight:
                heapq.heapreplace(self._owner_heap, (-owner.pages / owner.weight, number, owner))
            else:
                return owner

    def _evict(self, max_pages: int) -> None:
        owner = self._largest_owner()
        self._drop_cached(owner, owner.cached.pop(max_pages))

    def _drop_cached(self, owner: PageOwner, pages: list[int]) -> None:
        if self.evicted_to:
            self.evicted_to.save(owner.tenant, pages, self.block_hashes(pages))
        self._uncache(pages)
        for page in pages:
            self._owners[page] = _NOBODY
        owner.pages -= len(pages)
        self._empty += pages

    def _uncache(self, pages: list[int]) -> None:
        if self.on_uncached:
            self.on_uncached(self.block_hashes(pages))
        if self.watcher:
            self.watcher.taken(pages)
        for page in pages:
            del self._page_by_hash[self._block_hashes[page]]
            self._block_hashes[page] = b""
