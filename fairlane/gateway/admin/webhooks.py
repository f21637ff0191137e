"""Setting webhooks, and seeing what they have been sent."""

import secrets
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import httpx2
import msgspec
from msgspec import Meta, field
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fairlane.gateway.account.keys import NO_STORE
from fairlane.gateway.auth import actor_of
from fairlane.gateway.errors import GatewayError, invalid
from fairlane.gateway.http.body import BodyReader
from fairlane.gateway.http.responses import json_response
from fairlane.gateway.http.routing import Guard, guarded_route, query_limit
from fairlane.gateway.validation import Strict
from fairlane.gateway.webhooks.events import new_message
from fairlane.tenancy.periods import END_OF_TIME_MS
from fairlane.tenancy.records import Message
from fairlane.tenancy.store_api import Selection, Store
from fairlane.tenancy.webhooks import EVENT_TYPES, EventType, Webhook, Webhooks

MAX_WEBHOOKS = 20

_Percent = Annotated[int, Meta(ge=1, le=99)]


class NewWebhook(Strict):
    url: Annotated[str, Meta(max_length=2048)]
    events: Annotated[list[EventType], Meta(min_length=1, max_length=16)] = field(
        default_factory=lambda: [*EVENT_TYPES]
    )
    thresholds: Annotated[list[_Percent], Meta(min_length=1, max_length=10)] = field(default_factory=lambda: [80])


@dataclass(frozen=True)
class WebhookRoutes:
    bodies: BodyReader
    store: Store
    webhooks: Webhooks

    def routes(self, guard: Guard) -> list[Route]:
        route = partial(guarded_route, guard)
        return [
            route("/admin/webhooks", POST=self._create, GET=self._list),
            route("/admin/webhooks/{webhook_id}", DELETE=self._delete),
            route("/admin/webhooks/{webhook_id}/messages", ("limit",), GET=self._messages),
            route("/admin/webhooks/{webhook_id}/test", POST=self._test),
        ]

    async def _create(self, request: Request) -> Response:
        body = await self.bodies.read_as(request, NewWebhook)
        if not _is_web_address(url := body.url.strip()):
            raise invalid("url", "url must begin with https:// or http://, and name a host.")
        if len(await self.webhooks.all()) >= MAX_WEBHOOKS:
            raise invalid("url", f"A server may have {MAX_WEBHOOKS} webhooks. Delete one first.")
        latest = await self.store.ledger.records(None, None, 1, Selection(newest_first=True))
        events = [each for each in EVENT_TYPES if each in body.events]
        cursor = latest[0].cursor if latest else None
        webhook = await self.webhooks.add(url, events, sorted(set(body.thresholds)), cursor, actor_of(request))
        return json_response(_document(webhook) | {"secret": webhook.secret}, 201, NO_STORE)

    async def _list(self, request: Request) -> Response:
        return json_response({"object": "list", "data": list(map(_document, await self.webhooks.all()))})

    async def _delete(self, request: Request) -> Response:
        webhook = await self._find(request)
        await self.webhooks.delete(webhook.id, actor_of(request))
        await self.store.outbox.prune(webhook.id, END_OF_TIME_MS)
        return json_response({"id": webhook.id, "deleted": True})

    async def _messages(self, request: Request) -> Response:
        messages = await self.store.outbox.latest((await self._find(request)).id, query_limit(request, 20, 100))
        return json_response({"object": "list", "data": list(map(_message_document, messages))})

    async def _test(self, request: Request) -> Response:
        webhook = await self._find(request)
        message = new_message("webhook.test", {"webhook": webhook.id}, secrets.token_hex(16))
        await self.store.outbox.add(webhook.id, [message], None)
        return json_response(_message_document(message), 202)

    async def _find(self, request: Request) -> Webhook:
        if not (webhook := await self.webhooks.get(request.path_params["webhook_id"])):
            raise GatewayError(404, "There is no webhook with that id.", code="webhook_not_found")
        return webhook


def _is_web_address(text: str) -> bool:
    with suppress(httpx2.InvalidURL, ValueError):
        url = httpx2.URL(text)
        return url.scheme in ("http", "https") and bool(url.host) and " " not in text and (url.port or 1) < 65536
    return False


def _document(webhook: Webhook) -> dict[str, Any]:
    return {name: getattr(webhook, name) for name in ("id", "url", "events", "thresholds", "created_at")}


def _message_document(message: Message) -> dict[str, Any]:
    ended = "delivered" if message.delivered else "failed"
    return {
        "id": message.id,
        "event": msgspec.Raw(message.body.encode()),
        "status": ended if message.due_ms is None else "pending",
        "attempts": message.attempts,
        "last_result": message.last_result,
        "next_attempt_at": message.due_ms and message.due_ms // 1000,
    }
