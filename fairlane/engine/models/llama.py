"""Llama 2 and 3, and models of their shape, such as SmolLM2."""

from typing import ClassVar

from fairlane.engine.backends.batch_layout import BatchLayout
from fairlane.engine.layers.attention import Attention, AttentionConfig
from fairlane.engine.layers.context import LayerContext
from fairlane.engine.layers.mixer import Mixer
from fairlane.engine.layers.mlp import MLP
from fairlane.engine.layers.moe import MoE
from fairlane.engine.layers.norm import Residual, RMSNorm
from fairlane.engine.models.base import CausalLM
from fairlane.engine.models.config import LayerConfig
from fairlane.engine.models.hf_config import HFConfig


class LlamaConfig(HFConfig, frozen=True):
    attention_bias: bool = False
    mlp_bias: bool = False


class LlamaDecoderLayer:
    """The pre-norm block: x += attention(norm(x)), then x += mlp(norm(x))."""

    def __init__(
        self, ctx: LayerContext, hf: HFConfig, self_attn: Mixer, mlp: MLP | MoE, *, residual_scale: float = 1.0
    ) -> None:
        self.input_layernorm = RMSNorm(ctx.at("input_layernorm"), hf.hidden_size, hf.rms_norm_eps)
        self.self_attn = self_attn
        self.post_attention_layernorm = RMSNorm(ctx.at("post_attention_layernorm"), hf.hidden_size, hf.rms_norm_eps)
        self.mlp = mlp
        self.residual_scale = residual_scale

    def __call__(self, batch: BatchLayout, residual: Residual) -> None:
        residual.add(self.self_attn(batch, self.input_layernorm(residual)), self.residual_scale)
        residual.add(self.mlp(batch, self.post_attention_layernorm(residual)), self.residual_scale)


class LlamaForCausalLM(CausalLM):
    hf_class: ClassVar[type[HFConfig]] = LlamaConfig
    hf: LlamaConfig

    def build_layer(self, ctx: LayerContext, layer: LayerConfig[AttentionConfig]) -> LlamaDecoderLayer:
        bias = self.hf.attention_bias
        attention = Attention(ctx.at("self_attn"), layer.attention, qkv_bias=bias, output_bias=bias)
        mlp = MLP(ctx.at("mlp"), layer.mlp, bias=self.hf.mlp_bias)
        return LlamaDecoderLayer(ctx, self.hf, attention, mlp)
