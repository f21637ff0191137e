"""Qwen2 and Qwen2.5: Llama with QKV biases, and an optional sliding window in the upper layers."""

from fairlane.engine.layers.attention import Attention, AttentionConfig
from fairlane.engine.layers.context import LayerContext
from fairlane.engine.layers.mlp import MLP
from fairlane.engine.models.base import CausalLM
from fairlane.engine.models.config import LayerConfig
from fairlane.engine.models.hf_config import HFConfig, Positive
from fairlane.engine.models.llama import LlamaDecoderLayer


class Qwen2Config(HFConfig, frozen=True):
    num_key_value_heads: Positive | None = 32
    max_position_embeddings: Positive = 32768
    use_sliding_window: bool = False
    sliding_window: Positive | None = 4096
    max_window_layers: int = 28  # the first layer that slides
    layer_types: list[str] | None = None

    def window(self, index: int) -> int | None:
        slides = (
            index >= self.max_window_layers if self.layer_types is None else self.is_sliding(self.layer_types, index)
        )
        return self.sliding_window if slides and self.use_sliding_window else None


class Qwen2ForCausalLM(CausalLM):
    hf_class = Qwen2Config
    hf: Qwen2Config

    def build_layer(self, ctx: LayerContext, layer: LayerConfig[AttentionConfig]) -> LlamaDecoderLayer:
        attention = Attention(ctx.at("self_attn"), layer.attention, qkv_bias=True)
        return LlamaDecoderLayer(ctx, self.hf, attention, MLP(ctx.at("mlp"), layer.mlp))
