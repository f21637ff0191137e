"""What the pooling loop gives a runner."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from fairlane.engine.pooling.pooler import Array
from fairlane.engine_api import PoolingInput


class Piece(NamedTuple):
    """The part of one input that a step computes. An encoder's is the whole input."""

    input: PoolingInput
    span: range  # of positions
    outputs: range  # those of them whose hidden states are wanted
    pages: Sequence[int] = ()  # a decoder's KV pages, for the whole input

    @property
    def tokens(self) -> Sequence[int]:
        return self.input.tokens[self.span.start : self.span.stop]

    @property
    def is_last(self) -> bool:
        return self.span.stop == len(self.input.tokens)


class PoolingRunner(Protocol):
    def run(self, pieces: Sequence[Piece]) -> Array:
        """The hidden states of the pieces' outputs, in order, as [output, width]."""
