"""Writes the file that `engine_api.Adapter` describes, and checks each value as it is copied."""

import hashlib
import math
import secrets
import struct
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

from fairlane.adapters.errors import BadAdapter
from fairlane.adapters.peft_config import read_config
from fairlane.adapters.peft_weights import LoraModule, check_modules
from fairlane.adapters.tensor_file import ITEM_BYTES, Tensor, encode_header, largest_magnitude, read_header
from fairlane.batches.steps import Steps
from fairlane.engine_api import AdapterTargets

_PIECE_BYTES = 512 << 10
_MAX_MAGNITUDE = 65504.0  # float16's, in which an engine may hold the weights


class Converted(NamedTuple):
    content_hash: str
    rank: int
    size_bytes: int


class _Matrix(NamedTuple):
    name: str
    tensor: Tensor
    scale: float


def convert(
    config: bytes, weights: Path, write: Callable[[bytes], object], targets: AdapterTargets, max_rank: int
) -> Steps[Converted]:
    """Raises BadAdapter, perhaps after it has written a part."""
    options = read_config(config)
    yield
    with weights.open("rb") as file:
        modules = yield from check_modules(read_header(file), options, targets, max_rank)
        digest = hashlib.sha256()
        size_bytes = 0
        for piece in _pieces(file, modules):
            write(piece)
            digest.update(piece)
            size_bytes += len(piece)
            yield
    return Converted(digest.hexdigest(), max(module.rank for module in modules.values()), size_bytes)


def fits(file: BinaryIO, targets: AdapterTargets) -> bool:
    """Whether a model has every module of a converted file, in the same shape. Raises BadAdapter if it is damaged."""
    for name, tensor in read_header(file).items():
        module, _, matrix = name.rpartition(".")
        if module not in targets:
            return False
        outputs, inputs = targets[module]
        if (matrix == "lora_A" and tensor.shape[1:] != (inputs,)) or (
            matrix == "lora_B" and tensor.shape[:1] != (outputs,)
        ):
            return False
    return True


def _pieces(file: BinaryIO, modules: Mapping[str, LoraModule]) -> Iterator[bytes]:
    matrices = [
        _Matrix(f"{name}.{matrix}", tensor, module.scale)
        for name, module in modules.items()
        for matrix, tensor in (("lora_A", module.lora_a), ("lora_B", module.lora_b))
    ]
    matrices.sort(key=lambda matrix: -ITEM_BYTES[matrix.tensor.dtype])  # so that every tensor is aligned
    scales = {f"{name}.scale": Tensor("F32", (1,)) for name in modules}
    # The engine shares memory between equal hashes, so that would tell a tenant what another has uploaded.
    metadata = {"upload": secrets.token_hex(16)}
    yield encode_header(scales | {matrix.name: matrix.tensor for matrix in matrices}, metadata)
    yield b"".join(_encode_scale(name, module.scale) for name, module in modules.items())
    for matrix in matrices:
        file.seek(matrix.tensor.start)
        for offset in range(0, matrix.tensor.size_bytes, _PIECE_BYTES):
            piece = file.read(min(_PIECE_BYTES, matrix.tensor.size_bytes - offset))
            _check_values(matrix, piece)
            yield piece


def _encode_scale(module: str, scale: float) -> bytes:
    if abs(scale) > _MAX_MAGNITUDE:
        message = f"lora_alpha gives {module} the scale {scale:g}, and the highest allowed is {_MAX_MAGNITUDE:g}."
        raise BadAdapter("config", message)
    return struct.pack("<f", scale)


def _check_values(matrix: _Matrix, data: bytes) -> None:
    largest = largest_magnitude(data, matrix.tensor.dtype)
    if not math.isfinite(largest):
        raise BadAdapter("weights", f"{matrix.name} has a value that is not finite (NaN or infinity).")
    if largest * max(1.0, abs(matrix.scale)) > _MAX_MAGNITUDE:
        raise BadAdapter(
            "weights",
            f"{matrix.name} has a value of magnitude {largest:g}, with the scale {matrix.scale:g}. Before and after "
            f"scaling, values must be within float16's range of {_MAX_MAGNITUDE:g}.",
        )
