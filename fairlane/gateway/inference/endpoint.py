"""Serves an inference request of any API, so that limits, fairness and bills are the same on every route."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, closing, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
from starlette.requests import Request
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from fairlane.gateway.auth import Authenticator, caller_of
from fairlane.gateway.errors import RequestAborted, as_gateway_error, invalid, shutting_down
from fairlane.gateway.http.body import BodyReader, declared_bytes, watch_disconnect
from fairlane.gateway.http.middleware import stats_of
from fairlane.gateway.http.responses import EventStream, send_json_parts
from fairlane.gateway.inference.call import MAX_DEADLINE_MS, Call, CallParser, DeadlineMs, Delivery, Reply
from fairlane.gateway.inference.client_ids import Retries, as_label, note_client_ids
from fairlane.gateway.inference.idempotency.keyed_requests import (
    KeyedRequest,
    KeyedRequests,
    fingerprint,
    idempotency_key,
)
from fairlane.gateway.pipeline.events import Event, Finished, Output, Started
from fairlane.gateway.pipeline.pipeline import Pipeline
from fairlane.gateway.pipeline.pooling_request import PoolRequest
from fairlane.gateway.pipeline.request import GenerationRequest, RequestContext, allowed_tier
from fairlane.gateway.state import ServerState
from fairlane.gateway.tasks import background

_Watch = AbstractAsyncContextManager[None]  # what may abort a request, for as long as it generates


class _Generation(NamedTuple):
    """A request that the pipeline has admitted."""

    headers: dict[str, str]
    events: AsyncIterator[Event]


@dataclass(frozen=True)
class InferenceEndpoint:
    auth: Authenticator
    bodies: BodyReader
    pipeline: Pipeline
    keyed_requests: KeyedRequests
    state: ServerState
    keep_alive_s: float
    _retries: Retries = field(init=False, default_factory=Retries)

    def route(self, path: str, parse: CallParser) -> Route:
        return Route(path, _AsgiApp(self, parse), methods=["POST"])

    async def serve(self, request: Request, send: Send, parse: CallParser) -> None:
        stats_of(request).is_inference = True
        await self.auth.require_tenant(request, "inference")
        if not self.state.accepting:
            raise shutting_down()
        note_client_ids(request)
        caller = caller_of(request)
        if not (key := idempotency_key(request)):
            await self.pipeline.refuse_early(*caller, declared_bytes(request))
        # The slot is held while the body is read, so that the tenant's queue depth bounds that memory too.
        with self.pipeline.queues.reserve(caller.tenant.id):
            if key:
                await self._serve_keyed(request, send, parse, key)
            else:
                call = await self._read_call(request, parse)
                context = request_context(request, call.delivery)
                await self._answer(call, context, watch_disconnect(request, context.aborted), send)

    async def _read_call(self, request: Request, parse: CallParser) -> Call:
        stats = stats_of(request)
        if stats.retry_count is None:
            return await self.bodies.read(request, parse)
        call, digest = await self._read_with_fingerprint(request, parse)
        self._retries.link(stats, digest)
        return call

    async def _read_with_fingerprint(self, request: Request, parse: CallParser) -> tuple[Call, str]:
        route = request.scope["route"].path
        return await self.bodies.read(request, lambda body: (parse(body), fingerprint(route, body)))

    async def _serve_keyed(self, request: Request, send: Send, parse: CallParser, key: str) -> None:
        """A disconnect does not end the request, and the tenant's limits do not refuse a replay."""
        call, digest = await self._read_with_fingerprint(request, parse)
        context = request_context(request, call.delivery)

        async def answer(record: Send) -> None:
            await self.pipeline.refuse_early(*caller_of(request), declared_bytes(request))
            await self._answer(call, context, nullcontext(), record)

        disconnected = request.state.client.disconnected
        await self.keyed_requests.serve(KeyedRequest(key, digest, context, answer, send, disconnected))

    async def _answer(self, call: Call, context: RequestContext, watch: _Watch, send: Send) -> None:
        asked, reply = await call.open(context)
        with closing(reply):
            deliver = self._stream if call.delivery.stream else self._send_whole
            await deliver(self._generate(asked, context, reply, watch), reply, send, context)

    async def _send_whole(
        self, generation: AbstractAsyncContextManager[_Generation], reply: Reply, send: Send, context: RequestContext
    ) -> None:
        try:
            async with generation as (headers, events):
                finished = await reply.collect(events)
            parts = await reply.end(finished)
        except Exception:
            if context.stats.outcome == "completed":  # the client gets none of what it was billed for
                await self.pipeline.billing.refund(context)
            raise
        await send_json_parts(send, parts, headers)

    @asynccontextmanager
    async def _generate(
        self, asked: GenerationRequest | PoolRequest, context: RequestContext, reply: Reply, watch: _Watch
    ) -> AsyncIterator[_Generation]:
        """Leave it before sending the last byte, or the client's next request could find the slots still taken."""
        async with watch, aclosing(self.pipeline.run(asked, context)) as events:
            started = await anext(events)
            assert isinstance(started, Started)
            yield _Generation(reply.begin(started), events)

    async def _stream(
        self, generation: AbstractAsyncContextManager[_Generation], reply: Reply, send: Send, context: RequestContext
    ) -> None:
        stream = None
        try:
            async with generation as (headers, events):
                stream = EventStream(send, headers)
                async with background(stream.keep_alive(self.keep_alive_s, reply.keep_alive)):
                    while not isinstance(event := await anext(events), Finished):
                        assert isinstance(event, Output)
                        await stream.write(reply.add(event))
            last_parts = await reply.end(event)
        except RequestAborted:
            raise
        except Exception as error:
            failure = as_gateway_error(error, context.stats.request_id)
            if failure.status >= 500 and context.stats.outcome in ("completed", "cancelled"):
                await self.pipeline.billing.refund(context)
            if stream and stream.started:
                await stream.write(reply.fail(failure), more=False)
            raise failure from None
        await stream.end(last_parts)


@dataclass(frozen=True)
class _AsgiApp:
    """Not a Starlette handler, because a request holds its slot until the last byte is sent."""

    endpoint: InferenceEndpoint
    parse: CallParser

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.endpoint.serve(Request(scope, receive), send, self.parse)


def request_context(request: Request, delivery: Delivery) -> RequestContext:
    account, key = caller_of(request)
    tenant = account.tenant
    stats = stats_of(request)
    within_ms = _deadline_ms(delivery.deadline_ms, request.headers.get("x-deadline-ms"))
    stats.tier = allowed_tier(delivery.tier, tenant)
    stats.prompt_cache_key = as_label(delivery.prompt_cache_key) or None
    return RequestContext(
        stats=stats,
        tenant=tenant,
        key_id=key.id,
        tier=stats.tier,
        aborted=asyncio.Event(),
        deadline_s=stats.arrived_s + within_ms / 1000 if within_ms else None,
        key=key,
        price_tables=account.price_tables,
        user=as_label(delivery.user),
    )


def _deadline_ms(in_body: float | None, header: str | None) -> float | None:
    """The sooner of the body's deadline and the X-Deadline-Ms header's."""
    if header is None:
        return in_body
    try:
        in_header: float = msgspec.convert(header, DeadlineMs, strict=False)
    except msgspec.ValidationError as error:
        message = f"X-Deadline-Ms must be a number above 0 and no more than {MAX_DEADLINE_MS:,}."
        raise invalid("X-Deadline-Ms", message) from error
    return min(in_header, in_body or in_header)
