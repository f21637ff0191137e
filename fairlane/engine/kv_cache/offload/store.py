"""KV offload: host memory, and behind it the disk, for pages that the pool evicts."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Protocol

from fairlane.engine.kv_cache.offload.disk import DiskStore
from fairlane.engine.kv_cache.offload.lru import Entry, TenantLRU
from fairlane.engine_api import Page as Page

_SMOOTHING = 0.3


class PageCopier(Protocol):
    """Copies take effect in order with the runner's steps."""

    @property
    def page_bytes(self) -> int: ...

    def export(self, pages: Sequence[int]) -> list[bytes]: ...

    def load(self, pages: Sequence[int], contents: Sequence[Page]) -> None: ...


class OffloadStore:
    """Pages are found by block hash alone, and block hashes are private to a cache namespace."""

    def __init__(self, copier: PageCopier, host_bytes: int, disk: DiskStore | None) -> None:
        self.copier = copier
        self.disk_page_s = 0.0  # moving average of the time to read and check a page
        self._host = TenantLRU[bytes](host_bytes // copier.page_bytes)
        self._disk = disk
        self.max_pages = self._host.max_pages + (disk.index.max_pages if disk else 0)
        self._reader = ThreadPoolExecutor(1, "fairlane-kv-read")

    def save(self, tenant: str, pages: Sequence[int], block_hashes: Sequence[bytes]) -> None:
        """For pages that the pool is evicting, or will. One that is offloaded already is not copied again."""
        missing = [page for page, block_hash in zip(pages, block_hashes, strict=True) if not self.has(block_hash)]
        exported = dict(zip(missing, self.copier.export(missing), strict=True))
        to_host: list[Entry[bytes]] = []
        to_disk: list[Entry[bytes]] = []
        for page, block_hash in zip(pages, block_hashes, strict=True):
            entry = Entry(tenant, block_hash, exported.get(page, b""))
            (to_host if page in exported or self._host.get(block_hash) else to_disk).append(entry)
        to_disk += self._host.put(to_host)
        if self._disk:
            self._disk.put(to_disk)

    def has(self, block_hash: bytes) -> bool:
        return bool(self._host.get(block_hash) or (self._disk and self._disk.index.get(block_hash)))

    def is_in_memory(self, block_hash: bytes) -> bool:
        return self._host.get(block_hash) is not None

    def fetch(self, block_hashes: Sequence[bytes]) -> Future[list[Page]]:
        """For block hashes that the store has: their pages, up to the first that proves to be damaged."""
        disk = self._disk
        found = [self._host.get(block_hash) or (disk and disk.index.get(block_hash)) for block_hash in block_hashes]
        read = partial(self._read, [entry for entry in found if entry])
        if not all(map(self.is_in_memory, block_hashes)):
            return self._reader.submit(read)
        future: Future[list[Page]] = Future()
        future.set_result(read())
        return future

    def discard(self, block_hash: bytes) -> None:
        if self._disk:
            self._disk.discard(block_hash)

    def forget(self, tenant: str) -> None:
        self._host.forget(tenant)
        if self._disk:
            self._disk.forget(tenant)

    def close(self) -> None:
        self._reader.shutdown(wait=False, cancel_futures=True)
        if self._disk:
            self._disk.close()

    def _read(self, entries: list[Entry[bytes] | Entry[None]]) -> list[Page]:
        pages: list[Page] = []
        for tenant, block_hash, content in entries:
            began_s = time.perf_counter()
            page = content or (self._disk and self._disk.read(tenant, block_hash))
            if not content:
                self.disk_page_s += _SMOOTHING * (time.perf_counter() - began_s - self.disk_page_s)
            if not page:
                break
            pages.append(page)
        return pages
