"""Limits and leases in Redis. meter.lua makes the decisions, so that replicas cannot pass a limit between them."""

from typing import Any

import msgspec

from fairlane.engine_api import Usage
from fairlane.money import to_money
from fairlane.tenancy.documents import decode
from fairlane.tenancy.meter import Grant, LimitStatus, Meter, Scope
from fairlane.tenancy.records import Credited, Lease, Limits
from fairlane.tenancy.stores.redis.connection import Connection

_LIMITS = msgspec.json.Decoder(Limits, strict=False)


class RedisMeter:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def limit_status(self, tenant: str, key_id: str = "") -> LimitStatus:
        return _parse_status(await self._connection.call("limit_status", tenant, key_id, lane=("admission", tenant)))

    async def admit(self, lease: Lease, prompt_tokens: int, wanted_tokens: int) -> Grant:
        encoded = (msgspec.json.encode(lease), msgspec.json.encode(lease.labels))
        reply = await self._connection.call(
            "admit",
            lease.request_id,
            lease.tenant,
            *encoded,
            prompt_tokens,
            wanted_tokens,
            lane=("admission", lease.tenant),
        )
        return _parse_grant(reply, lease)

    async def renew(self, lease: Lease, used: Usage, wanted_tokens: int) -> Grant | None:
        counts = (used.prompt_tokens, used.cached_tokens, used.completion_tokens)
        reply = await self._connection.call(
            "renew", lease.request_id, *counts, wanted_tokens, lane=("lease", lease.tenant)
        )
        return _parse_grant(reply, lease) if reply else None


def _parse_grant(reply: list[Any], lease: Lease) -> Grant:
    return Grant(reply[0], _parse_status(reply).for_request(lease.labels))


def _parse_status(reply: list[Any]) -> LimitStatus:
    """From meter.lua's `grant_reply`."""
    _, active, prepaid, credited, *scopes = reply
    return LimitStatus(
        [*map(_parse_scope, scopes)], bool(active), bool(prepaid), decode(credited, Credited) or Credited()
    )


def _parse_scope(text: str) -> Scope:
    key_id, limits, meter = text.split("|")
    values = zip(Meter.__struct_fields__, meter.split(), strict=True)
    fields: dict[str, Any] = {name: _parse_counter(name, value) for name, value in values}
    return Scope(key_id, _LIMITS.decode(limits), Meter(**fields))


def _parse_counter(name: str, text: str) -> float:
    if name.endswith("_spend"):
        return to_money(text)
    return float(text) if name.endswith("_debt") else int(text)
