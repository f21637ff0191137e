"""The routes of completions, models and schema checks."""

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
from fairlane.gateway.inference.call import Document
from fairlane.gateway.inference.endpoint import InferenceEndpoint
from fairlane.gateway.inference.tools import to_schema
from fairlane.gateway.openai.adapter.call import parse_call
from fairlane.gateway.openai.protocol import CHAT_PATH, COMPLETIONS_PATH
from fairlane.gateway.openai.protocol_tools import SchemaCheckRequest
from fairlane.gateway.pipeline.pipeline import Pipeline
from fairlane.grammar.spec import GrammarError


@dataclass(frozen=True)
class OpenAIRoutes:
    endpoint: InferenceEndpoint
    bodies: BodyReader
    pipeline: Pipeline

    def routes(self, guard: Guard, any_scope: Guard) -> list[Route]:
        return [
            *(self.endpoint.route(path, partial(parse_call, path)) for path in (CHAT_PATH, COMPLETIONS_PATH)),
            guarded_route(any_scope, "/v1/models", None, GET=self._list_models),
            guarded_route(any_scope, "/v1/models/{model:path}", None, GET=self._get_model),
            guarded_route(guard, "/v1/schemas/check", None, POST=self._check_schema),
        ]

    async def _list_models(self, request: Request) -> Response:
        models = [self._model_document()] if caller_of(request).may_use(self.pipeline.model.name) else []
        return json_response({"object": "list", "data": models})

    async def _get_model(self, request: Request) -> Response:
        caller = caller_of(request)
        self.pipeline.model.require_access(caller.tenant, caller.key)
        self.pipeline.model.require(request.path_params["model"])
        return json_response(self._model_document())

    def _model_document(self) -> Document:
        model = self.pipeline.model
        return {
            "id": model.name,
            "object": "model",
            "created": model.created_at,
            "owned_by": "fairlane",
            "max_model_len": model.context_tokens,
        }

    async def _check_schema(self, request: Request) -> Response:
        tenant_id = caller_of(request).tenant.id
        with self.pipeline.queues.reserve(tenant_id):
            body = await self.bodies.read_as(request, SchemaCheckRequest)
            schema = to_schema("schema", body.schema, strict=True)
            instances = msgspec.json.encode(body.instances)
            try:
                accepted = await self.pipeline.structured_output.check_schema(tenant_id, schema, instances)
            except GrammarError as error:
                refused = [False] * len(body.instances)
                return json_response({"enforceable": False, "problems": error.problems, "accepted": refused})
        return json_response({"enforceable": True, "problems": [], "accepted": accepted})
