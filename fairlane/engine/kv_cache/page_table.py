"""One sequence's KV pages, and the block hashes by which the prefix cache knows them."""

import hashlib
from array import array
from collections.abc import Iterable, Sequence

from fairlane.engine.kv_cache.compression import Progress
from fairlane.engine.kv_cache.pool import PageOwner
from fairlane.engine.step_plan import NO_PAGE, NO_STATE


def hash_namespace(namespace: Iterable[str]) -> bytes:
    """The parent hash of a namespace's first pages. Lengths are hashed too, so no two namespaces run together."""
    digest = hashlib.sha256(b"namespace")
    for part in map(str.encode, namespace):
        digest.update(len(part).to_bytes(8, "little") + part)
    return digest.digest()


def hash_block(parent: bytes, tokens: Sequence[int]) -> bytes:
    """Covers all that a full page's keys and values depend on. Cryptographic, as tenants choose the input."""
    return hashlib.sha256(b"page" + parent + array("q", tokens).tobytes()).digest()


class PageTable:
    """Only the KV cache manager writes to it."""

    def __init__(self, owner: PageOwner, namespace: Iterable[str], tokens: Sequence[int], page_tokens: int) -> None:
        """`tokens` is the sequence's own list, which grows."""
        self.owner = owner
        self.namespace = tuple(namespace)
        self.tokens = tokens
        # Block by block, a page for each cache group. To grow it is replaced, as planned steps refer to it.
        self.pages = array("i")
        self.reserved_pages: list[int] = []  # for the later blocks of its prompt
        self.held_pages = 0  # of both, as those that have left a window are NO_PAGE
        self.slots = 0  # how many tokens the pages have room for
        self.computed_tokens = 0  # how many have keys and values in the pages, or will when the launched step ends
        self.times_freed = 0
        self.first_wanted_logits: int | None = None  # a position before the last whose logits are still needed
        self.checkpoints: dict[int, int] = {}  # from a count of computed tokens, to the block's start that is cached
        self.state = NO_STATE  # the slot that its next chunk reads
        self.next_state = NO_STATE  # the one that it writes, if that is another
        self.state_tokens = 0  # that the state covers, at most
        self.snapshot_tokens = 0  # of its latest snapshot
        self.compression: Progress | None = None  # if it may grow long enough for KV compression
        self.evicted_tokens = 0  # by that. `slots` and `computed_tokens` include them
        self.is_paused = False  # it has to be scored or compacted before its next token is computed
        self._page_tokens = page_tokens
        self._namespace_hash = hash_namespace(self.namespace)
        self._block_hashes: list[bytes] = []

    @property
    def reusable_pages(self) -> int:
        """How many of the first pages may come from a cache, which has no logits. The last token's are needed too."""
        wanted = len(self.tokens) - 1 if self.first_wanted_logits is None else self.first_wanted_logits
        if self.compression:
            wanted = min(wanted, self.compression.reusable_tokens)
        return wanted // self._page_tokens

    def all_pages(self) -> list[int]:
        pages = [page for page in self.pages if page != NO_PAGE] + self.reserved_pages
        return pages + self.compression.pages if self.compression else pages

    def copy_block_hashes(self, other: "PageTable") -> None:
        """From a table of the same namespace and tokens, so that a prompt's choices hash it once."""
        self._block_hashes = list(other._block_hashes)

    def block_hashes(self, first: int, end: int) -> list[bytes]:
        """Of the full pages from `first` up to `end`."""
        size = self._page_tokens
        for index in range(len(self._block_hashes), end):
            parent = self._block_hashes[-1] if index else self._namespace_hash
            self._block_hashes.append(hash_block(parent, self.tokens[index * size : (index + 1) * size]))
        return self._block_hashes[first:end]
