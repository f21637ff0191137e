"""Drafts with a smaller model, greedily.

Its KV pool has the page numbers of the target model's first cache group, so it needs no allocator of its own. It
prefills a sequence only when a draft is wanted, a few tokens a step.
"""

import time
from array import array
from collections.abc import Mapping
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from fairlane.engine.scheduler.sequence import Sequence
from fairlane.engine.spec_decode.drafter import Draft
from fairlane.engine.step_plan import Chunk, ModelRunner, NewRequestData, StepPlan, run_plan
from fairlane.engine_api import SamplingParams

_GREEDY = NewRequestData(SamplingParams(max_tokens=1, temperature=0), (), ())
_SMOOTHING = 0.1
_RECOVERY_RATE = 0.02  # of the step time toward its best, or one stall could end drafting, and with it measuring


@dataclass
class _DraftCache:
    """How much of one sequence the draft model's KV pool holds."""

    times_freed: int  # the page table's count, when this was made
    computed_tokens: int = 0
    drafts: tuple[int, ...] = ()  # computed after those
    hashed_pages: int = 0


class ModelDrafter:
    def __init__(
        self,
        runner: ModelRunner,
        *,
        page_tokens: int,
        context_tokens: int,
        budget_tokens: int,
        step_s: float,
        target_groups: int = 1,
    ) -> None:
        self._target_groups = target_groups
        self.step_s = step_s
        self._best_step_s = step_s
        self._runner = runner
        self._page_tokens = page_tokens
        self._context_tokens = context_tokens
        self._budget_tokens = budget_tokens
        self._caches: WeakKeyDictionary[Sequence, _DraftCache] = WeakKeyDictionary()
        self._block_hashes: dict[int, bytes] = {}  # of the pages that are full in the draft model's pool

    def propose(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, Draft]:
        self.step_s += _RECOVERY_RATE * (self._best_step_s - self.step_s)
        lengths = {s: count for s, count in lengths.items() if len(s.tokens) + count <= self._context_tokens}
        drafts = {sequence: [token] for sequence, token in self._run(self._prefill_chunks(list(lengths))).items()}
        while growing := {s: draft for s, draft in drafts.items() if self._can_grow(s, draft, lengths[s])}:
            began_s = time.perf_counter()
            tokens = self._run({s: self._chunk(s, len(s.tokens) + len(d) - 1, d[-1:]) for s, d in growing.items()})
            self._observe(time.perf_counter() - began_s)
            for sequence, draft in growing.items():
                self._caches[sequence].drafts = tuple(draft)
                if sequence in tokens:
                    draft.append(tokens[sequence])
        return {sequence: Draft(draft) for sequence, draft in drafts.items()}

    def _can_grow(self, sequence: Sequence, draft: list[int], length: int) -> bool:
        """A draft whose last token is computed already got nothing from the sampler, and stops."""
        return len(self._caches[sequence].drafts) < len(draft) < length

    def _observe(self, step_s: float) -> None:
        self._best_step_s = min(self._best_step_s, step_s)
        self.step_s += _SMOOTHING * (min(step_s, 2 * self.step_s) - self.step_s)

    def _prefill_chunks(self, sequences: list[Sequence]) -> dict[Sequence, Chunk]:
        """The tokens that the draft model has not seen, within its budget. Those with the fewest go first."""
        chunks = {}
        budget = self._budget_tokens
        for sequence in sorted(sequences, key=lambda s: len(s.tokens) - self._sync_cache(s)):
            cache = self._caches[sequence]
            if tokens := sequence.tokens[cache.computed_tokens : cache.computed_tokens + budget]:
                chunks[sequence] = self._chunk(sequence, cache.computed_tokens, tokens)
                cache.computed_tokens += len(tokens)
                budget -= len(tokens)
                full = slice(cache.hashed_pages, cache.computed_tokens // self._page_tokens)
                hashes = sequence.kv.block_hashes(full.start, full.stop)
                self._block_hashes |= zip(self._pages(sequence)[full], hashes, strict=True)
                cache.hashed_pages = full.stop
        return chunks

    def _sync_cache(self, sequence: Sequence) -> int:
        """Returns the computed tokens, after adding accepted drafts and pages that another sequence has filled."""
        cache = self._caches.get(sequence)
        last = len(sequence.tokens) - 1
        if cache is None or cache.times_freed != sequence.kv.times_freed:
            cache = self._caches[sequence] = _DraftCache(sequence.kv.times_freed)
            hashes = sequence.kv.block_hashes(0, last // self._page_tokens)
            for page, block_hash in zip(self._pages(sequence), hashes, strict=False):
                if self._block_hashes.get(page) != block_hash:
                    break
                cache.computed_tokens += self._page_tokens
        for draft, token in zip(cache.drafts, sequence.tokens[cache.computed_tokens : last], strict=False):
            if draft != token:
                break
            cache.computed_tokens += 1
        cache.computed_tokens = min(cache.computed_tokens, last)
        cache.drafts = ()
        return cache.computed_tokens

    def _chunk(self, sequence: Sequence, start: int, tokens: list[int]) -> Chunk:
        assert sequence.row is not None
        end = start + len(tokens)
        pages = self._pages(sequence)
        for page in pages[start // self._page_tokens : -(-end // self._page_tokens)]:
            self._block_hashes.pop(page, None)
        return Chunk(sequence.row, start, tokens, pages, end >= len(sequence.tokens), _GREEDY)

    def _pages(self, sequence: Sequence) -> "array[int]":
        return sequence.kv.pages[:: self._target_groups]

    def _run(self, chunks: dict[Sequence, Chunk]) -> dict[Sequence, int]:
        if not chunks:
            return {}
        sampled = run_plan(self._runner, StepPlan(list(chunks.values()))).tokens
        return {sequence: sampled[c.row][0].id for sequence, c in chunks.items() if c.row in sampled}
