"""The two completion routes: authenticate, parse, tokenize, generate, record, reply."""

import asyncio
from collections.abc import Coroutine, Iterable
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from fairlane.gateway import wire
from fairlane.gateway.body import read_object
from fairlane.gateway.choice import Update
from fairlane.gateway.errors import ApiError, invalid, json_response, unsupported
from fairlane.gateway.generation import Generation
from fairlane.gateway.job import Job, chat_job, text_job
from fairlane.gateway.replies import ChatFormat, Document, ReplyFormat, TextFormat
from fairlane.gateway.services import Services, services_of

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Completions:
    """A plain ASGI endpoint, because it must watch for a hang-up from the end of the body to the end of the reply."""

    def __init__(self, *, chat: bool) -> None:
        self._chat = chat

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        services = services_of(request)
        key = await services.authenticate(request)
        # The first place is held while the body is read, so the queue's limits bound that memory too.
        with services.dispatcher.places(key.tenant, 1):
            body, choices = self._parse(await read_object(request, services.settings), request, services)
            with services.dispatcher.places(key.tenant, choices - 1):
                hang_up = asyncio.create_task(_hang_up(receive))
                try:
                    job = await _unless(hang_up, _job(body, key.tenant, services))
                    generation = Generation(services, key, request.state.request_id, job)
                    hang_up.add_done_callback(lambda task: None if task.cancelled() else generation.cancel())
                    reply = _format(body, request.state.request_id, services)
                    if body.stream:
                        await _stream(generation, reply, send, services.settings.keep_alive_interval)
                    else:
                        await json_response(await _gather(generation, reply))(scope, receive, send)
                finally:
                    hang_up.cancel()

    def _parse(
        self, fields: Document, request: Request, services: Services
    ) -> tuple[wire.ChatBody | wire.TextBody, int]:
        body = wire.parse_chat(fields) if self._chat else wire.parse_text(fields)
        services.model.require(body.model)
        if "x-deadline-ms" in request.headers:
            raise unsupported("X-Deadline-Ms")
        prompts = len(body.prompts()) if isinstance(body, wire.TextBody) else 1
        if prompts * body.n > (limit := services.settings.max_choices):
            asked = f"n {body.n}" + (f" times {prompts} prompts" if prompts > 1 else "")
            raise invalid(
                "prompt" if prompts > limit else "n", f"{asked} exceeds this server's {limit} choices a request"
            )
        if not services.dispatcher.engine.healthy:
            raise ApiError(503, "The engine is not running", code="engine_unavailable")
        return body, prompts * body.n


async def _job(body: wire.ChatBody | wire.TextBody, tenant: str, services: Services) -> Job:
    async with services.dispatcher.tokenizing[tenant]:
        if isinstance(body, wire.ChatBody):
            return await chat_job(body, services.model)
        return await text_job(body, services.model)


def _format(body: wire.ChatBody | wire.TextBody, request_id: str, services: Services) -> ReplyFormat:
    if isinstance(body, wire.ChatBody):
        return ChatFormat(request_id, services.model, logprobs=body.logprobs, include_usage=body.includes_usage)
    return TextFormat(request_id, services.model, logprobs=body.logprobs is not None, include_usage=body.includes_usage)


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _unless(hang_up: asyncio.Task[None], work: Coroutine[Any, Any, Job]) -> Job:
    task = asyncio.create_task(work)
    await asyncio.wait([task, hang_up], return_when=asyncio.FIRST_COMPLETED)
    if task.cancel():
        raise ClientDisconnect
    return task.result()


async def _gather(generation: Generation, reply: ReplyFormat) -> Document:
    generation.start()
    try:
        while generation.running:
            for update in await generation.updates():
                reply.collect(update)
    finally:
        usage = await generation.settle()
    return reply.whole(usage)


async def _stream(generation: Generation, reply: ReplyFormat, send: Send, keep_alive_s: float) -> None:
    async def write(data: bytes, *, more: bool = True) -> None:
        await send({"type": "http.response.body", "body": data, "more_body": more})

    updates: list[Update] = []
    generation.start()
    try:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await write(events(reply.opening(generation.choice_count)))
        while generation.running:
            updates = await generation.updates(keep_alive_s)
            if generation.running:  # the last ones wait until the ledger has the request
                await write(events(map(reply.chunk, updates)) or b": keep-alive\n\n")
    finally:
        usage = await generation.settle()
    await write(events([*map(reply.chunk, updates), *reply.closing(usage)]) + b"data: [DONE]\n\n", more=False)


def events(documents: Iterable[Document]) -> bytes:
    return b"".join([b"data: %b\n\n" % msgspec.json.encode(document) for document in documents])
