"""Changes to the prefix cache, as vLLM's KV events, which routers such as llm-d's index.

They are in msgpack's array form, which is the one that both old and new routers read.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Final

import msgspec

from fairlane.engine.kv_cache.page_table import PageTable, hash_namespace

_MEDIUM: Final = "GPU"  # vLLM's name for the memory that the model runs in, on any device
_BLOCK_HASH_BYTES: Final = 32  # the pages of further cache groups have longer hashes, and are not reported


class BlockStored(msgspec.Struct, array_like=True, tag=True, gc=False):
    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: list[int]
    block_size: int
    lora_id: None = None
    medium: str = _MEDIUM
    lora_name: None = None
    extra_keys: list[tuple[str] | None] = []  # for each block


class BlockRemoved(msgspec.Struct, array_like=True, tag=True, gc=False):
    block_hashes: list[int]
    medium: str = _MEDIUM


class AllBlocksCleared(msgspec.Struct, array_like=True, tag=True, gc=False):
    pass


Event = BlockStored | BlockRemoved | AllBlocksCleared


def namespace_key(namespace: Sequence[str]) -> str:
    """What routers hash into a chain's first block, where vLLM has the request's `cache_salt`.

    A router knows no tenants, so each namespace needs a key of its own. That is the salt itself if it begins with its
    owner's name, as `tenant:ID:` does, and a router can then match requests to it. Any other namespace's is opaque.
    """
    match namespace:
        case [kind, owner, salt] if ":" not in owner and salt.startswith(f"{kind}:{owner}:"):
            return salt
        case _:
            return hash_namespace(namespace).hex()


class KVEventQueue:
    """The engine's thread adds, and never waits. Another thread takes."""

    def __init__(self, page_tokens: int, max_events: int) -> None:
        self._page_tokens = page_tokens
        self._max_events = max_events
        self._events: deque[Event] = deque()

    def stored(self, table: PageTable, block: int) -> None:
        size = self._page_tokens
        *parent, own = map(_short, table.block_hashes(max(0, block - 1), block + 1))
        tokens = list(table.tokens[block * size : (block + 1) * size])
        key = None if parent else (namespace_key(table.namespace),)
        self._add(BlockStored([own], parent[0] if parent else None, tokens, size, extra_keys=[key]))

    def removed(self, page_hashes: Iterable[bytes]) -> None:
        if hashes := [_short(each) for each in page_hashes if len(each) == _BLOCK_HASH_BYTES]:
            self._add(BlockRemoved(hashes))

    def cleared(self) -> None:
        self._events.clear()
        self._events.append(AllBlocksCleared())

    def take(self, max_events: int) -> list[Event]:
        """The oldest, with each run of one chain's blocks joined."""
        events: list[Event] = []
        with suppress(IndexError):
            for _ in range(max_events):
                match events[-1] if events else None, self._events.popleft():
                    case BlockStored() as run, BlockStored() as new if new.parent_block_hash == run.block_hashes[-1]:
                        run.block_hashes += new.block_hashes
                        run.token_ids += new.token_ids
                        run.extra_keys += new.extra_keys
                    case _, event:
                        events.append(event)
        return events

    def _add(self, event: Event) -> None:
        if len(self._events) >= self._max_events:
            self.cleared()  # a router that missed a removal would count on that block for ever
        self._events.append(event)


def _short(block_hash: bytes) -> int:
    return int.from_bytes(block_hash[-8:], "big")
