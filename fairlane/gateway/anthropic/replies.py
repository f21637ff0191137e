"""Translates the pipeline's events into a message, whole or as the events of a stream."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from fairlane.gateway.anthropic.errors import error_document
from fairlane.gateway.anthropic.headers import anthropic_headers
from fairlane.gateway.anthropic.signatures import signature
from fairlane.gateway.errors import GatewayError
from fairlane.gateway.inference.call import Document, Reply, encode_event
from fairlane.gateway.inference.json_parts import encode_in_parts
from fairlane.gateway.pipeline.events import Finished, Output, Started
from fairlane.gateway.pipeline.request import GenerationRequest, RequestContext
from fairlane.grammar.json_scanner import close_truncated

# Of the model's reasoning, a reply has the text, a block without the text, or nothing.
ThinkingDisplay = Literal["shown", "omitted", "hidden"]

_Kind = Literal["thinking", "text", "tool_use"]
_DELTA_FIELDS: dict[_Kind, tuple[str, str]] = {  # the delta's type, and the field that has its text
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool_use": ("input_json_delta", "partial_json"),
}


@dataclass
class _Block:
    """Its text stays in pieces, as adding to a string copies it."""

    kind: _Kind
    tool_name: str = ""
    pieces: list[str] = field(default_factory=list)

    def document(self, text: str = "") -> Document:
        if self.kind == "thinking":
            return {"type": "thinking", "thinking": text, "signature": ""}
        if self.kind == "text":
            return {"type": "text", "text": text}
        call_id = f"toolu_{secrets.token_hex(12)}"
        return {"type": "tool_use", "id": call_id, "name": self.tool_name, "input": msgspec.Raw(text or "{}")}


class _MessageReply(Reply):
    def __init__(self, request: GenerationRequest, context: RequestContext, display: ThinkingDisplay) -> None:
        self._model = request.model
        self._max_tokens = request.sampling.max_tokens or 0
        self._stop_sequences = request.sampling.stop or ()
        self._request_id = context.stats.request_id
        self._id = "msg_" + self._request_id
        context.stats.response_id = self._id
        self._tier = "priority" if context.tier == "priority" else "standard"
        self._display = display
        self._blocks: list[_Block] = []

    def begin(self, started: Started) -> dict[str, str]:
        self._model = started.model
        return super().begin(started) | anthropic_headers(self._request_id, started.limit_status)

    def _pieces(self, output: Output) -> Iterator[tuple[_Block | None, str]]:
        """Each piece of new text, with the block that it begins, if any. The caller adds that to `_blocks`."""
        for delta in output.deltas:
            if delta.reasoning and self._display != "hidden":
                yield self._unless_open("thinking"), delta.reasoning
            if delta.text:
                yield self._unless_open("text"), delta.text
            for call in delta.tool_calls.values():
                yield _Block("tool_use", call.name) if call.name else None, call.arguments
        if isinstance(output, Finished) and not self._blocks and self._max_tokens:
            yield _Block("text"), ""  # programs read `content[0]`

    def _unless_open(self, kind: _Kind) -> _Block | None:
        return None if self._blocks and self._blocks[-1].kind == kind else _Block(kind)

    def _signature(self, block: _Block) -> str:
        return signature("".join(block.pieces)) if self._display == "omitted" else signature()

    def _message(self, output: Output) -> Document:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(output) | {"service_tier": self._tier},
            **output.notices,
        }

    def _stop(self, finished: Finished) -> Document:
        (delta,) = finished.deltas
        if delta.finish_reason == "tool_calls":
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if delta.finish_reason == "length":
            is_clamped = finished.usage.completion_tokens < self._max_tokens and not finished.out_of_credit
            return {
                "stop_reason": "model_context_window_exceeded" if is_clamped else "max_tokens",
                "stop_sequence": None,
            }
        if delta.stop_string in self._stop_sequences:  # one of the model's own ends its turn
            return {"stop_reason": "stop_sequence", "stop_sequence": delta.stop_string}
        return {"stop_reason": "end_turn", "stop_sequence": None}


class WholeMessage(_MessageReply):
    def add(self, output: Output) -> bytes:
        for begun, text in self._pieces(output):
            if begun:
                self._blocks.append(begun)
            self._blocks[-1].pieces.append(text)
        return b""

    async def end(self, finished: Finished) -> Iterator[bytes]:
        self.add(finished)
        stop = self._stop(finished)
        if stop["stop_reason"] != "tool_use" and self._blocks and (last := self._blocks[-1]).kind == "tool_use":
            _, whole_values = close_truncated("".join(last.pieces))
            last.pieces = [whole_values]
        return encode_in_parts(self._message(finished) | stop | {"content": map(self._content, self._blocks)})

    def _content(self, block: _Block) -> Document:
        text = "".join(block.pieces)
        if block.kind != "thinking":
            return block.document(text)
        return block.document(text if self._display == "shown" else "") | {"signature": self._signature(block)}


class StreamedMessage(_MessageReply):
    _started = False

    def add(self, output: Output) -> bytes:
        """Thinking that is not shown has no events, so a ping keeps the connection alive."""
        return b"".join(self._events(output)) or self.keep_alive()

    async def end(self, finished: Finished) -> Iterator[bytes]:
        events = [*self._events(finished), *self._close_block()]
        events.append(_event("message_delta", delta=self._stop(finished), usage=_usage(finished), **finished.notices))
        return iter([b"".join([*events, _event("message_stop")])])

    def keep_alive(self) -> bytes:
        return _event("ping")

    def fail(self, error: GatewayError) -> bytes:
        return encode_event(error_document(error, self._request_id), "error")

    def _events(self, output: Output) -> Iterator[bytes]:
        if not self._started:  # it waits for the first output, because only then are the cached tokens known
            self._started = True
            yield _event("message_start", message=self._message(output))
        for begun, text in self._pieces(output):
            if begun:
                yield from self._close_block()
                yield _event("content_block_start", index=len(self._blocks), content_block=begun.document())
                self._blocks.append(begun)
            block = self._blocks[-1]
            if block.kind == "thinking" and self._display == "omitted":
                block.pieces.append(text)
            else:
                delta_type, name = _DELTA_FIELDS[block.kind]
                yield self._delta({"type": delta_type, name: text})

    def _close_block(self) -> Iterator[bytes]:
        if self._blocks:
            if (block := self._blocks[-1]).kind == "thinking":
                yield self._delta({"type": "signature_delta", "signature": self._signature(block)})
            yield _event("content_block_stop", index=len(self._blocks) - 1)

    def _delta(self, delta: Document) -> bytes:
        return _event("content_block_delta", index=len(self._blocks) - 1, delta=delta)


def _event(name: str, **fields: object) -> bytes:
    return encode_event({"type": name, **fields}, name)


def _usage(output: Output) -> Document:
    """The three counts of input add up to the prompt. Writing to the cache costs nothing extra."""
    usage = output.usage
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": output.reasoning_tokens},
    }
