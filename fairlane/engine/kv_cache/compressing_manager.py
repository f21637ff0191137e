"""The KV cache manager of a model whose cache is compressed.

Until its first eviction a sequence's pages are exact, and are shared and cached as any others. An eviction leaves the
kept tokens in the table's first blocks, in pages that have no block hash and no other holder. From then on none of the
sequence's pages gets a hash, so neither the prefix cache, KV offload, KV events nor another replica can see them.
"""

from array import array
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, Protocol

from fairlane.engine.kv_cache.compression import NEVER, CompressedSpec, Progress
from fairlane.engine.kv_cache.manager import KVCacheManager
from fairlane.engine.kv_cache.offload.store import OffloadStore
from fairlane.engine.kv_cache.page_table import PageTable
from fairlane.engine.kv_cache.pool import PageOwner, PagePool
from fairlane.engine.kv_cache.prefix import NO_HIT, PrefixHit
from fairlane.engine.step_plan import PLACEHOLDER, StateSlots


class Compaction(NamedTuple):
    """The work of one pause. Each KV head of each layer does it alone."""

    pages: Sequence[int]
    tokens: int  # that those hold
    queries: int  # of the last tokens, which are yet to be scored, and are still in order
    end: int  # the position after them
    query_pages: Sequence[int]
    score_pages: Sequence[int]
    targets: Sequence[int]  # in which an eviction leaves the kept tokens; with none, it only scores


class Compactor(Protocol):
    @property
    def spec(self) -> CompressedSpec: ...

    @property
    def heads(self) -> int:
        """The KV heads of all layers."""

    @property
    def parallel_heads(self) -> int:
        """That take no longer than one."""

    def run(self, compaction: Compaction, heads: range) -> float:
        """Between steps. It waits for the launched step and for its own work, and returns the seconds of the latter."""


class CompressingManager(KVCacheManager):
    """For one cache group that keeps all. A table's `slots` end at its next eviction."""

    def __init__(self, pool: PagePool, offload: OffloadStore | None, compactor: Compactor) -> None:
        super().__init__(pool, offload)
        self.spec = compactor.spec
        self.compactions_s = 0.0
        self._compactor = compactor
        self._kept_blocks = -(-self.spec.kept_tokens // pool.page_tokens)

    def longest_sequence(self, at_most: int) -> int:
        return self.spec.longest_sequence(self.pool.page_count, self._page_tokens, at_most)

    def new_table(
        self, owner: PageOwner, namespace: Iterable[str], tokens: Sequence[int], max_output_tokens: int = 0
    ) -> PageTable:
        table = super().new_table(owner, namespace, tokens)
        eviction = self.spec.first_eviction(len(tokens))
        if eviction < len(tokens) + max_output_tokens - 1:  # the last output token is never computed
            table.compression = Progress(self.spec, len(tokens), is_active=eviction == len(tokens))
        return table

    # Pages.

    def missing_pages(self, table: PageTable, hit: PrefixHit = NO_HIT, extra_tokens: int = 0) -> int:
        missing = super().missing_pages(table, hit, extra_tokens)
        if (progress := table.compression) is None or not progress.is_active:
            return missing
        if not table.pages:
            return missing + self.spec.most_working_pages(progress.next_eviction)
        return missing + len(self._blocks_to_replace(table) if _begins_eviction(table) else ())

    def allocate(self, table: PageTable, hit: PrefixHit = NO_HIT, extra_tokens: int = 0) -> bool:
        if (progress := table.compression) is None:
            return super().allocate(table, hit, extra_tokens)
        replaced = self._blocks_to_replace(table) if _begins_eviction(table) else None
        if not super().allocate(table, hit, extra_tokens):
            return False
        taken, table.reserved_pages = table.reserved_pages, []
        if replaced is not None:
            progress.own_pages = dict(zip(replaced, taken, strict=True))
            in_place = [table.pages[block] for block in range(self._kept_blocks) if block not in progress.own_pages]
            self.pool.uncache(in_place)
        elif taken:
            count = self.spec.query_pages(has_evicted=False)
            progress.query_pages, progress.score_pages = taken[:count], taken[count:]
        self._set_limits(table, progress)
        return True

    def _blocks_wanted(self, table: PageTable, hit: PrefixHit, extra_tokens: int) -> tuple[int, int]:
        tokens = min(len(table.tokens) + extra_tokens, table.compression.next_eviction if table.compression else NEVER)
        blocks = max(len(table.pages) + len(hit.pages), -(-(tokens - table.evicted_tokens) // self._page_tokens))
        return blocks, blocks

    def _blocks_to_replace(self, table: PageTable) -> list[int]:
        """A shared page is never written. In a full pool a cached one is, so that a lone sequence can go on."""
        pool, pages = self.pool, list(enumerate(table.pages[: self._kept_blocks]))
        visible = [block for block, page in pages if pool.is_cached(page) or pool.is_shared(page)]
        return visible if len(visible) <= pool.free_pages else [block for block, page in pages if pool.is_shared(page)]

    def _set_limits(self, table: PageTable, progress: Progress) -> None:
        table.slots = min(len(table.pages) * self._page_tokens + table.evicted_tokens, progress.next_eviction)
        table.is_paused = table.computed_tokens == progress.next_pause

    def free(self, table: PageTable, reused_tokens: int) -> None:
        super().free(table, reused_tokens)
        if progress := table.compression:
            table.compression = Progress(self.spec, progress.prompt_tokens, progress.is_active)
            table.evicted_tokens = 0
            table.is_paused = False

    def activate(self, table: PageTable) -> None:
        """For a table that has been freed. All its queries are then recorded and scored."""
        assert table.compression
        table.compression.is_active = True

    # A step.

    def plan_chunk(self, table: PageTable, max_tokens: int) -> tuple[int, StateSlots | None]:
        if table.compression:
            max_tokens = min(max_tokens, table.compression.next_pause - table.computed_tokens)
        return super().plan_chunk(table, max_tokens)

    def set_computed(self, table: PageTable, tokens: int, state: StateSlots | None = None) -> None:
        if table.evicted_tokens:
            table.computed_tokens = tokens
        else:
            super().set_computed(table, tokens, state)
        if table.compression:
            self._set_limits(table, table.compression)

    def hashes_filled(self, table: PageTable, tokens: int) -> list[bytes]:
        return [] if table.evicted_tokens else super().hashes_filled(table, tokens)

    def compact(self, table: PageTable, max_s: float, reused_tokens: int) -> float:
        """Goes on with a paused table's work, for some heads and then for about `max_s`. Returns the seconds taken.

        It follows `allocate`. `reused_tokens` is as for `free`.
        """
        progress, compactor = table.compression, self._compactor
        assert progress
        compaction = self._compaction(table, progress)
        spent_s = 0.0
        while progress.done_heads < compactor.heads:
            affordable = int((max_s - spent_s) / progress.head_s) if progress.head_s else 0
            if spent_s and affordable < compactor.parallel_heads:
                break
            count = max(1, affordable // compactor.parallel_heads) * compactor.parallel_heads
            heads = range(progress.done_heads, min(progress.done_heads + count, compactor.heads))
            took_s = compactor.run(compaction, heads)
            progress.done_heads = heads.stop
            progress.head_s = took_s / len(heads)
            spent_s += took_s
        else:
            self._resume(table, progress, compaction, reused_tokens)
        self.compactions_s += spent_s
        return spent_s

    def _compaction(self, table: PageTable, progress: Progress) -> Compaction:
        end, targets = table.computed_tokens, []
        if end == progress.next_eviction:
            assert progress.own_pages is not None
            targets = [progress.own_pages.get(block, table.pages[block]) for block in range(self._kept_blocks)]
        tokens = end - table.evicted_tokens
        pages = table.pages[: -(-tokens // self._page_tokens)]
        queries = end - progress.scored_tokens
        return Compaction(pages, tokens, queries, end, progress.query_pages, progress.score_pages, targets)

    def _resume(self, table: PageTable, progress: Progress, compaction: Compaction, reused_tokens: int) -> None:
        progress.scored_tokens = compaction.end
        progress.done_heads = 0
        progress.head_s = 0.0
        if compaction.targets:
            self._end_eviction(table, progress, compaction, reused_tokens)
        self._set_limits(table, progress)

    def _end_eviction(self, table: PageTable, progress: Progress, compaction: Compaction, reused_tokens: int) -> None:
        spec, targets = self.spec, set(compaction.targets)
        table.evicted_tokens = compaction.end - spec.kept_tokens
        progress.next_eviction = spec.next_eviction(compaction.end)
        progress.has_evicted = True
        progress.own_pages = None
        query_pages = spec.query_pages(has_evicted=True)
        score_pages = spec.score_pages(progress.next_eviction - table.evicted_tokens)
        freed = [page for page in table.pages if page not in targets]
        freed += progress.query_pages[query_pages:] + progress.score_pages[score_pages:]
        del progress.query_pages[query_pages:], progress.score_pages[score_pages:]
        table.pages = array("i", compaction.targets)
        table.held_pages -= len(freed)
        self.pool.free(freed, reused_tokens, compaction.end)

    def audit(self, tables: Collection[PageTable]) -> None:
        super().audit(tables)
        for table in tables:
            if progress := table.compression:
                private = [*progress.pages, *(table.pages if table.evicted_tokens else ())]
                if any(self.pool.is_cached(page) or self.pool.is_shared(page) for page in private):
                    raise RuntimeError("page audit failed: a compressed sequence's page is cached or shared")


def _begins_eviction(table: PageTable) -> bool:
    """Not while its last token is being sampled, as that step may yet be rolled back."""
    progress = table.compression
    if not (progress and progress.is_active and table.computed_tokens == progress.next_eviction):
        return False
    return progress.own_pages is None and table.tokens[-1] != PLACEHOLDER
