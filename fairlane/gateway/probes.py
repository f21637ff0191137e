"""The routes that load balancers and Prometheus poll."""

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fairlane.gateway.errors import GatewayError, engine_unavailable, store_unavailable
from fairlane.gateway.http.responses import json_response
from fairlane.gateway.http.routing import Guard, guarded_route
from fairlane.gateway.observability.metrics import Metrics
from fairlane.gateway.observability.vllm_metrics import VllmMetrics
from fairlane.gateway.state import ServerState


def health_routes(state: ServerState) -> list[Route]:
    async def health(request: Request) -> Response:
        if not state.engine.healthy:
            raise engine_unavailable()
        return json_response({"status": "ok"})

    async def ready(request: Request) -> Response:
        if state.stopping:
            raise GatewayError(503, "The server is shutting down.", code="shutting_down")
        if not state.store_writable:
            raise store_unavailable()
        if not state.tasks_are_running:
            raise GatewayError(503, "A background task has failed. See the server's log.", code="task_failed")
        if state.restoring_models:
            raise GatewayError(503, "The server has just started, and is loading its models.", code="model_loading")
        return await health(request)

    return [Route("/health", health), Route("/ready", ready)]


def metrics_route(metrics: Metrics, guard: Guard) -> Route:
    async def scrape(request: Request) -> Response:
        return Response(metrics.render(), headers={"content-type": CONTENT_TYPE_LATEST})

    return guarded_route(guard, "/metrics", None, GET=scrape)


def picker_route(metrics: VllmMetrics) -> Route:
    """It takes no key, as endpoint pickers cannot send one."""

    async def scrape(request: Request) -> Response:
        return Response(metrics.render(), headers={"content-type": CONTENT_TYPE_LATEST})

    return Route("/metrics/vllm", scrape)
