"""Grouped-query self-attention with RoPE over a paged KV cache. Tensor parallelism splits the heads."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from fairlane.engine.backends.base import AttentionParams, NormParams
from fairlane.engine.backends.batch_layout import BatchLayout
from fairlane.engine.backends.gate import SIGMOID
from fairlane.engine.backends.kv_layout import KvLayout
from fairlane.engine.distributed.shard import Shard
from fairlane.engine.kv_cache.spec import FullAttentionSpec, PagedSpec, SlidingWindowSpec
from fairlane.engine.layers.context import Activations, LayerContext
from fairlane.engine.layers.linear import ColumnParallelLinear, RowParallelLinear
from fairlane.engine.layers.mixer import LayerCache
from fairlane.engine.layers.norm import RMSNorm
from fairlane.engine.layers.rope import RopeConfig


@dataclass(frozen=True)
class AttentionConfig:
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    rope: RopeConfig | None
    window: int | None  # a token sees itself and the `window - 1` before it
    shares_kv: bool = False  # it has only queries, and reads an earlier layer's keys and values
    has_output_gate: bool = False  # a sigmoid for each of its heads' outputs

    @property
    def parameters(self) -> int:
        heads = (3 if self.has_output_gate else 2) * self.heads + (0 if self.shares_kv else 2 * self.kv_heads)
        return self.hidden_size * heads * self.head_dim

    @property
    def pair_parameters(self) -> int:
        return 2 * self.heads * self.head_dim

    @property
    def split_heads(self) -> dict[str, int]:
        return {f"{self.heads} attention heads": self.heads}

    @property
    def projection_sizes(self) -> dict[str, int]:
        kv_names = () if self.shares_kv else ("k_proj", "v_proj")
        return {"q_proj": self.heads * self.head_dim} | dict.fromkeys(kv_names, self.kv_heads * self.head_dim)

    def local_outputs(self, shard: Shard) -> dict[str, range]:
        """The shard's slice of each projection."""
        kv_heads = shard.kv_heads(self.kv_heads)
        kv_outputs = range(kv_heads.start * self.head_dim, kv_heads.stop * self.head_dim)
        return dict.fromkeys(self.projection_sizes, kv_outputs) | {"q_proj": shard.part(self.heads * self.head_dim)}

    def replicated_parameters(self, shard: Shard) -> int:
        copies = 0 if self.shares_kv else max(0, shard.tensor_size - self.kv_heads)
        return 2 * copies * self.head_dim * self.hidden_size

    def cache_spec(self, shard: Shard) -> PagedSpec | None:
        return None if self.shares_kv else self.read_spec(shard)

    def read_spec(self, shard: Shard) -> PagedSpec:
        """Of the pages that it reads."""
        kv_heads = len(shard.kv_heads(self.kv_heads))
        if self.window:
            return SlidingWindowSpec(kv_heads, self.head_dim, self.window)
        return FullAttentionSpec(kv_heads, self.head_dim)


class Attention:
    def __init__(
        self,
        ctx: LayerContext,
        config: AttentionConfig,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm_eps: float | None = None,
        norms_values: bool = False,
        scale: float | None = None,
        has_sinks: bool = False,
        qkv_proj: Callable[[BatchLayout, Activations], Activations] | None = None,
    ) -> None:
        """With `qk_norm_eps`, each query and key head gets an RMS norm. The default scale is 1 / sqrt(head_dim)."""

        def head_norm(name: str) -> NormParams | None:
            return None if qk_norm_eps is None else RMSNorm(ctx.at(name), config.head_dim, qk_norm_eps).params

        hidden, sizes, heads = config.hidden_size, config.projection_sizes, ctx.shard.part(config.heads)
        local = config.local_outputs(ctx.shard)
        self.qkv_proj = qkv_proj or ColumnParallelLinear(ctx, "qkv_proj", hidden, sizes, bias=qkv_bias, slices=local)
        self.gate_proj = None
        if config.has_output_gate:
            self.gate_proj = ColumnParallelLinear(
                ctx, "gate_proj", hidden, {"gate_proj": sizes["q_proj"]}, bias=qkv_bias
            )
        self.o_proj = RowParallelLinear(ctx.at("o_proj"), sizes["q_proj"], hidden, bias=output_bias)
        self.outputs_only = False
        self.params = AttentionParams(
            heads=len(heads),
            scale=scale or config.head_dim**-0.5,
            window=config.window,
            cos_sin_cache=ctx.cos_sin_cache(config.rope, config.head_dim),
            query_norm=head_norm("q_norm"),
            key_norm=None if config.shares_kv else head_norm("k_norm"),
            layout=KvLayout.of(config.read_spec(ctx.shard), ctx.page_tokens, ctx.kv_dtype),
            pages=torch.empty(0),
            pair_distance=config.rope.pair_distance(config.head_dim) if config.rope else 0,
            norms_values=norms_values,
            writes_cache=not config.shares_kv,
            sinks=ctx.vector("sinks", config.heads)[heads.start : heads.stop].clone() if has_sinks else None,
        )
        self.saved_queries: torch.Tensor | None = None  # for KV compression: [token, head and dimension], after RoPE
        self._backend = ctx.backend

    def use_cache(self, cache: LayerCache) -> None:
        self.params = replace(self.params, pages=cache.tensors[0], cache_group=cache.group)

    def __call__(self, batch: BatchLayout, x: Activations) -> Activations:
        queries = self._backend.rope_and_cache(batch, self.qkv_proj(batch, x), self.params)
        out = self._backend.attend(batch, queries, self.params)
        if self.saved_queries is not None:  # only now, as a backend may fuse RoPE into attention
            self._backend.save(queries, self.saved_queries)
        if self.gate_proj:
            out = self._backend.gate(out, self.gate_proj(batch, x), SIGMOID)
        if self.outputs_only:
            out = self._backend.select_outputs(batch, out)
        return self.o_proj(batch, out)
