"""Lays a step's pieces out end to end, with no padding, and runs an encoder or a decoder on them."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fairlane.engine.backends.base import Backend
from fairlane.engine.backends.batch_layout import BatchLayout
from fairlane.engine.backends.encoder import EncoderBatch
from fairlane.engine.models.base import CausalLM
from fairlane.engine.models.bert import BertModel
from fairlane.engine.pooling.piece import Piece
from fairlane.engine.pooling.pooler import Array


class _Recorded:
    """A model's forward pass, captured once on a batch's buffers, which may be on a GPU."""

    def __init__(self, backend: Backend[Any, Any], batch: BatchLayout, forward: Callable[[], object]) -> None:
        self._backend = backend
        self._batch = batch
        self._forward_pass = backend.capture(batch, forward)

    def run(self, pieces: Sequence[Piece]) -> Array:
        batch = self._batch
        starts = [0, *accumulate(len(piece.span) for piece in pieces)]
        outputs = [_numbers(p.outputs) + (start - p.span.start) for p, start in zip(pieces, starts, strict=False)]
        batch.token_count = _write(batch.tokens, [piece.tokens for piece in pieces])
        batch.output_count = _write(batch.output_indices, outputs)
        batch.chunk_count = _write(batch.chunk_starts, [starts]) - 1
        batch.longest_chunk = max(len(piece.span) for piece in pieces)
        self._forward_pass.run()
        hidden: Array = self._backend.read(self._forward_pass.output).numpy()
        return hidden


class EncoderRunner:
    def __init__(self, model: BertModel, batch: EncoderBatch) -> None:
        self._hf = model.hf
        self._batch = batch
        self._recorded = _Recorded(model.backend, batch, lambda: model.forward(batch))

    def run(self, pieces: Sequence[Piece]) -> Array:
        _write(self._batch.positions, [self._positions(piece) for piece in pieces])
        if self._hf.type_vocab_size > 1:
            _write(self._batch.token_types, [_token_types(piece) for piece in pieces])
        return self._recorded.run(pieces)

    def _positions(self, piece: Piece) -> NDArray[np.int32]:
        if not self._hf.is_roberta:
            return _numbers(piece.span)
        padding = self._hf.first_position - 1
        is_counted = np.asarray(piece.tokens) != padding  # RoBERTa skips the padding token, even inside a text
        positions: NDArray[np.int32] = padding + np.where(is_counted, is_counted.cumsum(dtype=np.int32), 0)
        return positions


class DecoderRunner:
    def __init__(self, model: CausalLM, batch: BatchLayout, page_tokens: int) -> None:
        self._batch = batch
        self._page_tokens = page_tokens
        self._recorded = _Recorded(model.backend, batch, lambda: model.forward(batch))

    def run(self, pieces: Sequence[Piece]) -> Array:
        batch, size = self._batch, self._page_tokens
        positions = [_numbers(piece.span) for piece in pieces]
        slots = []
        for row, (piece, own) in enumerate(zip(pieces, positions, strict=True)):
            _write(batch.page_tables[0, row], [piece.pages])
            slots.append(np.array(piece.pages)[own // size] * size + own % size)
        _write(batch.positions, positions)
        _write(batch.context_lens, [own + 1 for own in positions])
        _write(batch.slots[0], slots)
        _write(batch.token_rows, [np.full(len(own), row) for row, own in enumerate(positions)])
        return self._recorded.run(pieces)


def _numbers(span: range) -> NDArray[np.int32]:
    return np.arange(span.start, span.stop, dtype=np.int32)


def _token_types(piece: Piece) -> NDArray[np.bool_]:
    return _numbers(piece.span) >= len(piece.span) - piece.input.second_type_tokens


def _write(buffer: torch.Tensor, parts: Sequence[Any]) -> int:
    """Writes the parts end to end, and returns their length."""
    numbers = np.concatenate(parts, dtype=np.int32)
    buffer[: len(numbers)] = torch.from_numpy(numbers)
    return len(numbers)
