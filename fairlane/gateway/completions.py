"""The two completion routes: authenticate, parse, tokenize, generate, record, reply."""

import asyncio
import time
from collections.abc import Coroutine, Iterable
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from fairlane.gateway import wire
from fairlane.gateway.admission import Terms, admit, choose_tier, refuse_early
from fairlane.gateway.body import read_body, read_fields
from fairlane.gateway.choice import Update
from fairlane.gateway.errors import ApiError, invalid, json_response
from fairlane.gateway.generation import Generation
from fairlane.gateway.job import Job, chat_job, text_job
from fairlane.gateway.output import Output, prepare_output, read_spec
from fairlane.gateway.refusals import rate_headers
from fairlane.gateway.replies import ChatFormat, Document, ReplyFormat, TextFormat
from fairlane.gateway.services import Services, services_of

_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}
# A stream's headers wait this long for its first text, so that the engine's refusals can still be HTTP errors.
_HEADERS_WAIT_S = 1.0


class Completions:
    """A plain ASGI endpoint, because it must watch for a hang-up from the end of the body to the end of the reply."""

    def __init__(self, *, chat: bool) -> None:
        self._chat = chat

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        arrived_at, arrived_s, request = time.time(), time.monotonic(), Request(scope, receive)
        services = services_of(request)
        key, tenant = await services.authenticate(request)
        # The first place is held while the body is read, so the tenant's limit bounds that memory too.
        with services.dispatcher.places(tenant.id, 1):
            body, choices = self._parse(read_fields(await read_body(request, services.settings)), services)
            within_ms = wire.deadline_ms(body, request.headers.get("x-deadline-ms"))
            deadline_s = within_ms and arrived_s + within_ms / 1000
            tier = choose_tier(body.service_tier, tenant)
            terms = Terms(request.state.request_id, key, tenant, tier, arrived_at, deadline_s)
            await refuse_early(services, tenant)
            with services.dispatcher.places(tenant.id, choices - 1):
                await _serve(request, send, body, terms)

    def _parse(self, fields: Document, services: Services) -> tuple[wire.ChatBody | wire.TextBody, int]:
        body = wire.parse_chat(fields) if self._chat else wire.parse_text(fields)
        services.model.require(body.model)
        prompts = len(body.prompts()) if isinstance(body, wire.TextBody) else 1
        if prompts * body.n > (limit := min(services.settings.max_choices, services.settings.max_tenant_queue_depth)):
            asked = f"n {body.n}" + (f" times {prompts} prompts" if prompts > 1 else "")
            param = "prompt" if prompts > limit else "n"
            raise invalid(param, f"{asked} exceeds this server's {limit} choices a request")
        if not services.dispatcher.engine.healthy:
            raise ApiError(503, "The engine is not running", code="engine_unavailable")
        return body, prompts * body.n


async def _serve(request: Request, send: Send, body: wire.ChatBody | wire.TextBody, terms: Terms) -> None:
    services, hang_up = services_of(request), asyncio.create_task(_hang_up(request.receive))
    try:
        job, output = await _unless(hang_up, _prepare(body, terms.tenant.id, services))
        lease, grant = await admit(services, terms, job)
        generation, reply = Generation(services, terms, job, output, lease), _format(body, terms, services)
        generation.start(grant.tokens)
        hang_up.add_done_callback(lambda task: None if task.cancelled() else generation.cancel())
        headers = rate_headers(grant.standing) | output.headers
        if body.stream:
            await _stream(generation, reply, send, headers, services.settings.keep_alive_interval)
        else:
            await json_response(await _gather(generation, reply), 200, headers)(request.scope, request.receive, send)
    finally:
        hang_up.cancel()


async def _prepare(body: wire.ChatBody | wire.TextBody, tenant: str, services: Services) -> tuple[Job, Output]:
    model, spec = services.model, read_spec(body, services.model.call_format)
    async with services.dispatcher.tokenizing[tenant]:
        job = await (chat_job(body, model) if isinstance(body, wire.ChatBody) else text_job(body, model))
    spec = msgspec.structs.replace(spec, thinking=job.thinking)
    return job, await prepare_output(spec, len(job.prompts) * job.choices_each, tenant, services)


def _format(body: wire.ChatBody | wire.TextBody, terms: Terms, services: Services) -> ReplyFormat:
    kind, logprobs = (
        (ChatFormat, body.logprobs) if isinstance(body, wire.ChatBody) else (TextFormat, body.logprobs is not None)
    )
    return kind(terms.request_id, services.model, terms.tier, logprobs=logprobs, include_usage=body.includes_usage)


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _unless(hang_up: asyncio.Task[None], work: Coroutine[Any, Any, tuple[Job, Output]]) -> tuple[Job, Output]:
    task = asyncio.create_task(work)
    hang_up.add_done_callback(lambda _: task.cancel())
    try:
        return await task
    except asyncio.CancelledError:
        if hang_up.done():
            raise ClientDisconnect from None
        raise


async def _gather(generation: Generation, reply: ReplyFormat) -> Document:
    try:
        while generation.running:
            for update in await generation.updates():
                reply.collect(update)
    finally:
        usage = await generation.settle()
    return reply.whole(usage)


async def _stream(
    generation: Generation, reply: ReplyFormat, send: Send, headers: dict[str, str], keep_alive_s: float
) -> None:
    opened = False

    async def write(data: bytes, *, more: bool = True) -> None:
        nonlocal opened
        if not opened:
            opened, data = True, events(reply.opening(generation.choice_count)) + data
            raw_headers = [(name.encode(), value.encode()) for name, value in (_STREAM_HEADERS | headers).items()]
            await send({"type": "http.response.start", "status": 200, "headers": raw_headers})
        await send({"type": "http.response.body", "body": data, "more_body": more})

    updates: list[Update] = []
    try:
        while generation.running:
            updates = await generation.updates(keep_alive_s if opened else min(keep_alive_s, _HEADERS_WAIT_S))
            if generation.running:  # the last ones wait until the ledger has the request
                await write(events(map(reply.chunk, updates)) or b": keep-alive\n\n")
    finally:
        usage = await generation.settle()
    await write(events([*map(reply.chunk, updates), *reply.closing(usage)]) + b"data: [DONE]\n\n", more=False)


def events(documents: Iterable[Document]) -> bytes:
    return b"".join([b"data: %b\n\n" % msgspec.json.encode(document) for document in documents])
