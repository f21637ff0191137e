"""A histogram that is cheap enough for the step loop, and that can be added and subtracted."""

import operator
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(slots=True)
class Distribution:
    bounds: Sequence[float]  # the highest value of each bucket. A last bucket has the values above them all
    counts: list[int]
    total: float = 0  # of the values

    @classmethod
    def over(cls, bounds: Sequence[float]) -> "Distribution":
        return cls(bounds, [0] * (len(bounds) + 1))

    @property
    def count(self) -> int:
        return sum(self.counts)

    @property
    def mean(self) -> float | None:
        return self.total / count if (count := self.count) else None

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value

    def copy(self) -> "Distribution":
        return Distribution(self.bounds, list(self.counts), self.total)

    def __add__(self, other: "Distribution") -> "Distribution":
        return Distribution(self.bounds, list(map(operator.add, self.counts, other.counts)), self.total + other.total)

    def __sub__(self, other: "Distribution") -> "Distribution":
        return Distribution(self.bounds, list(map(operator.sub, self.counts, other.counts)), self.total - other.total)


def powers_of_two(highest: int) -> tuple[int, ...]:
    return tuple(1 << power for power in range(highest.bit_length()))
