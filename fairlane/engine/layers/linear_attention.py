"""Gated DeltaNet: linear attention, with a recurrent state in place of pages. Tensor parallelism splits the heads."""

from dataclasses import dataclass, replace

import torch

from fairlane.engine.backends.base import DeltaRuleParams, NormParams
from fairlane.engine.backends.batch_layout import BatchLayout
from fairlane.engine.backends.gate import SILU
from fairlane.engine.distributed.shard import Shard
from fairlane.engine.kv_cache.spec import RecurrentSpec
from fairlane.engine.layers.context import Activations, LayerContext
from fairlane.engine.layers.linear import ColumnParallelLinear, RowParallelLinear
from fairlane.engine.layers.mixer import LayerCache


@dataclass(frozen=True)
class LinearAttentionConfig:
    hidden_size: int
    whole: RecurrentSpec  # with every rank's heads

    @property
    def parameters(self) -> int:
        return self.hidden_size * (self.whole.channels + 2 * self.whole.value_heads * (self.whole.value_dim + 1))

    @property
    def pair_parameters(self) -> int:
        return 0

    @property
    def split_heads(self) -> dict[str, int]:
        return {f"{self.whole.key_heads} linear attention key heads": self.whole.key_heads}

    def replicated_parameters(self, shard: Shard) -> int:
        return 0

    def cache_spec(self, shard: Shard) -> RecurrentSpec:
        key_heads, value_heads = (len(shard.part(heads)) for heads in (self.whole.key_heads, self.whole.value_heads))
        return replace(self.whole, key_heads=key_heads, value_heads=value_heads)


class LinearAttention:
    def __init__(self, ctx: LayerContext, config: LinearAttentionConfig, eps: float) -> None:
        whole, hidden = config.whole, config.hidden_size
        key_size, value_size = whole.key_heads * whole.key_dim, whole.value_heads * whole.value_dim
        mixed = {"queries": key_size, "keys": key_size, "values": value_size}
        sizes = mixed | dict.fromkeys(("in_proj_b", "in_proj_a"), whole.value_heads)
        self.in_proj = ColumnParallelLinear(ctx.split("in_proj_qkv", mixed), "in_proj", hidden, sizes, bias=False)
        self.in_proj_z = ColumnParallelLinear(ctx, "in_proj_z", hidden, {"in_proj_z": value_size}, bias=False)
        self.norm = NormParams(ctx.vector("norm.weight", whole.value_dim), eps)
        self.out_proj = RowParallelLinear(ctx.at("out_proj"), value_size, hidden, bias=False)
        self.outputs_only = False

        def local(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.chunk(ctx.shard.tensor_size)[ctx.shard.tensor_rank].clone()

        conv = ctx.vector("conv1d.weight", whole.channels, 1, whole.conv_taps)[:, 0]
        self.params = DeltaRuleParams(
            config.cache_spec(ctx.shard),
            conv=torch.cat(list(map(local, conv.split_with_sizes(list(mixed.values()))))).T.contiguous(),
            decay_rates=local(ctx.vector("A_log", whole.value_heads)).exp(),
            decay_biases=local(ctx.vector("dt_bias", whole.value_heads)),
            matrices=torch.empty(0),
            inputs=torch.empty(0),
        )
        self._backend = ctx.backend

    def use_cache(self, cache: LayerCache) -> None:
        self.params = replace(self.params, matrices=cache.tensors[0], inputs=cache.tensors[1])

    def __call__(self, batch: BatchLayout, x: Activations) -> Activations:
        backend = self._backend
        out = backend.delta_rule(batch, self.in_proj(batch, x), self.params)
        out = backend.gate(backend.add_norm(out, None, 1.0, self.norm), self.in_proj_z(batch, x), SILU)
        if self.outputs_only:
            out = backend.select_outputs(batch, out)
        return self.out_proj(batch, out)
