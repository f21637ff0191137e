"""The pairs of number formats, of weights and of their inputs, that the GEMM multiplies, and the sizes that follow.

A matrix's outputs are cut into **panels** and its inputs into **blocks**. A **line** is a panel's weights for 32 bits
of a row's inputs: one float32, or two 16-bit numbers. Each quarter of a block is stored in a **plane** of its own, as
a core reads four distant streams about a fifth faster than one.
"""

from typing import Final, NamedTuple

import torch

from fairlane.engine.backends.cpu.processor import (
    HAS_AMX,
    HAS_BFLOAT16_PAIRS,
    HAS_FLOAT16,
    HAS_INT16_PAIRS,
    HAS_VNNI,
    LANES,
    REGISTERS,
)
from fairlane.engine.backends.cpu.storage import FORMATS
from fairlane.engine.backends.grouped import Code
from fairlane.errors import StartupError

PANEL: Final = 2 * LANES  # outputs
PLANES: Final = 4
MAX_BLOCK_INPUTS: Final = 640
TILE_ROWS: Final = 8 if REGISTERS == 32 else 6
# Up to this many rows, tiles expand compressed weights in registers. For more, a block is expanded once for all.
MAX_COMPRESSED_ROWS: Final = 32 if REGISTERS == 32 else 9
COMPRESSED_TILE_ROWS: Final = 8 if REGISTERS == 32 else 5
AMX_ROWS: Final = 32
AMX_LINES: Final = 16  # that one instruction multiplies

# By Cauchy-Schwarz, blocks of integers with these Euclidean norms have a dot product that fits an int32, even once
# rounding has added to them. A typical number then has about 11 bits, as a float16 does.
MAX_INT16: Final = 32_767
MAX_WEIGHT_NORM: Final = MAX_INT16
MAX_INPUT_NORM: Final = 65_000

# For grouped weights. grouped_packing.py defines the terms.
CHUNK_INPUTS: Final = 32
BYTE_INPUTS: Final = (0, 2, 1, 3)  # so that a word's even bytes are one int16 line, and its odd bytes the next

_BLOCK_COST_INPUTS: Final = 24  # the time to finish a block's sums


class Encoding(NamedTuple):
    weights: torch.dtype
    inputs: torch.dtype
    is_compressed: bool = False  # stored as compression.py says
    code: Code | None = None  # stored as these codes. `weights` is then what the tiles multiply

    @property
    def is_integer(self) -> bool:
        return self.inputs == torch.int16

    @property
    def uses_amx(self) -> bool:
        return HAS_AMX and self.inputs == torch.bfloat16

    @property
    def tile_rows(self) -> int:
        if self.inputs == torch.int8 and REGISTERS == 16 and not HAS_VNNI:  # a mask and a product need registers too
            return TILE_ROWS - 1
        return AMX_ROWS if self.uses_amx else TILE_ROWS

    @property
    def line_inputs(self) -> int:
        return 4 // self.inputs.itemsize

    @property
    def line_bytes(self) -> int:
        return PANEL * self.line_inputs * self.weights.itemsize

    @property
    def stored_line_bytes(self) -> int:
        if self.code is not None:
            return PANEL * self.line_inputs * self.code.bits // 8
        return self.line_bytes * 3 // 4 if self.is_compressed else self.line_bytes

    @property
    def quarter_words(self) -> int:
        """The 32-bit words between two quarters of a row's encoded block."""
        return MAX_BLOCK_INPUTS // PLANES // self.line_inputs

    @property
    def row_words(self) -> int:
        """Of a row's encoded block. The cache line after its quarters holds its scale, or more lines its chunks'."""
        scale_words = 48 if self.inputs == torch.int8 else 16
        return PLANES * self.quarter_words + scale_words

    def block_inputs(self, inputs: int, unit: int = 1) -> int:
        """The size that wastes the least time on padding and on the ends of blocks."""
        step = max(unit, PLANES * (2 * AMX_LINES if self.uses_amx else LANES))
        is_wide = self.code is not None and self.weights == torch.float32  # expanded, it must fit L1
        sizes = range(step, MAX_BLOCK_INPUTS // (2 if is_wide else 1) + 1, step)
        return min(sizes, key=lambda size: -(-inputs // size) * (size + _BLOCK_COST_INPUTS))


# What the tiles multiply. An encoding reaches a kernel as its index here.
ENCODINGS: Final = [
    *(Encoding(dtype, torch.float32) for dtype in FORMATS),
    Encoding(torch.int16, torch.int16),
    Encoding(torch.int8, torch.int16),
    *([Encoding(torch.bfloat16, torch.bfloat16)] if HAS_BFLOAT16_PAIRS else []),
]
INT4_BY_INT8: Final = Encoding(torch.uint8, torch.int8, code=Code.INT4)
COMPRESSED: Final = Encoding(torch.int16, torch.int16, is_compressed=True)
TILE_ENCODINGS: Final = [*ENCODINGS, *([INT4_BY_INT8, COMPRESSED] if HAS_INT16_PAIRS else [])]
COMPRESSED_INDEX: Final = len(ENCODINGS) + 1
EXPANDED_ENCODINGS: Final = [
    *(Encoding(torch.float32, torch.float32, code=code) for code in Code if code != Code.FP8 or HAS_FLOAT16),
    *(Encoding(torch.int16, torch.int16, code=code) for code in Code if code != Code.FP8 and HAS_INT16_PAIRS),
]


def choose_encoding(weights: torch.dtype, activations: torch.dtype) -> Encoding:
    """int8 weights always take int16 inputs. Others take `activations` if they have its precision or less."""
    if weights == torch.int8:
        return Encoding(weights, torch.int16)
    if activations in (torch.int16, torch.int8) and weights.itemsize == 2:
        return Encoding(torch.int16, torch.int16, is_compressed=HAS_INT16_PAIRS and weights == torch.bfloat16)
    return Encoding(weights, activations if activations == weights else torch.float32)


def choose_grouped_encoding(code: Code, activations: torch.dtype) -> Encoding:
    if (code, activations) == (Code.INT4, torch.int8) and HAS_INT16_PAIRS:
        return INT4_BY_INT8
    for dtype in (torch.float32,) if activations == torch.float32 else (torch.int16, torch.float32):
        if (encoding := Encoding(dtype, dtype, code=code)) in EXPANDED_ENCODINGS:
            return encoding
    raise StartupError("this processor cannot convert fp8 weights; use a checkpoint in another format")
