"""The GEMM's part of LoRA: it adds lora_shrink.py's products, times the second factors, to each panel's sums.

With an adapter for each row there is as much to read as the weights, and next to no arithmetic. So the GEMM's tiles
hide that traffic: they prefetch the next panel's second factors, and the next site's first ones.
"""

from functools import partial
from typing import Any, Final, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from fairlane.engine.backends.cpu import simd
from fairlane.engine.backends.cpu.compiler import BYTES, FLOATS, LONGS, Floats, Ints, Longs, native, primitive
from fairlane.engine.backends.cpu.encodings import PANEL
from fairlane.engine.backends.cpu.gemm_tiles import PIECE_BYTES
from fairlane.engine.backends.cpu.lora_slots import (
    DTYPES,
    ENTRY_SIZE,
    FIRST_FACTORS,
    RANK,
    SECOND_FACTORS,
    CpuSlots,
    terms_of,
)
from fairlane.engine.backends.cpu.processor import LANES
from fairlane.engine.backends.cpu.program import Activations
from fairlane.engine.backends.cpu.simd import F32_LANES, I64, Builder, Value, advance, bytes_at
from fairlane.engine.backends.cpu.storage import load_widened, switch
from fairlane.engine.backends.lora import SEGMENT_SIZE, SLOT, Segments, Site

_TILE_ROWS: Final = 6
# A run is up to a tile of consecutive rows with one adapter, or a pair of rows with two adapters of one rank: a single
# row's two sums would leave the multipliers waiting. A list of runs is their number, and then each one's fields.
_ROW, _HEIGHT, _FACTORS, _RANK, _APART = range(RUN_SIZE := 5)  # the last is the bytes between a pair's factors
_PAIR: Final = 0  # in place of a height
_LIST_PIECES: Final = 4  # that are listed at a time

_INT = types.int64


class Expansion(NamedTuple):
    products: Activations
    site: Site
    slots: CpuSlots
    segments: Segments


class ExpansionArguments(NamedTuple):
    is_wanted: int = 0
    segment_count: Ints = None
    segments: Ints = None
    row_slots: Ints = None
    products: Floats = None
    stride: int = 0
    first_terms: Ints = None  # by panel, and then their number
    term_parts: Ints = None
    entries: Longs = None  # the site's, in slot 0
    next_entries: Longs = None
    entry_stride: int = 0
    itemsize: int = 0


def expansion_arguments(expansion: Expansion | None) -> ExpansionArguments:
    if not expansion:
        return ExpansionArguments()
    products, site, slots, segments = expansion
    terms, index = np.array(terms_of(site), np.int32), slots.sites.index(site)
    first_terms = np.searchsorted(terms[:, 0], np.arange(terms[-1, 0] + 2)).astype(np.int32)
    return ExpansionArguments(
        True, segments.count, segments.table, segments.slots, products.data, products.stride,
        torch.from_numpy(first_terms), torch.from_numpy(terms[:, 1:].copy()), slots.entries[0, index],
        slots.entries[0, (index + 1) % len(slots.sites)], len(slots.sites) * ENTRY_SIZE, slots.dtype.itemsize,
    )  # fmt: skip


@primitive(types.void(_INT, _INT, BYTES, _INT, _INT, FLOATS, FLOATS, _INT, FLOATS, _INT))
def _add_tile(
    builder: Builder, itemsize: Value, rows: Value, factors: Value, apart: Value, rank: Value, left: Value,
    right: Value, x_stride: Value, out: Value, out_stride: Value,
) -> None:  # fmt: skip
    """`left` and `right` are the products for the panel's two vectors. A row's sums have one order in any tile."""

    def emit(dtype: torch.dtype, kind: int) -> None:
        height = 2 if kind == _PAIR else kind
        sums = [[cgutils.alloca_once_value(builder, F32_LANES(None)) for _ in range(height)] for _ in range(2)]
        with cgutils.for_range(builder, rank) as loop:
            line = advance(builder, factors, builder.mul(loop.index, I64(PANEL * dtype.itemsize)))
            for half, (x, totals) in enumerate(zip((left, right), sums, strict=True)):
                place = advance(builder, line, half * LANES * dtype.itemsize)
                factor = load_widened(builder, place, dtype, LANES)
                for row, total in enumerate(totals):
                    if row and kind == _PAIR:
                        factor = load_widened(builder, advance(builder, place, apart), dtype, LANES)
                    number = builder.load(advance(builder, x, builder.add(loop.index, builder.mul(x_stride, I64(row)))))
                    across = simd.splat(builder, number)
                    builder.store(simd.multiply_add(builder, across, factor, builder.load(total)), total)
            latch = builder.block
        if height > 2:
            simd.forbid_unrolling(builder, latch)
        for half, totals in enumerate(sums):
            for row, total in enumerate(totals):
                own = advance(builder, out, builder.add(builder.mul(out_stride, I64(row)), I64(half * LANES)))
                simd.store(builder, own, builder.fadd(simd.load(builder, own), builder.load(total)))

    heights = {height: height for height in (_PAIR, *range(1, _TILE_ROWS + 1))}
    switch(builder, itemsize, DTYPES, lambda dtype: switch(builder, rows, heights, partial(emit, dtype)))


@native
def list_runs(e: Any, first: int, rows: int, runs: Any) -> None:
    """Of a group's rows whose adapters change this site."""
    count, run, next_row = 0, runs, -1
    for r in range(rows):
        slot = e.row_slots[first + r]
        if slot < 0 or not e.entries[slot * e.entry_stride + RANK]:
            continue
        entry = e.entries + slot * e.entry_stride
        factors, rank, follows = entry[SECOND_FACTORS], entry[RANK], r == next_row
        next_row = r + 1
        if follows and factors == run[_FACTORS] and _PAIR < run[_HEIGHT] < _TILE_ROWS:
            run[_HEIGHT] += 1
        elif follows and run[_HEIGHT] == 1 and rank == run[_RANK]:
            run[_HEIGHT], run[_APART] = _PAIR, factors - run[_FACTORS]
        else:
            run = runs + (1 + count * RUN_SIZE)
            run[_ROW], run[_HEIGHT], run[_FACTORS], run[_RANK], run[_APART] = r, 1, factors, rank, 0
            count += 1
    runs[0] = count


@native
def add_deltas(e: Any, runs: Any, panel: int, first: int, sums: Any, stride: int) -> None:
    for term in range(e.first_terms[panel], e.first_terms[panel + 1]):
        left, right = e.term_parts[2 * term], e.term_parts[2 * term + 1]
        for number in range(runs[0]):
            run = runs + (1 + number * RUN_SIZE)
            rank, x = run[_RANK], e.products + (first + run[_ROW]) * e.stride
            _add_tile(
                e.itemsize, run[_HEIGHT], bytes_at(run[_FACTORS] + term * rank * PANEL * e.itemsize), run[_APART],
                rank, x + left * rank, x + right * rank, e.stride, sums + run[_ROW] * stride, stride,
            )  # fmt: skip


@primitive(types.void(LONGS, _INT))
def _list_some_pieces(builder: Builder, out: Value, address: Value) -> None:
    kind = ir.VectorType(I64, _LIST_PIECES)
    first = builder.insert_element(kind(ir.Undefined), address, simd.I32(0))
    across = builder.shuffle_vector(first, first, ir.VectorType(simd.I32, _LIST_PIECES)(None))
    simd.store_as(builder, out, builder.add(across, kind([PIECE_BYTES * nth for nth in range(_LIST_PIECES)])))


@native
def _list_pieces(address: int, size: int, out: Any, count: int, room: int) -> int:
    """Returns the list's new length, which is at most `room`."""
    end = min(count - (-size // PIECE_BYTES), room - _LIST_PIECES)
    for piece in range(count, end, _LIST_PIECES):
        _list_some_pieces(out + piece, address + PIECE_BYTES * (piece - count))
    return max(count, end)


@native
def list_prefetches(e: Any, runs: Any, panel: int, panels: int, out: Any, room: int) -> int:
    """Lists the pieces to prefetch during a panel, and returns their number."""
    count = 0
    for number in range(runs[0] if panel + 1 < panels else 0):
        run = runs + (1 + number * RUN_SIZE)
        size = run[_RANK] * PANEL * e.itemsize
        address = run[_FACTORS] + e.first_terms[panel + 1] * size
        if not number or run[_FACTORS] != run[_FACTORS - RUN_SIZE]:
            count = _list_pieces(address, size, out, count, room)
        if run[_APART]:
            count = _list_pieces(address + run[_APART], size, out, count, room)
    # The panels divide the segments in order, as the threads will, so each prefetches for its own core.
    first, end = panel * e.segment_count[0], (panel + 1) * e.segment_count[0]  # in units of 1 / panels of a segment
    for segment in range(first // panels, -(-end // panels)):
        slot = e.segments[segment * SEGMENT_SIZE + SLOT]
        if segment and slot == e.segments[(segment - 1) * SEGMENT_SIZE + SLOT]:
            continue
        entry = e.next_entries + slot * e.entry_stride
        unit = (entry[SECOND_FACTORS] - entry[FIRST_FACTORS]) // panels
        low, high = max(0, first - segment * panels), min(panels, end - segment * panels)
        count = _list_pieces(entry[FIRST_FACTORS] + low * unit, (high - low) * unit, out, count, room)
    return count
