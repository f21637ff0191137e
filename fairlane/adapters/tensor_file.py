"""The safetensors format: a length, a JSON header, and the tensors' bytes with no gap.

The safetensors library maps a whole file and cannot give numpy a bfloat16, so the header is read and written here.
"""

import math
import os
from collections.abc import Mapping
from typing import Annotated, BinaryIO, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta, Struct

from fairlane.adapters.errors import BadAdapter, quoted

ITEM_BYTES = {"F32": 4, "F16": 2, "BF16": 2}

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 2 << 20  # over 10,000 tensors
_METADATA = "__metadata__"
_SEND_WEIGHTS = "Send adapter_model.safetensors."

_Count = Annotated[int, Meta(ge=0, le=1 << 62)]


class _Entry(Struct):
    dtype: str
    shape: Annotated[tuple[_Count, ...], Meta(max_length=8)]
    data_offsets: tuple[_Count, _Count]


class Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    start: int = 0  # in its file

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


def read_header(file: BinaryIO) -> dict[str, Tensor]:
    file_bytes = os.fstat(file.fileno()).st_size
    head = file.read(64)
    header_bytes = int.from_bytes(head[:_LENGTH_BYTES], "little")
    if head[_LENGTH_BYTES : _LENGTH_BYTES + 1] != b"{" or header_bytes >> 32:
        raise BadAdapter("weights", _what_it_is(head))
    if header_bytes > _MAX_HEADER_BYTES:
        raise _damaged(f"its header is longer than {_MAX_HEADER_BYTES:,} bytes")
    data_start = _LENGTH_BYTES + header_bytes
    if data_start > file_bytes:
        raise _damaged("it ends inside its header")
    file.seek(_LENGTH_BYTES)
    entries = _decode(file.read(header_bytes))
    _check_offsets(entries, file_bytes - data_start)
    return {name: Tensor(each.dtype, each.shape, data_start + each.data_offsets[0]) for name, each in entries.items()}


def encode_header(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> bytes:
    """With its length, for a file that has the tensors in this order."""
    entries: dict[str, object] = {_METADATA: metadata}
    offset = 0
    for name, tensor in tensors.items():
        entries[name] = _Entry(tensor.dtype, tensor.shape, (offset, offset + tensor.size_bytes))
        offset += tensor.size_bytes
    header = msgspec.json.encode(entries)
    header += b" " * (-len(header) % _LENGTH_BYTES)
    return len(header).to_bytes(_LENGTH_BYTES, "little") + header


def largest_magnitude(data: bytes, dtype: str) -> float:
    """NaN if there is one. Without its sign, a float's bits sort as its value does, with NaN above infinity."""
    item_bytes = ITEM_BYTES[dtype]
    without_sign = (1 << (8 * item_bytes - 1)) - 1
    bits = int((np.frombuffer(data, f"<u{item_bytes}") & without_sign).max())
    if dtype == "F16":
        return float(np.uint16(bits).view(np.float16))
    return float(np.uint32(bits << 16 if dtype == "BF16" else bits).view(np.float32))


def _what_it_is(head: bytes) -> str:
    if not head:
        return f"weights is empty. {_SEND_WEIGHTS}"
    if head.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
        return (
            "weights is a pickle or a zip archive, such as adapter_model.bin, and only safetensors is accepted. "
            "Save the adapter with save_pretrained(..., safe_serialization=True), and send adapter_model.safetensors."
        )
    if head.startswith(b"version https://git-lfs"):
        return "weights is a Git LFS pointer, and not the file itself. Run `git lfs pull`, and send the file again."
    return f"weights is not a safetensors file. {_SEND_WEIGHTS}"


def _decode(header: bytes) -> dict[str, _Entry]:
    try:
        entries = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
        return {name: msgspec.json.decode(raw, type=_Entry) for name, raw in entries.items() if name != _METADATA}
    except (ValueError, RecursionError) as error:
        raise _damaged("its header cannot be read") from error


def _check_offsets(entries: Mapping[str, _Entry], data_bytes: int) -> None:
    expected_start = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        start, end = entry.data_offsets
        is_float = entry.dtype in ITEM_BYTES  # any other is refused later, by name
        size_bytes = Tensor(entry.dtype, entry.shape).size_bytes if is_float else abs(end - start)
        if (start, end) != (expected_start, expected_start + size_bytes):
            raise _damaged(f"the offsets of {quoted(name)} do not fit its shape and the tensor before it")
        expected_start = end
    if expected_start != data_bytes:
        raise _damaged(f"its header describes {expected_start:,} bytes of tensors, and it has {data_bytes:,}")


def _damaged(problem: str) -> BadAdapter:
    return BadAdapter("weights", f"weights is not a whole safetensors file: {problem}. {_SEND_WEIGHTS}")
