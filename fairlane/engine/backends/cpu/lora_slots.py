"""Adapters packed in the order in which the kernels read them. Each has its own memory, so an empty slot is free.

A site's parts are padded with zeros to the highest of their ranks. Its first factors are
[part][group of VECTORS ranks][vector of inputs][rank][lane]. Its second factors follow, as [term][rank][PANEL], where
a **term** is what one part adds to one of the GEMM's panels, or in a gated panel what the gate's and the up's add.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Final

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fairlane.engine.backends.cpu.encodings import PANEL
from fairlane.engine.backends.cpu.processor import HAS_FLOAT16, LANES
from fairlane.engine.backends.cpu.storage import allocate
from fairlane.engine.backends.lora import Factors, Site, Transfer

DTYPES: Final = {4: torch.float32} | ({2: torch.float16} if HAS_FLOAT16 else {})  # by their bytes
VECTORS: Final = 4  # of a first factor, that a tile multiplies at a time
FIRST_FACTORS, SECOND_FACTORS, RANK = range(ENTRY_SIZE := 3)  # a site's fields in a slot: two addresses and a count


@dataclass(frozen=True)
class PackedAdapter:
    numbers: Tensor
    entries: NDArray[np.int64]  # [site, field]
    scales: NDArray[np.float32]  # [part], and 0 for one that it does not change

    @property
    def nbytes(self) -> int:
        return self.numbers.nbytes


def terms_of(site: Site) -> list[tuple[int, int, int]]:
    """In order, each one's panel, and the parts of its two vectors."""
    if site.is_gated:
        return [(panel, 0, len(site.parts) - 1) for panel in range(-(-site.outputs // PANEL))]
    return [
        (panel, number, number)
        for number, (first, outputs) in enumerate(site.parts)
        for panel in range(first // PANEL, -(-(first + outputs) // PANEL))
    ]


class CpuSlots:
    def __init__(self, sites: Sequence[Site], count: int, max_rank: int, dtype: torch.dtype) -> None:
        self.sites = sites
        self.max_rank = max_rank
        self.dtype = dtype
        self.entries = torch.zeros(count, len(sites), ENTRY_SIZE, dtype=torch.int64)
        self.scales = torch.zeros(count, sum(len(site.parts) for site in sites))
        self._term_counts = [len(terms_of(site)) for site in sites]
        self._adapters: dict[int, PackedAdapter] = {}

    def pack(self, ranks: Sequence[int], factors: Iterable[Factors]) -> PackedAdapter:
        by_site = [ranks[site.first_part : site.first_part + len(site.parts)] for site in self.sites]
        site_ranks = list(map(max, by_site))
        sizes = [
            (len(site.parts) * _round_up(rank, VECTORS) * _round_up(site.inputs, LANES), terms * rank * PANEL)
            for site, terms, rank in zip(self.sites, self._term_counts, site_ranks, strict=True)
        ]
        starts = np.cumsum([0, *np.ravel(sizes)])
        numbers = allocate((int(starts[-1]) + 1,), self.dtype)[:-1]  # a pipeline stage may have none
        pieces = np.split(numbers.numpy(), starts[1:-1])
        scales = np.zeros(len(ranks), np.float32)
        remaining = iter(factors)
        for site, own, first, second in zip(self.sites, by_site, pieces[::2], pieces[1::2], strict=True):
            used = [part for part, rank in enumerate(own) if rank]
            parts = dict(zip(used, islice(remaining, len(used)), strict=True))
            if parts:
                self._pack_first(site, max(own), parts, first)
                self._pack_second(site, max(own), parts, second)
            for part, each in parts.items():
                scales[site.first_part + part] = each.scale
        addresses = numbers.data_ptr() + starts[:-1].reshape(-1, 2) * self.dtype.itemsize
        return PackedAdapter(numbers, np.column_stack([addresses, site_ranks]), scales)

    def assign(self, slot: int, packed: PackedAdapter) -> list[Transfer]:
        self._adapters[slot] = packed
        self.entries.numpy()[slot] = packed.entries
        self.scales.numpy()[slot] = packed.scales
        return []

    def clear(self, slot: int) -> None:
        self.entries.numpy()[slot] = 0
        self._adapters.pop(slot, None)

    def _pack_first(self, site: Site, rank: int, parts: dict[int, Factors], out: NDArray[Any]) -> None:
        padded = np.zeros((len(site.parts), _round_up(rank, VECTORS), _round_up(site.inputs, LANES)), out.dtype)
        for part, (a, _, _) in parts.items():
            padded[part, : len(a), : site.inputs] = a.to(self.dtype).numpy()
        _fill(out, padded.reshape(-1, VECTORS, padded.shape[2] // LANES, LANES).swapaxes(1, 2))

    def _pack_second(self, site: Site, rank: int, parts: dict[int, Factors], out: NDArray[Any]) -> None:
        padded = np.zeros((len(out) // rank, rank), out.dtype)  # [output, rank], with each part in whole terms
        half, first_term = site.outputs // 2, 0
        for part, (column, outputs) in enumerate(site.parts):
            first = column if site.is_gated else first_term * PANEL + column % PANEL
            first_term = -(-(first + outputs) // PANEL)
            if part in parts:
                b = parts[part].b.to(self.dtype).numpy()
                padded[first : first + outputs, : b.shape[1]] = b
        if not site.is_gated:
            _fill(out, padded.reshape(-1, PANEL, rank).swapaxes(1, 2))
            return
        halves = np.zeros((2, len(padded) // 2, rank), out.dtype)
        halves[:, :half] = padded[: 2 * half].reshape(2, half, rank)
        _fill(out, halves.reshape(2, -1, LANES, rank).transpose(1, 3, 0, 2))


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def _fill(flat: NDArray[Any], numbers: NDArray[Any]) -> None:
    flat.reshape(numbers.shape)[...] = numbers
