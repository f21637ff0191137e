"""A step plan as bytes, for the other ranks. Only rank 0 embeds and samples, so no tenant's tokens are in it."""

from array import array

import msgspec

from fairlane.engine.step_plan import Chunk, NewRequestData, Scoring, StateSlots, StepPlan
from fairlane.engine_api import SamplingParams

# Row, start, length, pages, samples, is new, drafts, the scored tokens' offset and number, state, and adapter slot.
_WireChunk = tuple[int, int, int, bytes, bool, bool, int, int, int, StateSlots | None, int | None]
_SAMPLING = SamplingParams(max_tokens=1)


class SlotChange(msgspec.Struct, frozen=True):
    """Sent in place of a plan: puts a piece of an adapter that the ranks have read into a slot."""

    slot: int
    ticket: int | None  # None clears the slot
    is_last: bool = True


_DECODER = msgspec.msgpack.Decoder(list[_WireChunk] | SlotChange)


def encode(plan: StepPlan) -> bytes:
    return msgspec.msgpack.encode([_to_wire(chunk) for chunk in plan.chunks])


def encode_change(change: SlotChange) -> bytes:
    return msgspec.msgpack.encode(change)


def decode(data: bytes | bytearray) -> StepPlan | SlotChange:
    message = _DECODER.decode(data)
    return message if isinstance(message, SlotChange) else StepPlan([_from_wire(chunk) for chunk in message])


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
