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
    ENTRY_SIZE,
    FIRST_FACTORS,
    FORMATS,
    QUAD_RANKS,
    RANK,
    SECOND_FACTORS,
    CpuSlots,
    load_factor_line,
    terms_of,
)
from fairlane.engine.backends.cpu.processor import LANES
from fairlane.engine.backends.cpu.program import Activations
from fairlane.engine.backends.cpu.simd import (
    F32_LANES,
    I32_LANES,
    I64,
    Builder,
    Value,
    advance,
    bytes_at,
    prefetch_floats,
)
from fairlane.engine.backends.cpu.storage import switch
from fairlane.engine.backends.lora import SEGMENT_SIZE, SLOT, Segments, Site

_TILE_ROWS: Final = 6
# A run is up to a tile of consecutive rows with one adapter. A list of runs is their number, then their fields.
_ROW, _HEIGHT, _FACTORS, _RANK, _TERM_BYTES = range(RUN_SIZE := 5)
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
    is_compressed: int = 0
    quad_bytes: int = 0
    parts: int = 0


def expansion_arguments(expansion: Expansion | None) -> ExpansionArguments:
    if not expansion:
        return ExpansionArguments()
    products, site, slots, segments = expansion
    terms, index = np.array(terms_of(site), np.int32), slots.sites.index(site)
    first_terms = np.searchsorted(terms[:, 0], np.arange(terms[-1, 0] + 2)).astype(np.int32)
    return ExpansionArguments(
        True, segments.count, segments.table, segments.slots, products.data, products.stride,
        torch.from_numpy(first_terms), torch.from_numpy(terms[:, 1:].copy()), slots.entries[0, index],
        slots.entries[0, (index + 1) % len(slots.sites)], len(slots.sites) * ENTRY_SIZE, slots.is_compressed,
        slots.quad_bytes, len(site.parts),
    )  # fmt: skip


@primitive(types.void(_INT, _INT, BYTES, _INT, FLOATS, FLOATS, _INT, FLOATS, _INT))
def _add_tile(
    builder: Builder, format_index: Value, rows: Value, factors: Value, rank: Value, left: Value, right: Value,
    x_stride: Value, out: Value, out_stride: Value,
) -> None:  # fmt: skip
    """`left` and `right` are the products for the panel's two vectors. A row's sums have one order in any tile."""

    def word_across(x: Value, row: int, index: Value) -> Value:
        word = advance(builder, x, builder.add(index, builder.mul(x_stride, I64(row))))
        return simd.splat(builder, builder.load(word))

    def emit(is_compressed: bool, height: int) -> None:
        zero, line_bytes = (I32_LANES(None), 3 * PANEL) if is_compressed else (F32_LANES(None), 4 * PANEL)
        sums = [[cgutils.alloca_once_value(builder, zero) for _ in range(height)] for _ in range(2)]
        lines = builder.lshr(rank, I64(1)) if is_compressed else rank
        with cgutils.for_range_slice(builder, I64(0), lines, I64(2)) as (first, _):
            pair = advance(builder, factors, builder.mul(first, I64(line_bytes)))
            for line in range(2):
                vectors = load_factor_line(builder, pair, line, is_compressed=is_compressed)
                for x, vector, totals in zip((left, right), vectors, sums, strict=True):
                    for row, total in enumerate(totals):
                        across = word_across(x, row, builder.add(first, I64(line)))
                        builder.store(simd.accumulate(builder, across, vector, builder.load(total)), total)
            latch = builder.block
        simd.forbid_unrolling(builder, latch)
        for half, (x, totals) in enumerate(zip((left, right), sums, strict=True)):
            for row, total in enumerate(map(builder.load, totals)):
                own = advance(builder, out, builder.add(builder.mul(out_stride, I64(row)), I64(half * LANES)))
                delta = (
                    builder.fmul(builder.sitofp(total, F32_LANES), word_across(x, row, lines))
                    if is_compressed
                    else total
                )
                simd.store(builder, own, builder.fadd(simd.load(builder, own), delta))

    heights = {height: height for height in range(1, _TILE_ROWS + 1)}
    switch(builder, format_index, FORMATS, lambda each: switch(builder, rows, heights, partial(emit, each)))


@native
def list_runs(e: Any, first: int, rows: int, runs: Any) -> None:
    """Of a group's rows whose adapters change this site."""
    count, run = 0, runs
    for r in range(rows):
        slot = e.row_slots[first + r]
        if slot < 0 or not e.entries[slot * e.entry_stride + RANK]:
            continue
        entry = e.entries + slot * e.entry_stride
        prefetch_floats(e.products + (first + r) * e.stride, e.parts * entry[RANK])  # another core may have them
        follows = count > 0 and r == run[_ROW] + run[_HEIGHT] and entry[SECOND_FACTORS] == run[_FACTORS]
        if follows and run[_HEIGHT] < _TILE_ROWS:
            run[_HEIGHT] += 1
        else:
            run = runs + (1 + count * RUN_SIZE)
            run[_ROW], run[_HEIGHT], run[_FACTORS], run[_RANK] = r, 1, entry[SECOND_FACTORS], entry[RANK]
            run[_TERM_BYTES] = entry[RANK] // QUAD_RANKS * PANEL * e.quad_bytes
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
                e.is_compressed, run[_HEIGHT], bytes_at(run[_FACTORS] + term * run[_TERM_BYTES]), rank,
                x + left * rank, x + right * rank, e.stride, sums + run[_ROW] * stride, stride,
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
def _list_second_factors(e: Any, runs: Any, panel: int, out: Any, count: int, room: int) -> int:
    first_term, terms = e.first_terms[panel], e.first_terms[panel + 1] - e.first_terms[panel]
    for number in range(runs[0]):
        run = runs + (1 + number * RUN_SIZE)
        if not number or run[_FACTORS] != run[_FACTORS - RUN_SIZE]:
            size = run[_TERM_BYTES]
            count = _list_pieces(run[_FACTORS] + first_term * size, terms * size, out, count, room)
    return count


@native
def list_prefetches(e: Any, runs: Any, panel: int, panels: int, is_foreseen: bool, out: Any, room: int) -> int:
    """Lists the pieces to prefetch during a panel, and returns their number. Its own are too, unless foreseen."""
    count = 0 if is_foreseen else _list_second_factors(e, runs, panel, out, 0, room)
    if panel + 1 < panels:
        count = _list_second_factors(e, runs, panel + 1, out, count, room)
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
