"""GEMM on packed weights, with the encoding of its inputs, the bias and the gated activation fused in."""

from typing import Any, Final, NamedTuple

import torch

from fairlane.engine.backends.cpu import amx
from fairlane.engine.backends.cpu.compiler import Bytes, Floats, Ints, inlined, kernel, native
from fairlane.engine.backends.cpu.compression import expand
from fairlane.engine.backends.cpu.elementwise import GateArguments, apply_gate
from fairlane.engine.backends.cpu.encodings import AMX_ROWS, MAX_BLOCK_INPUTS, PANEL
from fairlane.engine.backends.cpu.gemm_inputs import encode_row
from fairlane.engine.backends.cpu.gemm_tiles import multiply_tile
from fairlane.engine.backends.cpu.packing import Packed
from fairlane.engine.backends.cpu.processor import LANES
from fairlane.engine.backends.cpu.program import Activations, Program
from fairlane.engine.backends.cpu.simd import as_bytes, as_ints, copy, load, prefetch, store

GROUP_ROWS: Final = 96  # that are multiplied by each panel while it is in the cache
# A list of groups is their number, and then for each its expert, its first row and its number of rows.
GROUP_SIZE: Final = 3

_LEAD_BYTES: Final = 1024  # how far the prefetches run ahead in each plane

# A thread's scratch: which group's inputs it holds, a panel's sums, a spare block of inputs, a block of weights that
# has been expanded, and the inputs as [block][row].
_SUMS: Final = 16
SPARE: Final = _SUMS + GROUP_ROWS * PANEL
_EXPANDED: Final = SPARE + MAX_BLOCK_INPUTS
INPUTS: Final = _EXPANDED + MAX_BLOCK_INPUTS * PANEL // 2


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


def matrix_arguments(m: Packed) -> Matrix:
    e = m.encoding
    return Matrix(
        m.planes, m.scales, m.bias, m.encoding_index, m.plane_bytes, m.panels, m.blocks, m.lines, m.inputs,
        m.block_inputs, m.gated, e.is_integer, m.is_interleaved, e.is_compressed, e.uses_amx, e.tile_rows,
        e.stored_line_bytes, e.quarter_words, e.row_words,
    )  # fmt: skip


def scratch_floats(matrix: Packed, rows: int) -> int:
    return INPUTS + (matrix.blocks * rows + AMX_ROWS) * matrix.encoding.row_words


@native
def encode_group(m: Any, group: int, x: Any, x_stride: int, rows: int, scratch: Any) -> None:
    """Unless this thread already has, in this stage."""
    if as_ints(scratch)[0] != group + 1:
        as_ints(scratch)[0] = group + 1
        for row in range(rows):
            out = scratch + (INPUTS + row * m.row_words)
            encode_row(m, x + row * x_stride, out, rows * m.row_words, scratch + SPARE)
        if m.uses_amx:
            amx.configure()


@native
def read_block(m: Any, index: int, ahead: Any, ahead_step: int, scratch: Any) -> tuple[Any, int]:
    """Where tiles find a block's first plane, and the bytes to the next. Only a compressed one prefetches."""
    stored = m.weights + index * m.lines * m.line_bytes
    if not m.is_compressed:
        return stored, m.plane_bytes
    expand(stored, m.plane_bytes, m.lines, as_bytes(scratch + _EXPANDED), ahead, ahead_step)
    return as_bytes(scratch + _EXPANDED), m.lines * 4 * PANEL


@inlined
def _multiply_panel(m: Any, panel: int, rows: int, out: Any, out_stride: int, scratch: Any) -> None:
    """A block stays in L1 for all of its tiles. Each prefetches its part of the next, so memory stays busy."""
    tiles, block_bytes = -(-rows // m.tile_rows), m.lines * m.line_bytes
    passes, inputs, sums = tiles + m.is_compressed, scratch + INPUTS, scratch + _SUMS
    step, lead = -(-m.line_bytes // passes), _LEAD_BYTES + (block_bytes if passes > 1 else 0)
    height, taller_tiles = divmod(rows, tiles)
    start, start_stride = m.bias + panel * PANEL, 0
    for block in range(m.blocks):
        index = panel * m.blocks + block
        ahead, scales = m.weights + (index * block_bytes + lead), m.scales + index * PANEL
        for column in range(0, PANEL, 16):
            prefetch(start + column)
            if m.is_integer:
                prefetch(scales + column)
        target, stride = (out, out_stride) if block == m.blocks - 1 else (sums, PANEL)
        weights, plane_bytes = read_block(m, index, ahead, step, scratch)
        row = 0
        for tile in range(tiles):
            own_rows = height + 1 if tile < taller_tiles else height
            multiply_tile(
                m.encoding, own_rows, inputs + (block * rows + row) * m.row_words, m.lines, weights, plane_bytes,
                scales, start + row * start_stride, start_stride, target + row * stride, stride,
                ahead + (m.is_compressed + tile) * step * m.lines, m.plane_bytes, step,
            )  # fmt: skip
            row += own_rows
        start, start_stride = sums, PANEL


class _Gemm(NamedTuple):
    matrix: Matrix
    x: Floats
    x_stride: int
    span: Ints
    groups: Ints  # for experts; otherwise the rows are divided evenly
    has_groups: int
    out: Floats
    out_stride: int
    gate: GateArguments
    heads: int  # if over 1, each has its own expert and its own columns
    outputs: int  # of each


@kernel(_Gemm)
def _gemm(arguments: Any, task: int, scratch: Any) -> None:
    """One panel times one group of rows. Memory bandwidth bounds it up to about eight rows, multiply-adds beyond."""
    a = arguments[0]
    m = a.matrix
    group, panel = divmod(task, m.panels)
    if a.has_groups:
        entry = a.groups + (1 + group * GROUP_SIZE)
        expert, first, rows = entry[0], entry[1], entry[2]
    else:
        groups, (nth, expert) = -(-a.span[1] // GROUP_ROWS), divmod(group, a.heads)
        first = a.span[1] * nth // groups
        rows = a.span[1] * (nth + 1) // groups - first
    head = expert if a.heads > 1 else 0
    encode_group(m, group, a.x + (first * a.x_stride + head * m.inputs), a.x_stride, rows, scratch)
    sums, out = scratch + _SUMS, a.out + (first * a.out_stride + panel * (LANES if m.gated else PANEL))
    target, stride = (sums, PANEL) if m.gated or a.heads > 1 else (out, a.out_stride)
    _multiply_panel(m, expert * m.panels + panel, rows, target, stride, scratch)
    if m.gated:
        for r in range(rows):
            gate, up = load(sums + r * PANEL), load(sums + (r * PANEL + LANES))
            store(out + r * a.out_stride, apply_gate(a.gate, gate, up))
    elif a.heads > 1:  # a whole panel could run into the next head's columns
        for r in range(rows):
            copy(sums + r * PANEL, out + (r * a.out_stride + head * a.outputs), min(PANEL, a.outputs - panel * PANEL))


def linear(
    program: Program,
    x: Activations,
    matrix: Packed,
    groups: torch.Tensor | None = None,
    per_row: int = 1,
    *,
    heads: int = 1,
) -> Activations:
    """With experts, x has `per_row` rows for each token, sorted by expert as `groups` says."""
    out = program.buffer(heads * matrix.outputs, x.extent, per_row)
    arguments = _Gemm(
        matrix_arguments(matrix), x.data, x.stride, program.span(x.extent), groups, groups is not None,
        out.data, out.stride, GateArguments(*matrix.gate), heads, matrix.outputs,
    )  # fmt: skip
    program.launch(
        _gemm,
        arguments,
        x.extent,
        rows_per_task=GROUP_ROWS,
        tasks_across=heads * matrix.panels,
        count=groups,
        scratch_floats=scratch_floats(matrix, GROUP_ROWS),
        planes=matrix.planes if groups is None else None,
    )
    return out
