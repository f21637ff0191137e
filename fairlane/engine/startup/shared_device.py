"""What the models on one device have in common while they are loaded: the KV arena, and the engine's thread."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import accumulate
from typing import Any, Final, TypeVar

import torch
from torch import Tensor

from fairlane.config import Settings
from fairlane.engine.backends.base import Backend
from fairlane.engine.kv_cache.arena import ArenaShare, Claim, KvArena
from fairlane.engine.kv_cache.pool import PageOwner, PagePool
from fairlane.engine.startup.auto_settings import kv_cache_dtype
from fairlane.engine.startup.cache_size import CacheCosts, CacheSize
from fairlane.engine.step_plan import RunnerLost, Turns
from fairlane.errors import StartupError
from fairlane.heap import discard_memory

_BORROW_TIMEOUT_S: Final = 60.0
_BORROW_POLL_S: Final = 0.1

Result = TypeVar("Result")


def _at_once(function: Callable[[], Result]) -> Result:
    return function()


class SharedDevice:
    """The first model that has a KV cache sizes the arena, which then lasts as long as the server."""

    def __init__(self, in_turn: Turns = _at_once) -> None:
        self.in_turn = in_turn
        self.arena: KvArena | None = None
        self.others_bytes = 0  # that other models have taken or will take, apart from the arena
        self.is_serving = False
        self._arena_bytes = 0
        self._memory = torch.empty(0)

    def set_torch_threads(self, settings: Settings) -> None:
        """For the CPU backend torch only packs weights, and its threads would spin on serving models' cores."""
        torch.set_num_threads(1 if self.is_serving and settings.backend == "cpu" else settings.threads or 1)

    def size_for(self, settings: Settings, costs: CacheCosts, pool_bytes: int) -> CacheSize:
        """`pool_bytes` counts only for the first model, whose states are part of it."""
        if self.arena:
            return costs.beside_others(settings, self.arena.size_bytes)
        size = costs.divide(settings, pool_bytes)
        self._arena_bytes = pool_bytes - size.state_slots * costs.state_bytes
        return size

    def pages(self, backend: Backend[Any, Any], settings: Settings, costs: CacheCosts, size: CacheSize) -> list[Tensor]:
        """Follows `size_for`. They are as `split_pages` gives them."""
        if not self.arena:
            self._create_arena(backend, self._arena_bytes, kv_cache_dtype(settings))
        return split_pages(self._memory, size.pages, costs.page_sizes)

    def _create_arena(self, backend: Backend[Any, Any], size_bytes: int, dtype: torch.dtype) -> None:
        memory = backend.allocate_cache((max(1, size_bytes // dtype.itemsize),), dtype).view(torch.uint8)

        def discard(span: range) -> None:
            if memory.is_cpu:
                discard_memory(memory.data_ptr() + span.start, len(span))

        self._memory = memory
        self.arena = KvArena(size_bytes, discard)

    def join(self, pool: PagePool, page_bytes: int, resources: ExitStack) -> ArenaShare:
        assert self.arena
        share = self.in_turn(partial(self.arena.join, pool, page_bytes))
        resources.callback(self._leave, share)
        return share

    def _leave(self, share: ArenaShare) -> None:
        with suppress(RunnerLost):  # the server is stopping, with a step that is stuck
            self.in_turn(share.leave)

    @contextmanager
    def borrow(self, count: int, size: CacheSize, costs: CacheCosts) -> Iterator[Sequence[int]]:
        """Pages for a new model's trial steps, which no other model touches meanwhile."""
        count = min(count, size.pages)
        if not (self.arena and self.arena.shares):
            yield range(count)
            return
        pool = PagePool(size.pages, 1, pages=())
        with ExitStack() as resources:
            share = self.join(pool, costs.page_bytes, resources)

            def take() -> list[int] | None:
                share.provide(count, Claim(weight=1, is_urgent=True))
                return pool.allocate(PageOwner(), (), count)

            end_s = time.monotonic() + _BORROW_TIMEOUT_S
            while (pages := self.in_turn(take)) is None:
                if time.monotonic() > end_s:
                    raise StartupError("the KV cache has stayed too full to try the model; load it again later")
                time.sleep(_BORROW_POLL_S)
            yield pages


def split_pages(memory: Tensor, count: int, page_sizes: Sequence[int]) -> list[Tensor]:
    """[page, byte] for a model and for its draft model, which has the same page numbers."""
    pages = memory[: count * sum(page_sizes)].view(count, sum(page_sizes))
    return [pages[:, end - size : end] for size, end in zip(page_sizes, accumulate(page_sizes), strict=True)]
