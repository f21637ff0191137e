"""The layout of AutoGPTQ and GPTQModel. A word of qweight holds consecutive inputs, and one of qzeros outputs.

qweight is [words of inputs, output], qzeros [group, words of outputs], scales [group, output] and g_idx [input].
"""

from typing import Any

import torch
from torch import Tensor

from fairlane.engine.backends.grouped import Code, GroupedWeight
from fairlane.engine.models.quantized.scheme import FLOATS, WHOLE, Scheme, StoredWeight, Typical, require, unpack


class Gptq(Scheme, frozen=True):
    bits: int
    group_size: int = 128
    desc_act: bool | None = False
    static_groups: bool | None = False  # then act-order has left the groups as they were
    checkpoint_format: str | None = None
    format: str | None = None  # another name for it
    is_marlin_format: bool = False
    dynamic: dict[str, dict[str, Any]] | None = None  # other bits and group sizes, for some layers
    meta: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        for own in ({}, *(self.dynamic or {}).values()):
            require("bits", own.get("bits", self.bits), 4, 8)
        require("checkpoint_format", self._format, "gptq", "gptq_v2")
        require("is_marlin_format", self.is_marlin_format, False)

    @property
    def _format(self) -> str:
        return (self.checkpoint_format or self.format or "gptq").lower()

    @property
    def typical(self) -> Typical:
        code = Code.INT4 if self.bits == 4 else Code.INT8
        return Typical(
            code, _width(self.group_size), has_zeros=True, has_act_order=bool(self.desc_act and not self.static_groups)
        )

    def read(self, stored: StoredWeight) -> GroupedWeight | None:
        if not stored.has(".qweight"):
            return None
        overrides = ({}, *(self.dynamic or {}).values())
        rows = {-(-stored.inputs * (bits := own.get("bits", self.bits)) // 32): bits for own in overrides}
        words = stored.get(".qweight", [torch.int32])
        if words.dim() != 2 or len(words) not in rows or words.shape[1] != stored.outputs:
            raise stored.misshapen(".qweight", words, " or ".join(f"[{each}, {stored.outputs}]" for each in rows))
        bits, scales = rows[len(words)], stored.get(".scales", FLOATS).t()
        block = stored.find_block(
            ".scales", scales, [(1, _width(o.get("group_size", self.group_size))) for o in overrides]
        )
        scales = stored.by_output(scales, block)
        zeros = stored.get(".qzeros", [torch.int32], scales.shape[1], -(-stored.outputs * bits // 32))
        return GroupedWeight(
            Code.INT4 if bits == 4 else Code.INT8,
            unpack(words.T, bits)[:, : stored.inputs],
            scales,
            stored.groups(".g_idx", block, has_act_order=self.typical.has_act_order),
            self._zeros(zeros, bits)[:, : stored.outputs].T,
        )

    def _zeros(self, words: Tensor, bits: int) -> Tensor:
        """The first format stores each zero less 1. GPTQModel subtracts from whole words, so a 0 borrows."""
        if self._format == "gptq_v2":
            return unpack(words, bits)
        if "gptqmodel" in str((self.meta or {}).get("quantizer")).lower():
            return unpack(words + (0x11111111 if bits == 4 else 0x01010101), bits)
        return (unpack(words, bits) + 1) & ((1 << bits) - 1)


def _width(group_size: object) -> int:
    return group_size if isinstance(group_size, int) and group_size > 0 else WHOLE
