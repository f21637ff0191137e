"""What a drafter asks of a head that runs on a GPU, ahead of the host. Plain data, with no tensors.

A **reference** is a negative number that stands for one which only the device knows yet. It may take the place of a
token, a feature row or a shift.
"""

from collections.abc import Sequence
from typing import Final, NamedTuple, Protocol

from fairlane.engine.spec_decode.head_plan import HeadChunk

MAX_DEPTH: Final = 4
RANKS: Final = 3  # the candidates that are kept for each depth


class References(Protocol):
    """To the outcome of the last step that was sampled, by the rows of its chunks. A root has depth 0."""

    def accepted(self, row: int) -> int:
        """How many of the row's draft tokens were accepted, if it had any."""

    def sampled(self, row: int, depth: int = MAX_DEPTH) -> int:
        """The token that was sampled at the accepted node of that depth, or at the last if none is so deep."""

    def feature_row(self, row: int, depth: int = MAX_DEPTH) -> int:
        """Of that node, if the row had drafts."""

    def candidate(self, output: int, depth: int, rank: int) -> int:
        """For one of the head's outputs: a token that may follow so many draft tokens. Rank 0 is the likeliest."""


class DeviceHeadChunk(NamedTuple):
    head_chunk: HeadChunk
    shift: int = 0  # the device adds it to the chunk's start
    max_accepted: int = 0  # of the last tokens, which follow a draft's nodes
    accepted: int = 0  # how many of those count. The output is the last token that does


class DeviceHeadRunner(Protocol):
    @property
    def first_head_row(self) -> int:
        """The feature row of the last run's first output."""

    @property
    def has_cache(self) -> bool:
        """If not, one run predicts every depth, from the last token's features alone."""

    @property
    def max_depth(self) -> int: ...

    @property
    def references(self) -> References: ...

    def launch(self, chunks: Sequence[DeviceHeadChunk], depth: int) -> None:
        """Leaves on the device, for each chunk that samples, the candidates that follow `depth` draft tokens."""
