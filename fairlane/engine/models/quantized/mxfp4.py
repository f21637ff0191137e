"""MXFP4, as gpt-oss stores its experts: blocks of 32 e2m1 codes in 16 bytes, each with a power of two as its scale."""

from typing import Final

import torch

from fairlane.engine.backends.grouped import Code, GroupedWeight, even_groups
from fairlane.engine.models.quantized.scheme import Scheme, StoredWeight, Typical, powers_of_two, unpack

BLOCK_INPUTS: Final = 32


class Mxfp4(Scheme, frozen=True):
    @property
    def typical(self) -> Typical:
        return Typical(Code.FP4, BLOCK_INPUTS, only_experts=True)

    def read(self, stored: StoredWeight) -> GroupedWeight | None:
        if not stored.has("_blocks"):
            return None
        shape = stored.outputs, -(-stored.inputs // BLOCK_INPUTS)
        codes = unpack(stored.get("_blocks", [torch.uint8], *shape, BLOCK_INPUTS // 2), 4).flatten(1)
        scales = powers_of_two(stored.get("_scales", [torch.uint8], *shape))
        return GroupedWeight(Code.FP4, codes[:, : stored.inputs], scales, even_groups(stored.inputs, BLOCK_INPUTS))
