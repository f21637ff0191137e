"""Qwen3-MoE: Qwen3 with a mixture of experts in some or all layers."""

from fairlane.engine.layers.attention import Attention, AttentionConfig
from fairlane.engine.layers.context import LayerContext
from fairlane.engine.layers.mlp import MLP, MLPConfig
from fairlane.engine.layers.moe import COMMON_EXPERTS, MoE, read_router
from fairlane.engine.models.base import CausalLM
from fairlane.engine.models.config import LayerConfig
from fairlane.engine.models.hf_config import HFConfig, Positive
from fairlane.engine.models.llama import LlamaDecoderLayer


class Qwen3MoeConfig(HFConfig, frozen=True):
    num_key_value_heads: Positive | None = 4
    max_position_embeddings: Positive = 32768
    attention_bias: bool = False
    use_sliding_window: bool = False
    sliding_window: Positive | None = 4096
    num_local_experts: int = 128
    num_experts: int | None = None  # another name for it
    num_experts_per_tok: Positive = 8
    moe_intermediate_size: Positive | None = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Positive = 1  # every nth layer has experts
    mlp_only_layers: list[int] | None = None

    def window(self, index: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def mlp(self, index: int) -> MLPConfig:
        experts = self.num_local_experts if self.num_experts is None else self.num_experts
        if experts <= 0 or (index + 1) % self.decoder_sparse_step or index in (self.mlp_only_layers or ()):
            return super().mlp(index)
        size = self.moe_intermediate_size or self.intermediate_size
        return super().mlp(index).with_experts(experts, self.num_experts_per_tok, size)


class Qwen3MoeForCausalLM(CausalLM):
    hf_class = Qwen3MoeConfig
    hf: Qwen3MoeConfig

    def build_layer(self, ctx: LayerContext, layer: LayerConfig[AttentionConfig]) -> LlamaDecoderLayer:
        bias, eps = self.hf.attention_bias, self.hf.rms_norm_eps
        attention = Attention(ctx.at("self_attn"), layer.attention, qkv_bias=bias, output_bias=bias, qk_norm_eps=eps)
        if not layer.mlp.experts:
            return LlamaDecoderLayer(ctx, self.hf, attention, MLP(ctx.at("mlp"), layer.mlp))
        router = read_router(ctx, layer.mlp, "mlp.gate")
        moe = MoE(ctx, layer.mlp, router, COMMON_EXPERTS, renormalize=self.hf.norm_topk_prob)
        return LlamaDecoderLayer(ctx, self.hf, attention, moe)
