"""Lets pages of the allowed origins call the tenant routes from a browser."""

from collections.abc import Callable, Sequence
from functools import partial

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

_TENANT_PREFIXES = ("/v1/", "/tokenize", "/detokenize", "/version", "/openapi.json")


def with_cors(router: ASGIApp, middleware: Callable[[ASGIApp], ASGIApp], origins: Sequence[str]) -> ASGIApp:
    """A preflight is answered inside `middleware`, which throttles it. Headers are added outside, to errors too."""
    plain = middleware(router)
    if not origins:
        return plain
    cors = partial(
        CORSMiddleware,
        allow_origins=origins,
        allow_methods=["GET", "POST", "PATCH", "DELETE"],
        allow_headers=["*"],
        expose_headers=["*"],
        allow_private_network=True,
    )
    preflights = middleware(cors(router))
    others = cors(plain)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        chosen = preflights if scope["method"] == "OPTIONS" else others
        await (chosen if scope["path"].startswith(_TENANT_PREFIXES) else plain)(scope, receive, send)

    return app
