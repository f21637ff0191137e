"""The ASGI application: its routes, request ids, and the turning of exceptions into errors."""

import logging
import secrets
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fairlane.gateway.admin import routes as admin
from fairlane.gateway.completions import Completions, events
from fairlane.gateway.errors import ApiError, json_response, shorten, store_unavailable
from fairlane.gateway.metrics import metrics
from fairlane.gateway.output import check_schema
from fairlane.gateway.served_model import ServedModel
from fairlane.gateway.services import Services, services_of
from fairlane.gateway.usage import USAGE_PARAMETERS, check_query, usage_reply
from fairlane.tenancy.store import StoreUnavailable

logger = logging.getLogger(__name__)


def create_app(services: Services) -> Starlette:
    routes = [
        Route("/v1/chat/completions", Completions(chat=True), methods=["POST"]),
        Route("/v1/completions", Completions(chat=False), methods=["POST"]),
        Route("/v1/models", _list_models),
        Route("/v1/models/{model:path}", _get_model),
        Route("/v1/schemas/check", check_schema, methods=["POST"]),
        Route("/v1/usage", _own_usage),
        Route("/metrics", metrics),
        Route("/health", _health),
        Route("/ready", _health),  # the port is open only between warm-up and shutdown
        *admin.ROUTES,
    ]
    app = Starlette(routes=routes, middleware=[Middleware(_Envelope)], exception_handlers={HTTPException: _no_route})
    app.router.redirect_slashes = False
    app.state.services = services
    return app


async def _list_models(request: Request) -> Response:
    services = services_of(request)
    await services.authenticate(request)
    return json_response({"object": "list", "data": [_show_model(services.model)]})


async def _get_model(request: Request) -> Response:
    services = services_of(request)
    await services.authenticate(request)
    services.model.require(request.path_params["model"])
    return json_response(_show_model(services.model))


def _show_model(model: ServedModel) -> dict[str, Any]:
    return {
        "id": model.name,
        "object": "model",
        "created": model.created_at,
        "owned_by": "fairlane",
        "max_model_len": model.context_tokens,
    }


async def _own_usage(request: Request) -> Response:
    services = services_of(request)
    _, tenant = await services.authenticate(request)
    check_query(request, USAGE_PARAMETERS)
    limits, meter, _ = await services.store.standing(tenant.id)
    remaining = dict.fromkeys(limits.__struct_fields__) | meter.left(limits)
    return await usage_reply(request, services, tenant.id, {"limits": limits, "remaining": remaining})


async def _health(request: Request) -> Response:
    if not services_of(request).dispatcher.engine.healthy:
        raise ApiError(503, "The step loop is stuck or has stopped", code="engine_unavailable")
    return json_response({"status": "ok"})


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{request.method} {shorten(request.scope['path'])} is not a route of this version of Fairlane"
    code = "method_not_allowed" if error.status_code == 405 else "unknown_url"
    return ApiError(error.status_code, message, code=code, headers=error.headers).response()


class _Envelope:
    """Gives every reply an x-request-id, and every failure OpenAI's error shape."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id = scope.setdefault("state", {})["request_id"] = f"req_{secrets.token_hex(16)}"
        started = False

        async def send_with_id(message: Message) -> None:
            nonlocal started
            if not started:
                started = True
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
            return
        except ClientDisconnect:
            return
        except ApiError as error:
            failure = error
        except StoreUnavailable as error:
            logger.error("The store failed in request %s: %s", request_id, error)
            failure = store_unavailable()
        except Exception:
            logger.exception("Request %s failed", request_id)
            failure = ApiError(500, f"The server had an error in request {request_id}", code="internal_error")
        if started:  # only a stream can fail after its headers
            await send({"type": "http.response.body", "body": events([failure.document])})
        else:
            await failure.response()(scope, receive, send_with_id)
