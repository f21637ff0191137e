"""Copies cached pages out of the pool between steps, for other replicas."""

from collections import deque
from collections.abc import Callable, Container, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from fairlane.engine.kv_cache.manager import KVCacheManager
from fairlane.engine.kv_cache.offload.store import PageCopier
from fairlane.engine_api import ExportedPages, Page


class _Export(NamedTuple):
    block_hashes: Sequence[bytes]
    producer: str
    pages: Future[ExportedPages]


class PageExporter:
    """Pages are found by block hash alone, which covers the cache namespace and every token up to the page's end."""

    def __init__(
        self,
        kv_cache: KVCacheManager,
        copier: PageCopier,
        step_pages: int,
        cached_tokens_of: Callable[[str], int | None],
    ) -> None:
        """At most `step_pages` are copied between two steps."""
        self._cached_tokens_of = cached_tokens_of
        self._pool = kv_cache.pool
        self._offload = kv_cache.offload
        self._copier = copier
        self._step_pages = step_pages
        self._waiting: deque[_Export] = deque()

    def cached_pages(self, block_hashes: Sequence[bytes]) -> int:
        """On any thread."""
        return len(list(takewhile(self._has, block_hashes)))

    def add(self, block_hashes: Sequence[bytes], producer: str, pages: Future[ExportedPages]) -> None:
        self._waiting.append(_Export(block_hashes, producer, pages))

    def serve(self, open_requests: Container[str]) -> bool:
        """Answers the exports that can be, in turn. True if this step's share ran out first."""
        room = self._step_pages
        for _ in range(len(self._waiting)):
            if not room:
                return True
            export = self._waiting.popleft()
            hashes = list(takewhile(self._has, export.block_hashes[:room]))
            if not (hashes or export.pages.cancelled()) and export.producer in open_requests:
                self._waiting.append(export)
            elif export.pages.set_running_or_notify_cancel():
                room -= len(hashes)
                self._copy(hashes, export)
        return False

    def _has(self, block_hash: bytes) -> bool:
        return block_hash in self._pool or bool(self._offload and self._offload.has(block_hash))

    def _copy(self, block_hashes: list[bytes], export: _Export) -> None:
        """A run comes from the pool or from KV offload, whichever has its first page."""
        pages = self._pool.find_prefix(block_hashes)
        cached_tokens = self._cached_tokens_of(export.producer)
        if block_hashes and not pages and self._offload:
            offloaded = list(takewhile(self._offload.has, block_hashes))
            self._offload.fetch(offloaded).add_done_callback(partial(_pass_on, export.pages, cached_tokens))
        else:
            export.pages.set_result(ExportedPages([*self._copier.export(pages)], cached_tokens))


def _pass_on(result: Future[ExportedPages], cached_tokens: int | None, read: Future[list[Page]]) -> None:
    result.set_result(ExportedPages([] if read.cancelled() else read.result(), cached_tokens))
