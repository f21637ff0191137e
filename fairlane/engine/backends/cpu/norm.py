"""The residual add and the RMS norm, as a stage of their own. The GEMMs before and after them usually do both."""

from typing import Any, NamedTuple

import numpy as np

from fairlane.engine.backends.base import NormParams
from fairlane.engine.backends.cpu.compiler import Floats, kernel, native
from fairlane.engine.backends.cpu.processor import LANES
from fairlane.engine.backends.cpu.program import Activations, Program
from fairlane.engine.backends.cpu.simd import copy, lane_sum, load, multiply_add, splat, store


class Addition(NamedTuple):
    """residual = (residual + update * update_scale) * sum_scale"""

    residual: Activations
    update: Activations
    update_scale: float
    sum_scale: float


class AdditionArguments(NamedTuple):
    is_wanted: int = 0
    residual: Floats = None
    update_scale: float = 0
    sum_scale: float = 0


class Norm(NamedTuple):
    x: Activations
    params: NormParams | None  # None for a copy
    out: Activations


class NormArguments(NamedTuple):
    width: int = 0  # 0 for no norm
    weight: Floats = None
    eps: float = 0
    out: Floats = None


def addition_arguments(addition: Addition | None) -> AdditionArguments:
    if not addition:
        return AdditionArguments()
    return AdditionArguments(True, addition.residual.data, addition.update_scale, addition.sum_scale)


def norm_arguments(norm: Norm | None) -> NormArguments:
    if not norm or not norm.params:
        return NormArguments(out=norm and norm.out.data)
    return NormArguments(len(norm.params.weight), norm.params.weight, norm.params.eps, norm.out.data)


@native
def add_update(addition: Any, first: int, update: Any, width: int) -> None:
    """To `width` of the residual's numbers, from its `first`, in whole vectors."""
    residual = addition.residual + first
    update_scale, sum_scale = splat(addition.update_scale), splat(addition.sum_scale)
    for i in range(0, width, LANES):
        store(residual + i, (load(residual + i) + load(update + i) * update_scale) * sum_scale)


@native
def rms_norm(x: Any, weight: Any, eps: float, out: Any, width: int) -> None:
    whole = width - width % LANES
    squares = splat(0.0)
    for i in range(0, whole, LANES):
        squares = multiply_add(load(x + i), load(x + i), squares)
    total = lane_sum(squares)
    for i in range(whole, width):
        total += x[i] * x[i]
    scale = np.float32(1 / np.sqrt(total / width + eps))
    for i in range(width):
        out[i] = x[i] * scale * weight[i]


@native
def norm_row(norm: Any, x: Any, out: Any, width: int) -> None:
    for first in range(0, width, norm.width):
        rms_norm(x + first, norm.weight, norm.eps, out + first, norm.width)


class _AddNorm(NamedTuple):
    x: Floats
    update: Floats
    addition: AdditionArguments
    norm: NormArguments
    width: int
    stride: int


@kernel(_AddNorm)
def _add_norm(a: Any, row: int, scratch: Any) -> None:
    """All three buffers are [row][stride]. Bound by cache bandwidth."""
    first = row * a.stride
    if a.addition.is_wanted:
        add_update(a.addition, first, a.update + first, a.width)
    if a.norm.width:
        norm_row(a.norm, a.x + first, a.norm.out + first, a.width)
    else:
        copy(a.x + first, a.norm.out + first, a.width)


def add_norm(program: Program, addition: Addition | None, norm: Norm) -> None:
    """The addition is to `norm.x`."""
    x, update = norm.x, addition and addition.update.data
    arguments = _AddNorm(x.data, update, addition_arguments(addition), norm_arguments(norm), x.width, x.stride)
    program.launch(_add_norm, arguments, x.extent, operation=None if addition else norm)
