"""Grouped weights, still quantized, in the order in which the GEMM reads them.

A **chunk** is a panel's codes for 32 inputs, of which each plane has eight. FP8 codes are [input][output]. Of the
others, an output has a 32-bit word for four inputs, whose bytes are in the order BYTE_INPUTS. 4-bit codes keep the next
four inputs in the bytes' high halves.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Final

import torch
from torch import Tensor
from torch.nn import functional

from fairlane.engine.backends.base import GroupedProjection
from fairlane.engine.backends.cpu.encodings import (
    BYTE_INPUTS,
    CHUNK_INPUTS,
    MAX_INT16,
    MAX_WEIGHT_NORM,
    PANEL,
    PLANES,
    Encoding,
    choose_grouped_encoding,
)
from fairlane.engine.backends.cpu.packing import Packed
from fairlane.engine.backends.cpu.storage import CODE_UNIT, FORMATS, Allocator
from fairlane.engine.backends.grouped import FP4_VALUES, Code, Units

FP4_ZERO: Final = 12  # kernels take an FP4 code as this plus twice its value, which is an unsigned integer
_SCALE_FACTORS: Final = {Code.FP4: 0.5, Code.FP8: CODE_UNIT}
_PACKING_WEIGHTS: Final = 1 << 19


@dataclass(frozen=True, kw_only=True)
class GroupedPacked(Packed):
    """`planes` is [plane][expert][panel][chunk][byte]. The last block may be short. `scales` are for int16 blocks."""

    unit: int
    unit_scales: Tensor  # [expert][panel][unit][PANEL], in the checkpoint's type
    zeros: Tensor | None  # the same, in uint8
    sources: Tensor | None  # [expert][stored input]: its place in a row of activations
    input_scales: Tensor | None  # [expert][stored input]

    @property
    def nbytes(self) -> int:
        tables = self.unit_scales, self.zeros, self.sources, self.input_scales
        return super().nbytes + sum(table.nbytes for table in tables if table is not None)

    @property
    def stored_inputs(self) -> int:
        return self.planes.shape[3] * CHUNK_INPUTS

    @property
    def blocks(self) -> int:
        return -(-self.stored_inputs // self.block_inputs)

    @property
    def lines(self) -> int:
        return self.encoding.block_inputs(self.stored_inputs, self.unit) // PLANES // self.encoding.line_inputs


def int16_shift(code: Code) -> int:
    """How far a code less its zero can move up in an int16."""
    return 15 - code.bits


def pack_grouped(
    experts: Iterable[GroupedProjection], count: int, activations: torch.dtype, allocate: Allocator, *, gated: bool
) -> Packed:
    packed, sources, is_sorted = None, [], True
    for expert, (weight, bias) in enumerate(experts):
        units = weight.in_units()
        encoding = choose_grouped_encoding(units.code, activations)
        packed = packed or _empty(units, count, weight.codes.shape[1], encoding, allocate, gated=gated)
        rows, is_real = _panel_rows(packed)
        step = max(1, _PACKING_WEIGHTS // (PANEL * packed.stored_inputs))
        for first in range(0, packed.panels, step):
            _store(packed, expert, slice(first, first + step), units, rows[first : first + step])
        if bias is not None:
            packed.bias[expert] = bias[rows] * is_real
        if packed.input_scales is not None and units.input_scales is not None:
            packed.input_scales[expert] = units.input_scales
        sources.append(units.sources)
        is_sorted &= units.is_sorted
    assert packed is not None
    return replace(packed, sources=None if is_sorted else torch.stack(sources))


def _empty(
    units: Units, experts: int, inputs: int, encoding: Encoding, allocate: Allocator, *, gated: bool
) -> GroupedPacked:
    rows, count, unit = units.codes.shape
    panels, blocks = -(-rows // PANEL), -(-count * unit // encoding.block_inputs(count * unit, unit))
    chunk_bytes = PANEL * CHUNK_INPUTS // PLANES * units.code.bits // 8
    is_kept = units.scales.dtype in FORMATS and units.code != Code.FP8
    return GroupedPacked(
        planes=allocate((PLANES, experts, panels, count * unit // CHUNK_INPUTS, chunk_bytes), torch.uint8),
        bias=allocate((experts, panels, PANEL), torch.float32),
        scales=allocate((experts, panels, blocks, PANEL), torch.float32) if encoding.is_integer else None,
        encoding=encoding,
        inputs=inputs,
        outputs=rows // 2 if gated else rows,
        gated=gated,
        unit=unit,
        unit_scales=allocate((experts, panels, count, PANEL), units.scales.dtype if is_kept else torch.float32),
        zeros=None if units.zeros is None else allocate((experts, panels, count, PANEL), torch.uint8),
        sources=None,
        input_scales=None if units.input_scales is None else torch.empty(experts, count * unit),
    )


def _panel_rows(packed: Packed) -> tuple[Tensor, Tensor]:
    """The weight's row for each [panel][column], and whether that is an output. Padding repeats the last output."""
    parts = 2 if packed.gated else 1
    outputs = torch.arange(packed.panels * PANEL // parts).view(packed.panels, -1)
    rows = [outputs.clamp(max=packed.outputs - 1) + part * packed.outputs for part in range(parts)]
    return torch.cat(rows, 1), (outputs < packed.outputs).repeat(1, parts)


def _store(packed: GroupedPacked, expert: int, span: slice, units: Units, rows: Tensor) -> None:
    code, codes = units.code, torch.unflatten(units.codes.index_select(0, rows.flatten()), 0, rows.shape)
    scales = units.scales[rows].float() * _SCALE_FACTORS.get(code, 1)
    zeros = None if units.zeros is None else units.zeros[rows]
    packed.unit_scales[expert, span] = scales.transpose(1, 2)
    if packed.zeros is not None and zeros is not None:
        packed.zeros[expert, span] = zeros.transpose(1, 2)
    if packed.scales is not None:
        packed.scales[expert, span] = _block_scales(packed, code, codes, scales, zeros).transpose(1, 2)
    planes = packed.planes[:, expert, span]
    if code == Code.FP8:
        torch.unflatten(planes, 3, (-1, PANEL))[:] = codes.view(*rows.shape, -1, PLANES, 8).permute(3, 0, 2, 4, 1)
        return
    words = _in_byte_order(codes.view(torch.int32)).view(*rows.shape, -1, PLANES, 2)
    if code.bits == 4:
        words = words[..., :1] | words[..., 1:] << 4
    torch.unflatten(planes.view(torch.int32), 3, (-1, PANEL))[:] = words.permute(3, 0, 2, 4, 1)


def _in_byte_order(words: Tensor) -> Tensor:
    assert BYTE_INPUTS == (0, 2, 1, 3)
    return words & ~0xFFFF00 | (words & 0xFF00) << 8 | words >> 8 & 0xFF00


def _block_scales(packed: GroupedPacked, code: Code, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    """The least at which a block's int16 weights keep within their norm, and each unit's multiplier within an int16."""
    if code == Code.FP4:
        values = (2 * FP4_VALUES).index_select(0, codes.flatten().int()).view(codes.shape)
    else:
        values = codes.float() - (code.zero if zeros is None else zeros[..., None])
    each = packed.block_inputs // packed.unit

    def by_block(numbers: Tensor) -> Tensor:
        return torch.unflatten(functional.pad(numbers, (0, -numbers.shape[2] % each)), 2, (-1, each))

    norms = torch.linalg.vector_norm(by_block(torch.linalg.vector_norm(values, dim=3) * scales), dim=3)
    peaks = by_block(scales).abs().amax(3) * 2 ** (15 - int16_shift(code))
    return torch.maximum(norms / MAX_WEIGHT_NORM, peaks / (MAX_INT16 - 1)).clamp(min=1e-30)
