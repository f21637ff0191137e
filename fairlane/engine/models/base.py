"""What all families share: the embedding, the layers of a pipeline stage, the final norm and the LM head."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, ClassVar, Protocol

from fairlane.engine.backends.batch_layout import BatchLayout
from fairlane.engine.distributed.communicator import SINGLE_PROCESS
from fairlane.engine.layers.context import Activations, LayerContext, NamedTensors
from fairlane.engine.layers.embedding import Embedding, LMHead, load_embedding_and_head
from fairlane.engine.layers.mixer import Mixer
from fairlane.engine.layers.norm import Residual, RMSNorm
from fairlane.engine.lora.sites import AdapterSites
from fairlane.engine.models.cache import CacheLayout, ModelCache
from fairlane.engine.models.config import LayerConfig, ModelConfig
from fairlane.engine.models.features import Features
from fairlane.engine.models.hf_config import HFConfig


class DecoderLayer(Protocol):
    @property
    def self_attn(self) -> Mixer: ...

    def __call__(self, batch: BatchLayout, residual: Residual) -> None:
        """Adds the layer's updates to the residual stream, that of `self_attn` first."""


class CausalLM(ABC):
    """This rank's shard of a model. A subclass is named as its architecture is in config.json."""

    hf_class: ClassVar[type[HFConfig]]
    hf: Any  # an `hf_class`

    def __init__(
        self,
        ctx: LayerContext,
        config: ModelConfig,
        *,
        embedding_scale: float = 1.0,
        logit_scale: float = 1.0,
        logit_cap: float | None = None,
    ) -> None:
        self.config = config
        self.hf = config.hf
        self.backend = ctx.backend
        self.communicator = ctx.communicator
        self.max_positions = ctx.max_positions
        self.adapters = ctx.adapters
        self._ctx = ctx
        self.embedding: Embedding | None = None  # only rank 0 has the embedding and the LM head
        self.lm_head: LMHead | None = None
        if ctx.shard.rank == 0:
            self.embedding, self.lm_head = load_embedding_and_head(
                ctx,
                config.vocab_size,
                config.hidden_size,
                tied=config.tied_embeddings,
                embedding_scale=embedding_scale,
                logit_cap=logit_cap,
            )
        indices = config.layers_of(ctx.shard)
        self.layers = [self.build_layer(ctx.at(f"model.layers.{index}"), config.layers[index]) for index in indices]
        layout = CacheLayout(config, ctx.shard, ctx.page_tokens, ctx.kv_dtype, ctx.backend.activation_dtype)
        mixers = {index: layer.self_attn for index, layer in zip(indices, self.layers, strict=True)}
        self.cache = ModelCache(ctx.backend, config, layout, mixers)
        self.features: Features | None = None  # for a draft head. Set it before the forward pass is captured
        self._taps_final_norm = len(config.layers) in config.taps.layers  # for every token, and not only the outputs
        if not self._taps_final_norm:
            self.layers[-1].self_attn.outputs_only = ctx.shard.is_last_stage
            self.adapters.narrow_to_outputs(f"model.layers.{len(config.layers) - 1}")
        self.norm = RMSNorm(ctx.at("model.norm"), config.hidden_size, config.hf.rms_norm_eps, output_scale=logit_scale)

    @abstractmethod
    def build_layer(self, ctx: LayerContext, layer: LayerConfig[Any]) -> DecoderLayer: ...

    def allocate_adapters(self, count: int, max_rank: int) -> None:
        """Before the forward pass is captured."""
        adapters = self.adapters
        adapters.slots = self.backend.allocate_adapters(
            adapters.sites, count, max_rank, self._ctx.formats.unquantized.dtype
        )
        adapters.slot_count = count
        adapters.max_rank = max_rank

    def forward(self, batch: BatchLayout) -> Activations:
        """Writes every token's KV, and returns, on the last stage, the hidden states of the batch's outputs."""
        ctx, communicator = self._ctx, self.communicator
        width = self.config.hidden_size
        x = self.embedding(batch) if self.embedding else self.backend.allocate_residual(batch, width, outputs=False)
        residual = Residual(ctx, batch, ctx.communicate(x, communicator.recv))
        for index, layer in enumerate(self.layers):
            if self.features and index in self.config.taps.layers:
                self.features.record(index, residual.normalize(None))
            if layer.self_attn.outputs_only:
                residual.narrow_to_outputs()
            layer(batch, residual)
        hidden = self.norm(residual)  # on every stage, as it applies the last pending addition
        ctx.communicate(residual.values, communicator.send)
        if not self._taps_final_norm:
            return hidden
        if self.features:
            self.features.record(len(self.layers), hidden)
        return self.backend.select_outputs(batch, hidden)

    def head_context(self, checkpoint: NamedTensors, norm_offset: float) -> LayerContext:
        """For a draft head's layers, which no adapter changes, and which rank 0 holds whole."""
        own = replace(self._ctx, communicator=SINGLE_PROCESS, matrices={}, adapters=AdapterSites())
        return replace(own, checkpoint=checkpoint, norm_offset=norm_offset)

    @property
    def takes_trees(self) -> bool:
        """Of draft tokens. A recurrent state follows one path, and other ranks never learn which path was right."""
        return self.communicator.shard.ranks == 1 and not self.cache.layout.recurrent

    @property
    def weight_bytes(self) -> int:
        """Of the matrices, as the backend has packed them."""
        return sum(matrix.nbytes for matrix in self._ctx.matrices.values())
