"""Granite 4 with attention in every layer: Granite with a shared MLP, and optionally experts beside it."""

from dataclasses import replace
from typing import Any

from fairlane.engine.layers.context import LayerContext
from fairlane.engine.layers.mlp import MLP, MLPConfig
from fairlane.engine.layers.moe import MoE, read_router
from fairlane.engine.layers.rope import RopeConfig
from fairlane.engine.models.granite import GraniteConfig, GraniteForCausalLM
from fairlane.engine.models.granite_moe import EXPERTS, ROUTERS
from fairlane.engine.models.hf_config import FULL, Count, Positive
from fairlane.errors import StartupError


class GraniteMoeHybridConfig(GraniteConfig, frozen=True):
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2
    shared_intermediate_size: Positive = 1024
    position_embedding_type: str | None = None
    layer_types: list[str] | None = None
    layers_block_type: list[str] | None = None  # another name for it

    def rope(self, raw: dict[str, Any], index: int) -> RopeConfig | None:
        return super().rope(raw, index) if self.position_embedding_type == "rope" else None

    def window(self, index: int) -> None:
        layer_types = self.layer_types or self.layers_block_type
        if not layer_types or {"mamba", "linear_attention"} & set(layer_types):
            raise StartupError("layer_types must be attention in every layer; Mamba layers are not supported")
        self.layer_type(layer_types, index, "attention", FULL)

    def mlp(self, index: int) -> MLPConfig:
        dense = super().mlp(index)
        if not self.num_local_experts:
            return replace(dense, intermediate_size=self.shared_intermediate_size)
        return dense.with_experts(
            self.num_local_experts, self.num_experts_per_tok, self.intermediate_size, self.shared_intermediate_size
        )


class GraniteMoeHybridForCausalLM(GraniteForCausalLM):
    hf_class = GraniteMoeHybridConfig

    def build_mlp(self, ctx: LayerContext, config: MLPConfig) -> MLP | MoE:
        dense = config.shared if config.experts else config
        names = ctx.at("shared_mlp").split("input_linear", dense.gate_up_sizes)
        mlp = MLP(names.split("output_linear", {"down_proj": config.hidden_size}), dense)
        if not config.experts:
            return mlp
        ctx = ctx.at("block_sparse_moe")
        return MoE(ctx, config, read_router(ctx, config, *ROUTERS), EXPERTS, shared=mlp.partial_sum)
