"""Mistral: Llama with sliding-window attention."""

from fairlane.engine.layers.attention import Attention, AttentionConfig
from fairlane.engine.layers.context import LayerContext
from fairlane.engine.layers.mlp import MLP
from fairlane.engine.models.base import CausalLM
from fairlane.engine.models.config import LayerConfig
from fairlane.engine.models.hf_config import HFConfig, Positive
from fairlane.engine.models.llama import LlamaDecoderLayer


class MistralConfig(HFConfig, frozen=True):
    num_key_value_heads: Positive | None = 8
    max_position_embeddings: Positive = 131072
    sliding_window: Positive | None = 4096
    layer_types: list[str] | None = None

    def window(self, index: int) -> int | None:
        slides = self.layer_types is None or self.is_sliding(self.layer_types, index)
        return self.sliding_window if slides else None


class MistralForCausalLM(CausalLM):
    hf_class = MistralConfig
    hf: MistralConfig

    def build_layer(self, ctx: LayerContext, layer: LayerConfig[AttentionConfig]) -> LlamaDecoderLayer:
        attention = Attention(ctx.at("self_attn"), layer.attention)
        return LlamaDecoderLayer(ctx, self.hf, attention, MLP(ctx.at("mlp"), layer.mlp))
