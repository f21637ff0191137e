"""The routes of completions, embeddings, reranking, models and schema checks."""

from dataclasses import dataclass
from functools import partial

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fairlane.gateway.auth import caller_of
from fairlane.gateway.http.body import BodyReader
from fairlane.gateway.http.responses import json_response
from fairlane.gateway.http.routing import Guard, guarded_route
from fairlane.gateway.inference.call import Delivery, Document
from fairlane.gateway.inference.endpoint import InferenceEndpoint, request_context
from fairlane.gateway.inference.tools import to_schema
from fairlane.gateway.openai.adapter.call import parse_call
from fairlane.gateway.openai.pooling.calls import POOLING_PARSERS
from fairlane.gateway.openai.protocol import CHAT_PATH, COMPLETIONS_PATH
from fairlane.gateway.openai.protocol_tools import SchemaCheckRequest
from fairlane.gateway.pipeline.generative_model import GenerativeModel
from fairlane.gateway.pipeline.offers import Offer
from fairlane.gateway.pipeline.pipeline import Pipeline
from fairlane.gateway.pipeline.router import Wanted
from fairlane.grammar.spec import GrammarError


@dataclass(frozen=True)
class OpenAIRoutes:
    endpoint: InferenceEndpoint
    bodies: BodyReader
    pipeline: Pipeline

    def routes(self, guard: Guard, any_scope: Guard) -> list[Route]:
        return [
            *(self.endpoint.route(path, partial(parse_call, path)) for path in (CHAT_PATH, COMPLETIONS_PATH)),
            *(self.endpoint.route(path, parse) for path, parse in POOLING_PARSERS.items()),
            guarded_route(any_scope, "/v1/models", None, GET=self._list_models),
            guarded_route(any_scope, "/v1/models/{model:path}", None, GET=self._get_model),
            guarded_route(guard, "/v1/schemas/check", None, POST=self._check_schema),
        ]

    async def _list_models(self, request: Request) -> Response:
        caller = caller_of(request)
        offers = await self.pipeline.offers.all(caller.tenant, caller.key)
        return json_response({"object": "list", "data": list(map(_model_document, offers))})

    async def _get_model(self, request: Request) -> Response:
        caller = caller_of(request)
        offer = await self.pipeline.offers.require(request.path_params["model"], caller.tenant, caller.key)
        return json_response(_model_document(offer))

    async def _check_schema(self, request: Request) -> Response:
        caller = caller_of(request)
        tenant_id = caller.tenant.id
        with self.pipeline.queues.reserve(tenant_id):
            body = await self.bodies.read_as(request, SchemaCheckRequest)
            schema = to_schema("schema", body.schema, strict=True)
            instances = msgspec.json.encode(body.instances)
            wanted = Wanted(self.pipeline.offers.default_name(caller.tenant, caller.key), GenerativeModel)
            try:
                async with self.pipeline.router.route(wanted, request_context(request, Delivery())) as selection:
                    accepted = await selection.model.structured_output.check_schema(tenant_id, schema, instances)
            except GrammarError as error:
                refused = [False] * len(body.instances)
                return json_response({"enforceable": False, "problems": error.problems, "accepted": refused})
        return json_response({"enforceable": True, "problems": [], "accepted": accepted})


def _model_document(offer: Offer) -> Document:
    document = {"id": offer.name, "object": "model", "created": offer.created_at, "owned_by": "fairlane"}
    parent = {"parent": offer.adapter.model} if offer.adapter else {}
    models = [candidate.model for candidate in offer.candidates]
    abilities = {
        "can_chat": all(isinstance(model, GenerativeModel) and model.served.encoder.template for model in models),
        "takes_adapters": not offer.adapter
        and any(model.name == offer.name and model.capacity.adapter_targets for model in models),
    }
    return document | {"max_model_len": offer.context_tokens, "task": offer.task} | abilities | parent
