"""Gates, the soft cap on logits, and copies of columns. Cache bandwidth bounds them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fairlane.engine.backends.cpu.compiler import Floats, kernel, native
from fairlane.engine.backends.cpu.processor import LANES
from fairlane.engine.backends.cpu.program import Activations, Program
from fairlane.engine.backends.cpu.simd import copy, exp, load, maximum, minimum, multiply_add, splat, store
from fairlane.engine.backends.gate import Gate


class GateArguments(NamedTuple):
    slope: float
    cubic: float
    limit: float
    up_offset: float
    is_linear_unit: int


@native
def apply_gate(kind: Any, gate: Any, up: Any) -> Any:
    gate = minimum(splat(kind.limit), gate)
    up = maximum(splat(-kind.limit), minimum(splat(kind.limit), up)) + splat(kind.up_offset)
    exponent = gate * multiply_add(gate * splat(-kind.cubic), gate, splat(-kind.slope))
    return (gate if kind.is_linear_unit else splat(1.0)) / (splat(1.0) + exp(exponent)) * up


class _Gating(NamedTuple):
    kind: GateArguments
    gates: Floats
    gate_stride: int
    has_one_gate: int
    x: Floats
    out: Floats
    width: int
    stride: int


@kernel(_Gating)
def _gate(a: Any, row: int, scratch: Any) -> None:
    gates, x, out = a.gates + row * a.gate_stride, a.x + row * a.stride, a.out + row * a.stride
    for i in range(0, a.width, LANES):
        store(out + i, apply_gate(a.kind, splat(gates[0]) if a.has_one_gate else load(gates + i), load(x + i)))


def gate(program: Program, x: Activations, gates: Activations, kind: Gate) -> Activations:
    out = program.buffer(x.width, x.extent)
    arguments = _Gating(
        GateArguments(*kind), gates.data, gates.stride, gates.width == 1, x.data, out.data, x.width, x.stride
    )
    program.launch(_gate, arguments, x.extent)
    return out


class _SoftCap(NamedTuple):
    x: Floats
    width: int
    stride: int
    cap: float


@kernel(_SoftCap)
def _soft_cap(a: Any, row: int, scratch: Any) -> None:
    x, factor, cap, one = a.x + row * a.stride, splat(2 / a.cap), splat(a.cap), splat(1.0)
    for i in range(0, a.width, LANES):
        power = exp(load(x + i) * factor)
        store(x + i, (power - one) / (power + one) * cap)


def soft_cap(program: Program, x: Activations, cap: float) -> Activations:
    program.launch(_soft_cap, _SoftCap(x.data, x.width, x.stride, cap), x.extent)
    return x


class _Columns(NamedTuple):
    x: Floats
    x_stride: int
    out: Floats
    out_stride: int
    width: int


@kernel(_Columns)
def _copy_columns(a: Any, row: int, scratch: Any) -> None:
    copy(a.x + row * a.x_stride, a.out + row * a.out_stride, a.width)


def store_rows(program: Program, x: Activations, out: torch.Tensor) -> None:
    program.launch(_copy_columns, _Columns(x.data, x.stride, out, out.stride(0), x.width), x.extent)


def join(program: Program, parts: Sequence[tuple[Activations, range]]) -> Activations:
    out, done = program.buffer(sum(len(columns) for _, columns in parts), parts[0][0].extent), 0
    for x, columns in parts:
        arguments = _Columns(x.data[:, columns.start :], x.stride, out.data[:, done:], out.stride, len(columns))
        program.launch(_copy_columns, arguments, out.extent)
        done += len(columns)
    return out


def save(program: Program, x: Activations, out: torch.Tensor) -> None:
    program.launch(_copy_columns, _Columns(x.data, x.stride, out, out.stride(0), x.width), x.extent)
