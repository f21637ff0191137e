"""Divides the KV cache's memory between pages and linear attention's state slots."""

from collections.abc import Sequence
from typing import Final, NamedTuple

import torch

from fairlane.config import Settings
from fairlane.engine.distributed.communicator import Communicator
from fairlane.engine.distributed.shard import Shard
from fairlane.engine.kv_cache.compressing_manager import Compactor, CompressingManager
from fairlane.engine.kv_cache.eviction import recompute_cost
from fairlane.engine.kv_cache.manager import KVCacheManager
from fairlane.engine.kv_cache.offload.store import OffloadStore
from fairlane.engine.kv_cache.pool import PagePool
from fairlane.engine.machine import format_size
from fairlane.engine.models.cache import CacheLayout
from fairlane.engine.models.config import ModelConfig
from fairlane.engine.startup import auto_settings
from fairlane.engine.startup.compression import compressed_spec
from fairlane.engine.startup.token_budget import max_budget_tokens
from fairlane.errors import StartupError

_MAX_PAGES: Final = 1 << 20  # keeps the page pool's bookkeeping small when the model is tiny
_MAX_KV_SLOTS: Final = 1 << 31  # kernels index slots with int32
_MIN_SNAPSHOTS: Final = 2  # to begin from one, a sequence needs it and a free slot
_SNAPSHOT_FRACTION: Final = 1 / 8
_MAX_ROWS_FRACTION: Final = 1 / 2  # of what the snapshots leave, for the running sequences' states


class CacheSize(NamedTuple):
    pages: int
    rows: int = 0  # that can run at once with a state each. 0 if the model has none
    snapshots: int = 0

    @property
    def state_slots(self) -> int:
        return self.rows + self.snapshots

    def agreed_by(self, communicator: Communicator) -> "CacheSize":
        return CacheSize(*map(communicator.all_reduce_min, self))


class CacheCosts(NamedTuple):
    """For the main model's shard and any draft model together."""

    page_bytes: int
    state_bytes: int
    block_pages: int  # for a sequence's first tokens: one in each cache group
    has_states: bool  # on any rank
    page_sizes: tuple[int, ...] = ()  # each model's part of a page

    @classmethod
    def of(cls, settings: Settings, *models: tuple[ModelConfig, Shard]) -> "CacheCosts":
        activations = getattr(torch, settings.dtype) if settings.backend == "triton" else torch.float32
        kv_dtype, (main, _) = auto_settings.kv_cache_dtype(settings), models[0]
        layouts = [CacheLayout(*model, settings.block_size, kv_dtype, activations) for model in models]
        sizes = tuple(layout.page_bytes for layout in layouts)
        return cls(sum(sizes), layouts[0].state_bytes, len(main.cache_groups), main.is_recurrent, sizes)

    @property
    def min_bytes(self) -> int:
        return self.block_pages * self.page_bytes + (1 + _MIN_SNAPSHOTS) * self.state_bytes

    def bytes_of(self, size: CacheSize) -> int:
        return size.pages * self.page_bytes + size.state_slots * self.state_bytes

    def divide(self, settings: Settings, pool_bytes: int) -> CacheSize:
        size = self._states(settings, pool_bytes) if self.has_states else CacheSize(0)
        return self._with_pages(settings, size, pool_bytes - self.bytes_of(size), pool_bytes)

    def beside_others(self, settings: Settings, arena_bytes: int) -> CacheSize:
        """For a model that finds the arena made. Its states are apart from that."""
        size = self._states(settings, arena_bytes // 2) if self.has_states else CacheSize(0)
        return self._with_pages(settings, size, arena_bytes, arena_bytes)

    def _with_pages(self, settings: Settings, size: CacheSize, left_bytes: int, pool_bytes: int) -> CacheSize:
        if left_bytes < self.block_pages * self.page_bytes:
            raise self._refusal(pool_bytes)
        pages = left_bytes // self.page_bytes if self.page_bytes else _MAX_PAGES
        return size._replace(pages=min(pages, _MAX_PAGES, _MAX_KV_SLOTS // settings.block_size))

    def _refusal(self, pool_bytes: int) -> StartupError:
        if not self.state_bytes:
            return StartupError(
                f"--kv-cache-memory {pool_bytes} bytes is less than one KV page, which takes {self.min_bytes}"
            )
        if pool_bytes < self.min_bytes:
            return StartupError(
                f"this model needs a KV cache of over {format_size(self.min_bytes)}, for {1 + _MIN_SNAPSHOTS} states "
                f"of its linear attention, and has {format_size(pool_bytes)}; raise --kv-cache-memory"
            )
        return StartupError(
            f"--state-snapshot-memory leaves too little of the {format_size(pool_bytes)} KV cache; lower it"
        )

    def _states(self, settings: Settings, pool_bytes: int) -> CacheSize:
        assert settings.max_num_seqs
        if not self.state_bytes:  # the other pipeline stages decide
            return CacheSize(0, settings.max_num_seqs, _MAX_PAGES)
        snapshot_bytes = settings.state_snapshot_memory or int(_SNAPSHOT_FRACTION * pool_bytes)
        snapshots = max(_MIN_SNAPSHOTS, snapshot_bytes // self.state_bytes)
        rows = int(_MAX_ROWS_FRACTION * (pool_bytes / self.state_bytes - snapshots))
        return CacheSize(0, max(1, min(rows, settings.max_num_seqs)), snapshots)


def new_kv_cache(
    settings: Settings,
    config: ModelConfig,
    size: CacheSize,
    offload: OffloadStore | None = None,
    *,
    pages: Sequence[int] | None = None,
    compactor: Compactor | None = None,
) -> KVCacheManager:
    pool = PagePool(size.pages, settings.block_size, recompute_cost(config.attention_tokens), pages=pages)
    if compactor:
        return CompressingManager(pool, offload, compactor)
    step_tokens = max_budget_tokens(settings)
    return KVCacheManager(
        pool, offload, groups=config.cache_groups, step_tokens=step_tokens, state_slots=size.state_slots
    )


def longest_sequence(settings: Settings, config: ModelConfig, size: CacheSize) -> int:
    """That both --max-model-len and the pool allow."""
    assert settings.max_model_len
    if spec := compressed_spec(settings, config):
        return spec.longest_sequence(size.pages, settings.block_size, settings.max_model_len)
    step_tokens = max_budget_tokens(settings)
    return config.cache_groups.longest_sequence(size.pages, settings.block_size, step_tokens, settings.max_model_len)
