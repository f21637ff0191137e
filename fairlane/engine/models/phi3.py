"""Phi-3, Phi-3.5 and Phi-4: Llama with fused projections in the checkpoint, partial RoPE and LongRoPE."""

from typing import Any, ClassVar

from fairlane.engine.layers.attention import Attention, AttentionConfig
from fairlane.engine.layers.context import LayerContext
from fairlane.engine.layers.mlp import MLP
from fairlane.engine.layers.rope import RopeConfig, read_rope
from fairlane.engine.models.base import CausalLM
from fairlane.engine.models.config import LayerConfig
from fairlane.engine.models.hf_config import HFConfig, Positive
from fairlane.engine.models.llama import LlamaDecoderLayer


class Phi3Config(HFConfig, frozen=True):
    only_values: ClassVar = {"attention_bias": (False,), "mlp_bias": (False,), "lm_head_bias": (False,)}

    max_position_embeddings: Positive = 4096
    original_max_position_embeddings: Positive = 4096
    rms_norm_eps: float = 1e-5
    sliding_window: Positive | None = None

    def window(self, index: int) -> int | None:
        return self.sliding_window

    def rope(self, raw: dict[str, Any], index: int) -> RopeConfig:
        raw = raw | {"original_max_position_embeddings": self.original_max_position_embeddings}
        older_names = dict.fromkeys(("su", "yarn"), "longrope")
        return read_rope(raw, self.max_position_embeddings, rotates_partly=True, aliases=older_names)


class Phi3ForCausalLM(CausalLM):
    hf_class = Phi3Config

    def build_layer(self, ctx: LayerContext, layer: LayerConfig[AttentionConfig]) -> LlamaDecoderLayer:
        attention = Attention(ctx.at("self_attn").split("qkv_proj", layer.attention.projection_sizes), layer.attention)
        mlp = MLP(ctx.at("mlp").split("gate_up_proj", layer.mlp.gate_up_sizes), layer.mlp)
        return LlamaDecoderLayer(ctx, self.hf, attention, mlp)
