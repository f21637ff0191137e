"""The training text on disk, in shards, so that an interrupted run keeps it and it need not fit in memory."""

from collections.abc import Sequence
from pathlib import Path
from typing import Final, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from fairlane import disk
from fairlane.files import reading_tensors

TOP_TOKENS: Final = 16


class Sample(NamedTuple):
    """One conversation, by token."""

    tokens: Tensor
    features: Tensor  # [token, taps * hidden], bfloat16. The last token's are 0
    top_tokens: Tensor  # [token, TOP_TOKENS]: the model's likeliest in this token's position
    top_probabilities: Tensor  # all 0 for a token of the chat template


class SampleRef(NamedTuple):
    path: Path
    start: int
    end: int

    def read(self, *fields: str) -> list[Tensor]:
        with safe_open(self.path, "pt") as file:
            return [file.get_slice(field)[self.start : self.end] for field in fields or Sample._fields]


class SampleStore:
    def __init__(self, folder: Path) -> None:
        self.refs: list[SampleRef] = []
        self.shards = 0
        self._folder = folder
        while self._next_path.exists():
            self._list(self._next_path)

    @property
    def tokens(self) -> int:
        return sum(ref.end - ref.start for ref in self.refs)

    def add(self, samples: Sequence[Sample]) -> None:
        tensors = {
            name: torch.cat(parts) for name, parts in zip(Sample._fields, zip(*samples, strict=True), strict=True)
        }
        tensors["ends"] = torch.tensor([len(sample.tokens) for sample in samples]).cumsum(0)
        with disk.replacing(path := self._next_path) as file:
            file.write(save(tensors))
        self._list(path)

    @property
    def _next_path(self) -> Path:
        return self._folder / f"text-{self.shards:05}.safetensors"

    def _list(self, path: Path) -> None:
        with reading_tensors(path, "delete it, and its text is written again"), safe_open(path, "pt") as file:
            ends = file.get_tensor("ends").tolist()
        self.refs += [SampleRef(path, start, end) for start, end in zip([0, *ends], ends, strict=False)]
        self.shards += 1
