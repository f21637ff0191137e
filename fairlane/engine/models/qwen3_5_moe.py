"""Qwen3.5-MoE's text model: Qwen3.5 with experts, and a shared expert behind a gate of its own."""

from fairlane.engine.backends.batch_layout import BatchLayout
from fairlane.engine.backends.gate import SIGMOID
from fairlane.engine.layers.context import Activations, LayerContext
from fairlane.engine.layers.mlp import MLP, MLPConfig
from fairlane.engine.layers.moe import COMMON_EXPERTS, MoE, read_router
from fairlane.engine.models.hf_config import Positive
from fairlane.engine.models.qwen3_5 import Qwen3_5ForCausalLM, Qwen3_5TextConfig


class Qwen3_5MoeTextConfig(Qwen3_5TextConfig, frozen=True, kw_only=True):
    intermediate_size: Positive = 1  # no layer has it
    num_key_value_heads: Positive | None = 2
    num_experts: Positive = 256
    num_experts_per_tok: Positive = 8
    moe_intermediate_size: Positive = 512
    shared_expert_intermediate_size: Positive = 512

    def mlp(self, index: int) -> MLPConfig:
        sizes = self.moe_intermediate_size, self.shared_expert_intermediate_size
        return super().mlp(index).with_experts(self.num_experts, self.num_experts_per_tok, *sizes)


class Qwen3_5MoeForCausalLM(Qwen3_5ForCausalLM):
    hf_class = Qwen3_5MoeTextConfig

    def build_mlp(self, ctx: LayerContext, config: MLPConfig) -> MoE:
        expert = MLP(ctx.at("mlp.shared_expert"), config.shared)
        gate = read_router(ctx, MLPConfig(config.hidden_size, 1, experts=1), "mlp.shared_expert_gate")

        def shared(batch: BatchLayout, x: Activations) -> Activations:
            return ctx.backend.gate(expert.partial_sum(batch, x), gate(batch, x), SIGMOID)

        return MoE(ctx, config, read_router(ctx, config, "mlp.gate"), COMMON_EXPERTS, shared=shared)
