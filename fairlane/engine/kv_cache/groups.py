"""Cache groups: layers that have a page table in common, so that a sliding window's pages can be freed alone.

A **block** is a run of a sequence's tokens, and has one page in each group. All groups take their pages from one pool,
so each has about as many bytes as the others.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Final

from fairlane.engine.kv_cache.spec import CacheSpec, PagedSpec

_GROUP_COST: Final = 0.015  # of the scheduler's work for another page table, as a share of the memory
_MAX_GROUPS_OF_A_KIND: Final = 12


@dataclass(frozen=True)
class CacheGroups:
    windows: tuple[int | None, ...] = (None,)  # by group. Those that keep every block are None, and come first
    of_layers: tuple[int | None, ...] = ()  # None for a layer with no pages

    @classmethod
    def keeping_all(cls, specs: Sequence[CacheSpec]) -> "CacheGroups":
        return cls((None,), tuple(0 if isinstance(spec, PagedSpec) else None for spec in specs))

    @classmethod
    def freeing_windows(cls, specs: Sequence[CacheSpec]) -> "CacheGroups":
        """Layers take turns among their kind's groups, so every pipeline stage has some of each."""
        kinds = Counter(spec for spec in specs if isinstance(spec, PagedSpec))
        counts = _group_counts(kinds)
        windows: list[int | None] = []
        turns = {}
        for spec in sorted(kinds, key=lambda spec: spec.window or 0):
            turns[spec] = cycle(range(len(windows), len(windows) + counts[spec]))
            windows += [spec.window] * counts[spec]
        return cls(tuple(windows), tuple(next(turns[s]) if isinstance(s, PagedSpec) else None for s in specs))

    def __len__(self) -> int:
        return len(self.windows)

    def pages_for(self, tokens: int, page_tokens: int, step_tokens: int = 1) -> int:
        """The most pages that a sequence of this length holds, while it computes `step_tokens` at a time."""
        blocks = -(-tokens // page_tokens)
        step_blocks = 1 + -(-(step_tokens - 1) // page_tokens)
        return sum(
            min(blocks, -(-window // page_tokens) + step_blocks) if window else blocks for window in self.windows
        )

    def longest_sequence(self, pages: int, page_tokens: int, step_tokens: int, at_most: int) -> int:
        return bisect_right(range(1, at_most + 1), pages, key=lambda n: self.pages_for(n, page_tokens, step_tokens))

    def tokens_per_page(self, tokens: int, page_tokens: int) -> float:
        """In sequences of this length."""
        return -(-tokens // page_tokens) * page_tokens / self.pages_for(tokens, page_tokens)


ONE_GROUP: Final = CacheGroups()


def _group_counts(layers: Counter[PagedSpec]) -> dict[PagedSpec, int]:
    """For each kind of layer. Short sequences pay for every group's padding, and long ones for the full groups'."""

    def page_size(spec: PagedSpec, groups: int) -> int:
        return -(-layers[spec] // groups) * spec.numbers

    sizes = {page_size(spec, groups) for spec in layers for groups in range(1, _MAX_GROUPS_OF_A_KIND + 1)}
    choices = {
        size: {spec: -(-count // (size // spec.numbers)) for spec, count in layers.items()}
        for size in sorted(sizes)
        if all(size >= spec.numbers for spec in layers)
    }

    def cost(size: int) -> float:
        groups = sum(choices[size].values())
        full_groups = sum(count for spec, count in choices[size].items() if not spec.window)
        return size * groups * (size * full_groups or 1) * (1 + _GROUP_COST * groups)

    return choices[min(choices, key=cost)]
