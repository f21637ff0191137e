"""An LRU cache of offloaded pages, shared fairly between tenants."""

from collections import OrderedDict, defaultdict
from typing import Generic, NamedTuple, TypeVar

Content = TypeVar("Content")


class Entry(NamedTuple, Generic[Content]):
    tenant: str
    block_hash: bytes
    content: Content


class TenantLRU(Generic[Content]):
    """The tenant with the most pages loses its oldest. Tails are evicted before heads, so they are the older."""

    def __init__(self, max_pages: int) -> None:
        self.max_pages = max_pages
        self._entries: dict[bytes, Entry[Content]] = {}
        self._by_tenant: defaultdict[str, OrderedDict[bytes, None]] = defaultdict(OrderedDict)

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, block_hash: bytes) -> Entry[Content] | None:
        return self._entries.get(block_hash)

    def put(self, entries: list[Entry[Content]]) -> list[Entry[Content]]:
        """Returns the entries that are evicted to make room. A page that is here already only becomes the newest."""
        for entry in entries:
            block_hashes = self._by_tenant[self._entries.setdefault(entry.block_hash, entry).tenant]
            block_hashes[entry.block_hash] = None
            block_hashes.move_to_end(entry.block_hash)
        dropped = []
        while (excess := len(self._entries) - self.max_pages) > 0:
            block_hashes = max(self._by_tenant.values(), key=len)
            dropped += [
                self._entries.pop(block_hashes.popitem(last=False)[0])
                for _ in range(min(excess, len(block_hashes) // 8 + 1))
            ]
        return dropped

    def discard(self, block_hash: bytes) -> None:
        if entry := self._entries.pop(block_hash, None):
            del self._by_tenant[entry.tenant][block_hash]

    def forget(self, tenant: str) -> None:
        for block_hash in self._by_tenant.pop(tenant, ()):
            del self._entries[block_hash]
