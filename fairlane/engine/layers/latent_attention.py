"""Multi-head latent attention (DeepSeek-V2), with the heads' key and value projections absorbed.

The cache holds a token's latent and its one rotary key. Each query head is projected into that space, attends there,
and has its result projected out. Tensor parallelism splits the heads, and every rank keeps the whole cache.
"""

from dataclasses import dataclass, replace

import torch

from fairlane.engine.backends.base import AttentionParams
from fairlane.engine.backends.batch_layout import BatchLayout
from fairlane.engine.backends.kv_layout import KvLayout
from fairlane.engine.distributed.shard import Shard
from fairlane.engine.kv_cache.spec import LatentSpec
from fairlane.engine.layers.context import Activations, LayerContext
from fairlane.engine.layers.linear import (
    ColumnParallelLinear,
    Linear,
    RowParallelLinear,
    StoredProjection,
    read_projection,
    whole_linear,
)
from fairlane.engine.layers.mixer import LayerCache
from fairlane.engine.layers.norm import RMSNorm
from fairlane.engine.layers.rope import RopeConfig

_NORM_EPS = 1e-6  # whatever config.json says of the other norms


@dataclass(frozen=True)
class LatentAttentionConfig:
    hidden_size: int
    heads: int
    query_rank: int | None
    latent_dim: int
    plain_dim: int  # of a query or key head: the part that is not rotated
    rotary_dim: int
    value_dim: int
    rope: RopeConfig
    interleaves_pairs: bool  # a rotated pair's dimensions are neighbours

    @property
    def parameters(self) -> int:
        query_size, rank = self.heads * (self.plain_dim + self.rotary_dim), self.query_rank
        queries = (self.hidden_size + query_size) * rank if rank else self.hidden_size * query_size
        key_dim = self.latent_dim + self.rotary_dim
        absorbed = key_dim * query_size + self.heads * self.latent_dim * self.value_dim
        return queries + absorbed + self.hidden_size * (key_dim + self.heads * self.value_dim)

    @property
    def pair_parameters(self) -> int:
        return self.heads * (2 * self.latent_dim + self.rotary_dim)

    @property
    def split_heads(self) -> dict[str, int]:
        return {f"{self.heads} attention heads": self.heads}

    def replicated_parameters(self, shard: Shard) -> int:
        return 0

    def cache_spec(self, shard: Shard) -> LatentSpec:
        return LatentSpec(self.latent_dim + self.rotary_dim, self.latent_dim)


class LatentAttention:
    def __init__(self, ctx: LayerContext, config: LatentAttentionConfig, *, bias: bool) -> None:
        hidden, rank, head_dim = config.hidden_size, config.query_rank, config.plain_dim + config.rotary_dim
        self.q_a_proj = None
        if rank:
            self.q_a_proj = whole_linear(ctx.at("q_a_proj"), hidden, rank, bias=bias)
            self.q_a_layernorm = RMSNorm(ctx.at("q_a_layernorm"), rank, _NORM_EPS)
        name = "q_b_proj" if rank else "q_proj"
        self.q_proj = ColumnParallelLinear(ctx, name, rank or hidden, {name: config.heads * head_dim}, bias=False)
        self.kv_a_proj = _latent_projection(ctx.at("kv_a_proj_with_mqa"), config, bias=bias)
        self.kv_a_layernorm = RMSNorm(ctx.at("kv_a_layernorm"), config.latent_dim, _NORM_EPS)
        self.to_latent, self.from_latent = _absorbed_projections(ctx.at("kv_b_proj"), config)
        self.o_proj = RowParallelLinear(ctx.at("o_proj"), config.heads * config.value_dim, hidden, bias=bias)
        self.outputs_only = False
        self.params = AttentionParams(
            heads=len(ctx.shard.part(config.heads)),
            scale=head_dim**-0.5 * config.rope.all_dims_scale**2,
            window=None,
            cos_sin_cache=ctx.cos_sin_cache(config.rope, config.rotary_dim),
            query_norm=None,
            key_norm=None,
            layout=KvLayout.of(config.cache_spec(ctx.shard), ctx.page_tokens, ctx.kv_dtype),
            pages=torch.empty(0),
            first_rotated=config.latent_dim,
        )
        self._backend = ctx.backend

    def use_cache(self, cache: LayerCache) -> None:
        self.params = replace(self.params, pages=cache.tensors[0], cache_group=cache.group)

    def __call__(self, batch: BatchLayout, x: Activations) -> Activations:
        backend = self._backend
        out = backend.attend(
            batch, backend.rope_and_cache(batch, self._queries_and_key(batch, x), self.params), self.params
        )
        if self.outputs_only:
            out = backend.select_outputs(batch, out)
        return self.o_proj(batch, backend.linear_by_head(out, self.from_latent.matrix))

    def _queries_and_key(self, batch: BatchLayout, x: Activations) -> Activations:
        backend, layout = self._backend, self.params.layout
        compressed, latent_columns = self.kv_a_proj(batch, x), range(layout.latent_dim)
        latent = self.kv_a_layernorm.of(backend.join([(compressed, latent_columns)]))
        if self.q_a_proj:
            x = self.q_a_layernorm.of(self.q_a_proj(batch, x))
        queries = backend.linear_by_head(self.q_proj(batch, x), self.to_latent.matrix)
        key = (latent, latent_columns), (compressed, range(layout.latent_dim, layout.head_dim))
        return backend.join([(queries, range(self.params.heads * layout.head_dim)), *key])


def _rotary_order(config: LatentAttentionConfig) -> torch.Tensor:
    """Puts all pairs' first dimensions before their second ones, which changes no dot product."""
    dimensions = torch.arange(config.rotary_dim)
    return torch.cat([dimensions[::2], dimensions[1::2]]) if config.interleaves_pairs else dimensions


def _latent_projection(ctx: LayerContext, config: LatentAttentionConfig, *, bias: bool) -> Linear:
    whole = read_projection(ctx, config.latent_dim + config.rotary_dim, config.hidden_size, bias=bias)
    order = torch.cat([torch.arange(config.latent_dim), config.latent_dim + _rotary_order(config)])
    source = ctx.source(len(order), config.hidden_size).select(order)
    return Linear(ctx, [(whole.outputs(order),)], ctx.formats.linear, sources=[source])


def _absorbed_projections(ctx: LayerContext, config: LatentAttentionConfig) -> tuple[Linear, Linear]:
    """For each head: from a query to the cache's space, and from a sum of latents to the head's value."""
    weight = ctx.dense("weight", config.heads * (config.plain_dim + config.value_dim), config.latent_dim)
    local = ctx.shard.part(config.heads)
    heads = torch.unflatten(weight, 0, (config.heads, -1))[local.start : local.stop]
    rotary = torch.eye(config.rotary_dim)[_rotary_order(config)].to(weight)
    keys = ((StoredProjection(torch.block_diag(head[: config.plain_dim].T, rotary)),) for head in heads)  # type: ignore[no-untyped-call]
    values = ((StoredProjection(head[config.plain_dim :]),) for head in heads)
    return (
        Linear(ctx.at("keys"), keys, ctx.formats.unquantized, count=len(local)),
        Linear(ctx.at("values"), values, ctx.formats.unquantized, count=len(local)),
    )
