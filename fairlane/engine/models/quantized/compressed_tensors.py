"""compressed-tensors, which llm-compressor writes. Integers are signed, and packed ones are offset to be unsigned.

weight is [output, input]; weight_packed holds consecutive inputs in each word, and a packed weight_zero_point outputs.
"""

from typing import Annotated, Any, Final

import msgspec
import torch
from torch import Tensor

from fairlane.engine.backends.grouped import Code, GroupedWeight
from fairlane.engine.models.quantized import mxfp4
from fairlane.engine.models.quantized.scheme import (
    FLOATS,
    WHOLE,
    Block,
    Scheme,
    StoredWeight,
    Typical,
    powers_of_two,
    require,
    unpack,
)
from fairlane.errors import StartupError

_FORMATS: Final = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mxfp4-pack-quantized")
_Size = Annotated[int, msgspec.Meta(gt=0)]
_Sizes = Annotated[str, msgspec.Meta(pattern=r"^[1-9]\d*x[1-9]\d*$")]


class _Weights(msgspec.Struct, frozen=True):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[_Size, _Size] | _Sizes | None = None
    actorder: str | bool | None = None

    def check(self) -> None:
        require("type", self.type, "int", "float")
        require("num_bits", self.num_bits, 4, 8)
        require("strategy", self.strategy or "tensor", "tensor", "channel", "group", "block")
        if self.type == "float":
            require("symmetric, for floats,", self.symmetric, True)
        if self.code == Code.FP4:
            require("group_size, for 4-bit floats,", self.group_size, mxfp4.BLOCK_INPUTS)

    @property
    def code(self) -> Code:
        return Code[f"{'INT' if self.type == 'int' else 'FP'}{self.num_bits}"]

    @property
    def has_act_order(self) -> bool:
        """The other orders leave the groups as they were."""
        return self.actorder in (True, "group", "dynamic")

    @property
    def block(self) -> Block:
        if isinstance(self.block_structure, str):
            height, width = self.block_structure.split("x")
            return int(height), int(width)
        if self.block_structure:
            return self.block_structure
        if self.group_size and self.group_size > 0:
            return 1, self.group_size
        return (1, WHOLE) if self.strategy == "channel" or self.group_size == -1 else (WHOLE, WHOLE)


class _Group(msgspec.Struct, frozen=True):
    targets: list[str] = []
    weights: _Weights | None = None
    format: str | None = None


class CompressedTensors(Scheme, frozen=True):
    format: str
    config_groups: dict[str, _Group] | None = None
    moe_sparsity_config: dict[str, Any] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.format != "mixed-precision" and self.has_weights:
            require("format", self.format, *_FORMATS)
        for group in (self.config_groups or {}).values():
            require("format", group.format or _FORMATS[0], *_FORMATS, "dense")
            if group.weights and "Embedding" in group.targets:
                raise StartupError("quantization_config: a quantized Embedding is not supported")
        require("sparsity_config's format", (self.sparsity_config or {}).get("format", "dense"), "dense")
        if (self.transform_config or {}).get("config_groups"):
            raise StartupError("quantization_config: transform_config, which rotates activations, is not supported")
        for kind in self._kinds:
            kind.check()
        require("moe_sparsity_config", self.moe_sparsity_config or None, None)

    @property
    def has_weights(self) -> bool:
        return bool(self._kinds)

    @property
    def _kinds(self) -> list[_Weights]:
        return [group.weights for group in (self.config_groups or {}).values() if group.weights]

    @property
    def typical(self) -> Typical:
        kind = max(self._kinds, key=lambda each: each.num_bits)
        return Typical(kind.code, kind.block[1], not kind.symmetric, kind.has_act_order)

    def read(self, stored: StoredWeight) -> GroupedWeight | None:
        if not (stored.has("_scale") or stored.has("_packed")):
            return None
        code, codes = self._codes(stored)
        if code == Code.FP4:
            scales = powers_of_two(stored.get("_scale", (torch.uint8, torch.float8_e8m0fnu)))
        else:
            scales = stored.get("_scale", FLOATS)
        block = stored.find_block("_scale", scales, [kind.block for kind in self._kinds])
        zeros = None
        if code.zero and stored.has("_zero_point"):
            zeros = stored.by_output(_zeros(stored, code, scales), block)
        elif code.zero and not any(kind.symmetric for kind in self._kinds):
            raise StartupError(f"{stored.name}_zero_point is missing, though quantization_config is not symmetric")
        has_act_order = all(kind.has_act_order for kind in self._kinds if kind.block == block)
        groups = stored.groups("_g_idx", block, has_act_order=has_act_order)
        return GroupedWeight(code, codes, stored.by_output(scales, block), groups, zeros)

    def _codes(self, stored: StoredWeight) -> tuple[Code, Tensor]:
        if not stored.has("_packed"):
            numbers = stored.get("", (torch.int8, torch.float8_e4m3fn), stored.outputs, stored.inputs)
            codes = numbers.view(torch.uint8)
            return (Code.INT8, codes ^ 0x80) if numbers.dtype == torch.int8 else (Code.FP8, codes)
        words = stored.get("_packed", (torch.int32, torch.uint8))
        packed = [kind.code for kind in self._kinds if (kind.type == "int") == (words.dtype == torch.int32)]
        shapes = {(stored.outputs, -(-stored.inputs * code.bits // (8 * words.itemsize))): code for code in packed}
        if (code := shapes.get((len(words), words.shape[-1]) if words.dim() == 2 else (0, 0))) is None:
            raise stored.misshapen(
                "_packed", words, " or ".join(str(list(shape)) for shape in shapes) or "another type"
            )
        return code, unpack(words, code.bits)[:, : stored.inputs]


def _zeros(stored: StoredWeight, code: Code, scales: Tensor) -> Tensor:
    zeros = stored.get("_zero_point", (torch.int8, torch.int32))
    if zeros.dtype == torch.int8 and zeros.numel() == scales.numel():
        return (zeros.to(torch.int16) + code.zero).to(torch.uint8)
    words = stored.get(
        "_zero_point", [torch.int32], -(-stored.outputs * code.bits // 32), scales.numel() // stored.outputs
    )
    return unpack(words.T, code.bits)[:, : stored.outputs].T
