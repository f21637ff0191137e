"""Kernels that fetch rows: from the embedding table, or from other activations."""

from typing import Any, NamedTuple

import numpy as np
import torch

from fairlane.engine.backends.batch_layout import BatchLayout
from fairlane.engine.backends.cpu.compiler import Floats, Ints, kernel
from fairlane.engine.backends.cpu.encodings import ENCODINGS, PANEL, PLANES
from fairlane.engine.backends.cpu.gemm_panels import Matrix, matrix_arguments, read_block, scratch_floats
from fairlane.engine.backends.cpu.packing import Packed
from fairlane.engine.backends.cpu.processor import LANES
from fairlane.engine.backends.cpu.program import Activations, Extent, Program
from fairlane.engine.backends.cpu.simd import copy
from fairlane.engine.backends.cpu.storage import number_reader

_read_weight = number_reader([encoding.weights for encoding in ENCODINGS])


class _Embed(NamedTuple):
    tokens: Ints
    table: Matrix
    scale: float
    out: Floats
    stride: int


@kernel(_Embed)
def _embed(a: Any, row: int, scratch: Any) -> None:
    """Reads one column of a packed panel, so a tied LM head needs no second copy. Bound by memory latency."""
    m = a.table
    panel, column = divmod(a.tokens[row], PANEL)
    place = column % LANES * 2 + column // LANES if m.is_interleaved else column
    quarter, out = m.block_inputs // PLANES, a.out + row * a.stride
    shift = 1 if quarter > m.lines else 0  # a line has two inputs, or one
    for block in range(m.blocks):
        index = panel * m.blocks + block
        scale = np.float32(a.scale) * (m.scales[index * PANEL + column] if m.is_integer else np.float32(1))
        weights, plane_bytes = read_block(m, index, m.weights, 0, scratch)
        for plane in range(PLANES):
            first = block * m.block_inputs + plane * quarter
            for i in range(min(quarter, m.inputs - first)):
                at = (((i >> shift) * PANEL + place) << shift) + (i & shift)
                out[first + i] = _read_weight(weights + plane * plane_bytes, at, m.encoding) * scale


def embed(program: Program, batch: BatchLayout, table: Packed, scale: float) -> Activations:
    out = program.buffer(table.inputs, Extent.TOKENS)
    arguments = _Embed(batch.tokens, matrix_arguments(table), scale, out.data, out.stride)
    program.launch(_embed, arguments, Extent.TOKENS, scratch_floats=scratch_floats(table, 0))
    return out


class _Gather(NamedTuple):
    x: Floats
    x_stride: int
    sources: Ints
    out: Floats
    width: int
    stride: int


@kernel(_Gather)
def _gather(a: Any, row: int, scratch: Any) -> None:
    """out[row] = x[sources[row]]. Bound by cache bandwidth."""
    copy(a.x + a.sources[row] * a.x_stride, a.out + row * a.stride, a.width)


def gather(program: Program, x: Activations, sources: torch.Tensor, extent: Extent, per_row: int = 1) -> Activations:
    out = program.buffer(x.width, extent, per_row)
    program.launch(
        _gather, _Gather(x.data, x.stride, sources, out.data, x.width, x.stride), extent, tasks_across=per_row
    )
    return out


def load_rows(program: Program, source: torch.Tensor, rows: torch.Tensor) -> Activations:
    out = program.buffer(source.shape[1], Extent.TOKENS)
    program.launch(_gather, _Gather(source, source.stride(0), rows, out.data, out.width, out.stride), Extent.TOKENS)
    return out
