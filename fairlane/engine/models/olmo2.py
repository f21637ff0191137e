"""OLMo 2: norms follow attention and the MLP, and queries and keys are normed across all their heads."""

from fairlane.engine.backends.batch_layout import BatchLayout
from fairlane.engine.layers.attention import Attention, AttentionConfig
from fairlane.engine.layers.context import Activations, LayerContext
from fairlane.engine.layers.linear import ColumnParallelLinear, whole_linear
from fairlane.engine.layers.mlp import MLP
from fairlane.engine.layers.norm import Residual, RMSNorm
from fairlane.engine.models.base import CausalLM
from fairlane.engine.models.config import LayerConfig
from fairlane.engine.models.hf_config import HFConfig


class Olmo2Config(HFConfig, frozen=True):
    rms_norm_eps: float = 1e-5
    attention_bias: bool = False


class NormedQKV:
    """Every rank computes all the queries and keys, as their norms need, and then keeps its own heads."""

    def __init__(self, ctx: LayerContext, hf: Olmo2Config, config: AttentionConfig) -> None:
        sizes, bias = config.projection_sizes, hf.attention_bias
        local = config.local_outputs(ctx.shard)
        self._normed = [
            (
                whole_linear(ctx.at(f"{name}_proj"), hf.hidden_size, size, bias=bias),
                RMSNorm(ctx.at(f"{name}_norm"), size, hf.rms_norm_eps),
                local[f"{name}_proj"],
            )
            for name, size in (("q", sizes["q_proj"]), ("k", sizes["k_proj"]))
        ]
        self._v_proj = ColumnParallelLinear(
            ctx, "v_proj", hf.hidden_size, {"v_proj": sizes["v_proj"]}, bias=bias, slices=local
        )
        self._values = range(len(local["v_proj"]))
        self._backend = ctx.backend

    def __call__(self, batch: BatchLayout, x: Activations) -> Activations:
        parts = [(norm.of(projection(batch, x)), local) for projection, norm, local in self._normed]
        return self._backend.join([*parts, (self._v_proj(batch, x), self._values)])


class Olmo2DecoderLayer:
    def __init__(self, ctx: LayerContext, hf: Olmo2Config, layer: LayerConfig[AttentionConfig]) -> None:
        qkv_proj = NormedQKV(ctx.at("self_attn"), hf, layer.attention)
        self.self_attn = Attention(
            ctx.at("self_attn"), layer.attention, output_bias=hf.attention_bias, qkv_proj=qkv_proj
        )
        self.post_attention_layernorm = RMSNorm(ctx.at("post_attention_layernorm"), hf.hidden_size, hf.rms_norm_eps)
        self.mlp = MLP(ctx.at("mlp"), layer.mlp)
        self.post_feedforward_layernorm = RMSNorm(ctx.at("post_feedforward_layernorm"), hf.hidden_size, hf.rms_norm_eps)

    def __call__(self, batch: BatchLayout, residual: Residual) -> None:
        residual.add(self.post_attention_layernorm.of(self.self_attn(batch, residual.normalize(None))))
        residual.add(self.post_feedforward_layernorm.of(self.mlp(batch, residual.normalize(None))))


class Olmo2ForCausalLM(CausalLM):
    hf_class = Olmo2Config

    def build_layer(self, ctx: LayerContext, layer: LayerConfig[AttentionConfig]) -> Olmo2DecoderLayer:
        return Olmo2DecoderLayer(ctx, self.hf, layer)
