"""Linear layers, whole or split between tensor-parallel ranks."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from fairlane.engine.backends.base import GroupedProjection, Projection, WeightFormat
from fairlane.engine.backends.batch_layout import BatchLayout
from fairlane.engine.backends.gate import SILU, Gate
from fairlane.engine.backends.grouped import GroupedWeight
from fairlane.engine.layers.context import Activations, LayerContext
from fairlane.engine.layers.quantization.int4 import Int4
from fairlane.engine.lora.sites import Source
from fairlane.errors import StartupError


class StoredProjection(NamedTuple):
    """A linear layer as a checkpoint has it."""

    weight: Tensor | GroupedWeight  # [outputs, inputs]
    bias: Tensor | None = None

    def outputs(self, chosen: slice | Tensor) -> "StoredProjection":
        return StoredProjection(self.weight[chosen], None if self.bias is None else self.bias[chosen])

    def fuses_with(self, other: "StoredProjection") -> bool:
        if isinstance(self.weight, Tensor) or isinstance(other.weight, Tensor):
            return isinstance(self.weight, Tensor) and isinstance(other.weight, Tensor)
        return self.weight.fuses_with(other.weight)


class Linear:
    """A named matrix. Weights that are stored quantized stay as they are, and others take `weight_format`.

    Adapters may change it if `sources` says whose outputs it has. The other arguments are those of `Backend.pack`.
    """

    def __init__(
        self,
        ctx: LayerContext,
        experts: Iterable[tuple[StoredProjection, ...]],
        weight_format: WeightFormat | Int4,
        *,
        count: int = 1,
        float32_output: bool = False,
        gate: Gate = SILU,
        sources: Sequence[Source] = (),
    ) -> None:
        first = next(rest := iter(experts))
        experts = chain([first], rest)
        if isinstance(weight_format, Int4) or isinstance(first[0].weight, GroupedWeight):
            own_gate = gate if len(first) == 2 else None
            self.matrix = ctx.backend.pack_grouped(_grouped(ctx, experts), count=count, gate=own_gate)
        elif weight_format.dtype in ctx.backend.weight_dtypes:
            dense = (tuple(_dense(ctx, part) for part in parts) for parts in experts)
            self.matrix = ctx.backend.pack(dense, weight_format, count=count, float32_output=float32_output, gate=gate)
        else:
            raise StartupError(
                f"{ctx.name} has {weight_format.name} weights, for which the {ctx.backend.name} backend has no kernel "
                "on this machine; choose another --dtype or --quantization"
            )
        self.name = ctx.name
        self.weight_format = weight_format
        self._ctx = ctx
        self._site = ctx.adapters.add(sources, is_gated=len(first) == 2) if sources else None
        ctx.matrices[self.name] = self.matrix

    def __call__(self, batch: BatchLayout, x: Activations) -> Activations:
        if self._site and (slots := self._ctx.adapters.slots):
            return self._ctx.backend.adapted_linear(batch, x, self.matrix, self._site, slots)
        return self._ctx.backend.linear(x, self.matrix)


class ColumnParallelLinear:
    """Several of the checkpoint's projections of one input. Each rank computes a slice of each one's outputs.

    `outputs` has their names under `parent`, and their sizes. With a `gate`, they are a gate and an up projection.
    Neighbours are fused into one matrix, unless they were quantized in different ways.
    """

    def __init__(
        self,
        parent: LayerContext,
        name: str,
        inputs: int,
        outputs: Mapping[str, int],
        *,
        bias: bool,
        gate: Gate | None = None,
        slices: Mapping[str, range] | None = None,
    ) -> None:
        """`slices` are this rank's outputs by name, if they are not equal parts."""
        runs: list[list[StoredProjection]] = []
        sources: list[list[Source]] = []
        for part, size in outputs.items():
            local = slices[part] if slices else parent.shard.part(size)
            projection = read_projection(parent.at(part), size, inputs, bias=bias).outputs(
                slice(local.start, local.stop)
            )
            if not runs or not projection.fuses_with(runs[-1][0]):
                runs.append([])
                sources.append([])
            runs[-1].append(projection)
            sources[-1].append(parent.at(part).source(size, inputs).select(local))
        self._widths = [sum(source.size for source in own) for own in sources]
        self._linears = [
            Linear(
                parent.at(f"{name}.{number}" if number else name),
                [tuple(run) if gate else (_concatenate(run),)],
                parent.formats.linear,
                gate=gate or SILU,
                sources=sources[number],
            )
            for number, run in enumerate(runs)
        ]
        self._gate = gate
        self._backend = parent.backend

    def __call__(self, batch: BatchLayout, x: Activations) -> Activations:
        parts = [linear(batch, x) for linear in self._linears]
        if len(parts) == 1:
            return parts[0]
        if self._gate:
            return self._backend.gate(parts[1], parts[0], self._gate)
        return self._backend.join(list(zip(parts, map(range, self._widths), strict=True)))


class RowParallelLinear(Linear):
    """Each rank multiplies a slice of the inputs, and an all-reduce sums the results."""

    def __init__(self, ctx: LayerContext, inputs: int, outputs: int, *, bias: bool) -> None:
        weight, whole_bias = read_projection(ctx, outputs, inputs, bias=bias)
        part = ctx.shard.part(inputs)
        local = slice(part.start, part.stop)
        weight = weight[:, local] if isinstance(weight, Tensor) else weight.columns(local)
        local_bias = whole_bias if ctx.shard.tensor_rank == 0 else None  # so that the sum has it once
        source = ctx.source(outputs, inputs)._replace(inputs=part)
        super().__init__(ctx, [(StoredProjection(weight, local_bias),)], ctx.formats.linear, sources=[source])

    def __call__(self, batch: BatchLayout, x: Activations) -> Activations:
        return self._ctx.communicate(self.partial_sum(batch, x), self._ctx.communicator.all_reduce)

    def partial_sum(self, batch: BatchLayout, x: Activations) -> Activations:
        return super().__call__(batch, x)


def whole_linear(ctx: LayerContext, inputs: int, outputs: int, *, bias: bool = False) -> Linear:
    """One that every rank computes in full."""
    projection = read_projection(ctx, outputs, inputs, bias=bias)
    return Linear(ctx, [(projection,)], ctx.formats.linear, sources=[ctx.source(outputs, inputs)])


def read_projection(ctx: LayerContext, outputs: int, inputs: int, *, bias: bool = False) -> StoredProjection:
    bias_tensor = ctx.tensor("bias", outputs).clone() if bias else None  # a copy, so that the file can be unmapped
    weight = ctx.quantized("weight", outputs, inputs) or ctx.tensor("weight", outputs, inputs)
    return StoredProjection(weight, bias_tensor)


def _concatenate(parts: Sequence[StoredProjection]) -> StoredProjection:
    if len(parts) == 1:
        return parts[0]
    biases = [part.bias for part in parts if part.bias is not None]
    dense = [part.weight for part in parts if isinstance(part.weight, Tensor)]
    grouped = [part.weight for part in parts if isinstance(part.weight, GroupedWeight)]
    weight = torch.cat(dense) if dense else GroupedWeight.concatenate(grouped)
    return StoredProjection(weight, torch.cat(biases) if biases else None)


def _dense(ctx: LayerContext, part: StoredProjection) -> Projection:
    if not isinstance(part.weight, Tensor):
        raise _unlike_experts(ctx)
    return Projection(part.weight, part.bias)


def _grouped(ctx: LayerContext, experts: Iterable[tuple[StoredProjection, ...]]) -> Iterator[GroupedProjection]:
    form = None
    for parts in experts:
        if not parts[0].fuses_with(parts[-1]):
            raise _unlike_experts(ctx)
        weight, bias = _concatenate(parts)
        if isinstance(weight, Tensor):
            if not isinstance(ctx.formats.linear, Int4):
                raise _unlike_experts(ctx)
            weight = ctx.formats.linear.group(weight)
        form = form or weight.form
        if weight.form != form:
            raise _unlike_experts(ctx)
        yield GroupedProjection(weight, bias)


def _unlike_experts(ctx: LayerContext) -> StartupError:
    return StartupError(
        f"{ctx.name} is quantized in a way that is not supported: a layer's experts need the same bits and group size, "
        "and an expert's gate and up projections the same g_idx"
    )
