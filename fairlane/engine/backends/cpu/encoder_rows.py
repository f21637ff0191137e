"""An encoder's kernels that take one token at a time: its embedding, layer norm and GELU."""

import math
from typing import Any, Final, NamedTuple

import numpy as np

from fairlane.engine.backends.cpu.compiler import Bytes, Floats, Ints, kernel, primitive
from fairlane.engine.backends.cpu.processor import LANES
from fairlane.engine.backends.cpu.program import Activations, Extent, Program
from fairlane.engine.backends.cpu.simd import (
    VECTOR,
    Builder,
    Value,
    constant,
    exp2,
    lane_sum,
    load,
    maximum,
    minimum,
    multiply_add,
    splat,
    store,
)
from fairlane.engine.backends.cpu.storage import FORMATS, number_reader
from fairlane.engine.backends.encoder import EmbeddingTables, EncoderBatch, LayerNormParams

_MAX_TAIL: Final = 6.0  # beyond it, GELU is within 1e-8 of ReLU

_read_number = number_reader(FORMATS)


class _EmbedSum(NamedTuple):
    tokens: Ints
    positions: Ints
    token_types: Ints
    token_table: Bytes
    position_table: Bytes
    type_table: Bytes
    table_format: int
    out: Floats
    width: int
    stride: int


@kernel(_EmbedSum)
def _embed_sum(a: Any, row: int, scratch: Any) -> None:
    """The tables are [entry][width]. Bound by memory latency."""
    token, position, kind = a.tokens[row] * a.width, a.positions[row] * a.width, a.token_types[row] * a.width
    out = a.out + row * a.stride
    for i in range(a.width):
        word = _read_number(a.token_table, token + i, a.table_format)
        word += _read_number(a.type_table, kind + i, a.table_format)
        out[i] = word + _read_number(a.position_table, position + i, a.table_format)


def embed_sum(program: Program, batch: EncoderBatch, tables: EmbeddingTables) -> Activations:
    out = program.buffer(tables.tokens.shape[1], Extent.TOKENS)
    arguments = _EmbedSum(
        batch.tokens, batch.positions, batch.token_types, tables.tokens, tables.positions, tables.token_types,
        FORMATS.index(tables.tokens.dtype), out.data, out.width, out.stride,
    )  # fmt: skip
    program.launch(_embed_sum, arguments, Extent.TOKENS)
    return out


class _LayerNorm(NamedTuple):
    x: Floats
    residual: Floats
    has_residual: int
    weight: Floats
    bias: Floats
    eps: float
    width: int
    stride: int


@kernel(_LayerNorm)
def _layer_norm(a: Any, row: int, scratch: Any) -> None:
    """In place, on [row][stride]. Bound by cache bandwidth."""
    x, whole = a.x + row * a.stride, a.width - a.width % LANES
    if a.has_residual:
        residual = a.residual + row * a.stride
        for i in range(0, a.width, LANES):
            store(x + i, load(x + i) + load(residual + i))
    sums = splat(0.0)
    for i in range(0, whole, LANES):
        sums = sums + load(x + i)
    total = lane_sum(sums)
    for i in range(whole, a.width):
        total += x[i]
    mean = np.float32(total / a.width)
    means, squares = splat(mean), splat(0.0)
    for i in range(0, whole, LANES):
        centred = load(x + i) - means
        squares = multiply_add(centred, centred, squares)
    total = lane_sum(squares)
    for i in range(whole, a.width):
        total += (x[i] - mean) * (x[i] - mean)
    scale = np.float32(1 / np.sqrt(total / a.width + a.eps))
    for i in range(0, whole, LANES):
        store(x + i, multiply_add((load(x + i) - means) * splat(scale), load(a.weight + i), load(a.bias + i)))
    for i in range(whole, a.width):
        x[i] = (x[i] - mean) * scale * a.weight[i] + a.bias[i]


def layer_norm(program: Program, x: Activations, residual: Activations | None, norm: LayerNormParams) -> Activations:
    added = residual and residual.data
    arguments = _LayerNorm(x.data, added, residual is not None, norm.weight, norm.bias, norm.eps, x.width, x.stride)
    program.launch(_layer_norm, arguments, x.extent)
    return x


def _tail_terms() -> list[float]:
    """A polynomial for log2 of the normal distribution's upper tail, fitted so that GELU is within 1e-6."""
    nodes = (np.cos(np.pi * (np.arange(200) + 0.5) / 200) + 1) * _MAX_TAIL / 2
    tails = np.array([math.erfc(node / math.sqrt(2)) / 2 for node in nodes])
    return list(map(float, np.polynomial.polynomial.polyfit(nodes, np.log2(tails), 6, w=tails * (nodes + 0.1) + 1e-5)))


@primitive(VECTOR(VECTOR))
def _gelu_of(builder: Builder, x: Value) -> Value:
    """max(x, 0) - |x| * tail(|x|), which needs no division."""
    size = minimum(builder, constant(_MAX_TAIL), maximum(builder, builder.fneg(x), x))
    exponent, *terms = map(constant, reversed(_tail_terms()))
    for term in terms:
        exponent = multiply_add(builder, exponent, size, term)
    return multiply_add(builder, builder.fneg(size), exp2(builder, exponent), maximum(builder, constant(0), x))


class _Gelu(NamedTuple):
    x: Floats
    width: int
    stride: int


@kernel(_Gelu)
def _gelu(a: Any, row: int, scratch: Any) -> None:
    """In place, on [row][stride]. Bound by multiply-adds."""
    x = a.x + row * a.stride
    for i in range(0, a.width, 2 * LANES):  # rows are padded to that, and two chains hide the latency
        first, second = _gelu_of(load(x + i)), _gelu_of(load(x + (i + LANES)))
        store(x + i, first)
        store(x + (i + LANES), second)


def gelu(program: Program, x: Activations) -> Activations:
    program.launch(_gelu, _Gelu(x.data, x.width, x.stride), x.extent)
    return x
