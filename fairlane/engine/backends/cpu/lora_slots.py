"""Adapters packed in the order in which the kernels read them. Each has its own memory, so an empty slot is free.

Factors are float32, or else rounded to bfloat16 and compressed as the weights are: with an adapter for each row,
reading them bounds a decode. A **quad** is four ranks.

A site's parts are padded with zeros to the highest of their ranks, in whole quads. Its first factors are
[part][quad of ranks][vector of inputs][rank][input]. Its second factors follow, as [term][line][PANEL][rank of the
line], where a **term** is what one part adds to one of the GEMM's panels, or in a gated panel what the gate's and the
up's add. Last come the float32 scales, as [part][rank].
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fairlane.engine.backends.cpu.compression import MAX_COMPRESSED, compress, load_compressed_line
from fairlane.engine.backends.cpu.encodings import MAX_WEIGHT_NORM, PANEL
from fairlane.engine.backends.cpu.gemm_inputs import INT16_UNIT
from fairlane.engine.backends.cpu.processor import HAS_INT16_PAIRS, LANES
from fairlane.engine.backends.cpu.simd import F32_LANES, Builder, Value, advance, load_as
from fairlane.engine.backends.cpu.storage import allocate
from fairlane.engine.backends.lora import Factors, Site, Transfer

FORMATS: Final = {0: False} | ({1: True} if HAS_INT16_PAIRS else {})  # whether they are compressed
QUAD_RANKS: Final = 4
FIRST_FACTORS, SECOND_FACTORS, SCALES, RANK = range(ENTRY_SIZE := 4)  # a site's fields: three addresses and a count

_STAGGER_BYTES: Final = 13 * 64
_MIN_PEAK: Final = 2.0**-30  # of a rank's numbers, where the factor's is about 1


class _Part(NamedTuple):
    a: NDArray[Any]  # [rank, input]
    b: NDArray[Any]  # [output, rank]
    scales: NDArray[Any]  # [rank]


@dataclass(frozen=True)
class PackedAdapter:
    memory: Tensor
    entries: NDArray[np.int64]  # [site, field]

    @property
    def nbytes(self) -> int:
        return self.memory.nbytes


def load_factor_line(builder: Builder, pair: Value, line: int, *, is_compressed: bool) -> list[Value]:
    """The two vectors of a pair's first or second line."""
    if is_compressed:
        return load_compressed_line(builder, pair, line)
    return [load_as(builder, advance(builder, pair, 4 * LANES * (2 * line + half)), F32_LANES) for half in range(2)]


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
    def __init__(self, sites: Sequence[Site], count: int, max_rank: int, *, is_compressed: bool) -> None:
        self.sites = sites
        self.max_rank = _round_up(max_rank, QUAD_RANKS)
        self.is_compressed = is_compressed
        self.quad_bytes = 6 if is_compressed else 16  # for one input or output
        self.entries = torch.zeros(count, len(sites), ENTRY_SIZE, dtype=torch.int64)
        self._dtype: Any = np.int16 if is_compressed else np.float32
        self._line_numbers = 2 if is_compressed else 1  # in 32 bits
        self._term_counts = [len(terms_of(site)) for site in sites]
        self._stagger = itertools.count()
        self._adapters: dict[int, PackedAdapter] = {}

    def pack(self, ranks: Sequence[int], factors: Iterable[Factors]) -> PackedAdapter:
        by_site = [ranks[site.first_part : site.first_part + len(site.parts)] for site in self.sites]
        site_ranks = [_round_up(max(own), QUAD_RANKS) for own in by_site]
        sizes = map(self._piece_bytes, self.sites, self._term_counts, site_ranks)
        starts = np.cumsum([0, *(size for own in sizes for size in own)])
        # Adapters of one shape are read in step, and would otherwise compete for the same cache sets.
        offset = 64 + next(self._stagger) % 64 * _STAGGER_BYTES
        memory = allocate((offset + int(starts[-1]),), torch.uint8)[offset:]
        pieces = iter(np.split(memory.numpy(), starts[1:-1]))
        remaining = iter(factors)
        for site, own, rank in zip(self.sites, by_site, site_ranks, strict=True):
            first, second, scales = itertools.islice(pieces, 3)
            used = [part for part, part_rank in enumerate(own) if part_rank]
            parts = dict(zip(used, map(self._convert, itertools.islice(remaining, len(used))), strict=True))
            if parts:
                self._store(first, self._first_factors(site, rank, parts))
                self._store(second, self._second_factors(site, rank, parts))
            for part, (_, _, own_scales) in parts.items():
                scales.view(np.float32)[part * rank :][: len(own_scales)] = own_scales
        addresses = memory.data_ptr() + starts[:-1].reshape(-1, 3)
        return PackedAdapter(memory, np.column_stack([addresses, site_ranks]))

    def assign(self, slot: int, packed: PackedAdapter) -> list[Transfer]:
        self._adapters[slot] = packed
        self.entries.numpy()[slot] = packed.entries
        return []

    def clear(self, slot: int) -> None:
        self.entries.numpy()[slot] = 0
        self._adapters.pop(slot, None)

    def _piece_bytes(self, site: Site, terms: int, rank: int) -> tuple[int, int, int]:
        each_bytes = rank // QUAD_RANKS * self.quad_bytes
        first_bytes = len(site.parts) * _round_up(site.inputs, INT16_UNIT) * each_bytes
        return first_bytes, terms * PANEL * each_bytes, _round_up(4 * len(site.parts) * rank, 64)

    def _convert(self, factors: Factors) -> _Part:
        if not self.is_compressed:
            return _Part(factors.a.numpy(), factors.b.numpy(), np.full(len(factors.a), factors.scale))
        # Powers of two keep the rounded numbers exact. The norms keep every sum within an int32.
        a, b = (each.bfloat16().float().numpy() for each in (factors.a, factors.b))
        a_scales = _power_of_two(np.maximum(_peaks(a) / MAX_COMPRESSED, np.linalg.norm(a, axis=1) / MAX_WEIGHT_NORM))
        b_scales = _power_of_two(_peaks(b.T) / MAX_COMPRESSED)
        b_scales *= _power_of_two(max(1, np.linalg.norm(b / b_scales, axis=1).max() / MAX_WEIGHT_NORM))
        return _Part(np.rint(a / a_scales[:, None]), np.rint(b / b_scales), factors.scale * a_scales * b_scales)

    def _first_factors(self, site: Site, rank: int, parts: dict[int, _Part]) -> NDArray[Any]:
        padded = np.zeros((len(site.parts), rank, _round_up(site.inputs, INT16_UNIT)), self._dtype)
        for part, (a, _, _) in parts.items():
            padded[part, : len(a), : site.inputs] = a
        vector = LANES * self._line_numbers
        return padded.reshape(-1, QUAD_RANKS, padded.shape[2] // vector, vector).swapaxes(1, 2)

    def _second_factors(self, site: Site, rank: int, parts: dict[int, _Part]) -> NDArray[Any]:
        padded = np.zeros((len(terms_of(site)) * PANEL, rank), self._dtype)  # with each part in whole terms
        half, first_term = site.outputs // 2, 0
        for part, (column, outputs) in enumerate(site.parts):
            first = column if site.is_gated else first_term * PANEL + column % PANEL
            first_term = -(-(first + outputs) // PANEL)
            if part in parts:
                padded[first : first + outputs, : parts[part].b.shape[1]] = parts[part].b
        lines = rank // self._line_numbers, self._line_numbers
        if not site.is_gated:
            return padded.reshape(-1, PANEL, *lines).swapaxes(1, 2)
        halves = np.zeros((2, len(padded) // 2, rank), self._dtype)
        halves[:, :half] = padded[: 2 * half].reshape(2, half, rank)
        return halves.reshape(2, -1, LANES, *lines).transpose(1, 3, 0, 2, 4)

    def _store(self, out: NDArray[np.uint8], numbers: NDArray[Any]) -> None:
        if self.is_compressed:
            compress(np.ascontiguousarray(numbers).reshape(-1, 2, 2, PANEL), out.reshape(-1, 3, 2 * PANEL))
        else:
            out.view(np.float32).reshape(numbers.shape)[...] = numbers


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def _peaks(rows: NDArray[Any]) -> Any:
    return np.abs(rows).max(axis=1, initial=_MIN_PEAK)


def _power_of_two(at_least: Any) -> Any:
    return np.exp2(np.ceil(np.log2(at_least)))
