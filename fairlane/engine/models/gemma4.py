"""Gemma 4's text model: Gemma 3 with wider heads in its full layers, and optionally experts, per-layer embeddings and
upper layers that share their keys and values."""

import re
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Final

import msgspec

from fairlane.engine.backends.base import NormParams
from fairlane.engine.backends.batch_layout import BatchLayout
from fairlane.engine.layers.attention import Attention, AttentionConfig
from fairlane.engine.layers.context import Activations, LayerContext
from fairlane.engine.layers.mlp import MLP, MLPConfig
from fairlane.engine.layers.moe import MoE, StackedExperts, read_router
from fairlane.engine.layers.norm import Residual, RMSNorm
from fairlane.engine.layers.per_layer_inputs import PerLayerInputs, PerLayerUpdate
from fairlane.engine.layers.rope import RopeConfig, read_rope, rope_of_layer_type
from fairlane.engine.models.config import LayerConfig
from fairlane.engine.models.gemma3 import Gemma3ForCausalLM, GemmaConfig, GemmaDecoderLayer
from fairlane.engine.models.hf_config import FULL, SLIDING, Count, Positive
from fairlane.errors import StartupError

_EXPERTS: Final = (StackedExperts("experts.gate_up_proj", "experts.down_proj"),)
_FULL_ROPE: Final = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}


class _HeadShape(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    head_dim: Positive | None = None
    num_key_value_heads: Positive | None = None


class Gemma4TextConfig(GemmaConfig, frozen=True, kw_only=True):
    only_values: ClassVar = {"use_bidirectional_attention": ("vision",), "attn_logit_softcapping": ()}

    vocab_size: Positive = 262144
    num_hidden_layers: Positive = 30
    sliding_window: Positive = 512
    global_head_dim: Positive = 512
    num_global_key_value_heads: Positive | None = None
    per_layer_config: dict[str, _HeadShape] | None = None  # the newer spelling of those two
    attention_k_eq_v: bool = False  # a full layer's values come from its keys' projection
    num_kv_shared_layers: Count = 0
    use_double_wide_mlp: bool = False  # in those layers
    hidden_size_per_layer_input: Count | None = 256
    enable_moe_block: bool = False
    num_experts: Positive | None = None
    top_k_experts: Positive | None = None
    moe_intermediate_size: Positive | None = None

    @property
    def other_parameters(self) -> int:
        return (
            (self.hidden_size_per_layer_input or 0) * self.num_hidden_layers * (self.vocab_size + 3 * self.hidden_size)
        )

    @property
    def single_rank_keys(self) -> list[str]:
        return [key for key in ("num_kv_shared_layers", "hidden_size_per_layer_input") if getattr(self, key)]

    def is_unused(self, tensor_name: str) -> bool:
        found = re.match(r"model\.layers\.(\d+)\.self_attn\.[kv]_(proj|norm)\.", tensor_name)
        return bool(found and self.shares_kv(int(found[1])))

    def dummy_norm_weight(self, tensor_name: str, size: int) -> float:
        return size**-0.5 if ".k_norm." in tensor_name else 1.0

    def shares_kv(self, index: int) -> bool:
        return self.num_hidden_layers - self.num_kv_shared_layers <= index < self.num_hidden_layers

    def window(self, index: int) -> int | None:
        slides = (index + 1) % 6 if self.layer_types is None else self.is_sliding(self.layer_types, index)
        return self.sliding_window if slides and index < self.num_hidden_layers - 1 else None

    def rope(self, raw: dict[str, Any], index: int) -> RopeConfig:
        own = rope_of_layer_type(raw, SLIDING) if self.window(index) else rope_of_layer_type(raw, FULL) or _FULL_ROPE
        return read_rope({"rope_parameters": own}, self.max_position_embeddings)

    def mixer(self, index: int, rope: RopeConfig | None) -> AttentionConfig:
        attention = self._own_attention(index, rope)
        if not self.shares_kv(index):
            return attention
        if attention not in (self._own_attention(other, rope) for other in range(index) if not self.shares_kv(other)):
            raise StartupError(f"num_kv_shared_layers leaves layer {index} no layer of its type to share with")
        return replace(attention, shares_kv=True)

    def _own_attention(self, index: int, rope: RopeConfig | None) -> AttentionConfig:
        shape = _HeadShape()
        if self.per_layer_config is not None:
            shape = {key.lstrip("0") or "0": own for key, own in self.per_layer_config.items()}.get(str(index), shape)
        elif not self.window(index):
            shape = _HeadShape(self.global_head_dim, self.num_global_key_value_heads if self.attention_k_eq_v else None)
        if self.num_attention_heads % (shape.num_key_value_heads or 1):
            raise StartupError(
                "num_global_key_value_heads, or those of per_layer_config, must divide num_attention_heads"
            )
        given = {key: value for key, value in msgspec.structs.asdict(shape).items() if value}
        return msgspec.structs.replace(self, **given).attention(index, rope)

    def mlp(self, index: int) -> MLPConfig:
        size = self.intermediate_size * (2 if self.use_double_wide_mlp and self.shares_kv(index) else 1)
        dense = MLPConfig(self.hidden_size, size, gate=self.gate)
        if not self.enable_moe_block:
            return dense
        if not (self.num_experts and self.top_k_experts and self.moe_intermediate_size):
            raise StartupError("enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size")
        if self.top_k_experts > self.num_experts:
            raise StartupError(f"top_k_experts {self.top_k_experts} exceeds the {self.num_experts} experts")
        return dense.with_experts(self.num_experts, self.top_k_experts, self.moe_intermediate_size, size)


class Gemma4Experts:
    """They stand beside the layer's MLP. Each side has its own norms, and the router a third."""

    def __init__(self, ctx: LayerContext, config: MLPConfig, eps: float) -> None:
        self.router_norm = NormParams(ctx.vector("router.scale", config.hidden_size) * config.hidden_size**-0.5, eps)
        scales = ctx.vector("router.per_expert_scale", config.experts)
        self.moe = MoE(ctx, config, read_router(ctx, config, "router.proj"), _EXPERTS, expert_scales=scales)
        self.post_mlp_norm, self.pre_norm, self.post_norm = (
            RMSNorm(ctx.at(name), config.hidden_size, eps)
            for name in ("post_feedforward_layernorm_1", "pre_feedforward_layernorm_2", "post_feedforward_layernorm_2")
        )
        self._backend = ctx.backend

    def __call__(self, batch: BatchLayout, residual: Residual, mlp_output: Activations) -> Activations:
        router_input = residual.normalize(self.router_norm)
        routed = self.post_norm.of(self.moe(batch, self.pre_norm(residual), router_input))
        return self._backend.add_norm(self.post_mlp_norm.of(mlp_output), routed, 1.0, None)


class Gemma4DecoderLayer(GemmaDecoderLayer):
    def __init__(
        self,
        ctx: LayerContext,
        hf: Gemma4TextConfig,
        layer: LayerConfig[AttentionConfig],
        inputs: PerLayerInputs | None,
    ) -> None:
        names, config, bias, eps = ctx.at("self_attn"), layer.attention, hf.attention_bias, hf.rms_norm_eps
        if hf.attention_k_eq_v and not config.window:
            names = names.split("k_proj", {"v_proj": config.kv_heads * config.head_dim})
        attention = Attention(
            names, config, qkv_bias=bias, output_bias=bias, qk_norm_eps=eps, norms_values=True, scale=1
        )
        super().__init__(ctx, hf, attention, MLP(ctx.at("mlp"), layer.mlp.shared if layer.mlp.experts else layer.mlp))
        self.experts = Gemma4Experts(ctx, layer.mlp, eps) if layer.mlp.experts else None
        self.per_layer_inputs = inputs
        if inputs:
            self.per_layer_update = PerLayerUpdate(ctx, hf.hidden_size, inputs.size, hf.gate, eps)
        self.scale = ctx.scalar("layer_scalar")
        self._index = int(ctx.name.rpartition(".")[2])
        self._backend = ctx.backend

    def __call__(self, batch: BatchLayout, residual: Residual) -> None:
        inputs = self.per_layer_inputs and self.per_layer_inputs.take(batch, residual, self._index)
        super().__call__(batch, residual)
        if self.per_layer_inputs:
            if self.self_attn.outputs_only:
                inputs = self._backend.select_outputs(batch, inputs)
            residual.add(self.per_layer_update(batch, residual, inputs))
        residual.scale(self.scale)

    def feed_forward(self, batch: BatchLayout, residual: Residual) -> Activations:
        mlp_output = super().feed_forward(batch, residual)
        return self.experts(batch, residual, mlp_output) if self.experts else mlp_output


class Gemma4ForCausalLM(Gemma3ForCausalLM):
    hf_class = Gemma4TextConfig

    @cached_property
    def per_layer_inputs(self) -> PerLayerInputs | None:
        hf, config = self.hf, self.config
        if not hf.hidden_size_per_layer_input:
            return None
        sizes = config.vocab_size, config.hidden_size, len(config.layers), hf.hidden_size_per_layer_input
        return PerLayerInputs(self._ctx.at("model"), *sizes, hf.rms_norm_eps)

    def build_layer(self, ctx: LayerContext, layer: LayerConfig[AttentionConfig]) -> Gemma4DecoderLayer:
        return Gemma4DecoderLayer(ctx, self.hf, layer, self.per_layer_inputs)
