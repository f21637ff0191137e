"""The token embedding, and the LM head, which turns hidden states into logits. They may share one matrix."""

import torch

from fairlane.engine.backends.batch_layout import BatchLayout
from fairlane.engine.backends.sampling_buffers import SamplingBuffers
from fairlane.engine.layers.context import Activations, LayerContext
from fairlane.engine.layers.linear import Linear, StoredProjection

EMBEDDING = "model.embed_tokens"
LM_HEAD = "lm_head"


class Embedding:
    def __init__(self, ctx: LayerContext, table: Linear, scale: float) -> None:
        self._backend = ctx.backend
        self._table = table
        self._scale = scale

    def __call__(self, batch: BatchLayout) -> Activations:
        return self._backend.embed(batch, self._table.matrix, self._scale)


class LMHead:
    def __init__(self, ctx: LayerContext, linear: Linear, cap: float | None) -> None:
        self._cap = cap
        self._backend = ctx.backend
        self._linear = linear

    def __call__(self, batch: BatchLayout, hidden: Activations) -> Activations:
        return self._capped(self._linear(batch, hidden))

    def candidate_logits(self, hidden: Activations, buffers: SamplingBuffers) -> Activations:
        """The logits of just the few tokens that a grammar allows, for the outputs that are pruned."""
        return self._capped(self._backend.candidate_logits(hidden, self._linear.matrix, buffers))

    def _capped(self, logits: Activations) -> Activations:
        return self._backend.soft_cap(logits, self._cap) if self._cap else logits


def load_table(ctx: LayerContext, weight: torch.Tensor) -> Linear:
    return Linear(ctx, [(StoredProjection(weight),)], ctx.formats.embedding, float32_output=True)


def load_embedding_and_head(
    ctx: LayerContext, vocab_size: int, hidden_size: int, *, tied: bool, embedding_scale: float, logit_cap: float | None
) -> tuple[Embedding, LMHead]:
    saved = [name for name in (EMBEDDING, LM_HEAD) if ctx.has(f"{name}.weight")]
    is_shared = tied and len(saved) < 2  # tied weights are saved under either name
    name = saved[0] if is_shared and saved else EMBEDDING
    weight = ctx.tensor(f"{name}.weight", vocab_size, hidden_size)
    table = head = load_table(ctx.at(EMBEDDING), weight)
    if not is_shared:
        head_weight = ctx.dense(f"{LM_HEAD}.weight", vocab_size, hidden_size)
        if not torch.equal(head_weight, weight):
            head = load_table(ctx.at(LM_HEAD), head_weight)
    return Embedding(ctx, table, embedding_scale), LMHead(ctx, head, logit_cap)
