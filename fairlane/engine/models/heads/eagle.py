"""EAGLE-3 (Li et al., 2025): one decoder layer, over the next token's embedding and three of the model's layers."""

from typing import Any

import msgspec
import torch

from fairlane.engine.backends.batch_layout import BatchLayout
from fairlane.engine.layers.attention import Attention
from fairlane.engine.layers.context import Activations, LayerContext
from fairlane.engine.layers.embedding import Embedding, load_table
from fairlane.engine.layers.linear import ColumnParallelLinear, whole_linear
from fairlane.engine.layers.mixer import Mixer
from fairlane.engine.layers.mlp import MLP
from fairlane.engine.layers.norm import Residual, RMSNorm
from fairlane.engine.models.base import CausalLM
from fairlane.engine.models.config import LayerConfig, ModelConfig
from fairlane.engine.models.features import HeadInputs, Taps
from fairlane.engine.models.heads.base import Head, HeadConfig
from fairlane.engine.models.hf_config import Count, Positive
from fairlane.engine.models.llama import LlamaConfig
from fairlane.errors import StartupError

TAPS_KEY = "eagle_aux_hidden_state_layer_ids"


class _SpecForgeKeys(msgspec.Struct, frozen=True):
    eagle_aux_hidden_state_layer_ids: list[Count] | None = None  # the layers whose outputs are read


class EagleConfig(LlamaConfig, frozen=True):
    draft_vocab_size: Positive | None = None
    target_hidden_size: Positive | None = None
    norm_before_residual: bool = False
    eagle_aux_hidden_state_layer_ids: list[Count] | None = None  # the layers whose inputs are read
    eagle_config: _SpecForgeKeys = _SpecForgeKeys()


def is_eagle(raw: dict[str, Any]) -> bool:
    return "draft_vocab_size" in raw or "eagle3" in f"{raw.get('architectures')}".lower()


def usual_taps(layers: int) -> list[int]:
    return sorted(min(max(layer, 0), layers - 1) for layer in (2, layers // 2, layers - 3))


def read_eagle(raw: dict[str, Any], target: ModelConfig) -> HeadConfig:
    nested = msgspec.convert(raw.get("transformer_layer_config", {}), dict[str, Any])  # in speculators' layout
    raw = {"model_type": "llama"} | raw | nested
    hf = msgspec.convert(raw, EagleConfig)
    if hf.num_hidden_layers != 1:
        raise StartupError(f"num_hidden_layers is {hf.num_hidden_layers}, and an EAGLE-3 head has 1")
    made_for = hf.target_hidden_size or hf.hidden_size, hf.vocab_size
    if made_for != (target.hidden_size, target.vocab_size):
        raise StartupError(
            f"it is for a model with hidden_size {made_for[0]} and vocab_size {made_for[1]}, "
            f"and this one has {target.hidden_size} and {target.vocab_size}"
        )
    outputs_read = [layer + 1 for layer in hf.eagle_config.eagle_aux_hidden_state_layer_ids or ()]
    taps = hf.eagle_aux_hidden_state_layer_ids or outputs_read or usual_taps(len(target.layers))
    if max(taps) >= len(target.layers):
        raise StartupError(f"{TAPS_KEY} names the input of layer {max(taps)}, and the model has {len(target.layers)}")
    layer = LayerConfig(hf.attention(0, hf.rope(raw, 0)), hf.mlp(0))
    outside = len(taps) * target.hidden_size + (hf.draft_vocab_size or hf.vocab_size)
    outside += sum(layer.attention.projection_sizes.values())  # the embedding's half of their inputs
    return HeadConfig.of("eagle", target, hf, [layer], Taps(tuple(taps), hf.hidden_size), outside * hf.hidden_size)


class EagleHead(Head):
    def build(self, ctx: LayerContext, target: CausalLM) -> list[Mixer]:
        hf, (layer,) = self.config.hf, self.config.layers
        assert isinstance(hf, EagleConfig)
        assert target.embedding
        hidden, vocab_size = hf.hidden_size, hf.draft_vocab_size or hf.vocab_size

        def norm(own: LayerContext, name: str) -> RMSNorm:
            return RMSNorm(own.at(name), hidden, hf.rms_norm_eps)

        self._embedding = target.embedding
        if ctx.has("embed_tokens.weight") or hidden != target.config.hidden_size:
            table = load_table(ctx.at("embed_tokens"), ctx.tensor("embed_tokens.weight", hf.vocab_size, hidden))
            self._embedding = Embedding(ctx, table, 1.0)
        self._fc = whole_linear(ctx.at("fc"), len(self.config.reads.layers) * target.config.hidden_size, hidden)
        own = ctx.at("layers.0" if ctx.has("layers.0.hidden_norm.weight") else "midlayer")
        self._input_layernorm = norm(own, "input_layernorm")
        self._hidden_norm = norm(own, "hidden_norm")
        bias, sizes = hf.attention_bias, layer.attention.projection_sizes
        qkv_proj = ColumnParallelLinear(own.at("self_attn"), "qkv_proj", 2 * hidden, sizes, bias=bias)
        self._self_attn = Attention(own.at("self_attn"), layer.attention, output_bias=bias, qkv_proj=qkv_proj)
        self._self_attn.outputs_only = True
        self._post_attention_layernorm = norm(own, "post_attention_layernorm")
        self._mlp = MLP(own.at("mlp"), layer.mlp, bias=hf.mlp_bias)
        self._norm = norm(ctx, "norm")
        self._lm_head = load_table(ctx.at("lm_head"), ctx.tensor("lm_head.weight", vocab_size, hidden))
        self._norms_residual = hf.norm_before_residual
        if vocab_size != hf.vocab_size:
            self.token_ids = _token_ids(ctx.tensor("d2t", vocab_size), hf.vocab_size)
        return [self._self_attn]

    def forward(self, batch: BatchLayout, inputs: HeadInputs) -> list[Activations]:
        """A token has either the model's features or the head's own state. The other is 0, and `fc` has no bias."""
        backend, columns = self.backend, range(self.config.hidden_size)
        residual = Residual(self._ctx, batch, inputs.own_state(batch))
        residual.add(self._fc(batch, backend.add_norm(inputs.tapped(batch), None, 1.0, None)))
        hidden = self._hidden_norm(residual)
        if self._norms_residual:
            residual = Residual(self._ctx, batch, inputs.zeros(batch))
            residual.add(hidden)
            residual.normalize(None)
        joined = backend.join([(self._input_layernorm.of(self._embedding(batch)), columns), (hidden, columns)])
        residual.narrow_to_outputs()
        residual.add(self._self_attn(batch, joined))
        residual.add(self._mlp(batch, self._post_attention_layernorm(residual)))
        normed = self._norm(residual)
        inputs.keep(residual.values)
        return [self._lm_head(batch, backend.select_full(batch, normed))]


def _token_ids(offsets: torch.Tensor, vocab_size: int) -> list[int]:
    token_ids = torch.arange(len(offsets)) + offsets.long()
    if not 0 <= int(token_ids.min()) <= int(token_ids.max()) < vocab_size:
        raise StartupError(f"d2t names a token outside the vocabulary of {vocab_size}")
    return token_ids.tolist()
