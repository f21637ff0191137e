"""A chat or text completion, as the inference endpoint sees it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from fairlane.gateway.errors import GatewayError
from fairlane.gateway.inference.call import Delivery, Document, Reply, encode_event
from fairlane.gateway.openai.adapter.errors import error_document
from fairlane.gateway.openai.adapter.requests import requested_tier, to_generation_request
from fairlane.gateway.openai.adapter.responses import ResponseBuilder, response_builder
from fairlane.gateway.openai.protocol import StreamOptions, parse_request
from fairlane.gateway.pipeline.events import Finished, Output, Started
from fairlane.gateway.pipeline.request import GenerationRequest, RequestContext


@dataclass(frozen=True)
class CompletionCall:
    request: GenerationRequest
    delivery: Delivery
    stream_options: StreamOptions

    async def open(self, context: RequestContext) -> tuple[GenerationRequest, Reply]:
        options = self.stream_options
        builder = response_builder(self.request, context, include_usage=bool(options.include_usage))
        if not self.delivery.stream:
            return self.request, _WholeReply(builder)
        running_usage = bool(options.include_usage and options.continuous_usage_stats)
        return self.request, _StreamedReply(builder, running_usage=running_usage)


def parse_call(path: str, data: bytes) -> CompletionCall:
    body = parse_request(path, data)
    user = body.user or body.safety_identifier
    delivery = Delivery(body.stream, requested_tier(body.service_tier), body.deadline_ms, user, body.prompt_cache_key)
    return CompletionCall(to_generation_request(body), delivery, body.stream_options or StreamOptions())


class _WholeReply(Reply):
    def __init__(self, builder: ResponseBuilder) -> None:
        self._builder = builder

    def begin(self, started: Started) -> dict[str, str]:
        self._builder.begin(started.model)
        return super().begin(started)

    def add(self, output: Output) -> bytes:
        self._builder.add(output.deltas)
        return b""

    async def end(self, finished: Finished) -> Iterator[bytes]:
        self._builder.add(finished.deltas)
        return self._builder.whole_in_parts(finished)


class _StreamedReply(Reply):
    def __init__(self, builder: ResponseBuilder, *, running_usage: bool) -> None:
        self._builder = builder
        self._running_usage = running_usage

    def begin(self, started: Started) -> dict[str, str]:
        self._builder.begin(started.model)
        # They wait for the first output, because load generators time the first chunk as the first token.
        self._first_chunks = self._builder.first_chunks()
        return super().begin(started)

    def add(self, output: Output) -> bytes:
        return _encode(self._chunks(output))

    async def end(self, finished: Finished) -> Iterator[bytes]:
        return iter([_encode([*self._chunks(finished), *self._builder.last_chunks(finished)]) + b"data: [DONE]\n\n"])

    def fail(self, error: GatewayError) -> bytes:
        return encode_event(error_document(error))

    def _chunks(self, output: Output) -> list[Document]:
        chunks = [*self._first_chunks, *map(self._builder.chunk, output.deltas)]
        self._first_chunks = []
        if output.kv_compression:
            chunks = [chunk | output.notices for chunk in chunks]
        return [chunk | {"usage": self._builder.usage(output)} for chunk in chunks] if self._running_usage else chunks


def _encode(chunks: Iterable[Document]) -> bytes:
    return b"".join(map(encode_event, chunks))
