"""Fits KV compression into steps. A sequence pauses for it, and its tenant pays for the time as for a prompt's."""

import logging
from typing import Final

from fairlane.engine.kv_cache.compressing_manager import CompressingManager
from fairlane.engine.scheduler.cost_model import CostModel
from fairlane.engine.scheduler.partial_plan import PartialPlan
from fairlane.engine.scheduler.sequence import Sequence
from fairlane.engine.scheduler.sequence_table import SequenceTable
from fairlane.engine.step_plan import RunnerLost

logger = logging.getLogger(__name__)

_STREAMS_FRACTION: Final = 0.5  # of what the decodes leave of a step, so that prompts go on too


class CompressionPacer:
    """The work is done while a step is planned, as KV offload's copies are, and in place of the sequence's chunk."""

    def __init__(self, sequences: SequenceTable, kv_cache: CompressingManager, cost_model: CostModel) -> None:
        self.step_s = 0.0  # spent for the latest step
        self._failed: dict[Sequence, None] = {}
        self._sequences = sequences
        self._kv_cache = kv_cache
        self._cost_model = cost_model

    def take_failed(self) -> list[Sequence]:
        """Those whose pages an error has left half compacted."""
        failed = list(self._failed)
        self._failed.clear()
        return failed

    def advance_streams(self, plan: PartialPlan, prefilling: list[Sequence]) -> None:
        """Takes from `prefilling` those that would be decoding. Like decodes, they do not wait for prompts' turns."""
        streams = [s for s in prefilling if s.kv.is_paused and s.output_tokens and s.owed_tokens <= s.max_decode_tokens]
        max_cost = plan.cost + _STREAMS_FRACTION * (plan.max_cost - plan.cost)
        for sequence in sorted(streams, key=lambda s: (s.flow.schedule_key(), s.last_step)):
            prefilling.remove(sequence)
            self.advance(plan, sequence, min(plan.room(sequence.flow.tenant), max_cost - plan.cost))

    def advance(self, plan: PartialPlan, sequence: Sequence, room: float) -> None:
        """For a running sequence that is paused. It may pass `room` by one head's work, which cannot be divided."""
        if room <= 0 or sequence.has_placeholder:
            return
        if not sequence.is_compressing:
            self._sequences.restart_compressed(sequence, self._kv_cache)
            return
        try:
            spent_s = self._sequences.compact(sequence, self._kv_cache, room * self._cost_model.token_s)
        except RunnerLost:
            raise
        except Exception:
            logger.exception("KV compression failed, and request %s is ended", sequence.request.id)
            self._failed[sequence] = None
            return
        self.step_s += spent_s
        plan.spend(sequence.flow.tenant, self._cost_model.cost_of(spent_s))
