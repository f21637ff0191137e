"""Sorts a step's tokens and outputs by adapter, into the segments that the LoRA kernels take."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from fairlane.engine.backends.lora import SEGMENT_ROWS, Segments
from fairlane.engine.step_plan import Chunk


class AdapterRows:
    def __init__(self, of_tokens: Segments, of_outputs: Segments) -> None:
        self.slots: dict[int, int] = {}  # by row, for those whose latest sequence has an adapter
        self._of_tokens = _Writer(of_tokens)
        self._of_outputs = _Writer(of_outputs)

    def set_row(self, row: int, slot: int | None) -> None:
        if slot is None:
            self.slots.pop(row, None)
        else:
            self.slots[row] = slot

    def fill(self, chunks: Sequence[Chunk]) -> bool:
        """Whether any chunk has an adapter."""
        slots = [self.slots.get(chunk.row) for chunk in chunks] if self.slots else []
        if slots.count(None) == len(slots):
            self._of_tokens.count[0] = self._of_outputs.count[0] = 0
            return False
        self._of_tokens.write(slots, (len(chunk.tokens) for chunk in chunks))
        self._of_outputs.write(slots, (c.scored_tokens + (1 + c.drafts if c.samples else 0) for c in chunks))
        return True


class _Writer:
    def __init__(self, segments: Segments) -> None:
        self.count = segments.count.numpy()
        self._table = segments.table.numpy()
        self._order = segments.order.numpy()
        self._slots = segments.slots.numpy()

    def write(self, slots: list[int | None], lengths: Iterable[int]) -> None:
        """Each has an entry for each chunk."""
        by_slot: defaultdict[int, list[int]] = defaultdict(list)
        by_row: list[int] = []
        for slot, length in zip(slots, lengths, strict=True):
            if slot is not None:
                by_slot[slot] += range(len(by_row), len(by_row) + length)
            by_row += [-1 if slot is None else slot] * length
        order: list[int] = []
        table: list[int] = []
        for slot, rows in by_slot.items():
            for first in range(0, len(rows), SEGMENT_ROWS):
                table += slot, len(order) + first, min(SEGMENT_ROWS, len(rows) - first)
            order += rows
        self.count[0] = len(table) // self._table.shape[1]
        self._table.reshape(-1)[: len(table)] = table
        self._order[: len(order)] = order
        self._slots[: len(by_row)] = by_row
