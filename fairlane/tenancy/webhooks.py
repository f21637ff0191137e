"""The webhooks that an admin has set. gateway/webhooks/ sends their events."""

import base64
import secrets
import time
from typing import Final, Literal, get_args
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import replace

from fairlane.tenancy.documents import Documents, encode
from fairlane.tenancy.records import Actor
from fairlane.tenancy.store_api import Change

WEBHOOK: Final = "webhook"  # the kind of its document, by id
SECRET_PREFIX: Final = "whsec_"

EventType = Literal["limit.threshold", "limit.reached", "balance.low"]
EVENT_TYPES: tuple[EventType, ...] = get_args(EventType)


class Webhook(Struct, frozen=True):
    id: str
    url: str
    events: list[EventType]
    thresholds: list[int]  # percent of a quota
    secret: str  # it signs, so it cannot be stored as a hash
    created_at: int
    first_cursor: str | None  # the ledger's end when it was made
    deleted: bool = False


class Webhooks(Documents):
    async def all(self) -> list[Webhook]:
        return sorted((each for each in await self._scan(WEBHOOK, Webhook) if not each.deleted), key=lambda w: w.id)

    async def get(self, webhook_id: str) -> Webhook | None:
        _, webhook = await self._read(WEBHOOK, webhook_id, Webhook)
        return None if webhook is None or webhook.deleted else webhook

    async def add(
        self, url: str, events: list[EventType], thresholds: list[int], first_cursor: str | None, by: Actor
    ) -> Webhook:
        webhook_id = f"wh_{time.time_ns():016x}{secrets.token_hex(4)}"
        secret = SECRET_PREFIX + base64.b64encode(secrets.token_bytes(32)).decode()
        webhook = Webhook(webhook_id, url, events, thresholds, secret, int(time.time()), first_cursor)
        details = {"id": webhook_id, "host": urlsplit(url).hostname, "events": events}  # the rest may be a secret
        await self._write("webhook.create", None, details, by, Change(WEBHOOK, webhook_id, None, encode(webhook)))
        return webhook

    async def delete(self, webhook_id: str, by: Actor) -> bool:
        body, webhook = await self._read(WEBHOOK, webhook_id, Webhook)
        if webhook is None or webhook.deleted:
            return False
        change = Change(WEBHOOK, webhook_id, body, encode(replace(webhook, url="", secret="", deleted=True)))
        return await self._write("webhook.delete", None, {"id": webhook_id}, by, change)
