"""What a quantization_config says of a checkpoint, and the tensors that stand for one of its matrices."""

import json
from collections.abc import Callable, Collection, Container, Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

import msgspec
import torch
from torch import Tensor

from fairlane.engine.backends.grouped import UNIT_SIZES, Code, GroupedWeight, even_groups
from fairlane.errors import StartupError

FLOATS: Final = (torch.float32, torch.float16, torch.bfloat16)
WHOLE: Final = 1 << 40  # as a block's height or width

Block = tuple[int, int]  # the outputs and the inputs that share a scale


@dataclass(frozen=True)
class StoredWeight:
    """`name` is what the tensor would be called if it were not quantized. Its parts are named after it."""

    name: str
    outputs: int
    inputs: int
    names: Container[str]
    load: Callable[[str, Collection[torch.dtype]], Tensor]
    expert: int | None = None  # if each tensor holds all experts

    def has(self, part: str) -> bool:
        return part_name(self.name, part) in self.names

    def get(self, part: str, dtypes: Collection[torch.dtype], *shape: int) -> Tensor:
        """With no `shape`, any is accepted."""
        tensor = self.load(part_name(self.name, part), dtypes)
        if self.expert is not None:
            if self.expert >= (len(tensor) if tensor.dim() else 0):
                raise self.misshapen(part, tensor, "more experts")
            tensor = tensor[self.expert]
        if shape and tensor.shape != shape:
            raise self.misshapen(part, tensor, str(list(shape)))
        return tensor

    def misshapen(self, part: str, tensor: Tensor, expected: str) -> StartupError:
        name = part_name(self.name, part)
        return StartupError(f"{name} has shape {list(tensor.shape)}, but config.json implies {expected}")

    def find_block(self, part: str, scales: Tensor, blocks: Sequence[Block]) -> Block:
        """Which of the `blocks` these scales are for. A single scale may have any number of dimensions."""
        grids = [[-(-self.outputs // height), -(-self.inputs // width)] for height, width in blocks]
        found = [*scales.shape, 1, 1][:2] if scales.dim() < 3 else None
        if found not in grids:
            raise self.misshapen(part, scales, " or ".join(dict.fromkeys(map(str, grids))))
        return blocks[grids.index(found)]

    def by_output(self, table: Tensor, block: Block) -> Tensor:
        """From a number for each block to [output, group]."""
        return table.reshape(-(-self.outputs // block[0]), -1)[torch.arange(self.outputs) // block[0]]

    def groups(self, part: str, block: Block, *, has_act_order: bool) -> Tensor:
        """Each input's group: from act-order's index, if there is one."""
        even = even_groups(self.inputs, block[1])
        groups = self.get(part, (torch.int32, torch.int64), self.inputs).long() if self.has(part) else None
        if groups is None or (groups == -1).all():  # a placeholder
            if has_act_order and even[-1]:
                raise StartupError(
                    f"{part_name(self.name, part)} is missing or unset, though config.json has act-order"
                )
            return even
        if groups.min() < 0 or groups.max() > even[-1]:
            raise StartupError(f"{part_name(self.name, part)} names groups outside 0 to {int(even[-1])}")
        return groups


def part_name(name: str, part: str) -> str:
    """A part is a suffix, such as _scale, or a tensor beside the weight, such as .qweight."""
    return name.rpartition(".")[0] + part if part.startswith(".") else name + part


class Typical(NamedTuple):
    """What most of a checkpoint's matrices are like, for sizing it and for dummy weights."""

    code: Code
    group_size: int
    has_zeros: bool = False
    has_act_order: bool = False
    only_experts: bool = False

    def bytes_each(self, *, has_compact_scales: bool) -> float:
        """Compact scales are as in the file. Otherwise each output has one for every unit of inputs."""
        if has_compact_scales and not self.code.zero:
            return self.code.bits / 8 + (1 / self.group_size if self.code == Code.FP4 else 0)
        scale_bytes = 4 if self.code == Code.FP8 else 2
        return self.code.bits / 8 + (scale_bytes + int(self.has_zeros)) / min(self.group_size, max(UNIT_SIZES))


class Scheme(msgspec.Struct, frozen=True):
    """A subclass declares the keys that it reads, and refuses in `__post_init__` what it does not understand."""

    quant_method: str

    @property
    def typical(self) -> Typical:
        raise NotImplementedError

    @property
    def has_weights(self) -> bool:
        """If it describes only activations or KV, the checkpoint loads as an unquantized one."""
        return True

    @property
    def name(self) -> str:
        code = self.typical.code.name.lower()
        return (
            self.quant_method
            if code in self.quant_method or "fp4" in self.quant_method
            else f"{self.quant_method} {code}"
        )

    def read(self, stored: StoredWeight) -> GroupedWeight | None:
        """None if this matrix was left unquantized. The tensors tell, so no list of layers is consulted."""
        raise NotImplementedError


def require(key: str, value: object, *supported: object) -> None:
    if value not in supported:
        choices = ", ".join(json.dumps(each) for each in supported)
        raise StartupError(
            f"quantization_config: {key} {json.dumps(value)[:80]} is not supported; supported: {choices}"
        )


def unpack(words: Tensor, bits: int) -> Tensor:
    """Each word of the last dimension as its 4-bit or 8-bit fields, lowest first, in a uint8 each."""
    packed = words.contiguous().view(torch.uint8)
    if bits == 8:
        return packed
    pairs = packed.to(torch.int16)
    return ((pairs << 4).bitwise_or_(pairs)).bitwise_and_(0x0F0F).view(torch.uint8)


def powers_of_two(exponents: Tensor) -> Tensor:
    """From e8m0 bytes, which are a bfloat16's exponent."""
    return (exponents.view(torch.uint8).to(torch.int16) << 7).view(torch.bfloat16)
