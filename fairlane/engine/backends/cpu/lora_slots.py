"""Adapters packed in the order in which lora.py reads them. Each has memory of its own size, so an empty slot is free.

A part is its first factor as [group of VECTORS ranks][vector of inputs][rank][lane], and then its second as
[group of VECTORS vectors of outputs][rank][output]. Parts follow each other as the layers use them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from fairlane.engine.backends.cpu.processor import LANES
from fairlane.engine.backends.cpu.storage import allocate
from fairlane.engine.backends.lora import Factors, Site, Transfer

VECTORS: Final = 4  # of weights, that a tile multiplies at a time
GROUP: Final = VECTORS * LANES  # numbers
ADDRESS, RANK = range(ENTRY_SIZE := 2)  # a part's fields


@dataclass(frozen=True)
class PackedAdapter:
    numbers: Tensor
    entries: NDArray[np.int64]  # [part, field], and a last entry with the address of the end
    scales: NDArray[np.float32]

    @property
    def nbytes(self) -> int:
        return self.numbers.nbytes


class CpuSlots:
    def __init__(self, sites: Sequence[Site], count: int, max_rank: int, dtype: torch.dtype) -> None:
        self.sites = sites
        self.max_rank = max_rank
        self.dtype = dtype
        self._shapes = [(site.inputs, part.outputs) for site in sites for part in site.parts]
        self.entries = torch.zeros(count, len(self._shapes) + 1, ENTRY_SIZE, dtype=torch.int64)
        self.scales = torch.zeros(count, len(self._shapes) + 1)
        self._adapters: dict[int, PackedAdapter] = {}

    def pack(self, ranks: Sequence[int], factors: Iterable[Factors]) -> PackedAdapter:
        sizes = [
            _round_up(rank, VECTORS) * _round_up(inputs, LANES) + rank * _round_up(outputs, GROUP)
            for rank, (inputs, outputs) in zip(ranks, self._shapes, strict=True)
        ]
        starts = np.cumsum([0, *sizes])
        numbers = allocate((int(starts[-1]),), self.dtype)
        scales = np.zeros(len(starts), np.float32)
        for part, (a, b, scale) in zip(np.flatnonzero(ranks), factors, strict=True):
            a = _padded(a, VECTORS, LANES).to(self.dtype)
            b = _padded(b, GROUP, 1).to(self.dtype)
            first, second = np.split(numbers.numpy()[starts[part] : starts[part + 1]], [a.numel()])
            _fill(first, a.numpy().reshape(-1, VECTORS, a.shape[1] // LANES, LANES).swapaxes(1, 2))
            _fill(second, b.numpy().reshape(-1, GROUP, b.shape[1]).swapaxes(1, 2))
            scales[part] = scale
        addresses = numbers.data_ptr() + starts * self.dtype.itemsize
        return PackedAdapter(numbers, np.stack([addresses, np.array([*ranks, 0])], 1), scales)

    def assign(self, slot: int, packed: PackedAdapter) -> list[Transfer]:
        self._adapters[slot] = packed
        self.entries.numpy()[slot] = packed.entries
        self.scales.numpy()[slot] = packed.scales
        return []

    def clear(self, slot: int) -> None:
        self.entries.numpy()[slot] = 0
        self._adapters.pop(slot, None)


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def _padded(matrix: Tensor, row_unit: int, column_unit: int) -> Tensor:
    padding = 0, -matrix.shape[1] % column_unit, 0, -len(matrix) % row_unit
    return functional.pad(matrix, padding) if any(padding) else matrix


def _fill(flat: NDArray[np.floating], numbers: NDArray[np.floating]) -> None:
    flat.reshape(numbers.shape)[...] = numbers
