"""GET /openapi.json, made from the tenant routes and their request types, and GET /version."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fairlane import __version__
from fairlane.gateway.account.key_fields import KeyFields, Rotation
from fairlane.gateway.anthropic.protocol import COUNT_TOKENS_PATH, MESSAGES_PATH, CountTokensRequest, MessagesRequest
from fairlane.gateway.batch.batch_routes import NewBatch
from fairlane.gateway.http.responses import json_response
from fairlane.gateway.http.routing import GuardedRoute
from fairlane.gateway.inference.call import DeadlineMs, Document
from fairlane.gateway.inference.idempotency.keyed_requests import MAX_KEY_CHARS
from fairlane.gateway.openai.pooling.protocol import EMBEDDINGS_PATH, RERANK_PATH, EmbeddingsBody, RerankBody
from fairlane.gateway.openai.protocol import CHAT_PATH, COMPLETIONS_PATH, ChatFields, CompletionRequest
from fairlane.gateway.openai.protocol_tools import SchemaCheckRequest
from fairlane.gateway.openai.responses.protocol import INPUT_TOKENS_PATH, RESPONSES_PATH, ResponseRequest
from fairlane.gateway.openai.tokenizer_routes import DetokenizeRequest, TokenizeRequest

_JSON_BODIES: dict[str, Any] = {
    CHAT_PATH: ChatFields,
    COMPLETIONS_PATH: CompletionRequest,
    RESPONSES_PATH: ResponseRequest,
    INPUT_TOKENS_PATH: ResponseRequest,
    MESSAGES_PATH: MessagesRequest,
    COUNT_TOKENS_PATH: CountTokensRequest,
    EMBEDDINGS_PATH: EmbeddingsBody,
    RERANK_PATH: RerankBody,
    "/v1/schemas/check": SchemaCheckRequest,
    "/v1/batches": NewBatch,
    "/v1/keys": KeyFields,
    "/v1/keys/{key_id}": KeyFields,
    "/v1/keys/{key_id}/rotate": Rotation,
    "/tokenize": TokenizeRequest,
    "/detokenize": DetokenizeRequest,
}
_INFERENCE_PATHS = (CHAT_PATH, COMPLETIONS_PATH, RESPONSES_PATH, MESSAGES_PATH, EMBEDDINGS_PATH, RERANK_PATH)
_INFERENCE_HEADERS = {
    "Idempotency-Key": {"type": "string", "minLength": 1, "maxLength": MAX_KEY_CHARS},
    "X-Deadline-Ms": msgspec.json.schema(DeadlineMs),
}
_STRING = {"type": "string"}
_FILE = {"type": "string", "format": "binary"}
_FORMS = {
    "/v1/files": {"purpose": {"const": "batch"}, "file": _FILE},
    "/v1/adapters": {"name": _STRING, "model": _STRING, "config": _FILE, "weights": _FILE},
}
_RESPONSES = {
    "200": {
        "description": "The reply, in the format of the API that the route belongs to. One that was generated from a "
        "compressed KV cache also has `kv_compression`, which names the method."
    },
    "default": {"description": "An error, whose `error.message` names the cause."},
}
_SECURITY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "apiKey": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def description_routes(tenant_routes: Sequence[Route]) -> list[Route]:
    """They need no key."""

    @cache
    def encoded() -> bytes:
        return msgspec.json.encode(describe(tenant_routes, _JSON_BODIES, _FORMS, _RESPONSES))

    async def openapi(request: Request) -> Response:
        return Response(encoded(), media_type="application/json")

    async def version(request: Request) -> Response:
        return json_response({"version": __version__})

    return [Route("/openapi.json", openapi), Route("/version", version)]


def describe(
    routes: Sequence[Route], types: Mapping[str, Any], forms: Mapping[str, Any], responses: Document
) -> Document:
    """`types` and `forms` are the request bodies, by path."""
    references, schemas = msgspec.json.schema_components(types.values(), ref_template="#/components/schemas/{name}")
    bodies = {path: {"application/json": {"schema": each}} for path, each in zip(types, references, strict=True)}
    for path, parts in forms.items():
        bodies[path] = {
            "multipart/form-data": {"schema": {"type": "object", "properties": parts, "required": [*parts]}}
        }
    paths: dict[str, Document] = {}
    for route in routes:
        for method in sorted((route.methods or set()) - {"HEAD"}):
            paths.setdefault(route.path_format, {})[method.lower()] = _operation(route, method, bodies, responses)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Fairlane", "version": __version__},
        "paths": paths,
        "security": [{name: []} for name in _SECURITY_SCHEMES],
        "components": {"schemas": _with_ecma_patterns(schemas), "securitySchemes": _SECURITY_SCHEMES},
    }


def _operation(route: Route, method: str, bodies: Mapping[str, Document], responses: Document) -> Document:
    query = route.query if isinstance(route, GuardedRoute) and method != "POST" else None
    parameters = [
        *({"name": name, "in": "path", "required": True, "schema": _STRING} for name in route.param_convertors),
        *({"name": name, "in": "query", "schema": _STRING} for name in query or ()),
    ]
    if route.path in _INFERENCE_PATHS:
        parameters += ({"name": name, "in": "header", "schema": each} for name, each in _INFERENCE_HEADERS.items())
    operation = {"parameters": parameters, "responses": responses}
    if method in ("POST", "PUT", "PATCH") and route.path in bodies:
        return operation | {"requestBody": {"required": True, "content": bodies[route.path]}}
    return operation


def _with_ecma_patterns(schema: Any) -> Any:
    """The types' patterns are Python's, which anchors with \\A and \\Z."""
    if isinstance(schema, list):
        return [_with_ecma_patterns(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    converted = {name: _with_ecma_patterns(value) for name, value in schema.items()}
    if isinstance(pattern := schema.get("pattern"), str):
        converted["pattern"] = pattern.replace(r"\A", "^").replace(r"\Z", "$")
    return converted
