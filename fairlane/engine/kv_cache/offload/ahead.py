"""Offloads cold pages ahead of need, a run in each step.

A long prompt takes all its pages at once, and every stream would wait while those that it evicts are copied out. A page
that is offloaded ahead stays in the pool, and in its place in the order of eviction, which then has nothing to copy.
"""

from typing import Final

from fairlane.engine.kv_cache.eviction import EvictionQueue
from fairlane.engine.kv_cache.offload.restorer import RUN_BYTES
from fairlane.engine.kv_cache.offload.store import OffloadStore
from fairlane.engine.kv_cache.pool import PageOwner, PagePool

_READY_SHARE: Final = 0.5  # of the pool, that is kept empty or offloaded. Its watermark is the rest
_MAX_STORE_SHARE: Final = 0.25  # that second copies of the pool's pages may take


class AheadOffloader:
    """It follows the pool's cached pages, as its `CacheWatcher`."""

    def __init__(self, pool: PagePool, store: OffloadStore) -> None:
        self.ready_share = _READY_SHARE
        self._pool = pool
        self._store = store
        self._unsaved: dict[PageOwner, EvictionQueue] = {}  # each owner's cached pages that have yet to be offloaded
        self._owner_by_page: dict[int, PageOwner] = {}  # of those

    def cached(self, owner: PageOwner, expiry: float, pages: list[int]) -> None:
        self._unsaved.setdefault(owner, EvictionQueue()).add(expiry, list(pages))
        self._owner_by_page.update(dict.fromkeys(pages, owner))

    def taken(self, pages: list[int]) -> None:
        for page in pages:
            if owner := self._owner_by_page.pop(page, None):
                self._unsaved[owner].remove(page)
                if not self._unsaved[owner]:
                    del self._unsaved[owner]

    def advance(self, step_tokens: int) -> None:
        """Copies no more than the step could fill. It waits for a whole run to be due, as a copy stalls a GPU."""
        pool = self._pool
        wanted = int(min(self.ready_share * pool.capacity, _MAX_STORE_SHARE * self._store.max_pages))
        room = max(1, min(RUN_BYTES // self._store.copier.page_bytes, step_tokens // pool.page_tokens, wanted))
        ready = pool.free_pages - len(self._owner_by_page)
        if ready + room > wanted:
            return
        while room and self._unsaved and ready < wanted:
            owner = max(self._unsaved, key=self._load)
            pages = self._pop(owner, min(room, wanted - ready))
            block_hashes = pool.block_hashes(pages)
            room -= sum(not self._store.has(block_hash) for block_hash in block_hashes)
            ready += len(pages)
            self._store.save(owner.tenant, pages, block_hashes)

    def audit(self) -> None:
        listed = {page: owner for owner, queue in self._unsaved.items() for page in queue}
        cached = {page for owner in self._unsaved for page in owner.cached}
        if listed != self._owner_by_page or not cached.issuperset(listed):
            raise RuntimeError("page audit failed: a page that is to be offloaded is not cached")

    def _load(self, owner: PageOwner) -> float:
        """By which the pool would choose the owner, once it had evicted the pages that are offloaded."""
        return (owner.pages - len(owner.cached) + len(self._unsaved[owner])) / owner.weight

    def _pop(self, owner: PageOwner, max_pages: int) -> list[int]:
        pages = self._unsaved[owner].pop(max_pages)
        for page in pages:
            del self._owner_by_page[page]
        if not self._unsaved[owner]:
            del self._unsaved[owner]
        return pages
