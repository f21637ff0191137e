"""GLM-4.5 and its successors: partial RoPE, and after the first layers a shared expert beside grouped routing."""

import re
from typing import ClassVar

import torch

from fairlane.engine.backends.base import GroupedRouting
from fairlane.engine.layers.attention import Attention, AttentionConfig
from fairlane.engine.layers.context import LayerContext
from fairlane.engine.layers.mlp import MLP, MLPConfig
from fairlane.engine.layers.moe import COMMON_EXPERTS, MoE, read_router
from fairlane.engine.models.base import CausalLM
from fairlane.engine.models.config import LayerConfig
from fairlane.engine.models.hf_config import Count, HFConfig, MtpNames, Positive
from fairlane.engine.models.llama import LlamaDecoderLayer
from fairlane.errors import StartupError


class GroupedMoeConfig(HFConfig, frozen=True):
    """The keys that GLM has from DeepSeek-V3, with GLM's defaults."""

    only_values: ClassVar = {
        "scoring_func": ("sigmoid",),
        "topk_method": ("noaux_tc",),
        "moe_layer_freq": (1,),
        "index_topk": (),
    }

    attention_bias: bool = False
    first_k_dense_replace: Count = 1
    moe_intermediate_size: Positive = 1408
    n_routed_experts: Positive = 128
    num_local_experts: Positive | None = None  # another name for it
    n_shared_experts: Positive = 1
    num_experts_per_tok: Positive = 8
    n_group: Positive = 1
    topk_group: Positive = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0
    num_mtp_layers: Count = 1  # which follow the others in a checkpoint, and predict further tokens
    num_nextn_predict_layers: Count | None = None  # another name for it

    @property
    def _mtp_layers(self) -> int:
        return self.num_mtp_layers if self.num_nextn_predict_layers is None else self.num_nextn_predict_layers

    @property
    def mtp_names(self) -> MtpNames | None:
        layer = f"model.layers.{self.num_hidden_layers}"
        parts = (f"{layer}.{part}" for part in ("enorm", "hnorm", "eh_proj", "shared_head.norm"))
        return MtpNames(layer, *parts) if self._mtp_layers else None

    def is_unused(self, tensor_name: str) -> bool:
        found = re.match(r"model\.layers\.(\d+)\.", tensor_name)
        return bool(found and 0 <= int(found[1]) - self.num_hidden_layers < self._mtp_layers)

    def mlp(self, index: int) -> MLPConfig:
        if index < self.first_k_dense_replace:
            return super().mlp(index)
        experts, size = self.num_local_experts or self.n_routed_experts, self.moe_intermediate_size
        if experts % self.n_group or experts < 2 * self.n_group:
            raise StartupError(f"n_group {self.n_group} must divide the {experts} experts into groups of two or more")
        if not self.num_experts_per_tok <= self.topk_group * experts // self.n_group <= experts:
            raise StartupError(f"topk_group {self.topk_group} must be at most n_group, and cover num_experts_per_tok")
        return super().mlp(index).with_experts(experts, self.num_experts_per_tok, size, size * self.n_shared_experts)


class Glm4MoeConfig(GroupedMoeConfig, frozen=True):
    default_rope: ClassVar = {"partial_rotary_factor": 0.5}
    rotates_partly = True

    num_key_value_heads: Positive | None = 8
    max_position_embeddings: Positive = 131072
    rms_norm_eps: float = 1e-5
    use_qk_norm: bool = False


def build_mlp(ctx: LayerContext, hf: GroupedMoeConfig, config: MLPConfig) -> MLP | MoE:
    if not config.experts:
        return MLP(ctx.at("mlp"), config)
    return MoE(
        ctx,
        config,
        read_router(ctx, config, "mlp.gate"),
        COMMON_EXPERTS,
        renormalize=hf.norm_topk_prob,
        expert_scales=ctx.backend.to_device(torch.full([config.experts], hf.routed_scaling_factor)),
        grouped=GroupedRouting(
            ctx.vector("mlp.gate.e_score_correction_bias", config.experts), hf.n_group, hf.topk_group
        ),
        shared=MLP(ctx.at("mlp.shared_experts"), config.shared).partial_sum,
    )


class Glm4MoeForCausalLM(CausalLM):
    hf_class = Glm4MoeConfig
    hf: Glm4MoeConfig

    def build_layer(self, ctx: LayerContext, layer: LayerConfig[AttentionConfig]) -> LlamaDecoderLayer:
        eps = self.hf.rms_norm_eps if self.hf.use_qk_norm else None
        attention = Attention(ctx.at("self_attn"), layer.attention, qkv_bias=self.hf.attention_bias, qk_norm_eps=eps)
        return LlamaDecoderLayer(ctx, self.hf, attention, build_mlp(ctx, self.hf, layer.mlp))
