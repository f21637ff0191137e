"""A packed matrix as kernels read it, and the loops that multiply one of its panels by a group of encoded rows."""

from typing import Any, Final, NamedTuple

import torch

from fairlane.engine.backends.cpu import amx
from fairlane.engine.backends.cpu.compiler import Bytes, Floats, inlined, native
from fairlane.engine.backends.cpu.compression import expand
from fairlane.engine.backends.cpu.encodings import (
    AMX_ROWS,
    CHUNK_INPUTS,
    COMPRESSED_INDEX,
    COMPRESSED_TILE_ROWS,
    MAX_BLOCK_INPUTS,
    MAX_COMPRESSED_ROWS,
    PANEL,
)
from fairlane.engine.backends.cpu.gemm_tiles import (
    LIST_SHIFT,
    PIECE_BYTES,
    multiply_integer_tile,
    multiply_row,
    multiply_tile,
)
from fairlane.engine.backends.cpu.grouped_blocks import TABLE_FLOATS, Groups, expand_codes, fill_table, group_arguments
from fairlane.engine.backends.cpu.packing import Packed
from fairlane.engine.backends.cpu.processor import LANES
from fairlane.engine.backends.cpu.simd import as_bytes, as_floats, as_ints, bytes_at, prefetch, prefetch_floats

GROUP_ROWS: Final = 96  # that are multiplied by each panel while it is in the cache

# How far the prefetches run ahead in each plane.
_ONE_ROW_BYTES: Final = 1024  # further is slower for one row on Zen 4
_NEAR_BYTES: Final = 2304 if LANES == 16 else 1024  # of a block's only pass. With 1,024, Zen 4 loses an eighth
_LEAD_BYTES: Final = 1024  # of the next block, where there are several passes

# A thread's scratch: which group's inputs it holds, a panel's sums, a spare block of inputs, a block of weights that
# has been expanded, its table if it is grouped, the inputs as [block][row], and one row after its norm and arranged.
NEXT_PANEL: Final = 1  # whose adapters' factors it has prefetched
SUMS: Final = 16
SPARE: Final = SUMS + GROUP_ROWS * PANEL
_EXPANDED: Final = SPARE + MAX_BLOCK_INPUTS
_TABLE: Final = _EXPANDED + MAX_BLOCK_INPUTS * PANEL // 2
INPUTS: Final = _TABLE + TABLE_FLOATS
_MAX_BURST: Final = 2  # pieces whose prefetches cost less before a tile than inside its loop


class Matrix(NamedTuple):
    """`Packed` and its `Encoding`, as kernels read them."""

    weights: Bytes
    scales: Floats
    bias: Floats
    encoding: int
    plane_bytes: int
    panels: int
    blocks: int
    lines: int
    inputs: int
    block_inputs: int
    gated: int
    is_integer: int
    is_interleaved: int
    is_compressed: int
    uses_amx: int
    tile_rows: int
    line_bytes: int  # as stored
    quarter_words: int
    row_words: int
    has_int8_inputs: int
    panel_bytes: int  # in one plane
    groups: Groups


def matrix_arguments(m: Packed) -> Matrix:
    e = m.encoding
    return Matrix(
        m.planes, m.scales, m.bias, m.encoding_index, m.plane_bytes, m.panels, m.blocks, m.lines, m.inputs,
        m.block_inputs, m.gated, e.is_integer, m.is_interleaved, e.is_compressed, e.uses_amx, e.tile_rows,
        e.stored_line_bytes, e.quarter_words, e.row_words, e.inputs == torch.int8, m.planes[0, 0, 0].nbytes,
        group_arguments(m),
    )  # fmt: skip


def scratch_floats(matrix: Packed, rows: int) -> int:
    return (
        INPUTS + (matrix.blocks * rows + AMX_ROWS) * matrix.encoding.row_words + 2 * matrix.blocks * matrix.block_inputs
    )


@native
def enter_group(m: Any, group: int, scratch: Any) -> bool:
    """Whether this thread has yet to encode the group's inputs, in this stage."""
    if as_ints(scratch)[0] == group + 1:
        return False
    as_ints(scratch)[0] = group + 1
    if m.uses_amx:
        amx.configure()
    return True


@native
def read_block(m: Any, index: int, ahead: Any, ahead_step: int, scratch: Any) -> tuple[Any, int]:
    """Where tiles find a block's first plane, and the bytes to the next. Only a compressed one prefetches."""
    stored = m.weights + index * m.lines * m.line_bytes
    if not m.is_compressed:
        return stored, m.plane_bytes
    expand(stored, m.plane_bytes, m.lines, as_bytes(scratch + _EXPANDED), ahead, ahead_step)
    return as_bytes(scratch + _EXPANDED), m.lines * 4 * PANEL


@native
def _read_grouped_block(m: Any, panel: int, block: int, ahead: Any, ahead_step: int, scratch: Any) -> Any:
    """As `read_block`, and the block's number of chunks."""
    g, first = m.groups, block * m.block_inputs
    inputs = min(m.block_inputs, g.stored_inputs - first)
    stored, chunks = m.weights + (panel * m.panel_bytes + block * m.lines * m.line_bytes), inputs // CHUNK_INPUTS
    fill_table(g, panel * g.units + block * g.block_units, chunks >> g.unit_shift, scratch + _TABLE)
    if m.has_int8_inputs:
        return stored, m.plane_bytes, chunks
    out, words = scratch + _EXPANDED, PANEL // 2 if m.is_integer else PANEL  # for each input
    expand_codes(
        g.expansion, stored, m.plane_bytes, chunks >> g.unit_shift, 1 << g.unit_shift, scratch + _TABLE,
        m.scales + (panel * m.blocks + block) * PANEL, out, ahead, ahead_step,
    )  # fmt: skip
    for i in range(inputs * words, m.block_inputs * words):
        out[i] = 0
    return as_bytes(out), m.lines * 4 * PANEL, chunks


@inlined
def _prefetch_ends(m: Any, start: Any, scales: Any) -> None:
    """What a tile reads only after its loop."""
    prefetch_floats(start, PANEL)
    if m.is_integer:
        prefetch_floats(scales, PANEL)


class Tiling(NamedTuple):
    """How a group's rows take each block."""

    rows: int
    tiles: int
    height: int
    taller_tiles: int  # the first ones, by a row
    stays_compressed: bool
    expansions: int  # passes over the block before the tiles'
    step: int  # bytes that each pass prefetches for a line
    lead: int


@native
def plan_tiles(m: Any, rows: int) -> Tiling:
    stays_compressed = m.is_compressed != 0 and rows <= MAX_COMPRESSED_ROWS
    tiles = -(-rows // (COMPRESSED_TILE_ROWS if stays_compressed else m.tile_rows))
    expansions = 1 if (m.is_compressed and not stays_compressed) or m.groups.expansion >= 0 else 0
    passes = tiles + expansions
    step, lead = -(-m.line_bytes // passes), _LEAD_BYTES + m.lines * m.line_bytes if passes > 1 else _NEAR_BYTES
    return Tiling(rows, tiles, rows // tiles, rows % tiles, stays_compressed, expansions, step, lead)


@inlined
def multiply_panel(
    m: Any, panel: int, tiling: Any, out: Any, out_stride: int, listed: Any, count: int, scratch: Any
) -> None:
    """A block stays in L1 for all of its tiles. Each prefetches its part of the next, so memory stays busy.

    The tiles also prefetch the `count` pieces that are `listed`, at an even pace: a burst would stall them.
    """
    rows, tiles, height, taller_tiles, stays_compressed, expansions, step, lead = tiling
    encoding = COMPRESSED_INDEX if stays_compressed else m.encoding
    block_bytes, inputs, sums = m.lines * m.line_bytes, scratch + INPUTS, scratch + SUMS
    list_step = (count << LIST_SHIFT) // (m.blocks * tiles * m.lines) if count else 0
    start, start_stride = m.bias + panel * PANEL, 0
    for block in range(m.blocks):
        index = panel * m.blocks + block
        ahead = m.weights + (panel * m.panel_bytes + block * block_bytes + lead)
        scales = scratch + _TABLE if m.has_int8_inputs else m.scales + index * PANEL
        _prefetch_ends(m, start, scales)
        target, stride = (out, out_stride) if block == m.blocks - 1 else (sums, PANEL)
        if m.groups.stored_inputs:
            weights, plane_bytes, chunks = _read_grouped_block(m, panel, block, ahead, step, scratch)
        elif stays_compressed:
            weights, plane_bytes, chunks = m.weights + index * block_bytes, m.plane_bytes, 0
        else:
            (weights, plane_bytes), chunks = read_block(m, index, ahead, step, scratch), 0
        row = 0
        for tile in range(tiles):
            own_rows = height + 1 if tile < taller_tiles else height
            arguments = (
                encoding, own_rows, inputs + (block * rows + row) * m.row_words, m.lines, weights, plane_bytes,
                scales, start + row * start_stride, start_stride, target + row * stride, stride,
                ahead + (expansions + tile) * step * m.lines, m.plane_bytes, step, chunks, m.groups.unit_shift,
            )  # fmt: skip
            place = (block * tiles + tile) * m.lines * list_step
            if m.is_integer and m.lines * list_step > _MAX_BURST << LIST_SHIFT:
                multiply_integer_tile(*arguments, listed, place, list_step)
            else:
                for each in range(place >> LIST_SHIFT, (place + m.lines * list_step) >> LIST_SHIFT):
                    for offset in range(0, PIECE_BYTES, 64):
                        prefetch(as_floats(bytes_at(listed[each] + offset)))
                multiply_tile(*arguments)
            row += own_rows
        start, start_stride = sums, PANEL


@inlined
def multiply_one_row(m: Any, panel: int, out: Any, scratch: Any) -> None:
    """As `multiply_panel`, for weights that are not grouped, with less work between blocks while memory idles."""
    encoding, start = COMPRESSED_INDEX if m.is_compressed else m.encoding, m.bias + panel * PANEL
    for block in range(m.blocks):
        index = panel * m.blocks + block
        weights, scales = m.weights + index * m.lines * m.line_bytes, m.scales + index * PANEL
        _prefetch_ends(m, start, scales)
        multiply_row(
            encoding, 1, scratch + (INPUTS + block * m.row_words), m.lines, weights, m.plane_bytes, scales, start, 0,
            out, 0, weights + _ONE_ROW_BYTES, m.plane_bytes, m.line_bytes, 0, 0,
        )  # fmt: skip
        start = out
