"""Embedding, norm, activation and FP8 quantization, on [row, width].

Memory bandwidth bounds them all, and launch latency does in small steps.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fairlane.engine.backends.triton.kernels.fp8_codec import encode, scaling

_TILE_NUMBERS = 2048


class Quantized(NamedTuple):
    codes: Tensor  # FP8
    scales: Tensor  # one for each row

    @classmethod
    def like(cls, x: Tensor) -> "Quantized":
        return cls(x.new_empty(x.shape, dtype=torch.uint8), x.new_empty(len(x), dtype=torch.float32))


def tiling(rows: int, width: int, *, whole_rows: bool) -> tuple[tuple[int, int], dict[str, int]]:
    """A grid, and the constants that `tile` takes."""
    columns = triton.next_power_of_2(width if whole_rows else min(width, _TILE_NUMBERS))
    height = max(1, _TILE_NUMBERS // columns)
    constants = {"WIDTH": width, "ROWS": height, "COLUMNS": columns, "num_warps": min(32, max(4, columns // 512))}
    return (triton.cdiv(rows, height), triton.cdiv(width, columns)), constants


@triton.jit
def tile(
    rows: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's rows [ROWS, 1], its columns [1, COLUMNS], and which of them exist."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    return row.to(tl.int64), column, (row < rows) & (column < WIDTH)


@triton.jit
def saturate(x: tl.tensor, largest: tl.tensor) -> tl.tensor:
    """Clamps like a minimum would, but keeps NaN."""
    return tl.where(x > largest, largest, tl.where(x < -largest, -largest, x))


@triton.jit
def _store_codes(
    numbers: tl.tensor, codes: tl.tensor, scales: tl.tensor, row: tl.tensor, rows: tl.tensor, inside: tl.tensor
) -> None:
    """`numbers` is whole rows, and 0 outside them. `codes` points at each one's place."""
    numbers = numbers.to(tl.float32)
    factor, scale = scaling(tl.max(tl.abs(numbers), 1, keep_dims=True))
    tl.store(codes, encode(numbers * factor), inside)
    tl.store(scales + row, scale, row < rows)


@triton.jit(do_not_specialize=["rows"])
def _embed(
    tokens: tl.tensor, table: tl.tensor, out: tl.tensor, rows: tl.tensor, scale: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, column, inside = tile(rows, WIDTH, ROWS, COLUMNS)
    token = tl.load(tokens + row, row < rows, 0).to(tl.int64)
    tl.store(out + row * WIDTH + column, tl.load(table + token * WIDTH + column, inside).to(tl.float32) * scale, inside)


def embed(tokens: Tensor, table: Tensor, scale: float) -> Tensor:
    """Float32, as the residual stream is."""
    out = table.new_empty(len(tokens), table.shape[1], dtype=torch.float32)
    grid, constants = tiling(*out.shape, whole_rows=False)
    _embed[grid](tokens, table, out, len(out), float(scale), **constants)
    return out


@triton.jit(do_not_specialize=["rows"])
def _add_norm(
    residual: tl.tensor, update: tl.tensor, weight: tl.tensor, out: tl.tensor, codes: tl.tensor, scales: tl.tensor,
    rows: tl.tensor, update_scale: tl.tensor, sum_scale: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, column, inside = tile(rows, WIDTH, ROWS, COLUMNS)
    at = row * WIDTH + column
    x = tl.load(residual + at, inside, 0.0).to(tl.float32)
    if update is not None:
        x = (x + tl.load(update + at, inside, 0.0).to(tl.float32) * update_scale) * sum_scale
        tl.store(residual + at, x, inside)
    if weight is not None:
        x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
        x *= tl.load(weight + column, column < WIDTH, 0.0)
    normed = x.to(out.dtype.element_ty)
    tl.store(out + at, normed, inside)
    if codes is not None:
        _store_codes(normed, codes + at, scales, row, rows, inside)


def add_norm(
    residual: Tensor, update: Tensor | None, scales: tuple[float, float], weight: Tensor | None, eps: float,
    dtype: torch.dtype, quantized: Quantized | None = None,
) -> Tensor:  # fmt: skip
    """`scales` are the update's and the sum's. It also fills `quantized`, if that is given."""
    out = torch.empty_like(residual, dtype=dtype)
    grid, constants = tiling(*out.shape, whole_rows=True)
    _add_norm[grid](
        residual, update, weight, out, *quantized or (None, None), len(out), *map(float, (*scales, eps)), **constants
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _gate(
    gates: tl.tensor, ups: tl.tensor, out: tl.tensor, codes: tl.tensor, scales: tl.tensor, rows: tl.tensor,
    SLOPE: tl.constexpr, CUBIC: tl.constexpr, LIMIT: tl.constexpr, UP_OFFSET: tl.constexpr, LINEAR_UNIT: tl.constexpr,
    GATE_STRIDE: tl.constexpr, GATE_STEP: tl.constexpr, UP_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, column, inside = tile(rows, WIDTH, ROWS, COLUMNS)
    gate = tl.load(gates + row * GATE_STRIDE + column * GATE_STEP, inside, 0.0).to(tl.float32)
    up, at = tl.load(ups + row * UP_STRIDE + column, inside, 0.0).to(tl.float32), row * WIDTH + column
    if LIMIT is not None:
        gate, up = tl.where(gate > LIMIT, LIMIT, gate), saturate(up, LIMIT)
    exponent = gate * (SLOPE + CUBIC * gate * gate) if CUBIC != 0 else gate * SLOPE
    product = ((gate if LINEAR_UNIT else 1.0) / (1 + tl.exp(-exponent)) * (up + UP_OFFSET)).to(out.dtype.element_ty)
    tl.store(out + at, product, inside)
    if codes is not None:
        _store_codes(product, codes + at, scales, row, rows, inside)


def gate(
    ups: Tensor, gates: Tensor, kind: tuple[float, float, float, float, bool], quantized: Quantized | None = None
) -> Tensor:
    """`kind` is a `Gate`, and `gates` may have one column. It also fills `quantized`, if that is given."""
    out, (slope, cubic, limit, up_offset, is_linear_unit) = ups.new_empty(ups.shape), kind
    grid, constants = tiling(*out.shape, whole_rows=quantized is not None)
    _gate[grid](
        gates, ups, out, *quantized or (None, None), len(out),
        slope, cubic, None if math.isinf(limit) else float(limit), up_offset, is_linear_unit,
        gates.stride(0), min(1, gates.shape[1] - 1), ups.stride(0), **constants,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows"])
def _soft_cap(
    logits: tl.tensor, rows: tl.tensor, cap: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    row, column, inside = tile(rows, WIDTH, ROWS, COLUMNS)
    at = logits + row * WIDTH + column
    power = tl.exp(saturate(tl.load(at, inside, 0.0) * (2 / cap), 80.0))
    tl.store(at, (power - 1) / (power + 1) * cap, inside)


def soft_cap(logits: Tensor, cap: float) -> Tensor:
    """In place."""
    grid, constants = tiling(*logits.shape, whole_rows=False)
    if len(logits):
        _soft_cap[grid](logits, len(logits), float(cap), **constants)
    return logits


@triton.jit(do_not_specialize=["rows"])
def _quantize(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, rows: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, column, inside = tile(rows, WIDTH, ROWS, COLUMNS)
    at = row * WIDTH + column
    _store_codes(tl.load(x + at, inside, 0.0), codes + at, scales, row, rows, inside)


def quantize(x: Tensor) -> Quantized:
    grid, constants = tiling(*x.shape, whole_rows=True)
    _quantize[grid](x, *(quantized := Quantized.like(x)), len(x), **constants)
    return quantized
