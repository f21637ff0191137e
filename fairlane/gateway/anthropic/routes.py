"""The routes of messages, token counts and models."""

from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import Scope

from fairlane.gateway.anthropic.call import parse_call
from fairlane.gateway.anthropic.headers import anthropic_headers, rfc3339
from fairlane.gateway.anthropic.protocol import COUNT_TOKENS_PATH, MESSAGES_PATH, CountTokensRequest, parse_request
from fairlane.gateway.anthropic.requests import to_generation_request
from fairlane.gateway.auth import caller_of
from fairlane.gateway.http.body import BodyReader
from fairlane.gateway.http.middleware import stats_of
from fairlane.gateway.http.responses import json_response
from fairlane.gateway.http.routing import Guard, guarded_route
from fairlane.gateway.inference.call import Delivery, Document
from fairlane.gateway.inference.endpoint import InferenceEndpoint, request_context
from fairlane.gateway.pipeline.offers import Offer
from fairlane.gateway.pipeline.pipeline import Pipeline
from fairlane.gateway.pipeline.prompt_limit import PromptLimit, prompt_limit
from fairlane.gateway.pipeline.request import GenerationRequest

_MODELS_PATH = "/v1/models"


def is_anthropic(scope: Scope) -> bool:
    """Whether a request is to this API. Both APIs list models at one path, where only a header tells them apart."""
    path: str = scope["path"] + "/"
    if path.startswith(_MODELS_PATH + "/"):
        return "anthropic-version" in Headers(scope=scope)
    return path.startswith(MESSAGES_PATH + "/")


class _SharedPathRoute(Route):
    """Leaves another API's requests to the routes after it."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        return super().matches(scope) if is_anthropic(scope) else (Match.NONE, {})


@dataclass(frozen=True)
class AnthropicRoutes:
    endpoint: InferenceEndpoint
    bodies: BodyReader
    pipeline: Pipeline

    def routes(self, guard: Guard, any_scope: Guard) -> list[Route]:
        """Mount them before OpenAI's."""
        model_routes = [
            guarded_route(any_scope, _MODELS_PATH, None, GET=self._list_models),
            guarded_route(any_scope, _MODELS_PATH + "/{model:path}", None, GET=self._get_model),
        ]
        return [
            self.endpoint.route(MESSAGES_PATH, parse_call),
            guarded_route(guard, COUNT_TOKENS_PATH, None, POST=self._count_tokens),
            *(_SharedPathRoute(route.path, route.endpoint) for route in model_routes),
        ]

    async def _count_tokens(self, request: Request) -> Response:
        tenant_id = caller_of(request).tenant.id
        with self.pipeline.queues.reserve(tenant_id):
            counted = await self.bodies.read(request, _parse_count)
            tokens, _ = await self.pipeline.tokenize(counted, request_context(request, Delivery()))
        return _response(request, {"input_tokens": len(tokens)})

    async def _list_models(self, request: Request) -> Response:
        caller = caller_of(request)
        offers = [
            offer for offer in await self.pipeline.offers.all(caller.tenant, caller.key) if offer.task == "generate"
        ]
        ends = {"first_id": offers[0].name if offers else None, "last_id": offers[-1].name if offers else None}
        limit = await prompt_limit(self.pipeline.meter, caller.tenant, caller.key)
        return _response(
            request, {"data": [_model_document(offer, limit) for offer in offers], "has_more": False} | ends
        )

    async def _get_model(self, request: Request) -> Response:
        caller = caller_of(request)
        offer = await self.pipeline.offers.require(request.path_params["model"], caller.tenant, caller.key)
        limit = await prompt_limit(self.pipeline.meter, caller.tenant, caller.key)
        return _response(request, _model_document(offer, limit))


def _model_document(offer: Offer, limit: PromptLimit | None) -> Document:
    max_tokens = offer.context_tokens - 1  # prompt and reply share the context
    return {
        "type": "model",
        "id": offer.name,
        "display_name": offer.name,
        "created_at": rfc3339(offer.created_at),
        "lifecycle": "active",
        "max_input_tokens": min(max_tokens, limit.tokens) if limit else max_tokens,
        "max_tokens": max_tokens,
    }


def _parse_count(data: bytes) -> GenerationRequest:
    return to_generation_request(parse_request(data, CountTokensRequest))


def _response(request: Request, document: Document) -> Response:
    return json_response(document, headers=anthropic_headers(stats_of(request).request_id))
