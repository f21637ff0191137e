"""Drafts with a head on a GPU, in steps that overlap. The host launches a draft, and never sees its tokens.

When a step is planned, the one before it is still running, and will accept an unknown number of its drafts. So each
chunk is planned as if none will be accepted, with KV slots as if all will. The device shifts it to its true place, and
the commit then tells the host. A tree's shape comes from its sequence's record, as the head's logits come too late.
"""

from collections.abc import Mapping
from typing import Final, NamedTuple
from weakref import WeakKeyDictionary

from fairlane.engine.scheduler.cost_model import CostModel
from fairlane.engine.scheduler.sequence import Sequence
from fairlane.engine.spec_decode.device_head_plan import RANKS, DeviceHeadChunk, DeviceHeadRunner
from fairlane.engine.spec_decode.drafter import Draft
from fairlane.engine.spec_decode.head_cache import HeadCache
from fairlane.engine.spec_decode.head_plan import HeadChunk
from fairlane.engine.step_plan import Chunk, StepPlan

_PRIOR_HIT_RATE: Final = 0.6
_LEARNING_RATE: Final = 0.05  # of a sequence's hit rate, for each guess that is verified
_RECOVERY_RATE: Final = 0.001  # toward the prior, for each step in which none is worth it
_RUNNER_UP_SHARE: Final = 0.3  # of the cases in which all likelier candidates are wrong


class _Computed(NamedTuple):
    """A chunk of the last forward pass."""

    chunk: Chunk  # as it was planned
    end: int  # its true one
    first_feature_row: int
    times_freed: int


class Node(NamedTuple):
    depth: int  # of its parent, which is on the likeliest path
    rank: int


def choose_nodes(hit_rate: float, count: int, min_chance: float, *, max_depth: int, ranks: int) -> list[Node]:
    """Those most likely to be accepted: the path of first candidates, and then other candidates as leaves."""
    missed = [(1 - hit_rate) * (1 - _RUNNER_UP_SHARE) ** rank for rank in range(ranks - 1)]
    chances = {
        Node(depth, rank): hit_rate**depth * chance
        for depth in range(max_depth)
        for rank, chance in enumerate([hit_rate, *(min(hit_rate, _RUNNER_UP_SHARE * each) for each in missed)])
    }
    worthy = [node for node, chance in chances.items() if chance > min_chance]
    return sorted(sorted(worthy, key=lambda node: -chances[node])[:count], key=lambda node: node.rank)


class DeviceHeadDrafter:
    """It launches the head on each step's hidden states just ahead of the next step. Its drafts are references."""

    def __init__(
        self, runner: DeviceHeadRunner, cache: HeadCache, cost_model: CostModel, *, step_share: float, has_trees: bool
    ) -> None:
        """`step_share` is the time of one of the head's runs over that of the model's step."""
        self.min_chance = 0.0  # that a token needs of being accepted, to be drafted. At 1 the head does not run
        self._runner = runner
        self._cache = cache
        self._cost_model = cost_model
        self._step_share = step_share
        self._ranks = RANKS if has_trees else 1
        self._hit_rates: WeakKeyDictionary[Sequence, float] = WeakKeyDictionary()
        self._last_pass: dict[Sequence, _Computed] = {}

    @property
    def step_s(self) -> float:
        return max(1e-6, self._step_share * self._cost_model.step_s)

    def read_pass(self, plan: StepPlan, sequences: Mapping[int, Sequence]) -> None:
        """Just after the step's launch."""
        self._last_pass = {}
        first_row = 0
        for chunk in plan.chunks if self.min_chance < 1 else ():
            sequence = sequences[chunk.row]
            if sequence.row == chunk.row and can_draft(sequence):
                kv = sequence.kv
                self._last_pass[sequence] = _Computed(chunk, kv.computed_tokens, first_row, kv.times_freed)
            first_row += len(chunk.tokens)

    def propose(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, Draft]:
        last_pass, self._last_pass = self._last_pass, {}
        if self.min_chance >= 1:
            return {}
        computed = {s: each for s, each in last_pass.items() if _is_unchanged(s, each)}
        nodes = {s: own for s in computed if s in lengths and (own := self._choose_nodes(s, lengths[s]))}
        depths = {s: 1 + max(node.depth for node in own) for s, own in nodes.items()}
        # Deepest first, so that a sequence has the same output in every run.
        in_order = sorted(computed, key=lambda s: -depths.get(s, 0))
        chunks = {s: chunk for s in in_order if (chunk := self._catch_up(s, computed[s], samples=s in nodes))}
        drafting = [sequence for sequence in chunks if sequence in nodes]
        if chunks:
            self._runner.launch(list(chunks.values()), 0)
        for depth in range(1, depths[drafting[0]] if drafting and self._runner.has_cache else 0):
            deeper = [(output, s) for output, s in enumerate(drafting) if depths[s] > depth]
            self._runner.launch([self._guess(s, output, depth, chunks[s].accepted) for output, s in deeper], depth)
        return {sequence: self._draft(nodes[sequence], output) for output, sequence in enumerate(drafting)}

    def observe(self, sequence: Sequence, hits: int, *, missed: bool) -> None:
        """So many first candidates were right, and then one was wrong if `missed`."""
        rate = 1 - (1 - self._hit_rates.get(sequence, _PRIOR_HIT_RATE)) * (1 - _LEARNING_RATE) ** hits
        self._hit_rates[sequence] = rate * (1 - _LEARNING_RATE) if missed else rate

    def _choose_nodes(self, sequence: Sequence, count: int) -> list[Node]:
        rate = self._hit_rates.get(sequence, _PRIOR_HIT_RATE)
        nodes = choose_nodes(rate, count, self.min_chance, max_depth=self._runner.max_depth, ranks=self._ranks)
        if not nodes:
            self._hit_rates[sequence] = rate + _RECOVERY_RATE * (_PRIOR_HIT_RATE - rate)
        return nodes

    def _catch_up(self, sequence: Sequence, computed: _Computed, *, samples: bool) -> DeviceHeadChunk | None:
        """After the known tokens come as many as the draft may have had accepted."""
        assert sequence.row is not None
        chunk, references = computed.chunk, self._runner.references
        known, most = len(chunk.tokens) - chunk.drafts, chunk.max_accepted
        rows = [*range(computed.first_feature_row, computed.first_feature_row + known)]
        rows += [references.feature_row(chunk.row, depth) for depth in range(1, most + 1)]
        if not self._runner.has_cache:
            last = HeadChunk(Chunk(sequence.row, 0, [0], [0], samples=True), rows[-1:])
            return DeviceHeadChunk(last) if samples else None
        following = [references.sampled(chunk.row, depth) for depth in range(most + 1)] if chunk.samples else []
        own = self._cache.extend(sequence, computed.end - known, rows, samples=samples, sampled=following)
        return own and DeviceHeadChunk(own, 0, most, references.accepted(chunk.row) if most else 0)

    def _guess(self, sequence: Sequence, output: int, depth: int, shift: int) -> DeviceHeadChunk:
        token = self._runner.references.candidate(output, depth - 1, 0)
        feature_row = self._runner.first_head_row + output
        return DeviceHeadChunk(self._cache.guess(sequence, depth - 1, token, feature_row), shift)

    def _draft(self, nodes: list[Node], output: int) -> Draft:
        tokens = [self._runner.references.candidate(output, *node) for node in nodes]
        return Draft(tokens, [node.depth - 1 for node in nodes] if nodes[-1].rank else None)


def can_draft(sequence: Sequence) -> bool:
    """Grammars and logits processors need the host between tokens. A compressed sequence's pages go by no position."""
    request = sequence.request
    return not (request.matcher or request.sampling.processors or sequence.is_compressing)


def _is_unchanged(sequence: Sequence, computed: _Computed) -> bool:
    """It still has a row, and has gained only the draft tokens that a commit may have accepted."""
    gained = sequence.kv.computed_tokens - computed.end
    has_pages = sequence.kv.times_freed == computed.times_freed and not sequence.is_compressing
    return sequence.row is not None and has_pages and gained <= computed.chunk.max_accepted
