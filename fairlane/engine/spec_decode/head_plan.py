"""What a drafter asks of a draft head's runner, and what it gets back. Plain data, with no tensors."""

from collections.abc import Sequence
from typing import Final, NamedTuple, Protocol

from fairlane.engine.step_plan import Chunk

CANDIDATES: Final = 10


class HeadChunk(NamedTuple):
    chunk: Chunk  # in the head's own page table
    feature_rows: Sequence[int]  # for each token


class Candidates(NamedTuple):
    """The likeliest tokens in one position, in order. There are none if the logits are not finite."""

    tokens: list[int]
    logprobs: list[float]


class HeadRunner(Protocol):
    @property
    def first_head_row(self) -> int:
        """The feature row of the last run's first output. The model's tokens have the rows from 0."""

    @property
    def has_cache(self) -> bool:
        """If not, one run predicts every depth, from the last token's features alone."""

    def run(self, chunks: Sequence[HeadChunk]) -> list[list[Candidates]]:
        """For each chunk that samples, the candidates at each depth."""
