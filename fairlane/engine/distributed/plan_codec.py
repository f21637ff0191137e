"""A step plan as bytes, for the other ranks. Only rank 0 embeds and samples, so no tenant's tokens are in it."""

from array import array

import msgspec

from fairlane.engine.step_plan import Chunk, NewRequestData, Scoring, StateSlots, StepPlan
from fairlane.engine_api import SamplingParams

# Row, start, length, pages, samples, is new, drafts, the offset and number of the scored tokens, and the state.
_WireChunk = tuple[int, int, int, bytes, bool, bool, int, int, int, StateSlots | None]
_DECODER = msgspec.msgpack.Decoder(list[_WireChunk])
_NEW_ROW = NewRequestData(SamplingParams(max_tokens=1), (), ())


def encode(plan: StepPlan) -> bytes:
    return msgspec.msgpack.encode([_to_wire(chunk) for chunk in plan.chunks])


def decode(data: bytes) -> StepPlan:
    return StepPlan([_from_wire(chunk) for chunk in _DECODER.decode(data)])


def _to_wire(c: Chunk) -> _WireChunk:
    pages = array("i", c.pages).tobytes()
    offset = c.scoring.offset if c.scoring else 0
    is_new = bool(c.new_request)
    return c.row, c.start, len(c.tokens), pages, c.samples, is_new, c.drafts, offset, c.scored_tokens, c.state


def _from_wire(wire: _WireChunk) -> Chunk:
    row, start, length, pages, samples, is_new, drafts, offset, scored_tokens, state = wire
    scoring = Scoring(offset, [0] * scored_tokens, 0) if scored_tokens else None
    new_request = _NEW_ROW if is_new else None
    return Chunk(row, start, [0] * length, array("i", pages), samples, new_request, drafts, scoring, state)
