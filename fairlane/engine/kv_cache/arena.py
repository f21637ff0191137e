"""The KV arena: one stretch of memory that every model on a device addresses as its own pages.

A model may use only the **extents** that it owns, which are runs of its pages. Models' pages differ in size, so taking
an extent takes away every other model's extent that overlaps it. No bytes are copied, and no address changes, so
recorded programs and CUDA graphs stay valid.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Final, NamedTuple, Protocol

from fairlane.engine.kv_cache.pool import PagePool

_EXTENTS: Final = 256  # about, in the whole arena
_QUIET_CALLS: Final = 64  # after a search for memory that a model could do without has found none


class PageHolder(Protocol):
    """A model's sequences. It is called between that model's steps."""

    @property
    def live_weight(self) -> float:
        """Of the flows with live requests, each times its tier's."""

    def protected_pages(self, pages_per_weight: float, *, is_urgent: bool) -> Collection[int]:
        """Those of the sequences that another model may not preempt."""

    def preempt_holders(self, pages: Collection[int]) -> None: ...


class Claim(NamedTuple):
    """The flow that wants pages. One of weight 0 preempts nobody."""

    weight: float = 0
    held_pages: int = 0
    is_urgent: bool = False  # it may go beyond its share, as its model can otherwise compute nothing


class _Move(NamedTuple):
    """What taking an extent would cost the others. The least is taken first."""

    used_bytes: int
    cached_bytes: int
    overlaps: int
    extent: int


class KvArena:
    def __init__(self, size_bytes: int, discard: Callable[[range], None] = lambda span: None) -> None:
        """`discard` is told of bytes that nobody needs any more."""
        self.size_bytes = size_bytes
        self.shares: list[ArenaShare] = []
        self.discard = discard

    def join(self, pool: PagePool, page_bytes: int) -> "ArenaShare":
        """For a pool that has no pages yet. The first model gets all."""
        share = ArenaShare(self, pool, page_bytes)
        self.shares.append(share)
        if len(self.shares) == 1:
            share.provide(pool.page_count, Claim())
        return share


class ArenaShare:
    """One model's extents."""

    def __init__(self, arena: KvArena, pool: PagePool, page_bytes: int) -> None:
        self.pool = pool
        self.page_bytes = page_bytes
        self.holder: PageHolder | None = None  # with none, pages in use cannot be taken
        self._arena = arena
        self._extent_pages = max(1, arena.size_bytes // _EXTENTS // page_bytes)
        self._extent_count = -(-pool.page_count // self._extent_pages)
        self._extents: set[int] = set()
        self._quiet_calls = 0

    @property
    def held_bytes(self) -> int:
        return self.pool.capacity * self.page_bytes

    def provide(self, pages: int, claim: Claim) -> None:
        """Before the pool is asked for this many. If they cannot be had, it takes nothing from anyone.

        Sooner than evict its own cache, a model takes memory that is empty, or that a larger model only caches in.
        """
        pool = self.pool
        if pages <= pool.empty_pages or len(self._extents) == self._extent_count:
            return
        if pages > pool.free_pages:
            missing = pages - pool.free_pages
            if not self._take(self._moves(lambda other, move: not move.used_bytes), missing):
                self._preempt_for(missing, pages, claim)
        elif self._quiet_calls:
            self._quiet_calls -= 1
        elif not self._take(self._moves(self._can_spare), pages - pool.empty_pages):
            self._quiet_calls = _QUIET_CALLS

    def leave(self) -> None:
        for extent in self._extents:
            self._arena.discard(self._bytes_of(extent))
        self._extents.clear()
        self._arena.shares.remove(self)

    def audit(self) -> None:
        if self.pool.capacity != sum(len(self._pages_of(extent)) for extent in self._extents):
            raise RuntimeError("page audit failed: a model's pages differ from its extents")
        if any(next(self._overlapping(extent), None) for extent in self._extents):
            raise RuntimeError("page audit failed: two models own the same memory")

    def _can_spare(self, other: "ArenaShare", move: _Move) -> bool:
        is_larger = other.held_bytes > self.held_bytes + 4 * self._extent_pages * self.page_bytes
        return not move.used_bytes and (is_larger or not move.cached_bytes)

    def _preempt_for(self, missing: int, pages: int, claim: Claim) -> None:
        if not claim.weight:
            return
        holders = {share: share.holder for share in self._arena.shares if share.holder}
        total_weight = max(claim.weight, sum(holder.live_weight for holder in holders.values()))
        bytes_per_weight = self._arena.size_bytes / total_weight
        if not claim.is_urgent and (claim.held_pages + pages) * self.page_bytes > claim.weight * bytes_per_weight:
            return
        protected = {
            share: {
                page // share._extent_pages
                for page in holder.protected_pages(bytes_per_weight / share.page_bytes, is_urgent=claim.is_urgent)
            }
            for share, holder in holders.items()
            if share is not self
        }

        def may_preempt(other: ArenaShare, move: _Move) -> bool:
            return not move.used_bytes or (other in protected and move.extent not in protected[other])

        self._take(self._moves(may_preempt), missing)

    def _moves(self, is_allowed: Callable[["ArenaShare", _Move], bool]) -> list[_Move]:
        """For each extent that it could take. `is_allowed` is asked about each of the others' that would go."""
        moves = []
        for extent in range(self._extent_count):
            if extent not in self._extents:
                losses = [(other, other._loss_of(theirs)) for other, theirs in self._overlapping(extent)]
                if all(is_allowed(*loss) for loss in losses):
                    used_bytes = sum(loss.used_bytes for _, loss in losses)
                    moves.append(_Move(used_bytes, sum(loss.cached_bytes for _, loss in losses), len(losses), extent))
        return sorted(moves)

    def _take(self, moves: Sequence[_Move], pages: int) -> bool:
        chosen = []
        for move in moves:
            if pages > 0:
                chosen.append(move.extent)
                pages -= len(self._pages_of(move.extent))
        if pages > 0:
            return False
        losses = {loss for extent in chosen for loss in self._overlapping(extent)}
        for other in self._arena.shares:
            other._give_up([extent for loser, extent in losses if loser is other])
        self._extents.update(chosen)
        self.pool.add_pages([page for extent in sorted(chosen) for page in self._pages_of(extent)])
        return True

    def _give_up(self, extents: Collection[int]) -> None:
        if pages := {page for extent in extents for page in self._pages_of(extent)}:
            if self.holder and any(map(self.pool.is_used, pages)):
                self.holder.preempt_holders(pages)
            self.pool.remove_pages(pages)
            self._extents.difference_update(extents)

    def _loss_of(self, extent: int) -> _Move:
        used, cached = self.pool.count_pages(self._pages_of(extent))
        return _Move(used * self.page_bytes, cached * self.page_bytes, 1, extent)

    def _overlapping(self, extent: int) -> Iterator[tuple["ArenaShare", int]]:
        span = self._bytes_of(extent)
        for other in self._arena.shares:
            if other is not self:
                size = other._extent_pages * other.page_bytes
                for theirs in range(span.start // size, -(-span.stop // size)):
                    if theirs in other._extents and other._bytes_of(theirs).stop > span.start:
                        yield other, theirs

    def _pages_of(self, extent: int) -> range:
        return range(extent * self._extent_pages, min((extent + 1) * self._extent_pages, self.pool.page_count))

    def _bytes_of(self, extent: int) -> range:
        pages = self._pages_of(extent)
        return range(pages.start * self.page_bytes, pages.stop * self.page_bytes)
