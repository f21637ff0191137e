"""LoRA adapters in plain torch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fairlane.engine.backends.lora import Factors, Segments, Site, Transfer


@dataclass(frozen=True)
class PackedAdapter:
    parts: dict[int, Factors]

    @property
    def nbytes(self) -> int:
        return sum(a.nbytes + b.nbytes for a, b, _ in self.parts.values())


class ReferenceSlots:
    def __init__(self) -> None:
        self._adapters: dict[int, PackedAdapter] = {}

    def pack(self, ranks: Sequence[int], factors: Iterable[Factors]) -> PackedAdapter:
        return PackedAdapter(dict(zip((part for part, rank in enumerate(ranks) if rank), factors, strict=True)))

    def assign(self, slot: int, packed: PackedAdapter) -> list[Transfer]:
        self._adapters[slot] = packed
        return []

    def clear(self, slot: int) -> None:
        self._adapters.pop(slot, None)

    def deltas(self, x: Tensor, site: Site, segments: Segments) -> Tensor:
        """What each row's adapter adds to the site's outputs."""
        out = torch.zeros(len(x), site.outputs)
        for slot, first, count in segments.table[: int(segments.count)].tolist():
            rows = segments.order[first : first + count]
            for number, (column, outputs) in enumerate(site.parts, site.first_part):
                if factors := self._adapters[slot].parts.get(number):
                    out[rows, column : column + outputs] = x[rows] @ factors.a.T @ factors.b.T * factors.scale
        return out
