"""Where each of a shard's layers keeps its pages or its state."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor

from fairlane.engine.backends.base import Backend
from fairlane.engine.backends.kv_layout import KvLayout
from fairlane.engine.backends.state_layout import StateLayout
from fairlane.engine.distributed.shard import Shard
from fairlane.engine.kv_cache.spec import RecurrentSpec
from fairlane.engine.layers.attention import Attention
from fairlane.engine.layers.mixer import LayerCache, Mixer
from fairlane.engine.models.config import ModelConfig

_ALIGNMENT_BYTES: Final = 64


class _Placement(NamedTuple):
    layout: KvLayout
    group: int
    offset_bytes: int  # in a page


class CacheLayout:
    """A page holds all the layers of one cache group, side by side, so that a run of pages is a run of memory."""

    def __init__(
        self, config: ModelConfig, shard: Shard, page_tokens: int, kv_dtype: torch.dtype, activation_dtype: torch.dtype
    ) -> None:
        self.paged: dict[int, _Placement] = {}  # by layer
        self.recurrent: dict[int, StateLayout] = {}
        alignment = _ALIGNMENT_BYTES if len(config.cache_groups) > 1 else 1
        group_bytes = Counter[int]()
        for index, spec in zip(config.layers_of(shard), config.cache_specs(shard), strict=True):
            if isinstance(spec, RecurrentSpec):
                self.recurrent[index] = StateLayout(spec, page_tokens, activation_dtype)
            elif spec and (group := config.cache_groups.of_layers[index]) is not None:
                layout = KvLayout.of(spec, page_tokens, kv_dtype)
                self.paged[index] = _Placement(layout, group, group_bytes[group])
                group_bytes[group] += -(-layout.page_bytes // alignment) * alignment
        self.page_bytes = max(group_bytes.values(), default=0)
        self.state_bytes = sum(layout.slot_bytes for layout in self.recurrent.values())


class ModelCache:
    def __init__(
        self, backend: Backend[Any, Any], config: ModelConfig, layout: CacheLayout, mixers: Mapping[int, Mixer]
    ) -> None:
        self.layout = layout
        self.pools: list[Tensor] = []  # of each layer that has pages
        self.state_slots = 0
        self.queries: Tensor | None = None  # of the latest forward pass: [layer, token, head and dimension]
        self._backend = backend
        self._config = config
        self._mixers = mixers

    def allocate(self, pages: int, state_slots: int, memory: Tensor | None = None) -> None:
        """Gives every layer uninitialized memory. `memory` is [page, byte]. Call it before any capture."""
        caches = self._allocate_pages(pages, memory)
        self.pools = [cache.tensors[0] for cache in caches.values()]
        self.state_slots = state_slots
        for index, layout in self.layout.recurrent.items():
            matrices = self._backend.allocate_cache((state_slots, *layout.matrices_shape), torch.float32)
            inputs = self._backend.allocate_cache((state_slots, *layout.inputs_shape), layout.inputs_dtype)
            caches[index] = LayerCache((matrices, inputs))
        for index, mixer in self._mixers.items():
            mixer.use_cache(caches[self._config.cache_owner(index)])

    def save_queries(self, max_tokens: int) -> None:
        """For KV compression, which takes only layers that are all alike. Call it before any capture."""
        layers = [mixer for mixer in self._mixers.values() if isinstance(mixer, Attention)]
        shape = len(layers), max_tokens, layers[0].params.heads * layers[0].params.layout.head_dim
        self.queries = self._backend.allocate_cache(shape, self._backend.activation_dtype)
        for layer, queries in zip(layers, self.queries, strict=True):
            layer.saved_queries = queries

    def all_heads(self) -> tuple[KvLayout, Tensor]:
        """Layers that are all alike, as one pool that has the KV heads of each in turn."""
        first, pool = next(iter(self.layout.paged.values())).layout, self.pools[0]
        layout = replace(first, kv_heads=len(self.pools) * first.kv_heads)
        return layout, pool.as_strided(layout.shape(len(pool)), pool.stride())

    def _allocate_pages(self, pages: int, memory: Tensor | None) -> dict[int, LayerCache]:
        caches = {}
        for index, (layout, group, offset_bytes) in self.layout.paged.items():
            if memory is None:
                numbers = self.layout.page_bytes // layout.dtype.itemsize
                memory = self._backend.allocate_cache((pages, numbers), layout.dtype).view(torch.uint8)
            own = memory[:, offset_bytes : offset_bytes + layout.page_bytes].view(layout.dtype)
            caches[index] = LayerCache(
                (own.as_strided(layout.shape(pages), (own.stride(0), layout.entry_size, 1)),), group
            )
        return caches
