"""The events that a tenant's meters call for.

They follow from the meters' levels, and not from one request's effect on them. A message's id follows from its limit
and period, and the outbox takes an id once. So looking again, on any replica or after a crash, repeats no event.
"""

import hashlib
import time
from collections.abc import Collection, Iterator
from typing import Any

from fairlane.money import format_money, to_money
from fairlane.tenancy.documents import encode
from fairlane.tenancy.meter import BALANCE, Allowance, LimitStatus
from fairlane.tenancy.pricing import Account
from fairlane.tenancy.records import Message
from fairlane.tenancy.reports import iso_time
from fairlane.tenancy.webhooks import Webhook

_LOW_SHARE = 5  # a balance is low at one part in this many of the latest credit, unless the tenant has its own level

_Event = tuple[str, dict[str, Any], object]  # its type, its data, and what tells it from the limit's other events


def new_message(event_type: str, data: dict[str, Any], identity: object) -> Message:
    now_ms = int(1000 * time.time())
    body = encode({"type": event_type, "timestamp": iso_time(now_ms), "data": data})
    return Message(
        f"msg_{hashlib.sha256(repr((event_type, identity)).encode()).hexdigest()[:32]}", body, now_ms, now_ms
    )


def messages_for(webhook: Webhook, account: Account, status: LimitStatus, stopping: Collection[str]) -> list[Message]:
    """`stopping` has the titles of the limits that have refused a request, or cut one short."""
    messages: list[Message] = []
    for quota in (each for each in status.allowances() if each.kind.is_quota):
        period_ms = quota.period_ms
        shared: dict[str, Any] = {
            "tenant": account.tenant.id,
            "key_id": quota.key_id or None,
            "limit": quota.name,
            "currency": account.pricing.currency,
            "reserved": quota.shown(quota.reserved),
        }
        if period_ms:
            shared |= {"allowed": quota.shown(quota.limit), "used": quota.shown(quota.used)}
            shared["resets_at"] = iso_time(period_ms.stop)
        else:
            shared["balance"] = format_money(status.balance)
        identity = (account.tenant.id, quota.key_id, quota.name, quota.limit, period_ms)
        messages += (
            new_message(event_type, shared | data, (identity, variant))
            for event_type, data, variant in _events(webhook, account, status, quota, quota.title in stopping)
            if event_type in webhook.events
        )
    return messages


def _events(
    webhook: Webhook, account: Account, status: LimitStatus, quota: Allowance, is_stopping: bool
) -> Iterator[_Event]:
    if quota.name == BALANCE:
        own_level = account.tenant.low_balance
        level = to_money(own_level) if own_level else to_money(status.credited.latest) // _LOW_SHARE
        if status.balance <= level:
            yield "balance.low", {"low_balance": format_money(level)}, level
    else:
        for percent in webhook.thresholds:
            if quota.used and 100 * quota.used >= percent * quota.limit:
                yield "limit.threshold", {"percent": percent}, percent
    if is_stopping or quota.used >= quota.limit:
        # One huge prompt may be refused early in the period, and must not use up the event for the quota's real end.
        yield "limit.reached", {}, 2 * (quota.used + quota.reserved) >= quota.limit
