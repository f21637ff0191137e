"""Adapter slots on the device, at fixed addresses. An adapter fills only as much of its slot as its ranks need."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fairlane.engine.backends.batch_layout import BatchLayout
from fairlane.engine.backends.lora import SEGMENT_ROWS, Factors, Site, Transfer, max_segments
from fairlane.engine.backends.triton.kernels import lora
from fairlane.engine.backends.triton.kernels.lora import RANK_STEP


@dataclass(frozen=True)
class PackedAdapter:
    """On the host. kernels/lora.py describes the layout."""

    numbers: Tensor
    entries: Tensor
    scales: Tensor

    @property
    def nbytes(self) -> int:
        return self.numbers.nbytes


def slot_numbers(sites: Sequence[Site], max_rank: int) -> int:
    return -(-max_rank // RANK_STEP) * RANK_STEP * sum(_widths(sites))


def _widths(sites: Sequence[Site]) -> list[int]:
    """Each part's numbers for one rank."""
    return [site.inputs + part.outputs for site in sites for part in site.parts]


class TritonSlots:
    def __init__(
        self, sites: Sequence[Site], count: int, max_rank: int, dtype: torch.dtype, where: torch.device
    ) -> None:
        self._widths = np.array(_widths(sites))
        columns = torch.tensor([part for site in sites for part in site.parts], dtype=torch.int32)
        self._adapters = lora.Adapters(
            torch.empty(count, slot_numbers(sites, max_rank), dtype=dtype, device=where),
            torch.zeros(count, len(columns), 2, dtype=torch.int32, device=where),
            torch.zeros(count, len(columns), device=where),
            columns.to(where),
            max_rank,
        )

    def pack(self, ranks: Sequence[int], factors: Iterable[Factors]) -> PackedAdapter:
        steps = -(-np.array(ranks) // RANK_STEP)
        starts = np.cumsum([0, *(steps * self._widths)])
        numbers = torch.zeros(int(starts[-1]) * RANK_STEP, dtype=self._adapters.numbers.dtype)
        scales = torch.zeros(len(ranks))
        for part, (a, b, scale) in zip(np.flatnonzero(ranks).tolist(), factors, strict=True):
            own, height = numbers[starts[part] * RANK_STEP : starts[part + 1] * RANK_STEP], steps[part] * RANK_STEP
            own[: a.numel()].view_as(a).copy_(a)
            own[height * a.shape[1] :].view(height, -1)[: len(a)].copy_(b.T)
            scales[part] = scale
        return PackedAdapter(numbers, torch.from_numpy(np.stack([starts[:-1], steps], 1).astype(np.int32)), scales)

    def assign(self, slot: int, packed: PackedAdapter) -> list[Transfer]:
        own = self._adapters
        targets = own.entries[slot], own.scales[slot], own.numbers[slot]
        return list(map(Transfer, targets, (packed.entries, packed.scales, packed.numbers)))

    def clear(self, slot: int) -> None:
        """No segment will name the slot until it has been assigned again."""

    def add_deltas(self, batch: BatchLayout, y: Tensor, x: Tensor, site: Site) -> None:
        own = batch.segments_of(site)
        most = max_segments(len(x), min(batch.chunk_count, len(self._adapters.numbers)))
        segments = lora.Segments(own.count, own.table[:most], own.order, SEGMENT_ROWS)
        lora.add_deltas(y, x, self._adapters, segments, site.first_part, [part.outputs for part in site.parts])
