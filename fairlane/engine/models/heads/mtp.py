"""Multi-token prediction (DeepSeek-V3): one more of the model's own layers, which its checkpoint carries."""

from fairlane.engine.backends.batch_layout import BatchLayout
from fairlane.engine.layers.context import Activations, LayerContext
from fairlane.engine.layers.linear import whole_linear
from fairlane.engine.layers.mixer import Mixer
from fairlane.engine.layers.norm import Residual, RMSNorm
from fairlane.engine.models.base import CausalLM
from fairlane.engine.models.config import LayerConfig, ModelConfig
from fairlane.engine.models.features import HeadInputs, Taps
from fairlane.engine.models.heads.base import Head, HeadConfig


def read_mtp(target: ModelConfig) -> HeadConfig:
    attention = next(layer.attention for layer in reversed(target.layers) if layer.attention.pair_parameters)
    layer = LayerConfig(attention, target.hf.mlp(len(target.layers)))
    return HeadConfig.of("mtp", target, target.hf, [layer], Taps((len(target.layers),)), 2 * target.hidden_size**2)


class MtpHead(Head):
    """The first MTP layer serves every depth. It shares the model's embedding and LM head."""

    def build(self, ctx: LayerContext, target: CausalLM) -> list[Mixer]:
        hf, hidden = self.config.hf, self.config.hidden_size
        assert target.embedding
        assert target.lm_head
        names = hf.mtp_names
        assert names
        self._embedding = target.embedding
        self._lm_head = target.lm_head
        self._embedding_norm = RMSNorm(ctx.at(names.embedding_norm), hidden, hf.rms_norm_eps)
        self._hidden_norm = RMSNorm(ctx.at(names.hidden_norm), hidden, hf.rms_norm_eps)
        self._projection = whole_linear(ctx.at(names.projection), 2 * hidden, hidden)
        self._layer = target.build_layer(ctx.at(names.layer), self.config.layers[0])
        self._layer.self_attn.outputs_only = True
        self._norm = RMSNorm(ctx.at(names.final_norm), hidden, hf.rms_norm_eps)
        return [self._layer.self_attn]

    def forward(self, batch: BatchLayout, inputs: HeadInputs) -> list[Activations]:
        backend, columns = self.backend, range(self.config.hidden_size)
        embedded = self._embedding_norm.of(self._embedding(batch))
        joined = backend.join([(embedded, columns), (self._hidden_norm.of(inputs.tapped(batch)), columns)])
        residual = Residual(self._ctx, batch, inputs.zeros(batch))
        residual.add(self._projection(batch, joined))
        residual.normalize(None)
        residual.narrow_to_outputs()
        self._layer(batch, residual)
        inputs.keep(normed := self._norm(residual))
        return [self._lm_head(batch, backend.select_full(batch, normed))]
