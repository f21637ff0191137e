"""Finds the longest prefix from which a sequence can go on.

That takes every block in the groups that keep all, the last few in those with a window, and for linear attention a
snapshot of the state.
"""

from collections.abc import Sequence
from typing import Final, NamedTuple

from fairlane.engine.kv_cache.groups import CacheGroups
from fairlane.engine.kv_cache.pool import PagePool
from fairlane.engine.step_plan import NO_PAGE, NO_STATE


class PrefixHit(NamedTuple):
    pages: Sequence[int] = ()  # as a page table has them
    state: int = NO_STATE
    known_blocks: int = 0  # that some sequence has computed before. If the hit is shorter, conversations branch there
    missing: Sequence[bytes] = ()  # block hashes that would make the hit longer

    @property
    def shared_pages(self) -> list[int]:
        return [page for page in self.pages if page != NO_PAGE]


NO_HIT: Final = PrefixHit()


def page_hash(block_hash: bytes, group: int) -> bytes:
    return block_hash + bytes([group]) if group else block_hash


def first_block(window: int | None, computed_tokens: int, page_tokens: int) -> int:
    """The first that is needed to go on from the last full block. That covers a token that is rolled back, too."""
    return 0 if window is None else max(0, computed_tokens // page_tokens + -window // page_tokens)


def find_prefix(hashes: list[bytes], groups: CacheGroups, pool: PagePool, snapshots: PagePool | None) -> PrefixHit:
    whole = [
        pool.find_prefix(page_hash(block_hash, group) for block_hash in hashes)
        for group, window in enumerate(groups.windows)
        if window is None
    ]
    blocks = most = min(map(len, whole), default=len(hashes))
    while blocks and (shorter := _usable_blocks(hashes, blocks, groups, pool, snapshots)) < blocks:
        blocks = shorter
    known = most if whole else blocks
    pages = [NO_PAGE] * (blocks * len(groups))
    for group, window in enumerate(groups.windows):
        first = first_block(window, blocks * pool.page_tokens, pool.page_tokens)
        pages[first * len(groups) + group :: len(groups)] = (
            whole[group][:blocks]
            if window is None
            else pool.find_prefix(page_hash(block_hash, group) for block_hash in hashes[first:blocks])
        )
    (state,) = snapshots.find_prefix([hashes[blocks - 1]]) if snapshots and blocks else [NO_STATE]
    return PrefixHit(pages, state, known, hashes[max(blocks, known - 1) : known + 1])


def _usable_blocks(
    hashes: list[bytes], blocks: int, groups: CacheGroups, pool: PagePool, snapshots: PagePool | None
) -> int:
    """`blocks` if a sequence can go on from there, or else the next length that is worth trying."""
    if snapshots and hashes[blocks - 1] not in snapshots:
        return blocks - 1
    for group, window in enumerate(groups.windows):
        for block in range(first_block(window, blocks * pool.page_tokens, pool.page_tokens), blocks if window else 0):
            if page_hash(hashes[block], group) not in pool:
                return block
    return blocks
