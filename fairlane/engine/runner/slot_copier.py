"""Copies tokens' keys and values from one KV slot to another, bit for bit, in every layer."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from numpy.typing import NDArray
from torch import Tensor

from fairlane.engine.backends.kv_layout import KvLayout
from fairlane.engine.models.cache import ModelCache


class SlotCopy(NamedTuple):
    """In a list of them, no source is an earlier copy's target."""

    group: int
    source: int
    target: int


class _Run(NamedTuple):
    layout: KvLayout
    group: int
    pool: Tensor  # of its first layer


def _join_layers(cache: ModelCache) -> list[_Run]:
    placed = zip(cache.layout.paged.values(), cache.pools, strict=True)
    runs: list[_Run] = []
    follower = None  # the placement of a layer that would extend the last run
    for placement, pool in sorted(placed, key=lambda each: (each[0].group, each[0].offset_bytes)):
        layout = placement.layout
        if placement == follower:
            runs[-1] = runs[-1]._replace(layout=replace(layout, kv_heads=runs[-1].layout.kv_heads + layout.kv_heads))
        else:
            runs.append(_Run(layout, placement.group, pool))
        follower = placement._replace(offset_bytes=placement.offset_bytes + layout.page_bytes)
    return runs


class SlotCopier:
    """Like layers that are side by side in a page count as one with more heads, so a copy is a few strided moves."""

    def __init__(self, cache: ModelCache) -> None:
        self.views: defaultdict[int, list[Tensor]] = defaultdict(list)  # by cache group, as `index` addresses them
        runs = _join_layers(cache)
        for layout, group, pool in runs:
            self.views[group] += layout.token_views(pool.as_strided(layout.shape(len(pool)), pool.stride()))
        self._page_tokens = runs[0].layout.page_tokens
        self._side_by_side = 2 if runs[0].layout.is_paired else 1

    def index(self, slot: int) -> tuple[int, int, int]:
        page, offset = divmod(slot, self._page_tokens)
        return page, *divmod(offset, self._side_by_side)

    def copy_on_host(self, copies: Sequence[SlotCopy]) -> None:
        """With numpy, as torch's own threads would fight the kernels' for the cores."""
        for group, source, target in copies:
            source_index, target_index = self.index(source), self.index(target)
            for array in self._arrays[group]:
                array[target_index] = array[source_index]

    @cached_property
    def _arrays(self) -> dict[int, list[NDArray[Any]]]:
        return {group: [view.numpy() for view in views] for group, views in self.views.items()}
