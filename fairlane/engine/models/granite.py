"""Granite: Llama with constant multipliers on the embedding, attention scores, residual updates and logits."""

from typing import Annotated, ClassVar

import msgspec

from fairlane.engine.layers.attention import Attention, AttentionConfig
from fairlane.engine.layers.context import LayerContext
from fairlane.engine.layers.mlp import MLP, MLPConfig
from fairlane.engine.layers.moe import MoE
from fairlane.engine.models.base import CausalLM
from fairlane.engine.models.config import LayerConfig, ModelConfig
from fairlane.engine.models.hf_config import HFConfig
from fairlane.engine.models.llama import LlamaConfig, LlamaDecoderLayer


class GraniteConfig(LlamaConfig, frozen=True):
    embedding_multiplier: float = 1.0
    attention_multiplier: float | None = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: Annotated[float, msgspec.Meta(gt=0)] = 1.0


class GraniteForCausalLM(CausalLM):
    hf_class: ClassVar[type[HFConfig]] = GraniteConfig
    hf: GraniteConfig

    def __init__(self, ctx: LayerContext, config: ModelConfig) -> None:
        hf = config.hf
        assert isinstance(hf, GraniteConfig)
        super().__init__(ctx, config, embedding_scale=hf.embedding_multiplier, logit_scale=1 / hf.logits_scaling)

    def build_layer(self, ctx: LayerContext, layer: LayerConfig[AttentionConfig]) -> LlamaDecoderLayer:
        bias, scale = self.hf.attention_bias, self.hf.attention_multiplier
        attention = Attention(ctx.at("self_attn"), layer.attention, qkv_bias=bias, output_bias=bias, scale=scale)
        mlp = self.build_mlp(ctx, layer.mlp)
        return LlamaDecoderLayer(ctx, self.hf, attention, mlp, residual_scale=self.hf.residual_multiplier)

    def build_mlp(self, ctx: LayerContext, config: MLPConfig) -> MLP | MoE:
        return MLP(ctx.at("mlp"), config, bias=self.hf.mlp_bias)
