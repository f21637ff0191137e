"""The operations that a bidirectional encoder needs beyond a decoder's. It has no KV cache."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from fairlane.engine.backends.base import Activations, Backend, Matrix
from fairlane.engine.backends.batch_layout import BatchLayout


class EncoderBatch(BatchLayout):
    """Each chunk is a whole input, and its tokens see each other. Slots and page tables are not used."""

    def __init__(self, *, max_tokens: int, max_rows: int) -> None:
        super().__init__(max_tokens=max_tokens, max_rows=max_rows, max_pages=1)
        self.token_types = torch.zeros(max_tokens, dtype=torch.int32)


@dataclass(frozen=True)
class EmbeddingTables:
    """Each is [entry, width], on the device, and all have one dtype."""

    tokens: Tensor
    positions: Tensor
    token_types: Tensor

    @property
    def nbytes(self) -> int:
        return self.tokens.nbytes + self.positions.nbytes + self.token_types.nbytes


@dataclass(frozen=True)
class LayerNormParams:
    weight: Tensor  # float32
    bias: Tensor
    eps: float


class EncoderBackend(Backend[Activations, Matrix], Protocol):
    def embed_sum(self, batch: EncoderBatch, tables: EmbeddingTables) -> Activations:
        """The sum of each token's three rows."""

    def layer_norm(self, x: Activations, residual: Activations | None, norm: LayerNormParams) -> Activations:
        """Of x plus the residual. It may overwrite x."""

    def gelu(self, x: Activations) -> Activations:
        """x times the normal distribution function of x. It may overwrite x."""

    def attend_bidirectional(self, batch: EncoderBatch, qkv: Activations, heads: int) -> Activations:
        """Each token attends to its whole chunk, with the scale 1 / sqrt(head_dim)."""
