"""e4m3 weights with a scale for the tensor or each output (weight_scale), or for each block (weight_scale_inv).

Despite its name, a block's scale multiplies the codes too.
"""

from typing import Annotated

import msgspec
import torch

from fairlane.engine.backends.grouped import Code, GroupedWeight, even_groups
from fairlane.engine.models.quantized.scheme import FLOATS, WHOLE, Block, Scheme, StoredWeight, Typical, require

_Size = Annotated[int, msgspec.Meta(gt=0)]


class Fp8(Scheme, frozen=True):
    fmt: str = "e4m3"
    weight_block_size: tuple[_Size, _Size] | None = None

    def __post_init__(self) -> None:
        require("fmt", self.fmt, "e4m3")

    @property
    def typical(self) -> Typical:
        return Typical(Code.FP8, self.weight_block_size[1] if self.weight_block_size else WHOLE)

    def read(self, stored: StoredWeight) -> GroupedWeight | None:
        if not (part := next(filter(stored.has, ("_scale_inv", "_scale")), None)):
            return None
        blocks: list[Block] = [self.weight_block_size] if self.weight_block_size else [(WHOLE, WHOLE), (1, WHOLE)]
        codes = stored.get("", [torch.float8_e4m3fn], stored.outputs, stored.inputs).view(torch.uint8)
        scales = stored.get(part, (*FLOATS, torch.float8_e8m0fnu)).float()
        block = stored.find_block(part, scales, blocks)
        return GroupedWeight(Code.FP8, codes, stored.by_output(scales, block), even_groups(stored.inputs, block[1]))
