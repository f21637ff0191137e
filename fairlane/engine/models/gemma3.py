"""Gemma 3's text model: norms on both sides of attention and of a GELU MLP, and five sliding layers to a full one."""

from typing import Any, ClassVar

from fairlane.engine.backends.batch_layout import BatchLayout
from fairlane.engine.backends.gate import Gate
from fairlane.engine.layers.attention import Attention, AttentionConfig
from fairlane.engine.layers.context import Activations, LayerContext
from fairlane.engine.layers.mlp import MLP
from fairlane.engine.layers.norm import Residual, RMSNorm
from fairlane.engine.layers.rope import Positive as PositiveNumber
from fairlane.engine.layers.rope import RopeConfig, read_rope, rope_of_layer_type
from fairlane.engine.models.base import CausalLM
from fairlane.engine.models.config import LayerConfig, ModelConfig
from fairlane.engine.models.hf_config import FULL, SLIDING, HFConfig, Positive, gate_named


class GemmaConfig(HFConfig, frozen=True, kw_only=True):
    """What Gemma 3 and 4 share. A multimodal checkpoint leaves out the keys that have their defaults."""

    hidden_size: Positive = 2304
    intermediate_size: Positive = 9216
    num_attention_heads: Positive = 8
    num_key_value_heads: Positive | None = 4
    head_dim: Positive | None = 256
    max_position_embeddings: Positive = 131072
    tie_word_embeddings: bool = True
    hidden_activation: str = "gelu_pytorch_tanh"
    attention_bias: bool = False
    layer_types: list[str] | None = None
    final_logit_softcapping: PositiveNumber | None = None

    @property
    def gate(self) -> Gate:
        return gate_named("hidden_activation", self.hidden_activation)


class Gemma3TextConfig(GemmaConfig, frozen=True, kw_only=True):
    norm_offset = 1.0
    only_values: ClassVar = {"use_bidirectional_attention": (False,), "attn_logit_softcapping": ()}

    vocab_size: Positive = 262208
    num_hidden_layers: Positive = 26
    query_pre_attn_scalar: PositiveNumber = 256
    sliding_window: Positive | None = 4096
    sliding_window_pattern: Positive = 6

    def slides(self, index: int) -> bool:
        if self.layer_types is None:
            return bool((index + 1) % self.sliding_window_pattern)
        return self.is_sliding(self.layer_types, index)

    def window(self, index: int) -> int | None:
        return self.sliding_window if self.slides(index) else None

    def rope(self, raw: dict[str, Any], index: int) -> RopeConfig:
        if self.slides(index):
            own = {"rope_theta": raw.get("rope_local_base_freq", 1e4)} | rope_of_layer_type(raw, SLIDING)
        else:
            own = {"rope_theta": raw.get("rope_theta", 1e6)} | rope_of_layer_type(raw, FULL, older_key="rope_scaling")
        return read_rope({"rope_parameters": own}, self.max_position_embeddings)


class GemmaDecoderLayer:
    def __init__(self, ctx: LayerContext, hf: GemmaConfig, self_attn: Attention, mlp: MLP) -> None:
        def norm(name: str) -> RMSNorm:
            return RMSNorm(ctx.at(name), hf.hidden_size, hf.rms_norm_eps)

        self.input_layernorm = norm("input_layernorm")
        self.self_attn = self_attn
        self.post_attention_layernorm = norm("post_attention_layernorm")
        self.pre_feedforward_layernorm = norm("pre_feedforward_layernorm")
        self.mlp = mlp
        self.post_feedforward_layernorm = norm("post_feedforward_layernorm")

    def __call__(self, batch: BatchLayout, residual: Residual) -> None:
        residual.add(self.post_attention_layernorm.of(self.self_attn(batch, self.input_layernorm(residual))))
        residual.add(self.post_feedforward_layernorm.of(self.feed_forward(batch, residual)))

    def feed_forward(self, batch: BatchLayout, residual: Residual) -> Activations:
        return self.mlp(batch, self.pre_feedforward_layernorm(residual))


class Gemma3ForCausalLM(CausalLM):
    hf_class: ClassVar[type[HFConfig]] = Gemma3TextConfig

    def __init__(self, ctx: LayerContext, config: ModelConfig) -> None:
        assert isinstance(config.hf, GemmaConfig)
        super().__init__(
            ctx, config, embedding_scale=config.hidden_size**0.5, logit_cap=config.hf.final_logit_softcapping
        )

    def build_layer(self, ctx: LayerContext, layer: LayerConfig[AttentionConfig]) -> GemmaDecoderLayer:
        hf, bias = self.hf, self.hf.attention_bias
        attention = Attention(
            ctx.at("self_attn"),
            layer.attention,
            qkv_bias=bias,
            output_bias=bias,
            qk_norm_eps=hf.rms_norm_eps,
            scale=hf.query_pre_attn_scalar**-0.5,
        )
        return GemmaDecoderLayer(ctx, hf, attention, MLP(ctx.at("mlp"), layer.mlp))
