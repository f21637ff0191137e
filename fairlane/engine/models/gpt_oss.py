"""gpt-oss: experts with biases and a clamped gate, attention sinks, and a short window in every other layer."""

from typing import Any, ClassVar, Final

from fairlane.engine.backends.gate import Gate
from fairlane.engine.layers.attention import Attention, AttentionConfig
from fairlane.engine.layers.context import LayerContext
from fairlane.engine.layers.mlp import MLPConfig
from fairlane.engine.layers.moe import InterleavedExperts, MoE, read_router
from fairlane.engine.layers.rope import Positive as PositiveNumber
from fairlane.engine.layers.rope import RopeConfig
from fairlane.engine.models.base import CausalLM
from fairlane.engine.models.config import LayerConfig
from fairlane.engine.models.hf_config import HFConfig, Positive
from fairlane.engine.models.llama import LlamaDecoderLayer

_EXPERTS: Final = (InterleavedExperts("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),)
_YARN: Final = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOssConfig(HFConfig, frozen=True):
    default_rope: ClassVar = {"rope_theta": 150_000.0}

    num_key_value_heads: Positive | None = 8
    head_dim: Positive | None = 64
    max_position_embeddings: Positive = 131072
    rms_norm_eps: float = 1e-5
    attention_bias: bool = True
    sliding_window: Positive | None = 128
    layer_types: list[str] | None = None
    num_local_experts: Positive = 128
    num_experts: Positive | None = None  # another name for it
    num_experts_per_tok: Positive = 4
    swiglu_alpha: float = 1.702
    swiglu_limit: PositiveNumber = 7.0

    @property
    def gate(self) -> Gate:
        return Gate(slope=self.swiglu_alpha, limit=self.swiglu_limit, up_offset=1.0)

    def window(self, index: int) -> int | None:
        slides = index % 2 == 0 if self.layer_types is None else self.is_sliding(self.layer_types, index)
        return self.sliding_window if slides else None

    def rope(self, raw: dict[str, Any], index: int) -> RopeConfig | None:
        return super().rope(raw | {"rope_parameters": raw.get("rope_parameters") or _YARN}, index)

    def mlp(self, index: int) -> MLPConfig:
        experts = self.num_experts or self.num_local_experts
        return super().mlp(index).with_experts(experts, self.num_experts_per_tok, self.intermediate_size)


class GptOssForCausalLM(CausalLM):
    hf_class = GptOssConfig

    def build_layer(self, ctx: LayerContext, layer: LayerConfig[AttentionConfig]) -> LlamaDecoderLayer:
        bias = self.hf.attention_bias
        attention = Attention(ctx.at("self_attn"), layer.attention, qkv_bias=bias, output_bias=bias, has_sinks=True)
        router = read_router(ctx, layer.mlp, "mlp.router", bias=True)
        return LlamaDecoderLayer(ctx, self.hf, attention, MoE(ctx, layer.mlp, router, _EXPERTS))
