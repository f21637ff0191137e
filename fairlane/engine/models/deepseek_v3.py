"""DeepSeek-V3 and R1: multi-head latent attention, with the experts that GLM has too."""

from fairlane.engine.layers.context import LayerContext
from fairlane.engine.layers.latent_attention import LatentAttention, LatentAttentionConfig
from fairlane.engine.layers.rope import RopeConfig
from fairlane.engine.models.base import CausalLM
from fairlane.engine.models.config import LayerConfig
from fairlane.engine.models.glm4_moe import GroupedMoeConfig, build_mlp
from fairlane.engine.models.hf_config import Count, Positive
from fairlane.engine.models.llama import LlamaDecoderLayer
from fairlane.errors import StartupError


class DeepseekV3Config(GroupedMoeConfig, frozen=True):
    max_position_embeddings: Positive = 4096
    first_k_dense_replace: Count = 3
    moe_intermediate_size: Positive = 2048
    n_routed_experts: Positive = 256
    n_group: Positive = 8
    topk_group: Positive = 4
    routed_scaling_factor: float = 2.5
    q_lora_rank: Positive | None = 1536
    kv_lora_rank: Positive = 512
    qk_nope_head_dim: Positive = 128
    qk_rope_head_dim: Positive = 64
    v_head_dim: Positive = 128
    rope_interleave: bool | None = True

    def mixer(self, index: int, rope: RopeConfig | None) -> LatentAttentionConfig:
        assert rope
        if self.qk_rope_head_dim % 2 or (self.kv_lora_rank + self.qk_rope_head_dim) % 4:
            raise StartupError("qk_rope_head_dim must be even, and its sum with kv_lora_rank a multiple of 4")
        rope.require_fit(self.qk_rope_head_dim)
        return LatentAttentionConfig(
            self.hidden_size,
            self.num_attention_heads,
            query_rank=self.q_lora_rank,
            latent_dim=self.kv_lora_rank,
            plain_dim=self.qk_nope_head_dim,
            rotary_dim=self.qk_rope_head_dim,
            value_dim=self.v_head_dim,
            rope=rope,
            interleaves_pairs=bool(self.rope_interleave),
        )


class DeepseekV3ForCausalLM(CausalLM):
    hf_class = DeepseekV3Config
    hf: DeepseekV3Config

    def build_layer(self, ctx: LayerContext, layer: LayerConfig[LatentAttentionConfig]) -> LlamaDecoderLayer:
        attention = LatentAttention(ctx.at("self_attn"), layer.attention, bias=self.hf.attention_bias)
        return LlamaDecoderLayer(ctx, self.hf, attention, build_mlp(ctx, self.hf, layer.mlp))
