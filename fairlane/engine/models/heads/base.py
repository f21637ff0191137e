"""What all draft heads share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from fairlane.engine.backends.batch_layout import BatchLayout
from fairlane.engine.distributed.shard import WHOLE_MODEL, Shard
from fairlane.engine.layers.context import Activations, LayerContext
from fairlane.engine.layers.mixer import Mixer
from fairlane.engine.models.base import CausalLM
from fairlane.engine.models.cache import CacheLayout, ModelCache
from fairlane.engine.models.config import LayerConfig, ModelConfig, WeightSizes
from fairlane.engine.models.features import HeadInputs, Taps
from fairlane.engine.models.hf_config import HFConfig

HeadKind = Literal["eagle", "medusa", "mtp"]


@dataclass(frozen=True, kw_only=True)
class HeadConfig(ModelConfig):
    """A head is sized as a draft model is. Its vocabulary may be a part of the model's."""

    kind: HeadKind
    reads: Taps
    other_parameters: int  # outside its layers
    depths: int  # the tokens ahead that one run predicts

    @classmethod
    def of(
        cls,
        kind: HeadKind,
        target: ModelConfig,
        hf: HFConfig,
        layers: Sequence[LayerConfig[Any]],
        reads: Taps,
        other_parameters: int,
        depths: int = 1,
    ) -> "HeadConfig":
        return cls(
            hf,
            hf.vocab_size,
            hf.hidden_size,
            target.context_tokens,
            tied_embeddings=False,
            layers=tuple(layers),
            scheme=target.scheme if kind == "mtp" else None,
            keeps_all_blocks=True,
            kind=kind,
            reads=reads,
            other_parameters=other_parameters,
            depths=depths,
        )

    def layers_of(self, shard: Shard) -> range:
        return range(len(self.layers))

    def weight_bytes(self, sizes: WeightSizes, shard: Shard = WHOLE_MODEL) -> int:
        experts = sum(layer.mlp.expert_parameters for layer in self.layers)
        dense = self.layer_parameters - experts
        return int(dense * sizes.linear + experts * sizes.expert + self.other_parameters * sizes.table)


class Head(ABC):
    """Token `i` of its input is the model's token `i + 1`, beside the model's features of token `i`."""

    token_ids: Sequence[int]  # the model's, for each of its logits

    def __init__(self, ctx: LayerContext, config: HeadConfig, target: CausalLM) -> None:
        self.config = config
        self.backend = ctx.backend
        self.communicator = ctx.communicator
        self.token_ids = range(config.vocab_size)
        self._ctx = ctx
        mixers = dict(enumerate(self.build(ctx, target)))
        layout = CacheLayout(config, WHOLE_MODEL, ctx.page_tokens, ctx.kv_dtype, ctx.backend.activation_dtype)
        self.cache = ModelCache(ctx.backend, config, layout, mixers)

    @abstractmethod
    def build(self, ctx: LayerContext, target: CausalLM) -> list[Mixer]:
        """Loads the weights, and returns the layers that need a KV cache."""

    @abstractmethod
    def forward(self, batch: BatchLayout, inputs: HeadInputs) -> list[Activations]:
        """For each depth, the logits of the batch's outputs."""

    @property
    def weight_bytes(self) -> int:
        return sum(matrix.nbytes for matrix in self._ctx.matrices.values())
