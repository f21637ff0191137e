"""Granite MoE: Granite with a mixture of experts in every layer."""

from fairlane.engine.layers.context import LayerContext
from fairlane.engine.layers.mlp import MLPConfig
from fairlane.engine.layers.moe import MoE, StackedExperts, read_router
from fairlane.engine.models.granite import GraniteConfig, GraniteForCausalLM
from fairlane.engine.models.hf_config import Positive

ROUTERS = "router.layer", "router"
EXPERTS = (
    StackedExperts("input_linear.weight", "output_linear.weight"),
    StackedExperts("experts.gate_up_proj", "experts.down_proj"),
)


class GraniteMoeConfig(GraniteConfig, frozen=True):
    num_local_experts: Positive = 8
    num_experts_per_tok: Positive = 2

    def mlp(self, index: int) -> MLPConfig:
        return super().mlp(index).with_experts(self.num_local_experts, self.num_experts_per_tok, self.intermediate_size)


class GraniteMoeForCausalLM(GraniteForCausalLM):
    hf_class = GraniteMoeConfig

    def build_mlp(self, ctx: LayerContext, config: MLPConfig) -> MoE:
        ctx = ctx.at("block_sparse_moe")
        return MoE(ctx, config, read_router(ctx, config, *ROUTERS), EXPERTS)
