"""Weights packed in the order in which the GEMM reads them. encodings.py defines the terms."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Final, Self

import torch
from torch import Tensor
from torch.nn import functional

from fairlane.engine.backends.base import Projection, WeightFormat
from fairlane.engine.backends.cpu.compression import MAX_COMPRESSED, compress
from fairlane.engine.backends.cpu.encodings import (
    ENCODINGS,
    INT4_BY_INT8,
    MAX_INT16,
    MAX_WEIGHT_NORM,
    PANEL,
    PLANES,
    TILE_ENCODINGS,
    Encoding,
)
from fairlane.engine.backends.cpu.processor import LANES
from fairlane.engine.backends.cpu.storage import Allocator
from fairlane.engine.backends.gate import SILU, Gate

_PACKING_WEIGHTS: Final = 1 << 19  # packed at a time, so that the copies made while loading stay in the cache


@dataclass(frozen=True)
class Packed:
    """A gated panel holds LANES gate outputs and their LANES up outputs."""

    planes: Tensor  # [plane][expert][panel][block][line][PANEL][input of the line], or if compressed, [line][byte]
    bias: Tensor  # [expert][panel][PANEL], float32
    scales: Tensor | None  # [expert][panel][block][PANEL], float32, for integers
    encoding: Encoding
    inputs: int
    outputs: int
    gated: bool
    gate: Gate = SILU

    @classmethod
    def empty(
        cls, experts: int, inputs: int, outputs: int, encoding: Encoding, allocate: Allocator, *, gated: bool
    ) -> Self:
        block_inputs = encoding.block_inputs(inputs)
        panels = -(-outputs // (LANES if gated else PANEL))
        blocks = -(-inputs // block_inputs)
        lines = block_inputs // PLANES // encoding.line_inputs
        shape = PLANES, experts, panels, blocks, lines
        if encoding.is_compressed:
            planes = allocate((*shape, encoding.stored_line_bytes), torch.uint8)
        else:
            planes = allocate((*shape, PANEL, encoding.line_inputs), encoding.weights)
        scales = allocate((experts, panels, blocks, PANEL), torch.float32) if encoding.is_integer else None
        return cls(planes, allocate((experts, panels, PANEL), torch.float32), scales, encoding, inputs, outputs, gated)

    @property
    def nbytes(self) -> int:
        return self.planes.nbytes + self.bias.nbytes + (0 if self.scales is None else self.scales.nbytes)

    @property
    def encoding_index(self) -> int:
        if self.encoding == INT4_BY_INT8:
            return TILE_ENCODINGS.index(INT4_BY_INT8)
        return ENCODINGS.index(Encoding(self.encoding.weights, self.encoding.inputs))

    @property
    def plane_bytes(self) -> int:
        return self.planes[0].nbytes

    @property
    def experts(self) -> int:
        return self.planes.shape[1]

    @property
    def panels(self) -> int:
        """Of one expert."""
        return self.planes.shape[2]

    @property
    def blocks(self) -> int:
        return self.planes.shape[3]

    @property
    def lines(self) -> int:
        """Of a block, in one plane."""
        return self.planes.shape[4]

    @property
    def block_inputs(self) -> int:
        return PLANES * self.lines * self.encoding.line_inputs

    @property
    def is_interleaved(self) -> bool:
        """Then a line alternates between the panel's halves, so one load widens to both, by a shift and a mask."""
        return self.encoding == Encoding(torch.bfloat16, torch.float32)


def pack(
    experts: Iterable[tuple[Projection, ...]],
    count: int,
    weight_format: WeightFormat,
    encoding: Encoding,
    allocate: Allocator,
) -> Packed:
    """Packs `count` experts, each a (projection,) or a (gate, up)."""
    packed = None
    for expert, parts in enumerate(experts):
        outputs, inputs = parts[0].weight.shape
        width = PANEL // len(parts)
        packed = packed or Packed.empty(count, inputs, outputs, encoding, allocate, gated=len(parts) == 2)
        step = max(1, _PACKING_WEIGHTS // (PANEL * inputs))
        for first in range(0, packed.panels, step):
            span = slice(first * width, (first + step) * width)
            panels = torch.cat([_split(part.weight[span], width) for part in parts], 1)
            _store(packed, expert, slice(first, first + step), panels, weight_format)
        for index, part in enumerate(parts):
            if part.bias is not None:
                packed.bias[expert, :, index * width : (index + 1) * width] = _split(part.bias[:, None], width)[..., 0]
    assert packed is not None
    return packed


def _store(packed: Packed, expert: int, span: slice, panels: Tensor, weight_format: WeightFormat) -> None:
    """`panels` is [panel, output, input]."""
    values, scales = weight_format.quantize(panels.flatten(0, 1))
    values = functional.pad(values, (0, packed.blocks * packed.block_inputs - packed.inputs))
    values = values.view(len(panels), PANEL, packed.blocks, packed.block_inputs)
    if packed.encoding.weights == torch.int16:
        values, scales = _to_int16(values, MAX_COMPRESSED if packed.encoding.is_compressed else MAX_INT16)
    if packed.scales is not None:
        assert scales is not None
        packed.scales[expert, span] = scales.view(len(panels), PANEL, -1).transpose(1, 2)
    if packed.is_interleaved:
        values = torch.unflatten(values, 1, (2, LANES)).transpose(1, 2).flatten(1, 2)
    lines = torch.unflatten(values, 3, (PLANES, packed.lines, packed.encoding.line_inputs))
    whole_line = {1: torch.int8, 2: torch.int16, 4: torch.int32}[lines.shape[-1] * lines.itemsize]  # copies faster
    ordered = lines.view(whole_line).permute(3, 0, 2, 4, 1, 5)
    if not packed.encoding.is_compressed:
        packed.planes.view(whole_line)[:, expert, span] = ordered
        return
    for plane, numbers in zip(packed.planes[:, expert, span], ordered.contiguous().view(torch.int16), strict=True):
        compress(numbers.view(-1, 2, 2, PANEL).numpy(), plane.view(-1, 3, 2 * PANEL).numpy())


def _to_int16(blocks: Tensor, largest: int) -> tuple[Tensor, Tensor]:
    """For bfloat16 each scale is a power of two, so that all but the smallest tenth or so of the weights stay exact."""
    numbers = blocks.float()
    norms = torch.linalg.vector_norm(numbers, dim=-1, keepdim=True).clamp(min=1e-15)
    peaks = numbers.abs().amax(-1, keepdim=True)
    scales = torch.maximum(norms / MAX_WEIGHT_NORM, peaks / largest)
    if blocks.dtype == torch.bfloat16:
        scales = scales.log2().ceil().exp2()
    return numbers.div_(scales).round_().to(torch.int16), scales


def _split(weight: Tensor, width: int) -> Tensor:
    """[outputs, inputs] as [panel, width, inputs], padded with zeros."""
    return functional.pad(weight, (0, 0, 0, -len(weight) % width)).reshape(-1, width, weight.shape[1])
