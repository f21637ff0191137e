"""Limits and leases in Redis. meter.lua makes the decisions, so that replicas cannot pass a limit between them."""

import struct
import time
from collections import OrderedDict
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from fairlane.engine_api import Usage
from fairlane.money import Money
from fairlane.tenancy.meter import Grant, LimitStatus, Meter, Scope
from fairlane.tenancy.records import Credited, Labels, Lease, Limits
from fairlane.tenancy.stores.redis.connection import Connection

RECENT_S = 10.0

_MAX_RECENT = 10_000
_METER = struct.Struct("<x8d24s24s24s24s")  # meter.lua's METER
_AMOUNT = struct.Struct("<d4I")  # money.lua's PACKED
_GROUP = 10**6


class _Rules(msgspec.Struct, frozen=True):
    """Of one scope, from rules.lua."""

    key_id: str
    limits: Limits
    active: bool
    prepaid: bool = False
    credited: Credited = Credited()


class _Heard(NamedTuple):
    status: LimitStatus
    at_s: float
    audit_end: str | None  # as known before the call, so the status has every change up to there


class RedisMeter:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._heard: OrderedDict[tuple[str, str], _Heard] = OrderedDict()  # the latest, by tenant and key id or ""

    async def limit_status(self, tenant: str, key_id: str = "") -> LimitStatus:
        audit_end = self._connection.audit_end
        reply = await self._connection.call("limit_status", tenant, key_id, lane=("admission", tenant), binary=True)
        return self._note_status(tenant, key_id, reply, audit_end)

    def recent_status(self, tenant: str, key_id: str) -> LimitStatus | None:
        of_tenant = self._heard.get((tenant, ""))
        of_key = self._heard.get((tenant, key_id))
        if not (of_tenant and of_key):
            return None
        has_every_change = of_key.audit_end == of_tenant.audit_end == self._connection.audit_end
        if not has_every_change or of_key.at_s + RECENT_S < time.monotonic():
            return None
        return of_tenant.status._replace(scopes=[of_tenant.status.scopes[0], *of_key.status.scopes[1:]])

    async def admit(self, lease: Lease, prompt_tokens: int, wanted_tokens: int) -> Grant:
        encoded = (msgspec.json.encode(lease), msgspec.json.encode(lease.labels), _pack_terms(lease.labels))
        grant = await self._grant("admit", "admission", lease, lease.tenant, *encoded, prompt_tokens, wanted_tokens)
        assert grant
        return grant

    async def renew(self, lease: Lease, used: Usage, wanted_tokens: int) -> Grant | None:
        counts = (used.prompt_tokens, used.cached_tokens, used.completion_tokens)
        scope = (lease.tenant, lease.labels.key_id)
        if wanted_tokens or not self.recent_status(*scope):
            return await self._grant("renew", "lease", lease, *counts, wanted_tokens)
        if not await self._connection.call("checkpoint", lease.request_id, *counts, lane=("lease", lease.tenant)):
            return None
        status = self.recent_status(*scope) or await self.limit_status(*scope)  # the reply may tell of a change
        return Grant(0, status.for_request(lease.labels))

    async def _grant(self, operation: str, lane: str, lease: Lease, *arguments: object) -> Grant | None:
        audit_end = self._connection.audit_end
        reply = await self._connection.call(
            operation, lease.request_id, *arguments, lane=(lane, lease.tenant), binary=True
        )
        if not reply:
            return None
        status = self._note_status(lease.tenant, lease.labels.key_id, reply, audit_end)
        return Grant(reply[0], status.for_request(lease.labels))

    def _note_status(self, tenant: str, key_id: str, reply: list[Any], audit_end: str | None) -> LimitStatus:
        heard = _Heard(_parse_status(reply), time.monotonic(), audit_end)
        for name in ((tenant, key_id), (tenant, "")):
            self._heard[name] = heard
            self._heard.move_to_end(name)
        while len(self._heard) > _MAX_RECENT:
            self._heard.popitem(last=False)
        return heard.status


@lru_cache(4096)
def _pack_terms(labels: Labels) -> bytes:
    """As meter.lua's TERMS."""
    terms = labels.terms
    amounts = map(_pack_amount, (*terms.rates, terms.fee))
    return b"".join([bytes([labels.is_rate_limited, terms.prepaid]), *amounts, labels.key_id.encode(), b"\0"])


def _pack_amount(amount: Money) -> bytes:
    return _AMOUNT.pack(amount // _GROUP**4, *(amount // _GROUP**power % _GROUP for power in (3, 2, 1, 0)))


def _parse_status(reply: list[Any]) -> LimitStatus:
    """From meter.lua's `grant_reply`."""
    rules = list(map(_parse_rules, reply[1::2]))
    meters = map(_parse_meter, reply[2::2])
    scopes = [Scope(each.key_id, each.limits, meter) for each, meter in zip(rules, meters, strict=True)]
    return LimitStatus(scopes, rules[0].active, rules[0].prepaid, rules[0].credited)


@lru_cache(4096)
def _parse_rules(body: bytes) -> _Rules:
    return msgspec.json.decode(body, type=_Rules, strict=False)


def _parse_meter(packed: bytes) -> Meter:
    at_ms, billing_day, request_debt, token_debt, *rest = _METER.unpack(packed)
    counts = map(int, rest[:4])
    return Meter(int(at_ms), int(billing_day), request_debt, token_debt, *counts, *map(_parse_amount, rest[4:]))


def _parse_amount(packed: bytes) -> Money:
    whole, *groups = _AMOUNT.unpack(packed)
    amount = int(whole)
    for group in groups:
        amount = amount * _GROUP + group
    return amount
