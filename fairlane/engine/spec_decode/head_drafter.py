"""Drafts with a head that reads the model's hidden states: EAGLE-3, Medusa or MTP."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final
from weakref import WeakKeyDictionary

from fairlane.engine.scheduler.sequence import Sequence
from fairlane.engine.spec_decode.acceptance import acceptance, favouring
from fairlane.engine.spec_decode.draft_tree import DraftTree
from fairlane.engine.spec_decode.drafter import Draft
from fairlane.engine.spec_decode.head_cache import HeadCache
from fairlane.engine.spec_decode.head_plan import Candidates, HeadChunk, HeadRunner
from fairlane.engine.spec_decode.ngram import Match
from fairlane.engine.step_plan import ROOT, Chunk, StepPlan, follow_draft

_SMOOTHING: Final = 0.1
_FORGETTING: Final = 0.97  # of a sequence's record, with each guess
_PRIOR_HITS: Final = 4.0
_MIN_TRUST: Final = 0.2


@dataclass
class _Record:
    """How often the head's first guess was right for a sequence, beside how often it expected to be."""

    hits: float = _PRIOR_HITS
    expected_hits: float = _PRIOR_HITS
    position: int = 0  # of the guess that has yet to be compared
    guess: tuple[float, int] | None = None

    @property
    def trust(self) -> float:
        return self.hits / self.expected_hits

    def compare(self, tokens: list[int]) -> None:
        if self.guess and len(tokens) > self.position:
            chance, token = self.guess
            self.hits = _FORGETTING * self.hits + (1 if tokens[self.position] == token else 0)
            self.expected_hits = _FORGETTING * self.expected_hits + chance
        self.guess = None


class HeadDrafter:
    """It reads each step's hidden states at the start of the next, when the tokens that follow them are known."""

    def __init__(self, runner: HeadRunner, cache: HeadCache, *, has_trees: bool) -> None:
        self.step_s = 1e-6  # until a run has been timed
        self.min_chance = 0.0  # that a token needs of being accepted, to be drafted. At 1 the head does not run
        self.min_leaf_chance = 0.0  # the same, for a token from which the head is not run again
        self.matches: Mapping[Sequence, Match] = {}  # whose following tokens are favoured in the next proposal
        self._runner = runner
        self._cache = cache
        self._has_trees = has_trees
        self._records: WeakKeyDictionary[Sequence, _Record] = WeakKeyDictionary()
        self._last_pass: tuple[StepPlan, Mapping[int, Sequence]] | None = None

    def read_pass(self, plan: StepPlan, sequences: Mapping[int, Sequence]) -> None:
        self._last_pass = plan, sequences

    def propose(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, Draft]:
        chunks = self._catch_up(lengths)
        chances = self.min_chance, self.min_leaf_chance
        trees = {s: DraftTree(lengths[s], *chances, has_leaves=self._has_trees) for s in chunks if s in lengths}
        while chunks:
            chunks = self._grow(chunks, trees)
        return {sequence: draft for sequence, tree in trees.items() if (draft := tree.draft()).tokens}

    def _catch_up(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, HeadChunk]:
        last_pass, self._last_pass = self._last_pass, None
        if not last_pass or self.min_chance >= 1:
            return {}
        plan, sequences = last_pass
        chunks = {}
        first_row = 0
        for chunk in plan.chunks:
            sequence = sequences[chunk.row]
            if _can_follow(sequence) and self._is_worth_it(sequence):
                rows = [first_row + index for index in _kept(sequence, chunk)]
                samples = sequence in lengths and chunk.start + len(rows) == len(sequence.tokens) - 1
                if own := self._head_chunk(sequence, chunk.start, rows, samples=samples):
                    chunks[sequence] = own
            first_row += len(chunk.tokens)
        return chunks

    def _is_worth_it(self, sequence: Sequence) -> bool:
        """Not if the head keeps being wrong, as it may be under an adapter or in a language that it has not seen."""
        record = self._records.get(sequence) or self._records.setdefault(sequence, _Record())
        record.compare(sequence.tokens)
        return record.trust > _MIN_TRUST or not self.min_chance

    def _head_chunk(self, sequence: Sequence, start: int, rows: list[int], *, samples: bool) -> HeadChunk | None:
        assert sequence.row is not None
        if not rows:
            return None
        if self._runner.has_cache:
            return self._cache.extend(sequence, start, rows, samples=samples)
        return HeadChunk(Chunk(sequence.row, 0, [0], [0], samples=True), rows[-1:]) if samples else None

    def _grow(self, chunks: dict[Sequence, HeadChunk], trees: dict[Sequence, DraftTree]) -> dict[Sequence, HeadChunk]:
        """Runs the head once, and returns its next run."""
        began_s = time.perf_counter()
        results = self._runner.run(list(chunks.values()))
        if all(len(each.feature_rows) == 1 for each in chunks.values()):
            run_s = time.perf_counter() - began_s
            self.step_s += _SMOOTHING * (run_s - self.step_s)
        following = {}
        sampled = [sequence for sequence, each in chunks.items() if each.chunk.samples]
        for output, (sequence, depths) in enumerate(zip(sampled, results, strict=True)):
            tree = trees[sequence]
            for candidates in depths:
                if tree.may_grow:
                    favoured = self._with_match(sequence, candidates, tree)
                    tree.add_level(self._chances(sequence, favoured, len(tree.path)))
            if tree.may_grow and self._runner.has_cache:
                feature_row = self._runner.first_head_row + output
                following[sequence] = self._cache.guess(sequence, len(tree.path) - 1, tree.path[-1].token, feature_row)
        return following

    def _with_match(self, sequence: Sequence, candidates: Candidates, tree: DraftTree) -> Candidates:
        if not (match := self.matches.get(sequence)):
            return candidates
        depth = len(tree.path)
        copied = sequence.tokens[match.following : match.following + depth + 1]
        if len(copied) <= depth or copied[:depth] != [node.token for node in tree.path]:
            return candidates
        return favouring(candidates, copied[depth], match.tokens + depth)

    def _chances(self, sequence: Sequence, candidates: Candidates, depth: int) -> list[tuple[float, int]]:
        record, position = self._records[sequence], len(sequence.tokens) + depth
        chances = acceptance(candidates, sequence.request.sampling, position)
        if chances and not depth:
            record.position = position
            record.guess = chances[0]
        trust = record.trust
        return [(trust * chance, token) for chance, token in chances]


def _can_follow(sequence: Sequence) -> bool:
    """A compressed sequence's pages no longer go by position."""
    return sequence.row is not None and not (sequence.has_placeholder or sequence.is_compressing)


def _kept(sequence: Sequence, chunk: Chunk) -> list[int]:
    """The indices in the chunk of the tokens that the sequence now has, but for its last."""
    known = len(chunk.tokens) - chunk.drafts
    accepted = follow_draft(
        chunk.tokens[known:], chunk.parents, ROOT, sequence.tokens[chunk.end : chunk.end + chunk.drafts]
    )
    indices = [*range(known), *(known + node for node in accepted)]
    return indices[: max(0, min(sequence.kv.computed_tokens, len(sequence.tokens) - 1) - chunk.start)]
