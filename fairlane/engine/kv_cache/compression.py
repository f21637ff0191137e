"""KV compression: cache specs under which each KV head keeps only the tokens that its queries have attended to most.

When tokens are scored and evicted follows from the prompt's length alone. So chunking, cache hits and preemption
cannot change which ones are kept.
"""

import sys
from abc import ABC, abstractmethod
from bisect import bisect_right
from dataclasses import dataclass, field
from typing import ClassVar, Final

from fairlane.engine.step_plan import QuerySlots
from fairlane.engine_api import KVCompression

NEVER: Final = sys.maxsize  # as a position
OBSERVATION_TOKENS: Final = 32  # SnapKV's window
EVICTION_INTERVAL_TOKENS: Final = 32  # H2O's
_PROMPT_RUN_TOKENS: Final = 256  # whose queries H2O scores together, before its first eviction


@dataclass(frozen=True)
class CompressedSpec(ABC):
    """Queries and scores lie in pages of the pool, as float32, in the place of a KV head's keys and values."""

    method: ClassVar[KVCompression]
    smoothing_tokens: ClassVar[int] = 1  # a token's score is the mean over this many around it

    kept_tokens: int
    group_heads: int  # query heads for each KV head
    head_dim: int
    entry_floats: int  # that fit in one KV head's part of a page

    @property
    def queries_per_page(self) -> int:
        """Of single heads."""
        return self.entry_floats // self.head_dim

    @property
    def scores_per_page(self) -> int:
        """Each is a pair: the attention that a token has had, and its position."""
        return self.entry_floats // 2

    @property
    @abstractmethod
    def recent_tokens(self) -> int:
        """The latest, which an eviction keeps whatever their scores."""

    @abstractmethod
    def first_eviction(self, prompt_tokens: int) -> int:
        """After this many tokens have been computed, or NEVER."""

    @abstractmethod
    def next_eviction(self, eviction: int) -> int: ...

    @abstractmethod
    def first_query(self, prompt_tokens: int) -> int:
        """The position of the first token whose attention counts."""

    @abstractmethod
    def run_tokens(self, *, has_evicted: bool) -> int:
        """The most tokens whose queries are kept, to be scored together."""

    @abstractmethod
    def score_pages(self, tokens: int) -> int:
        """For a cache of this many tokens."""

    def query_pages(self, *, has_evicted: bool) -> int:
        return -(-self.run_tokens(has_evicted=has_evicted) * self.group_heads // self.queries_per_page)

    def most_working_pages(self, context_tokens: int) -> int:
        """That one sequence may hold beside those of its keys and values."""
        return self.query_pages(has_evicted=False) + self.score_pages(context_tokens)

    def longest_sequence(self, pages: int, page_tokens: int, at_most: int) -> int:
        """A prompt is computed whole before anything is evicted."""

        def pages_for(tokens: int) -> int:
            return -(-tokens // page_tokens) + (self.most_working_pages(tokens) if tokens > self.kept_tokens else 0)

        return bisect_right(range(1, at_most + 1), pages, key=pages_for)


class SnapKVSpec(CompressedSpec):
    """Evicts once, at the prompt's end, by the attention of the prompt's last tokens. All output is kept."""

    method = "snapkv"
    smoothing_tokens = 21  # the makers' 5 keeps only the first digits of a number

    @property
    def recent_tokens(self) -> int:
        return OBSERVATION_TOKENS

    def first_eviction(self, prompt_tokens: int) -> int:
        return prompt_tokens if prompt_tokens > self.kept_tokens else NEVER

    def next_eviction(self, eviction: int) -> int:
        return NEVER

    def first_query(self, prompt_tokens: int) -> int:
        return prompt_tokens - OBSERVATION_TOKENS

    def run_tokens(self, *, has_evicted: bool) -> int:
        return 0 if has_evicted else OBSERVATION_TOKENS

    def score_pages(self, tokens: int) -> int:
        return 0


class H2OSpec(CompressedSpec):
    """Evicts from the prompt's end on, by the attention of all tokens so far. Half of what it keeps is recent."""

    method = "h2o"

    @property
    def recent_tokens(self) -> int:
        return self.kept_tokens // 2

    def first_eviction(self, prompt_tokens: int) -> int:
        return max(prompt_tokens, self.kept_tokens + EVICTION_INTERVAL_TOKENS)

    def next_eviction(self, eviction: int) -> int:
        return eviction + EVICTION_INTERVAL_TOKENS

    def first_query(self, prompt_tokens: int) -> int:
        return 0

    def run_tokens(self, *, has_evicted: bool) -> int:
        return EVICTION_INTERVAL_TOKENS if has_evicted else min(_PROMPT_RUN_TOKENS, self.kept_tokens)

    def score_pages(self, tokens: int) -> int:
        return -(-tokens // self.scores_per_page)


@dataclass(slots=True)
class Progress:
    """Only the KV cache manager writes to it. Tokens are counted by position in the sequence.

    A sequence whose prompt is too short to be compressed is not **active**, and costs nothing. If its output reaches
    the first eviction, it is computed again as an active one, because its earlier queries were not scored.
    """

    spec: CompressedSpec
    prompt_tokens: int
    is_active: bool
    next_eviction: int = field(init=False)
    scored_tokens: int = field(init=False)  # the queries from here on are in `query_pages`
    has_evicted: bool = False
    query_pages: list[int] = field(default_factory=list)
    score_pages: list[int] = field(default_factory=list)

    # Of the pause that it is in.
    own_pages: dict[int, int] | None = None  # by block: what an eviction writes in place of pages that others may read
    done_heads: int = 0  # over all layers
    head_s: float = 0.0  # that the latest of them took

    def __post_init__(self) -> None:
        self.next_eviction = self.spec.first_eviction(self.prompt_tokens)
        self.scored_tokens = self.spec.first_query(self.prompt_tokens)

    @property
    def reusable_tokens(self) -> int:
        """That may come from a cache, which has no queries."""
        return self.spec.first_query(self.prompt_tokens) if self.is_active else self.next_eviction

    @property
    def next_pause(self) -> int:
        """With this many tokens computed, the sequence waits for scoring, and perhaps an eviction."""
        if not self.is_active or self.next_eviction == NEVER:
            return self.next_eviction
        return min(self.next_eviction, self.scored_tokens + self.spec.run_tokens(has_evicted=self.has_evicted))

    @property
    def pages(self) -> list[int]:
        """Those that it holds beside the page table's."""
        return [*self.query_pages, *self.score_pages, *(self.own_pages or {}).values()]

    def query_slots(self, start: int, end: int) -> QuerySlots | None:
        """For a chunk of the tokens from `start` up to `end`."""
        first = max(start, self.scored_tokens)
        if not self.query_pages or first >= end:
            return None
        return QuerySlots(first - start, first - self.scored_tokens, tuple(self.query_pages))
