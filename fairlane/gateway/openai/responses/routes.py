"""`/v1/responses`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from fairlane.gateway.auth import caller_of
from fairlane.gateway.errors import invalid, shorten, unsupported
from fairlane.gateway.http.responses import json_response, send_json_parts
from fairlane.gateway.http.routing import Guard, guarded_route, query_choice, query_limit
from fairlane.gateway.inference.endpoint import InferenceEndpoint, request_context
from fairlane.gateway.openai.responses.call import ResponsesAdapter
from fairlane.gateway.openai.responses.protocol import INPUT_TOKENS_PATH, RESPONSES_PATH
from fairlane.gateway.openai.responses.reply import in_parts
from fairlane.gateway.openai.responses.store import StoredResponse


class _LargeJSONResponse(Response):
    def __init__(self, encoded: bytes | memoryview) -> None:
        self._parts: Iterator[bytes] = in_parts([encoded])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send_json_parts(send, self._parts, {})


@dataclass(frozen=True)
class ResponseRoutes:
    endpoint: InferenceEndpoint
    adapter: ResponsesAdapter

    def routes(self, guard: Guard) -> list[Route]:
        route = partial(guarded_route, guard)
        return [
            self.endpoint.route(RESPONSES_PATH, self.adapter.parse),
            route(RESPONSES_PATH, ("all",), DELETE=self._delete_all),
            route(INPUT_TOKENS_PATH, None, POST=self._count_tokens),
            route("/v1/responses/{response_id}", None, GET=self._get, DELETE=self._delete),
            route("/v1/responses/{response_id}/input_items", None, GET=self._list_input),
        ]

    async def _count_tokens(self, request: Request) -> Response:
        pipeline = self.adapter.pipeline
        caller = caller_of(request)
        model = pipeline.offers.default_name(caller.tenant, caller.key)
        with pipeline.queues.reserve(caller.tenant.id):
            call = await self.adapter.bodies.read(request, partial(self.adapter.parse, model=model))
            count = await call.count_tokens(request_context(request, call.delivery))
        return json_response({"object": "response.input_tokens", "input_tokens": count})

    async def _get(self, request: Request) -> Response:
        _check_query(request, ("stream", "include_obfuscation"))
        if request.query_params.get("stream", "false") != "false":
            raise unsupported("stream", "To read a stream again, repeat its request with the same Idempotency-Key.")
        return _LargeJSONResponse((await self._find(request)).document)

    async def _delete(self, request: Request) -> Response:
        _check_query(request, ())
        response_id = request.path_params["response_id"]
        await self.adapter.store.delete(caller_of(request).tenant.id, response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})

    async def _delete_all(self, request: Request) -> Response:
        if request.query_params.get("all") != "true":
            raise invalid("all", "Give a response's id, or all=true to erase every stored response.")
        await self.adapter.store.delete_all(caller_of(request).tenant.id)
        return json_response({"object": "list", "deleted": True})

    async def _list_input(self, request: Request) -> Response:
        _check_query(request, ("after", "limit", "order"))
        limit = query_limit(request, default=20, maximum=100)
        order = query_choice(request, "order", ("desc", "asc"))
        items = (await self._find(request)).input
        ids = list(items if order == "asc" else reversed(items))
        if after := request.query_params.get("after"):
            if after not in items:
                raise invalid("after", "after must be an id from an earlier page.")
            ids = ids[ids.index(after) + 1 :]
        page = ids[:limit]
        document = {
            "object": "list",
            "data": [msgspec.Raw(items[item_id]) for item_id in page],
            "first_id": page[0] if page else "",
            "last_id": page[-1] if page else "",
            "has_more": len(ids) > limit,
        }
        return _LargeJSONResponse(msgspec.json.encode(document))

    async def _find(self, request: Request) -> StoredResponse:
        tenant_id = caller_of(request).tenant.id
        return await self.adapter.store.get(tenant_id, request.path_params["response_id"], request.scope["resources"])


def _check_query(request: Request, allowed: Sequence[str]) -> None:
    """`include` may be repeated, and changes nothing: a stored response has all that it was created with."""
    for name in request.query_params:
        if name not in ("include", "include[]", *allowed):
            raise unsupported(shorten(name))
