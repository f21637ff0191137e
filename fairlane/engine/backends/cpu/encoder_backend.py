"""The CPU backend with an encoder's operations. Their kernels are compiled only where an encoder is served."""

from fairlane.engine.backends.cpu import encoder_attention, encoder_rows
from fairlane.engine.backends.cpu.backend import CpuBackend
from fairlane.engine.backends.cpu.program import Activations
from fairlane.engine.backends.encoder import EmbeddingTables, EncoderBatch, LayerNormParams


class CpuEncoderBackend(CpuBackend):
    def embed_sum(self, batch: EncoderBatch, tables: EmbeddingTables) -> Activations:
        return encoder_rows.embed_sum(self._program, batch, tables)

    def layer_norm(self, x: Activations, residual: Activations | None, norm: LayerNormParams) -> Activations:
        return encoder_rows.layer_norm(self._program, x, residual, norm)

    def gelu(self, x: Activations) -> Activations:
        return encoder_rows.gelu(self._program, x)

    def attend_bidirectional(self, batch: EncoderBatch, qkv: Activations, heads: int) -> Activations:
        return encoder_attention.attend(self._program, batch, qkv, heads)
