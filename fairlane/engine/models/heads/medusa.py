"""Medusa (Cai et al., 2024): for each token ahead, residual blocks and an LM head on the final hidden state."""

from typing import Any, Final

import msgspec

from fairlane.engine.backends.batch_layout import BatchLayout
from fairlane.engine.backends.gate import SIGMOID
from fairlane.engine.layers.context import Activations, LayerContext
from fairlane.engine.layers.embedding import load_table
from fairlane.engine.layers.linear import Linear, whole_linear
from fairlane.engine.layers.mixer import Mixer
from fairlane.engine.layers.norm import Residual
from fairlane.engine.models.base import CausalLM
from fairlane.engine.models.config import ModelConfig
from fairlane.engine.models.features import HeadInputs, Taps
from fairlane.engine.models.heads.base import Head, HeadConfig
from fairlane.engine.models.hf_config import Positive

_MAX_HEADS: Final = 4  # each reads as much as the model's LM head, and later ones are seldom right


class _Keys(msgspec.Struct, frozen=True):
    medusa_num_heads: Positive | None = None
    num_heads: Positive = _MAX_HEADS  # vLLM's name


def is_medusa(raw: dict[str, Any]) -> bool:
    return "medusa_num_heads" in raw or raw.get("model_type") == "medusa"


def read_medusa(raw: dict[str, Any], target: ModelConfig) -> HeadConfig:
    keys = msgspec.convert(raw, _Keys)
    heads = min(keys.medusa_num_heads or keys.num_heads, _MAX_HEADS)
    parameters = heads * target.hidden_size * (target.vocab_size + target.hidden_size)
    return HeadConfig.of("medusa", target, target.hf, [], Taps((len(target.layers),)), parameters, depths=heads)


class MedusaHead(Head):
    def build(self, ctx: LayerContext, target: CausalLM) -> list[Mixer]:
        self._heads = [self._load(ctx, index) for index in range(self.config.depths)]
        return []

    def _load(self, ctx: LayerContext, index: int) -> tuple[list[Linear], Linear]:
        """In vLLM's layout, or else its makers'."""
        hidden = self.config.hidden_size
        is_vllms = ctx.has(f"lm_heads.{index}.weight")
        name = f"blocks.{index}.layers.{{}}" if is_vllms else f"{index}.{{}}.linear"
        blocks: list[Linear] = []
        while (own := ctx.at(name.format(len(blocks)))).has("weight"):
            blocks.append(whole_linear(own, hidden, hidden, bias=own.has("bias")))
        own = ctx.at(f"lm_heads.{index}" if is_vllms else f"{index}.{len(blocks)}")
        return blocks, load_table(own, own.tensor("weight", self.config.vocab_size, hidden))

    def forward(self, batch: BatchLayout, inputs: HeadInputs) -> list[Activations]:
        backend, logits = self.backend, []
        for blocks, lm_head in self._heads:
            residual = Residual(self._ctx, batch, backend.select_outputs(batch, inputs.tapped(batch)))
            for block in blocks:
                projected = block(batch, residual.normalize(None))
                residual.add(backend.gate(projected, projected, SIGMOID))  # SiLU
            logits.append(lm_head(batch, backend.select_full(batch, residual.normalize(None))))
        return logits
