"""Embedding and reranking models in plain torch, in float32: the CPU kernels' oracle, and the path for a GPU."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from fairlane.engine.backends.base import AttentionParams, GroupedProjection, Projection, WeightFormat
from fairlane.engine.backends.batch_layout import BatchLayout
from fairlane.engine.backends.encoder import EmbeddingTables, EncoderBatch, LayerNormParams
from fairlane.engine.backends.gate import SILU, Gate
from fairlane.engine.backends.reference import Matrix, ReferenceBackend


class TorchPoolingBackend(ReferenceBackend):
    """The reference backend on any device, with an encoder's operations. The batch must be on that device too."""

    def __init__(self, device: str) -> None:
        self._device = torch.device(device)

    def pack(
        self,
        experts: Iterable[tuple[Projection, ...]],
        weight_format: WeightFormat,
        *,
        count: int = 1,
        float32_output: bool = False,
        gate: Gate = SILU,
    ) -> Matrix:
        return self._moved(super().pack(experts, weight_format, count=count, float32_output=float32_output, gate=gate))

    def pack_grouped(self, experts: Iterable[GroupedProjection], *, count: int = 1, gate: Gate | None = None) -> Matrix:
        return self._moved(super().pack_grouped(experts, count=count, gate=gate))

    def to_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device)

    def allocate_cache(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self._device)

    def read(self, x: Tensor) -> Tensor:
        return x.to("cpu", copy=True)

    def attend(self, batch: BatchLayout, queries: Tensor, attention: AttentionParams) -> Tensor:
        with self._device:  # for the indices that it makes
            return super().attend(batch, queries, attention)

    def rope_and_cache(self, batch: BatchLayout, qkv: Tensor, attention: AttentionParams) -> Tensor:
        with self._device:
            return super().rope_and_cache(batch, qkv, attention)

    def embed_sum(self, batch: EncoderBatch, tables: EmbeddingTables) -> Tensor:
        count = batch.token_count
        words = tables.tokens[batch.tokens[:count]].float()
        return words + tables.token_types[batch.token_types[:count]] + tables.positions[batch.positions[:count]]

    def layer_norm(self, x: Tensor, residual: Tensor | None, norm: LayerNormParams) -> Tensor:
        total = x if residual is None else x + residual
        return functional.layer_norm(total, norm.weight.shape, norm.weight, norm.bias, norm.eps)

    def gelu(self, x: Tensor) -> Tensor:
        return functional.gelu(x)

    def attend_bidirectional(self, batch: EncoderBatch, qkv: Tensor, heads: int) -> Tensor:
        by_head = qkv.view(1, len(qkv), 3, heads, -1).permute(2, 0, 3, 1, 4)  # [q, k or v][1][head][token][dimension]
        chunks = pairwise(batch.chunk_starts[: batch.chunk_count + 1].tolist())
        outputs = [functional.scaled_dot_product_attention(*by_head[..., first:end, :]) for first, end in chunks]
        return torch.cat(outputs, 2)[0].transpose(0, 1).flatten(1)

    def _moved(self, matrix: Matrix) -> Matrix:
        def move(part: Projection) -> Projection:
            return Projection(self.to_device(part.weight), None if part.bias is None else self.to_device(part.bias))

        return replace(matrix, experts=[list(map(move, parts)) for parts in matrix.experts])
