"""Gemma 4's per-layer embeddings: each token has a small vector for each layer, which gates one more update."""

from fairlane.engine.backends.batch_layout import BatchLayout
from fairlane.engine.backends.gate import Gate
from fairlane.engine.layers.context import Activations, LayerContext
from fairlane.engine.layers.embedding import Embedding, load_table
from fairlane.engine.layers.linear import whole_linear
from fairlane.engine.layers.norm import Residual, RMSNorm


class PerLayerInputs:
    """In each forward pass, every layer takes its own in turn."""

    def __init__(
        self, ctx: LayerContext, vocab_size: int, hidden_size: int, layers: int, size: int, eps: float
    ) -> None:
        self.size = size
        self._width = layers * size
        table = ctx.at("embed_tokens_per_layer")
        self.embedding = Embedding(ctx, load_table(table, table.tensor("weight", vocab_size, self._width)), size**0.5)
        self.projection = whole_linear(ctx.at("per_layer_model_projection"), hidden_size, self._width)
        # The projection is meant to be divided by sqrt(hidden_size), which a norm notices only through its eps.
        self.norm = RMSNorm(ctx.at("per_layer_projection_norm"), size, eps * hidden_size)
        self._backend = ctx.backend
        self._inputs: Activations = None

    def take(self, batch: BatchLayout, residual: Residual, layer: int) -> Activations:
        """Before the layer changes the residual stream, which for the first is the tokens' embeddings."""
        if layer == 0:
            projected = self.norm.of(self.projection(batch, residual.normalize(None)))
            self._inputs = self._backend.add_norm(self.embedding(batch), projected, 1.0, None, 0.5**0.5)
        columns = range(layer * self.size, (layer + 1) * self.size)
        own = self._backend.join([(self._inputs, columns)])
        if columns.stop == self._width:
            self._inputs = None
        return own


class PerLayerUpdate:
    def __init__(self, ctx: LayerContext, hidden_size: int, size: int, gate: Gate, eps: float) -> None:
        self.gate_proj = whole_linear(ctx.at("per_layer_input_gate"), hidden_size, size)
        self.projection = whole_linear(ctx.at("per_layer_projection"), size, hidden_size)
        self.norm = RMSNorm(ctx.at("post_per_layer_input_norm"), hidden_size, eps)
        self._gate = gate
        self._backend = ctx.backend

    def __call__(self, batch: BatchLayout, residual: Residual, inputs: Activations) -> Activations:
        gated = self._backend.gate(inputs, self.gate_proj(batch, residual.normalize(None)), self._gate)
        return self.norm.of(self.projection(batch, gated))
