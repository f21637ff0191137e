"""The slots that hold linear attention's recurrent state: one for each sequence, and the snapshots among them.

A slot has the state at some block's start, and the layers' inputs since. A step replays those, and only then moves the
state on, to a block that no rejected draft, rolled-back token or retried step can reach. So a short chunk works in
place. A longer one would overrun the inputs, and writes a second slot.

A **snapshot** is a slot that the prefix cache knows by a block hash. Nothing is copied to make one: it is a slot that
its sequence has left, at a checkpoint or at its end. Snapshots live in whichever slots no sequence holds.
"""

from collections.abc import Iterable
from typing import Final

from fairlane.engine.kv_cache.page_table import PageTable
from fairlane.engine.kv_cache.pool import PageOwner, PagePool
from fairlane.engine.step_plan import NO_STATE, StateSlots

MAX_IN_PLACE_TOKENS: Final = 8  # of a chunk, with its drafts
PROMPT_TAIL_TOKENS: Final = 8  # that the next turn may not repeat, such as an opened reasoning block
MIN_SNAPSHOT_TOKENS: Final = 64  # past a sequence's last. Fewer are recomputed sooner than they would repay a slot


def kept_inputs(page_tokens: int, conv_taps: int) -> int:
    """The tokens whose inputs a slot must have room for."""
    return conv_taps + page_tokens + PROMPT_TAIL_TOKENS + MAX_IN_PLACE_TOKENS


class StateCache:
    def __init__(self, slots: int, page_tokens: int) -> None:
        self.pool = PagePool(slots, page_tokens)
        self._page_tokens = page_tokens
        self._owners: dict[str, PageOwner] = {}  # by tenant, as an owner counts the pages of one pool

    def has_room_for(self, snapshot: int) -> bool:
        """For a sequence that begins from this snapshot, or from NO_STATE."""
        return self.pool.free_pages > (0 if snapshot == NO_STATE or self.pool.is_used(snapshot) else 1)

    def begin(self, table: PageTable, snapshot: int) -> None:
        """After `has_room_for`, for a table whose computed tokens are the snapshot's."""
        slots = self.pool.allocate(self._owner(table), [] if snapshot == NO_STATE else [snapshot], 1)
        assert slots
        table.state, table.next_state = snapshot, slots[-1]
        table.state_tokens = table.snapshot_tokens = table.computed_tokens

    def plan(self, table: PageTable, tokens: int) -> tuple[int, StateSlots]:
        """For the next chunk. It is cut short at a checkpoint, or if it needs a second slot and none is free."""
        start = table.computed_tokens
        for at, position in table.checkpoints.items():
            if start < at < start + tokens and self._is_far_enough(table, position):
                tokens = at - start
        if tokens > MAX_IN_PLACE_TOKENS and not self._take_next_slot(table):
            tokens = MAX_IN_PLACE_TOKENS
        position = max(table.state_tokens, self._block_start(start - 1))
        if table.next_state == NO_STATE:
            return tokens, StateSlots(table.state, table.state, position)
        position = max(position, self._block_start(start + tokens - PROMPT_TAIL_TOKENS))
        return tokens, StateSlots(table.state, table.next_state, position)

    def advance(self, table: PageTable, slots: StateSlots) -> None:
        """For a chunk that has been launched."""
        if slots.target != slots.source:
            self._release([table.state])
            table.state, table.next_state = table.next_state, NO_STATE
        table.state_tokens = slots.position
        if (position := table.checkpoints.pop(table.computed_tokens, None)) is not None:
            tokens = max(position, table.state_tokens)
            if self._is_far_enough(table, tokens) and self._take_next_slot(table):  # in which the sequence goes on
                self._cache(table, tokens)

    def free(self, table: PageTable) -> None:
        tokens = self._block_start(table.computed_tokens)
        if table.state != NO_STATE and self._is_far_enough(table, tokens) and not self.pool.is_cached(table.state):
            self._cache(table, tokens)
        self._release([table.state, table.next_state])
        table.state = table.next_state = NO_STATE

    def forget(self, tenant: str) -> None:
        if owner := self._owners.pop(tenant, None):
            self.pool.forget(owner)

    def audit(self, tables: Iterable[PageTable]) -> None:
        self.pool.audit([slot for slot in (t.state, t.next_state) if slot != NO_STATE] for t in tables)

    def _is_far_enough(self, table: PageTable, tokens: int) -> bool:
        return tokens >= table.snapshot_tokens + MIN_SNAPSHOT_TOKENS

    def _cache(self, table: PageTable, tokens: int) -> None:
        blocks = tokens // self._page_tokens
        self.pool.cache(table.state, *table.block_hashes(blocks - 1, blocks))
        table.snapshot_tokens = tokens

    def _take_next_slot(self, table: PageTable) -> bool:
        if table.next_state == NO_STATE and (slots := self.pool.allocate(self._owner(table), [], 1)):
            (table.next_state,) = slots
        return table.next_state != NO_STATE

    def _release(self, slots: list[int]) -> None:
        self.pool.free([slot for slot in slots if slot != NO_STATE])

    def _block_start(self, position: int) -> int:
        return max(0, position) // self._page_tokens * self._page_tokens

    def _owner(self, table: PageTable) -> PageOwner:
        tenant = table.owner.tenant
        owner = self._owners[tenant] = self._owners.get(tenant) or PageOwner(tenant)
        owner.weight = table.owner.weight
        return owner
