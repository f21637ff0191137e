"""What happens around every request: it gets an id and a tab, its exception becomes a response, and it is recorded."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fairlane.gateway.errors import GatewayError, RequestAborted, as_gateway_error, release_frames, shorten
from fairlane.gateway.observability.recorder import RequestRecorder
from fairlane.gateway.observability.request_stats import RequestStats, TraceNotes
from fairlane.gateway.state import ServerState
from fairlane.throttle import Account, Metered, Tab, Throttle, open_tab

_CLIENT_CLOSED_REQUEST = 499  # nginx's status for it
_PROBES = ("/health", "/ready", "/metrics", "/metrics/vllm")  # recorded only when they fail
_MAX_PROBE_DELAY_S = 0.5  # within the timeouts of load balancers' checks
_MAX_TRACE_HEADER_CHARS = 512  # what W3C Trace Context asks a server to keep

_Failure = tuple[int, Response]  # with its status


@dataclass
class Client:
    """What a connection shares with its requests."""

    account: Account | None = None  # of its latest request, once that is known
    header_s: float = 0.0  # of parsing, that has not been charged yet
    disconnected: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(frozen=True)
class RequestMiddleware:
    app: ASGIApp
    state: ServerState
    throttle: Throttle
    recorder: RequestRecorder
    error_response: Callable[[GatewayError, Request], Response]  # in the format of the request's API

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.state.open_requests += 1
        try:
            with open_tab(self.throttle) as tab:
                await Metered(self._serve(scope, receive, send, tab), tab)
        finally:
            self.state.open_requests -= 1

    async def _serve(self, scope: Scope, receive: Receive, send: Send, tab: Tab) -> None:
        stats = RequestStats(scope["method"])
        if self.recorder.is_tracing:
            stats.trace = TraceNotes(_trace_headers(scope))
        scope["stats"] = stats
        scope["tab"] = tab
        scope["app"] = self  # with an app in the scope, Starlette raises its 404s and 405s instead of writing them

        async def send_with_id(message: Message) -> None:
            if not stats.status:
                stats.status = message["status"]
                await self._hold_back(scope, stats)
                message["headers"] = [*message["headers"], (b"x-request-id", stats.request_id.encode())]
                if self.state.stopping:  # so that the client's next request goes to another replica
                    message["headers"].append((b"connection", b"close"))
            await send(message)

        try:
            if failure := await self._call_app(scope, receive, send_with_id, stats):
                status, response = failure
                if not stats.status:  # a stream that has started writes its own error event
                    await response(scope, receive, send_with_id)
                stats.status = status
        finally:
            stats.route = scope["route"].path if "route" in scope else None  # the path itself may hold a secret
            if not (stats.route in _PROBES and stats.status == 200):
                self.recorder.record(stats)

    async def _call_app(self, scope: Scope, receive: Receive, send: Send, stats: RequestStats) -> _Failure | None:
        """The exception ends here, so that a refusal that is held back keeps none of its request's memory."""
        try:
            with ExitStack() as scope["resources"]:
                await self.app(scope, receive, send)
        except (ClientDisconnect, RequestAborted) as error:
            release_frames(error)
            stats.status = _CLIENT_CLOSED_REQUEST
        except Exception as error:
            failure = (
                _routing_error(scope, error)
                if isinstance(error, HTTPException)
                else as_gateway_error(error, stats.request_id)
            )
            release_frames(error)
            stats.note_error(failure)
            return failure.status, self.error_response(failure, Request(scope))
        return None

    async def _hold_back(self, scope: Scope, stats: RequestStats) -> None:
        """Slows a flood of refusals, or of requests with no key, whose clients would otherwise send again at once."""
        client: Client = scope["state"]["client"]
        if scope.get("is_operator") or (client.account and not 400 <= stats.status < 500):
            return
        client.account = client.account or self.throttle.keyless
        delay_s = client.account.refusal_delay_s()
        if delay_s := min(delay_s, _MAX_PROBE_DELAY_S) if scope["path"] in _PROBES else delay_s:
            with suppress(TimeoutError):
                async with asyncio.timeout(delay_s):
                    await client.disconnected.wait()


def assign_account(request: Request, tenant_id: str) -> Account:
    """From here on the request, and its connection's parsing, are charged to the tenant."""
    account = tab_of(request).assign(tenant_id)
    client: Client = request.state.client
    client.account = account
    account.charge(client.header_s)
    client.header_s = 0.0
    return account


def tab_of(request: Request) -> Tab:
    tab: Tab = request.scope["tab"]
    return tab


def stats_of(request: Request) -> RequestStats:
    stats: RequestStats = request.scope["stats"]
    return stats


def _trace_headers(scope: Scope) -> dict[str, str]:
    headers = Headers(scope=scope)
    values = {name: ",".join(headers.getlist(name)) for name in ("traceparent", "tracestate")}
    return {name: value for name, value in values.items() if 0 < len(value) <= _MAX_TRACE_HEADER_CHARS}


def _routing_error(scope: Scope, error: HTTPException) -> GatewayError:
    path = shorten(scope["path"])
    if error.status_code == 405:
        message = f"{path} does not take the method {scope['method']}. The Allow header lists those that it takes."
        return GatewayError(405, message, code="method_not_allowed", headers=error.headers)
    return GatewayError(404, f"There is no route {scope['method']} {path} on this port.", code="unknown_url")
