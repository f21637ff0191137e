"""AutoAWQ's GEMM layout. qweight is [input, output / 8] and qzeros [group, output / 8]; scales are [group, output]."""

from typing import Final

import torch
from torch import Tensor

from fairlane.engine.backends.grouped import Code, GroupedWeight, even_groups
from fairlane.engine.models.quantized.scheme import FLOATS, WHOLE, Scheme, StoredWeight, Typical, require, unpack
from fairlane.errors import StartupError

_PER_WORD: Final = 8


class Awq(Scheme, frozen=True):
    bits: int = 4
    group_size: int = 128
    zero_point: bool = True
    version: str | None = None
    format: str | None = None  # transformers' name for `version`
    backend: str = "auto"

    def __post_init__(self) -> None:
        require("bits", self.bits, 4)
        require("zero_point", self.zero_point, True)
        require("version", (self.version or "gemm").lower(), "gemm")
        require("format", (self.format or "gemm").lower(), "gemm")
        if self.backend.lower().replace("_", "-") == "llm-awq":
            raise StartupError("quantization_config: backend llm-awq is not supported; only AutoAWQ's layout is")

    @property
    def typical(self) -> Typical:
        return Typical(Code.INT4, self.group_size if self.group_size > 0 else WHOLE, has_zeros=True)

    def read(self, stored: StoredWeight) -> GroupedWeight | None:
        if not stored.has(".qweight"):
            return None
        groups, words = even_groups(stored.inputs, self.typical.group_size), -(-stored.outputs // _PER_WORD)
        count = int(groups[-1]) + 1
        codes = _by_output(stored.get(".qweight", [torch.int32], stored.inputs, words))[: stored.outputs]
        zeros = _by_output(stored.get(".qzeros", [torch.int32], count, words))[: stored.outputs]
        return GroupedWeight(Code.INT4, codes, stored.get(".scales", FLOATS, count, stored.outputs).T, groups, zeros)


def _by_output(words: Tensor) -> Tensor:
    """A word holds its four even outputs, and then its four odd ones."""
    fields = unpack(words.T, 4).view(words.shape[1], len(words), 2, 4)
    return fields.permute(0, 3, 2, 1).reshape(-1, len(words))
