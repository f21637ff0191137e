"""Linear layers, whole or split between tensor-parallel ranks."""

from collections.abc import Iterable, Mapping

import torch

from fairlane.engine.backends.base import Projection, WeightFormat
from fairlane.engine.backends.batch_layout import BatchLayout
from fairlane.engine.backends.gate import SILU, Gate
from fairlane.engine.layers.context import Activations, LayerContext
from fairlane.errors import StartupError


class Linear:
    """A named matrix in a weight format. The arguments after `ctx` are those of `Backend.pack`."""

    def __init__(
        self,
        ctx: LayerContext,
        experts: Iterable[tuple[Projection, ...]],
        weight_format: WeightFormat,
        *,
        count: int = 1,
        float32_output: bool = False,
        gate: Gate = SILU,
    ) -> None:
        if weight_format.dtype not in ctx.backend.weight_dtypes:
            raise StartupError(
                f"{ctx.name} has {weight_format.name} weights, for which the {ctx.backend.name} backend has no kernel "
                "on this machine; choose another --dtype or --quantization"
            )
        self.name = ctx.name
        self.weight_format = weight_format
        self.matrix = ctx.backend.pack(experts, weight_format, count=count, float32_output=float32_output, gate=gate)
        self._ctx = ctx
        ctx.matrices[self.name] = self.matrix

    def __call__(self, batch: BatchLayout, x: Activations) -> Activations:
        return self._ctx.backend.linear(x, self.matrix)


class ColumnParallelLinear(Linear):
    """Several of the checkpoint's projections of one input, fused. Each rank computes a slice of each one's outputs.

    `outputs` has their names under `parent`, and their sizes. With a `gate`, they are a gate and an up projection.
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
    ) -> None:
        parts = tuple(_output_slice(parent.at(part), size, inputs, bias) for part, size in outputs.items())
        super().__init__(
            parent.at(name), [parts if gate else (_concatenate(parts),)], parent.formats.linear, gate=gate or SILU
        )


class RowParallelLinear(Linear):
    """Each rank multiplies a slice of the inputs, and an all-reduce sums the results."""

    def __init__(self, ctx: LayerContext, inputs: int, outputs: int, *, bias: bool) -> None:
        whole = read_projection(ctx, outputs, inputs, bias=bias)
        local = ctx.shard.part(inputs)
        local_bias = whole.bias if ctx.shard.tensor_rank == 0 else None  # so that the sum has it once
        super().__init__(
            ctx, [(Projection(whole.weight[:, local.start : local.stop], local_bias),)], ctx.formats.linear
        )

    def __call__(self, batch: BatchLayout, x: Activations) -> Activations:
        return self._ctx.communicate(self.partial_sum(batch, x), self._ctx.communicator.all_reduce)

    def partial_sum(self, batch: BatchLayout, x: Activations) -> Activations:
        return super().__call__(batch, x)


def whole_linear(ctx: LayerContext, inputs: int, outputs: int, *, bias: bool = False) -> Linear:
    """One that every rank computes in full."""
    return Linear(ctx, [(read_projection(ctx, outputs, inputs, bias=bias),)], ctx.formats.linear)


def read_projection(ctx: LayerContext, outputs: int, inputs: int, *, bias: bool = False) -> Projection:
    bias_tensor = ctx.tensor("bias", outputs).clone() if bias else None  # a copy, so that the file can be unmapped
    return Projection(ctx.tensor("weight", outputs, inputs), bias_tensor)


def _output_slice(ctx: LayerContext, outputs: int, inputs: int, bias: bool) -> Projection:
    whole = read_projection(ctx, outputs, inputs, bias=bias)
    part = ctx.shard.part(outputs)
    local = slice(part.start, part.stop)
    return Projection(whole.weight[local], None if whole.bias is None else whole.bias[local])


def _concatenate(parts: tuple[Projection, ...]) -> Projection:
    biases = [part.bias for part in parts if part.bias is not None]
    return Projection(torch.cat([part.weight for part in parts]), torch.cat(biases) if biases else None)
