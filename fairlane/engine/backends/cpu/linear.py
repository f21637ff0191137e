"""Matrix products on packed weights, with bias and the gated activation fused in."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

import torch
from torch.nn import functional

from fairlane.engine.backends.base import Projection
from fairlane.engine.backends.cpu.compiler import Bytes, Floats, Ints, kernel
from fairlane.engine.backends.cpu.processor import LANES
from fairlane.engine.backends.cpu.program import Program, Rows
from fairlane.engine.backends.cpu.simd import exp, load, splat, store
from fairlane.engine.backends.cpu.storage import FORMATS, allocate
from fairlane.engine.backends.cpu.tiles import PANEL, PANEL_ROWS, panel_tile

_BLOCK_BYTES: Final = 384 << 10  # activations that stay in L2 while the panels pass by
_LEAST_BLOCK_TILES: Final = 4
_LEAD_BYTES: Final = 4096  # how far the prefetches run ahead of the first read
_PACKING_PANELS: Final = 256  # packed at a time, to bound the copies made while loading


@dataclass(frozen=True)
class Packed:
    """Weights as [expert][panel][input][PANEL]. A gated panel holds LANES gate outputs and their LANES up outputs."""

    panels: torch.Tensor
    bias: torch.Tensor  # [expert][panel][PANEL], float32
    outputs: int
    gated: bool


def pack(experts: Iterable[tuple[Projection, ...]], count: int, dtype: torch.dtype) -> Packed:
    """Packs `count` experts, each a (projection,) or a (gate, up)."""
    packed = None
    for expert, parts in enumerate(experts):
        outputs, inputs = parts[0].weight.shape
        width = PANEL // len(parts)
        panel_count = -(-outputs // width)
        packed = packed or Packed(
            allocate((count, panel_count, inputs, PANEL), dtype),
            torch.zeros(count, panel_count, PANEL),
            outputs,
            gated=len(parts) == 2,
        )
        for first in range(0, panel_count, _PACKING_PANELS):
            span = slice(first * width, (first + _PACKING_PANELS) * width)
            panels = torch.cat([_split(part.weight[span].to(dtype), width) for part in parts], 1)
            if dtype == torch.bfloat16:
                panels = torch.unflatten(panels, 1, (2, LANES)).transpose(1, 2).flatten(1, 2)
            packed.panels[expert, first : first + _PACKING_PANELS] = panels.transpose(1, 2)
        for index, part in enumerate(parts):
            if part.bias is not None:
                packed.bias[expert, :, index * width : (index + 1) * width] = _split(part.bias[:, None], width)[..., 0]
    assert packed is not None
    return packed


def _split(weight: torch.Tensor, width: int) -> torch.Tensor:
    """[outputs, inputs] as [panel, width, inputs], padded with zeros."""
    return functional.pad(weight, (0, 0, 0, -len(weight) % width)).reshape(-1, width, weight.shape[1])


class _Product(NamedTuple):
    x: Floats
    x_stride: int
    inputs: int
    expert_rows: Ints  # expert e multiplies rows expert_rows[e] up to expert_rows[e + 1]
    experts: int
    block_rows: int
    weights: Bytes
    weight_format: int
    line_bytes: int
    panels: int
    bias: Floats
    gated: int
    out: Floats
    out_stride: int


@kernel(_Product)
def _product(arguments: Any, task: int, scratch: Any) -> None:
    """One panel times one block of rows. Memory bandwidth bounds it up to about ten rows, multiply-adds beyond."""
    a = arguments[0]
    block, index = divmod(task, a.experts * a.panels)
    expert, panel = divmod(index, a.panels)
    first = a.expert_rows[expert] + block * a.block_rows
    rows = min(a.block_rows, a.expert_rows[expert + 1] - first)
    if rows <= 0:
        return
    weights = a.weights + index * a.inputs * a.line_bytes
    tiles = -(-rows // PANEL_ROWS)
    # Only the first tile reads the panel from memory. Each prefetches its part of what comes next, so that
    # memory stays busy while the later tiles multiply.
    step = -(-a.line_bytes // tiles)
    for tile in range(tiles):
        row = first + rows * tile // tiles
        height = first + rows * (tile + 1) // tiles - row
        ahead = weights + ((a.line_bytes + (tile - 1) * step) * a.inputs + _LEAD_BYTES)
        out = scratch if a.gated else a.out + (row * a.out_stride + panel * PANEL)
        panel_tile(
            height, a.x + row * a.x_stride, a.x_stride, a.inputs, weights, a.weight_format, a.bias + index * PANEL,
            out, PANEL if a.gated else a.out_stride, ahead, step,
        )  # fmt: skip
        if a.gated:
            for r in range(height):
                gate, up = load(scratch + r * PANEL), load(scratch + (r * PANEL + LANES))
                activated = gate / (splat(1.0) + exp(splat(0.0) - gate)) * up
                store(a.out + ((row + r) * a.out_stride + panel * LANES), activated)


def linear(
    program: Program, x: Rows, matrix: Packed, expert_rows: torch.Tensor | None = None, per_row: int = 1
) -> Rows:
    """With experts, x has `per_row` rows for each token, sorted by expert as `expert_rows` says."""
    experts, panels, inputs, _ = matrix.panels.shape
    out = program.rows(matrix.outputs, x.extent, per_row)
    block_rows = max(_LEAST_BLOCK_TILES, _BLOCK_BYTES // (4 * inputs * PANEL_ROWS)) * PANEL_ROWS
    arguments = _Product(
        x=x.data,
        x_stride=x.stride,
        inputs=inputs,
        expert_rows=program.span(x.extent) if expert_rows is None else expert_rows,
        experts=experts,
        block_rows=block_rows,
        weights=matrix.panels,
        weight_format=FORMATS.index(matrix.panels.dtype),
        line_bytes=PANEL * matrix.panels.itemsize,
        panels=panels,
        bias=matrix.bias,
        gated=matrix.gated,
        out=out.data,
        out_stride=out.stride,
    )
    program.launch(
        _product,
        arguments,
        x.extent,
        rows_per_task=block_rows,
        tasks_across=experts * panels,
        scratch_floats=PANEL_ROWS * PANEL,
    )
    return out
