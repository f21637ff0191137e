"""What layers and backends share about LoRA adapters.

A **site** is a matrix that adapters may change, and a **part** is the run of its outputs that one of the checkpoint's
modules gives. A **slot** holds one adapter. A **segment** is some rows of a step that have the same adapter.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Final, NamedTuple, Protocol

import torch
from torch import Tensor

SEGMENT_ROWS: Final = 16
SLOT, FIRST, COUNT = range(SEGMENT_SIZE := 3)  # a segment's fields. Its rows are `order[FIRST : FIRST + COUNT]`


class Part(NamedTuple):
    first_column: int
    outputs: int


@dataclass(eq=False)
class Site:
    inputs: int
    parts: Sequence[Part]
    first_part: int  # among all of the model's parts, which are numbered site by site
    is_gated: bool  # the first half of its outputs are gates, and the matrix applies them
    of_outputs: bool = False  # its rows are the batch's outputs, and not its tokens

    @property
    def outputs(self) -> int:
        return sum(part.outputs for part in self.parts)


class Factors(NamedTuple):
    """A part's outputs grow by scale * b @ a @ input. No number in `a` or `b` is over 1 in size, so float16 suits."""

    a: Tensor  # [rank, inputs], float32
    b: Tensor  # [outputs, rank]
    scale: float


class Segments:
    """The rows that have adapters, among a batch's tokens or among its outputs."""

    def __init__(self, max_tokens: int, max_rows: int) -> None:
        self.count = torch.zeros(1, dtype=torch.int32)
        self.table = torch.zeros(max_segments(max_tokens, max_rows), SEGMENT_SIZE, dtype=torch.int32)
        self.order = torch.zeros(max_tokens, dtype=torch.int32)  # the rows, sorted by slot
        self.slots = torch.zeros(max_tokens, dtype=torch.int32)  # by row, and -1 for one with no adapter


def max_segments(rows: int, adapters: int) -> int:
    return min(rows, adapters + rows // SEGMENT_ROWS)


class Transfer(NamedTuple):
    """A copy from the host to the start of a contiguous buffer on the device."""

    target: Tensor
    source: Tensor


class Slots(Protocol):
    """A backend's memory for one model's adapters."""

    def pack(self, ranks: Sequence[int], factors: Iterable[Factors]) -> Any:
        """On any thread. `ranks` has one for each part, and `factors` one for each of those that is not 0."""

    def assign(self, slot: int, packed: Any) -> list[Transfer]:
        """Between steps. The slot may be used once the transfers have been launched."""

    def clear(self, slot: int) -> None: ...
