"""Rank 0's orders to the other ranks, as bytes. Only it embeds and samples, so no tenant's tokens are in a plan."""

from array import array
from typing import ClassVar

import msgspec

from fairlane.engine.step_plan import Chunk, NewRequestData, Scoring, StateSlots, StepPlan
from fairlane.engine_api import SamplingParams

# Row, start, length, pages, samples, is new, drafts, the scored tokens' offset and number, state, and adapter slot.
_WireChunk = tuple[int, int, int, bytes, bool, bool, int, int, int, StateSlots | None, int | None]
_SAMPLING = SamplingParams(max_tokens=1)


class _WirePlan(msgspec.Struct, tag=True):
    chunks: list[_WireChunk]
    is_eager: bool
    is_shifted: bool


class SlotChange(msgspec.Struct, frozen=True, tag=True):
    """Puts a piece of an adapter that the ranks have read into a slot."""

    slot: int
    ticket: int | None  # None clears the slot
    is_last: bool = True


class PageExport(msgspec.Struct, frozen=True, tag=True):
    """Sends rank 0 the rank's part of these KV pages."""

    pages: list[int]


class PageSize(msgspec.Struct, frozen=True, tag=True):
    """Sends rank 0 the size of the rank's part of a KV page, in bytes."""

    REPLY_BYTES: ClassVar[int] = 8


class PageLoad(msgspec.Struct, frozen=True, tag=True):
    pages: list[int]
    contents: list[memoryview]  # the rank's part of each


Order = StepPlan | SlotChange | PageSize | PageExport | PageLoad

_DECODER = msgspec.msgpack.Decoder(_WirePlan | SlotChange | PageSize | PageExport | PageLoad)


def encode(order: Order) -> bytes:
    if isinstance(order, StepPlan):
        chunks = [_to_wire(chunk) for chunk in order.chunks]
        return msgspec.msgpack.encode(_WirePlan(chunks, order.is_eager, order.is_shifted))
    return msgspec.msgpack.encode(order)


def decode(data: bytes | bytearray) -> Order:
    message: _WirePlan | Order = _DECODER.decode(data)
    if isinstance(message, _WirePlan):
        chunks = [_from_wire(chunk) for chunk in message.chunks]
        return StepPlan(chunks, is_eager=message.is_eager, is_shifted=message.is_shifted)
    return message


def _to_wire(c: Chunk) -> _WireChunk:
    pages = array("i", c.pages).tobytes()
    offset = c.scoring.offset if c.scoring else 0
    is_new = bool(c.new_request)
    slot = c.new_request.adapter_slot if c.new_request else None
    return c.row, c.start, len(c.tokens), pages, c.samples, is_new, c.drafts, offset, c.scored_tokens, c.state, slot


def _from_wire(wire: _WireChunk) -> Chunk:
    row, start, length, pages, samples, is_new, drafts, offset, scored_tokens, state, slot = wire
    scoring = Scoring(offset, [0] * scored_tokens, 0) if scored_tokens else None
    new_request = NewRequestData(_SAMPLING, (), (), adapter_slot=slot) if is_new else None
    return Chunk(row, start, [0] * length, array("i", pages), samples, new_request, drafts, scoring, state)
