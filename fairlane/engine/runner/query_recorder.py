"""Moves the queries that KV compression will score from a forward pass's buffer into their sequences' pages."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, Final

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fairlane.engine.models.cache import ModelCache
from fairlane.engine.step_plan import Chunk

_SLICE_TOKENS: Final = 128  # that a device moves at once, which bounds its temporary memory


def query_view(floats: Tensor, head_dim: int) -> Tensor:
    """Pages as float32 [page, KV head, number], to [page, KV head, query, dimension].

    A sequence's queries are in the order of its tokens, and then of the KV head's query heads.
    """
    return torch.unflatten(floats[..., : floats.shape[2] // head_dim * head_dim], 2, (-1, head_dim))


class QueryRecorder:
    """Storing a chunk again changes nothing, so a step may be retried or given up."""

    def __init__(self, cache: ModelCache) -> None:
        assert cache.queries is not None
        layout = next(iter(cache.layout.paged.values())).layout
        self._cache = cache
        self._head_dim = layout.head_dim
        # [token, query head of a KV head, layer, KV head, dimension]
        self._queries = torch.unflatten(cache.queries, 2, (layout.kv_heads, -1, layout.head_dim)).permute(1, 3, 0, 2, 4)
        self._group_heads = self._queries.shape[1]

    def store(self, chunks: Sequence[Chunk]) -> None:
        """After their forward pass."""
        places = []
        first_token = 0
        for chunk in chunks:
            if slots := chunk.queries:
                tokens = np.arange(len(chunk.tokens) - slots.offset)[:, None]
                queries = (slots.first + tokens) * self._group_heads + np.arange(self._group_heads)
                blocks, offsets = np.divmod(queries, self._pages.shape[3])
                places.append(np.hstack([first_token + slots.offset + tokens, np.take(slots.pages, blocks), offsets]))
            first_token += len(chunk.tokens)
        if places:
            self._move(np.concatenate(places))

    @cached_property
    def _pages(self) -> Tensor:
        """[page, layer, KV head, query, dimension]. Made when first needed, as a GPU's pool follows its warm-up."""
        _, pool = self._cache.all_heads()
        return torch.unflatten(query_view(pool.view(torch.float32), self._head_dim), 1, self._queries.shape[2:4])

    def _move(self, places: NDArray[Any]) -> None:
        """A row has a token of the batch, and for each query head a page, and then for each an offset.

        With numpy, as torch's own threads would fight the kernels' for the cores.
        """
        pages, offsets = np.hsplit(places[:, 1:], 2)
        self._pages.numpy()[pages, :, :, offsets] = self._queries.numpy()[places[:, 0]]


class DeviceQueryRecorder(QueryRecorder):
    """It launches the moves behind the forward pass, and does not wait."""

    def __init__(
        self,
        cache: ModelCache,
        upload: Callable[[Tensor, NDArray[Any]], None],
        launch: Callable[[Callable[[], None]], None],
    ) -> None:
        super().__init__(cache)
        self._upload = upload
        self._launch = launch
        self._places = self._queries.new_zeros(len(self._queries), 1 + 2 * self._group_heads, dtype=torch.int64)

    def _move(self, places: NDArray[Any]) -> None:
        self._upload(self._places, places.astype(np.int64))
        for first in range(0, len(places), _SLICE_TOKENS):
            self._launch(partial(self._move_slice, self._places[first : min(len(places), first + _SLICE_TOKENS)]))

    def _move_slice(self, places: Tensor) -> None:
        pages, offsets = places[:, 1:].chunk(2, 1)
        self._pages[pages, :, :, offsets] = self._queries[places[:, 0]].float()
