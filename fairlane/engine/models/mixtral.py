"""Mixtral: Mistral with a mixture of experts in every layer."""

from typing import ClassVar

from fairlane.engine.layers.attention import Attention, AttentionConfig
from fairlane.engine.layers.context import LayerContext
from fairlane.engine.layers.mlp import MLPConfig
from fairlane.engine.layers.moe import MoE, SeparateExperts, StackedExperts, read_router
from fairlane.engine.models.base import CausalLM
from fairlane.engine.models.config import LayerConfig
from fairlane.engine.models.hf_config import HFConfig, Positive
from fairlane.engine.models.llama import LlamaDecoderLayer

_ROUTERS = "block_sparse_moe.gate", "mlp.gate"
_EXPERTS = (
    SeparateExperts(*(f"block_sparse_moe.experts.{{}}.{name}" for name in ("w1", "w3", "w2"))),
    StackedExperts("block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.experts.down_proj"),
    StackedExperts("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
)


class MixtralConfig(HFConfig, frozen=True):
    default_rope: ClassVar = {"rope_theta": 1e6}

    num_key_value_heads: Positive | None = 8
    max_position_embeddings: Positive = 131072
    rms_norm_eps: float = 1e-5
    sliding_window: Positive | None = None
    num_local_experts: Positive = 8
    num_experts: Positive | None = None  # another name for it
    num_experts_per_tok: Positive = 2

    def window(self, index: int) -> int | None:
        return self.sliding_window

    def mlp(self, index: int) -> MLPConfig:
        experts = self.num_experts or self.num_local_experts
        return super().mlp(index).with_experts(experts, self.num_experts_per_tok, self.intermediate_size)


class MixtralForCausalLM(CausalLM):
    hf_class = MixtralConfig
    hf: MixtralConfig

    def build_layer(self, ctx: LayerContext, layer: LayerConfig[AttentionConfig]) -> LlamaDecoderLayer:
        attention = Attention(ctx.at("self_attn"), layer.attention)
        moe = MoE(ctx, layer.mlp, read_router(ctx, layer.mlp, *_ROUTERS), _EXPERTS)
        return LlamaDecoderLayer(ctx, self.hf, attention, moe)
