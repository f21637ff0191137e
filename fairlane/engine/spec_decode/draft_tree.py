"""Grows a draft a level at a time: the likeliest path, and beside each of its tokens the next likeliest as leaves."""

import heapq
from typing import Final, NamedTuple

from fairlane.engine.spec_decode.drafter import Draft

_TYPICAL_CHANCE: Final = 0.6  # of a level's best token, before the head has been asked


class _Node(NamedTuple):
    chance: float  # that it and the path to it are accepted
    depth: int
    token: int
    is_leaf: bool


class DraftTree:
    def __init__(self, max_tokens: int, min_chance: float, min_leaf_chance: float, *, has_leaves: bool) -> None:
        self.path: list[_Node] = []
        self._nodes: list[_Node] = []  # those that are worth verifying
        self._max_tokens = max_tokens
        self._min_chance = min_chance
        self._min_leaf_chance = min_leaf_chance
        self._width = max_tokens if has_leaves else 1
        self._has_ended = False

    @property
    def may_grow(self) -> bool:
        if self._has_ended or len(self.path) >= self._max_tokens:
            return False
        bar = max(self._min_chance, self._nodes[-1].chance if len(self._nodes) == self._max_tokens else 0)
        return not self.path or self.path[-1].chance * _TYPICAL_CHANCE > bar

    def add_level(self, chances: list[tuple[float, int]]) -> None:
        """`chances` are those of the tokens that may follow the path, from the likeliest down."""
        reached = self.path[-1].chance if self.path else 1.0
        level = [
            _Node(reached * min(1.0, chance), len(self.path), token, is_leaf=index > 0)
            for index, (chance, token) in enumerate(chances[: self._width])
        ]
        worthy = [node for node in level if node.chance > self._min_leaf_chance]
        self._nodes = heapq.nlargest(self._max_tokens, self._nodes + worthy, key=lambda node: node.chance)
        if level and level[0] in self._nodes:
            self.path.append(level[0])
        else:
            self._has_ended = True

    def draft(self) -> Draft:
        ordered = sorted(self._nodes, key=lambda node: (node.is_leaf, -node.chance, node.depth))
        tokens = [node.token for node in ordered]
        return Draft(tokens, [node.depth - 1 for node in ordered] if ordered and ordered[-1].is_leaf else None)
