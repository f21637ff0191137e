"""Qwen3.5's text model: three layers of linear attention to one of gated full attention."""

from dataclasses import replace
from typing import ClassVar

from fairlane.engine.kv_cache.spec import RecurrentSpec
from fairlane.engine.layers.attention import Attention, AttentionConfig
from fairlane.engine.layers.context import LayerContext
from fairlane.engine.layers.linear_attention import LinearAttention, LinearAttentionConfig
from fairlane.engine.layers.mixer import Mixer
from fairlane.engine.layers.mlp import MLP, MLPConfig
from fairlane.engine.layers.moe import MoE
from fairlane.engine.layers.rope import RopeConfig
from fairlane.engine.models.base import CausalLM
from fairlane.engine.models.config import LayerConfig
from fairlane.engine.models.hf_config import FULL, Count, HFConfig, MtpNames, Positive
from fairlane.engine.models.llama import LlamaDecoderLayer
from fairlane.errors import StartupError


class Qwen3_5TextConfig(HFConfig, frozen=True):
    default_rope: ClassVar = {"partial_rotary_factor": 0.25}
    rotates_partly = True
    norm_offset = 1.0
    only_values: ClassVar = {
        "hidden_act": ("silu", "swish"),
        "attn_output_gate": (True,),
        "output_gate_type": ("silu", "swish"),
        "mlp_only_layers": ([],),
    }

    num_key_value_heads: Positive | None = 4
    head_dim: Positive | None = 256
    max_position_embeddings: Positive = 32768
    attention_bias: bool = False
    layer_types: list[str] | None = None
    full_attention_interval: Positive = 4
    linear_num_key_heads: Positive = 16
    linear_num_value_heads: Positive = 32
    linear_key_head_dim: Positive = 128
    linear_value_head_dim: Positive = 128
    linear_conv_kernel_dim: Positive = 4
    mtp_num_hidden_layers: Count = 1

    @property
    def mtp_names(self) -> MtpNames | None:
        names = MtpNames("mtp.layers.0", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")
        return names if self.mtp_num_hidden_layers else None

    def is_unused(self, tensor_name: str) -> bool:
        return tensor_name.startswith("mtp.")

    def dummy_norm_weight(self, tensor_name: str, size: int) -> float:
        return 1.0 if ".linear_attn." in tensor_name else 0.0

    def mixer(self, index: int, rope: RopeConfig | None) -> AttentionConfig | LinearAttentionConfig:
        if self.layer_types is None:
            is_full = (index + 1) % self.full_attention_interval == 0
        else:
            is_full = self.layer_type(self.layer_types, index, FULL, "linear_attention") == FULL
        if is_full:
            return replace(self.attention(index, rope), has_output_gate=True)
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise StartupError("linear_num_key_heads must divide linear_num_value_heads")
        heads = self.linear_num_key_heads, self.linear_num_value_heads
        dims = self.linear_key_head_dim, self.linear_value_head_dim
        return LinearAttentionConfig(self.hidden_size, RecurrentSpec(*heads, *dims, self.linear_conv_kernel_dim))


class Qwen3_5ForCausalLM(CausalLM):
    hf_class: ClassVar[type[HFConfig]] = Qwen3_5TextConfig
    hf: Qwen3_5TextConfig

    def build_layer(
        self, ctx: LayerContext, layer: LayerConfig[AttentionConfig | LinearAttentionConfig]
    ) -> LlamaDecoderLayer:
        return LlamaDecoderLayer(ctx, self.hf, self.build_mixer(ctx, layer.attention), self.build_mlp(ctx, layer.mlp))

    def build_mixer(self, ctx: LayerContext, config: AttentionConfig | LinearAttentionConfig) -> Mixer:
        bias, eps = self.hf.attention_bias, self.hf.rms_norm_eps
        if isinstance(config, LinearAttentionConfig):
            return LinearAttention(ctx.at("linear_attn"), config, eps)
        parts = dict.fromkeys(("q_proj", "gate_proj"), config.heads * config.head_dim)
        names = ctx.at("self_attn").split("q_proj", parts, turns=config.heads)
        return Attention(names, config, qkv_bias=bias, output_bias=bias, qk_norm_eps=eps)

    def build_mlp(self, ctx: LayerContext, config: MLPConfig) -> MLP | MoE:
        return MLP(ctx.at("mlp"), config)
