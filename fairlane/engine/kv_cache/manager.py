"""The KV cache manager: turns sequences' tokens into pages and state slots, by the model's cache groups."""

from array import array
from collections.abc import Collection, Container, Iterable, Sequence
from itertools import takewhile

from fairlane.engine.kv_cache.arena import ArenaShare, Claim
from fairlane.engine.kv_cache.events import KVEventQueue
from fairlane.engine.kv_cache.groups import ONE_GROUP, CacheGroups
from fairlane.engine.kv_cache.offload.ahead import AheadOffloader
from fairlane.engine.kv_cache.offload.restorer import Restorer
from fairlane.engine.kv_cache.offload.store import OffloadStore, PageCopier
from fairlane.engine.kv_cache.page_table import PageTable
from fairlane.engine.kv_cache.pool import PageOwner, PagePool
from fairlane.engine.kv_cache.prefix import NO_HIT, PrefixHit, find_prefix, first_block, page_hash
from fairlane.engine.kv_cache.states import MAX_IN_PLACE_TOKENS, PROMPT_TAIL_TOKENS, StateCache
from fairlane.engine.step_plan import NO_PAGE, StateSlots
from fairlane.engine_api import KVSource, Page, PageStream


class KVCacheManager:
    """A **checkpoint** is a place from which another request is likely to go on: a prompt's end, or a branch.

    Windows and states are cached for checkpoints and for a sequence's end. Offload, and pages from other replicas,
    need one group that keeps all.
    """

    def __init__(
        self,
        pool: PagePool,
        offload: OffloadStore | None = None,
        *,
        groups: CacheGroups = ONE_GROUP,
        step_tokens: int = 0,
        state_slots: int = 0,
    ) -> None:
        """A window's pages are taken `step_tokens` ahead of what is computed, so that bounds a chunk."""
        self.pool = pool
        self.share: ArenaShare | None = None  # if other models may have some of the pool's memory
        self.offload = offload
        self.peer_copier: PageCopier | None = None  # if pages may come from other replicas
        self.groups = groups
        self.states = StateCache(state_slots, pool.page_tokens) if state_slots else None
        self._events: KVEventQueue | None = None
        self._page_tokens = pool.page_tokens
        self._step_tokens = step_tokens
        self._windows = {group: window for group, window in enumerate(groups.windows) if window}
        self._restorer = Restorer(offload, pool.page_tokens) if offload else None
        self.ahead = AheadOffloader(pool, offload) if offload else None
        pool.evicted_to = offload
        pool.watcher = self.ahead

    @property
    def restored_tokens(self) -> int:
        return self._restorer.restored_tokens if self._restorer else 0

    def longest_sequence(self, at_most: int) -> int:
        return self.groups.longest_sequence(self.pool.page_count, self._page_tokens, self._step_tokens, at_most)

    def tokens_in(self, pages: int, context_tokens: int) -> int:
        """If sequences of that length hold them."""
        return int(pages * self.groups.tokens_per_page(context_tokens, self._page_tokens))

    def waste_share(self, tables: Iterable[PageTable]) -> float:
        """Of the pool: the tables' slots beyond their last tokens. Pages taken ahead for a prompt are not waste."""
        empty_slots = sum(max(0, table.slots - len(table.tokens)) for table in tables)
        return empty_slots * len(self.groups) / (self.pool.page_count * self._page_tokens)

    def new_table(
        self, owner: PageOwner, namespace: Iterable[str], tokens: Sequence[int], max_output_tokens: int = 0
    ) -> PageTable:
        return PageTable(owner, namespace, tokens, self._page_tokens)

    def want_logits_from(self, table: PageTable, position: int | None) -> None:
        """Keeps cache hits and offloaded pages from covering this position or a later one. None lifts that."""
        table.first_wanted_logits = position

    # Finding and taking pages.

    def find_prefix(self, table: PageTable) -> PrefixHit:
        """The cached pages that a table with none would begin with."""
        if table.pages:
            return NO_HIT
        hashes = table.block_hashes(0, table.reusable_pages)
        return find_prefix(hashes, self.groups, self.pool, self.states.pool if self.states else None)

    def cached_tokens(self, table: PageTable) -> int:
        """For a table with no pages: how many of its tokens are in the pool or offloaded."""
        blocks = len(self.find_prefix(table).pages) // len(self.groups)
        if self.offload:
            blocks += len(list(takewhile(self.offload.has, table.block_hashes(blocks, table.reusable_pages))))
        return blocks * self._page_tokens

    def missing_pages(self, table: PageTable, hit: PrefixHit = NO_HIT, extra_tokens: int = 0) -> int:
        """Those that `allocate` would take, beside the hit's."""
        blocks, ready = self._blocks_wanted(table, hit, extra_tokens)
        reserved = (blocks - ready) * (len(self.groups) - len(self._windows))
        wanted = ready * len(self.groups) + reserved
        return max(0, wanted - len(table.pages) - len(hit.pages) - len(table.reserved_pages))

    def lacks_state(self, table: PageTable, hit: PrefixHit) -> bool:
        return bool(self.states and not table.pages and not self.states.has_room_for(hit.state))

    def make_room(self, table: PageTable, hit: PrefixHit, claim: Claim) -> None:
        """Before `allocate`: takes from other models what it may."""
        if self.share and not self.lacks_state(table, hit):
            revived = [page for page in hit.shared_pages if not self.pool.is_used(page)]
            self.share.provide(self.missing_pages(table, hit) + len(revived), claim)

    def allocate(self, table: PageTable, hit: PrefixHit = NO_HIT, extra_tokens: int = 0) -> bool:
        """Gives the table pages for its tokens and `extra_tokens` more, or nothing if the pool has too few."""
        is_new, shared = not table.pages, hit.shared_pages
        if self.lacks_state(table, hit):
            return False
        if (taken := self.pool.allocate(table.owner, shared, self.missing_pages(table, hit, extra_tokens))) is None:
            return False
        _, ready = self._blocks_wanted(table, hit, extra_tokens)
        unplaced = table.reserved_pages + taken[len(shared) :]
        count = ready * len(self.groups) - len(table.pages) - len(hit.pages)
        table.pages = table.pages + array("i", [*hit.pages, *unplaced[:count]])
        table.reserved_pages = unplaced[count:]
        table.held_pages += len(taken)
        table.slots = ready * self._page_tokens
        if is_new:
            self._begin(table, hit)
        return True

    def _blocks_wanted(self, table: PageTable, hit: PrefixHit, extra_tokens: int) -> tuple[int, int]:
        """In the groups that keep all, which reserve a whole prompt at once; and in the page table."""
        placed = (len(table.pages) + len(hit.pages)) // len(self.groups)
        blocks = max(placed, -(-(len(table.tokens) + extra_tokens) // self._page_tokens))
        if not self._windows:
            return blocks, blocks
        start = placed * self._page_tokens if hit.pages else table.computed_tokens
        return blocks, max(placed, min(blocks, -(-(start + self._step_tokens) // self._page_tokens)))

    def _begin(self, table: PageTable, hit: PrefixHit) -> None:
        table.computed_tokens = len(hit.pages) // len(self.groups) * self._page_tokens
        if self._windows or self.states:
            branch, end = hit.known_blocks * self._page_tokens, len(table.tokens)
            before_tail = max(0, end - PROMPT_TAIL_TOKENS) // self._page_tokens * self._page_tokens
            table.checkpoints = {branch: branch, end: before_tail}
        if self.states:
            self.states.begin(table, hit.state)

    # A step.

    def plan_chunk(self, table: PageTable, max_tokens: int) -> tuple[int, StateSlots | None]:
        """Where the next chunk ends, and its state's slots."""
        start = table.computed_tokens
        end = min(start + max_tokens, len(table.tokens), table.slots)
        if not self.states:
            return end, None
        tokens, slots = self.states.plan(table, end - start)
        return start + tokens, slots

    def max_drafts(self, table: PageTable, spare_slots: int = 0) -> int:
        room = max(0, table.slots - len(table.tokens) - spare_slots)
        return min(room, MAX_IN_PLACE_TOKENS - 1) if self.states else room

    def set_computed(self, table: PageTable, tokens: int, state: StateSlots | None = None) -> None:
        """Records how far the keys and values reach, and adds the pages that this fills to the prefix cache."""
        before, groups = table.computed_tokens, len(self.groups)
        first = before // self._page_tokens
        if first < tokens // self._page_tokens:
            for block, block_hash in enumerate(table.block_hashes(first, tokens // self._page_tokens), first):
                if self._events and block_hash not in self.pool:
                    self._events.stored(table, block)
                for group in range(groups):
                    self.pool.cache(table.pages[block * groups + group], page_hash(block_hash, group))
        table.computed_tokens = tokens
        if self._windows:
            self._slide_windows(table, before)
        if state and self.states:
            self.states.advance(table, state)

    def _slide_windows(self, table: PageTable, before: int) -> None:
        for group, window in self._windows.items():
            first, end = (first_block(window, at, self._page_tokens) for at in (before, table.computed_tokens))
            if first < end:
                self._release_blocks(table, group, range(first, end))

    def _release_blocks(self, table: PageTable, group: int, blocks: range) -> None:
        """They stay in the prefix cache, but are the first to be evicted unless a checkpoint needs them."""
        size, window = self._page_tokens, self._windows[group]
        kept: list[int] = []
        unlikely: list[int] = []
        for block in blocks:
            index = block * len(self.groups) + group
            if table.pages[index] != NO_PAGE:
                spans = table.checkpoints.items()
                is_needed = any(first_block(window, low, size) <= block < high // size for high, low in spans)
                (kept if is_needed else unlikely).append(table.pages[index])
                table.pages[index] = NO_PAGE
        self.pool.free(kept)
        self.pool.free(unlikely, is_wanted=False)
        table.held_pages -= len(kept) + len(unlikely)

    def hashes_filled(self, table: PageTable, tokens: int) -> list[bytes]:
        """Of the blocks that become full when the table is computed up to `tokens`, and of its coming checkpoints."""
        hashes = table.block_hashes(table.computed_tokens // self._page_tokens, tokens // self._page_tokens)
        for at, position in table.checkpoints.items():
            if at > table.computed_tokens and (blocks := position // self._page_tokens):
                hashes += table.block_hashes(blocks - 1, blocks)
        return hashes

    def free(self, table: PageTable, reused_tokens: int) -> None:
        """Full pages stay in the prefix cache, so a sequence that resumes soon recomputes little."""
        if self.states:
            self.states.free(table)
        self.pool.free(table.all_pages(), reused_tokens, table.slots)
        table.pages = array("i")
        table.reserved_pages = []
        table.held_pages = 0
        table.slots = 0
        table.computed_tokens = 0
        table.times_freed += 1

    # Offload.

    def restore(self, table: PageTable, token_s: float) -> list[bytes]:
        """Loads the offloaded pages that have arrived. Returns the block hashes of those that are worth waiting for.

        `token_s` is what computing a token would take instead.
        """
        if not self._restorer:
            return []
        self.set_computed(table, self._restorer.load(table, token_s))
        return self._restorer.awaited(table, token_s)

    def wait_for_restores(self, tables: Container[PageTable]) -> None:
        """Briefly, for a step that has nothing to compute."""
        if self._restorer:
            self._restorer.wait(tables)

    # Other replicas.

    def ask(self, source: KVSource, table: PageTable) -> PageStream | None:
        """For all the full pages that the table has yet to compute, and that may come from a cache."""
        end = table.reusable_pages
        hashes = table.block_hashes(table.computed_tokens // self._page_tokens, end)
        return source.open(table.tokens[: end * self._page_tokens], hashes) if hashes else None

    def next_block_hashes(self, table: PageTable) -> list[bytes]:
        """Of the first full page that is not computed, if there is one."""
        first = table.computed_tokens // self._page_tokens
        return table.block_hashes(first, min(first + 1, table.reusable_pages))

    def load(self, table: PageTable, contents: Sequence[Page]) -> None:
        """Copies in the table's next pages."""
        assert self.peer_copier
        first = table.computed_tokens // self._page_tokens
        end = first + len(contents)
        self.peer_copier.load(table.pages[first:end], contents)
        self.set_computed(table, end * self._page_tokens)

    # Upkeep.

    def report_to(self, events: KVEventQueue) -> None:
        """From now on, of the blocks that enter and leave the first cache group's prefix cache."""
        self._events = events
        self.pool.on_uncached = events.removed

    def forget(self, tenant: str, owner: PageOwner | None) -> None:
        """Drops all of a tenant's cached pages. One that has not run since a restart may still have some on disk."""
        if owner:
            self.pool.forget(owner)
        if self.states:
            self.states.forget(tenant)
        if self.offload:
            self.offload.forget(tenant)

    def audit(self, tables: Collection[PageTable]) -> None:
        self.pool.audit(table.all_pages() for table in tables)
        if any(table.held_pages != len(table.all_pages()) for table in tables):
            raise RuntimeError("page audit failed: a page table's count is wrong")
        if self.share:
            self.share.audit()
        if self.ahead:
            self.ahead.audit()
        if self.states:
            self.states.audit(tables)
