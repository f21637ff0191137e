"""Qwen3: Qwen2 with an RMS norm on each query and key head, and no biases by default."""

from fairlane.engine.layers.attention import Attention, AttentionConfig
from fairlane.engine.layers.context import LayerContext
from fairlane.engine.layers.mlp import MLP
from fairlane.engine.models.base import CausalLM
from fairlane.engine.models.config import LayerConfig
from fairlane.engine.models.hf_config import Positive
from fairlane.engine.models.llama import LlamaDecoderLayer
from fairlane.engine.models.qwen2 import Qwen2Config


class Qwen3Config(Qwen2Config, frozen=True):
    head_dim: Positive | None = 128
    attention_bias: bool = False


class Qwen3ForCausalLM(CausalLM):
    hf_class = Qwen3Config
    hf: Qwen3Config

    def build_layer(self, ctx: LayerContext, layer: LayerConfig[AttentionConfig]) -> LlamaDecoderLayer:
        bias, eps = self.hf.attention_bias, self.hf.rms_norm_eps
        attention = Attention(ctx.at("self_attn"), layer.attention, qkv_bias=bias, output_bias=bias, qk_norm_eps=eps)
        return LlamaDecoderLayer(ctx, self.hf, attention, MLP(ctx.at("mlp"), layer.mlp))
