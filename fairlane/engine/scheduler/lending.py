"""What one model's sequences may claim of the KV arena, and which of them another model may preempt.

A flow's share of the arena is by its weight times its tier's, among the flows of all models. The batch tier and parked
sequences have none.
"""

from collections.abc import Callable, Collection

from fairlane.engine.kv_cache.arena import Claim
from fairlane.engine.scheduler.fair_queue import Flow
from fairlane.engine.scheduler.sequence import Sequence, Status
from fairlane.engine.scheduler.sequence_table import SequenceTable


class Lender:
    def __init__(self, sequences: SequenceTable, preempt: Callable[[Sequence], None], time_slice_tokens: int) -> None:
        self._sequences = sequences
        self._preempt = preempt
        self._time_slice_tokens = time_slice_tokens

    @property
    def live_weight(self) -> float:
        return sum(tier.weight * tier.flows_weight for tier in self._sequences.queue.live)

    def claim_of(self, sequence: Sequence, *, is_starving: bool) -> Claim:
        is_alone = len(self._sequences.running) == (1 if sequence.status is Status.RUNNING else 0)
        is_urgent = is_alone and (is_starving or sequence.status is Status.RUNNING)
        return Claim(self._weight_of(sequence.flow), sequence.flow.pages, is_urgent)

    def protected_pages(self, pages_per_weight: float, *, is_urgent: bool) -> list[int]:
        """A flow's only sequence has a time slice whatever its size, or a long one would be recomputed each token."""
        pages: list[int] = []
        for sequence in self._holders():
            flow = sequence.flow
            if sequence.status in (Status.PARKED, Status.PAGING) or not (weight := self._weight_of(flow)):
                continue
            is_in_slice = sequence.tokens_since_admission < self._time_slice_tokens
            if flow.pages <= weight * pages_per_weight:
                is_protected = is_in_slice or not is_urgent
            else:
                is_protected = is_in_slice and sequence.kv.held_pages == flow.pages
            if is_protected:
                pages += sequence.kv.all_pages()
        return pages

    def preempt_holders(self, pages: Collection[int]) -> None:
        for sequence in self._holders():
            if any(page in pages for page in sequence.kv.all_pages()):
                self._preempt(sequence)

    def _holders(self) -> list[Sequence]:
        return [*self._sequences.running.values(), *self._sequences.idle_with_pages]

    def _weight_of(self, flow: Flow[Sequence]) -> float:
        return 0 if flow.tier is self._sequences.queue.batch else flow.tier.weight * flow.weight
