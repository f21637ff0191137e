"""Writes a response, whole or as a stream of typed events, and stores it before the client can see it end."""

import itertools
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, TypeVar

from fairlane.gateway.errors import GatewayError
from fairlane.gateway.inference.call import Document, Reply, encode_event
from fairlane.gateway.inference.json_parts import PART_BYTES, encode_in_parts
from fairlane.gateway.openai.adapter.errors import error_document
from fairlane.gateway.openai.responses.output import OutputBuilder
from fairlane.gateway.openai.responses.store import EncodedItems, encode_stored
from fairlane.gateway.pipeline.events import Finished, Output, Started
from fairlane.json_lines import encode_line, escape_line_breaks

_BYTES_PER_TOKEN = 128  # a rough price of encoding it, in bytes of a body
_ERROR_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}  # a response's error has no others of ours

Result = TypeVar("Result")


class Compute(Protocol):
    """Runs work on a thread, if the request is large or the work's own size makes it so."""

    async def __call__(self, work: Callable[[], Result], extra_bytes: int = 0) -> Result: ...


@dataclass(kw_only=True)
class ResponseReply(Reply):
    fixed_fields: bytes  # the response's fields that do not change, as a JSON object
    output: OutputBuilder
    input_items: EncodedItems
    stream: bool
    headers: dict[str, str]
    compute: Compute
    save: Callable[[bytes], Awaitable[None]] | None
    resources: ExitStack
    _sequence: Iterator[int] = field(default_factory=itertools.count, init=False)
    _has_opened: bool = field(default=False, init=False)

    def begin(self, started: Started) -> dict[str, str]:
        return super().begin(started) | self.headers

    def add(self, output: Output) -> bytes:
        events = self.output.add(output.deltas)
        return b"".join(self._encode(events)) if self.stream else b""

    async def end(self, finished: Finished) -> Iterator[bytes]:
        events = self.output.add(finished.deltas) + self.output.close()
        extra_bytes = _BYTES_PER_TOKEN * finished.usage.completion_tokens
        document, stored = await self.compute(partial(self._finish, finished), extra_bytes)
        if self.save:
            await self.save(stored)
        if not self.stream:
            return in_parts([document])
        return in_parts(self._last_events(events, document))

    def keep_alive(self) -> bytes:
        return b"".join(self._encode([])) or super().keep_alive()

    def fail(self, error: GatewayError) -> bytes:
        """OpenAI's SDKs raise at an event that has an `error`. Codex passes over that, and reads `response.failed`."""
        details = error_document(error)
        event = {"type": "error", "code": error.code, "message": error.message, "param": error.param, **details}
        summary = {"code": _ERROR_CODES.get(error.status, "server_error"), "message": error.message}
        failed = self._response_event("failed", self._document("failed", error=summary))
        return b"".join([*self._encode([event]), *failed])

    def close(self) -> None:
        self.resources.close()

    def _finish(self, finished: Finished) -> tuple[bytes, bytes]:
        """The response as JSON, and what to store."""
        status = self.output.status
        items = self.output.items
        outcome = {"output": [item.document() for item in items], "usage": _usage(finished)} | finished.notices
        if status == "completed":
            document = self._document(status, **outcome, completed_at=int(time.time()))
        else:
            document = self._document(status, **outcome, incomplete_details={"reason": "max_output_tokens"})
        if not self.save:
            return document, b""
        output_items = {item.id: encode_line(item.document(with_logprobs=False)) for item in items}
        return document, encode_stored(document, self.input_items, output_items)

    def _document(self, status: str, **outcome: Any) -> bytes:
        unset = dict.fromkeys(("completed_at", "error", "incomplete_details", "usage"))
        first, *rest = _json_parts({"status": status, "output": [], **unset} | outcome)
        return b"".join([self.fixed_fields[:-1], b",", first[1:], *rest])

    def _last_events(self, events: list[Document], document: bytes) -> Iterator[bytes]:
        yield from self._encode(events)
        yield from self._response_event(self.output.status, document)

    def _encode(self, events: Iterable[Document]) -> Iterator[bytes]:
        """The stream's opening events go first, if they have not gone yet."""
        if not self._has_opened:
            self._has_opened = True
            document = self._document("in_progress")
            yield from self._response_event("created", document)
            yield from self._response_event("in_progress", document)
        for event in events:
            event["sequence_number"] = next(self._sequence)
            if event["type"].endswith(".done"):  # it repeats all of an item
                yield b"event: %b\ndata: " % event["type"].encode()
                yield from _json_parts(event)
                yield b"\n\n"
            else:
                yield encode_event(event, event["type"])

    def _response_event(self, name: str, document: bytes) -> Iterator[bytes]:
        kind = b"response." + name.encode()
        yield b'event: %b\ndata: {"type":"%b","sequence_number":%d,"response":' % (kind, kind, next(self._sequence))
        yield document
        yield b"}\n\n"


def in_parts(pieces: Iterable[bytes | memoryview]) -> Iterator[bytes]:
    """Joins small pieces and cuts large ones, so that each write is worth making and none stalls the event loop."""
    part = b""
    for piece in pieces:
        for start in range(0, len(piece), PART_BYTES):
            if len(part) >= PART_BYTES:
                yield part
                part = b""
            part += piece[start : start + PART_BYTES]
    yield part


def _json_parts(document: Document) -> Iterator[bytes]:
    return map(escape_line_breaks, encode_in_parts(document))


def _usage(finished: Finished) -> Document:
    usage = finished.usage
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": finished.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
