"""Limits and leases for one server. Decisions are made in memory; leases also go to the file, to survive a crash."""

import asyncio
import operator
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from fairlane.engine_api import Usage
from fairlane.tenancy.meter import Amounts, Grant, LimitStatus, Meter, Scope
from fairlane.tenancy.records import NO_LIMITS, Lease
from fairlane.tenancy.store_api import LEASE_S, StoreUnavailable
from fairlane.tenancy.stores.sqlite.database import Database
from fairlane.tenancy.stores.sqlite.directory import SqliteDirectory
from fairlane.tenancy.stores.sqlite.tenant_meters import TenantMeters


@dataclass(slots=True)
class OpenLease:
    lease: Lease
    meters: list[Meter]  # of its scopes, whose tenant may be deleted meanwhile
    expires_s: float
    reserved: Amounts = field(default_factory=Amounts)
    checkpoint: Usage = field(default_factory=Usage)  # what a crash would bill
    settling: asyncio.Lock = field(default_factory=asyncio.Lock)

    def reserve(self, prompt_tokens: int, output_tokens: int, requests: int = 0) -> None:
        labels = self.lease.labels
        amounts = Amounts.to_reserve(labels.terms, prompt_tokens, output_tokens, requests)
        self.reserved = Amounts(*map(operator.add, self.reserved, amounts))
        for meter in self.meters:
            meter.reserve(labels, amounts)


class SqliteMeter:
    def __init__(self, database: Database, directory: SqliteDirectory, clock: Callable[[], float] | None) -> None:
        """Without a `clock`, leases run on the monotonic one, so that setting the date ends none and prolongs none."""
        self._database = database
        self._directory = directory
        self._clock = clock or time.time
        self._lease_clock = clock or time.monotonic
        self._meters: dict[str, TenantMeters] = {}  # of tenants that are not deleted
        self.leases: dict[str, OpenLease] = {}  # by request id
        directory.on_delete = self._forget

    async def limit_status(self, tenant: str, key_id: str = "") -> LimitStatus:
        _, status = await self.current(tenant, key_id)
        return _snapshot(status)

    def recent_status(self, tenant: str, key_id: str) -> None:
        return None

    async def admit(self, lease: Lease, prompt_tokens: int, wanted_tokens: int) -> Grant:
        status = await self._status_for(lease)
        if not status.active or status.exceeded(prompt_tokens):
            return Grant(0, _snapshot(status))
        opened = OpenLease(lease, [scope.meter for scope in status.scopes], self._lease_clock() + LEASE_S)
        opened.reserve(prompt_tokens, 0, requests=1)
        opened.reserve(0, tokens := status.grant_size(wanted_tokens))
        self.leases[lease.request_id] = opened
        grant = Grant(tokens, _snapshot(status))
        # No tokens are used yet, so this write needs no fsync. It does show that the file can be written.
        self._database.pending.leases[lease.request_id] = (lease, opened.checkpoint)
        try:
            await self._database.commit(fsync=False)
        except StoreUnavailable:
            self.release(opened, Amounts())
            raise
        return grant

    async def renew(self, lease: Lease, used: Usage, wanted_tokens: int) -> Grant | None:
        status = await self._status_for(lease)
        opened = self.leases.get(lease.request_id)
        if opened is None or opened.settling.locked():
            return None
        opened.expires_s = self._lease_clock() + LEASE_S
        if used != opened.checkpoint:
            self._database.pending.leases[lease.request_id] = (lease, used)
            await self._database.commit(fsync=True)
            opened.checkpoint = used
            return await self.renew(lease, used, wanted_tokens)  # the lease or the limits may have changed meanwhile
        opened.reserve(0, tokens := status.grant_size(wanted_tokens) if status.active else 0)
        return Grant(tokens, _snapshot(status))

    def expired_leases(self) -> list[OpenLease]:
        now_s = self._lease_clock()
        for opened in self.leases.values():
            opened.expires_s = min(opened.expires_s, now_s + LEASE_S)  # the clock may have been set back
        return [opened for opened in self.leases.values() if opened.expires_s <= now_s]

    def now_ms(self) -> int:
        return int(self._clock() * 1000)

    async def current(self, tenant_id: str, key_id: str) -> tuple[TenantMeters, LimitStatus]:
        """The scopes' own meters, not copies. They are up to date until the caller next waits."""
        directory = self._directory
        meters = self._meters.get(tenant_id) or TenantMeters(tenant_id, self._database, directory.budgets_of)
        while True:
            if tenant := directory.tenant_in_force(tenant_id):
                self._meters[tenant_id] = meters
            now_ms = self.now_ms()
            billing_day = tenant.billing_day if tenant else 1
            if meters.are_counted_for(now_ms, billing_day):
                break
            await meters.count(now_ms, billing_day)
        limits = {"": tenant.limits if tenant else NO_LIMITS} | directory.budgets_of(key_id)
        scopes = [Scope(name, each, meters.of(name)) for name, each in limits.items()]
        for scope in scopes:
            scope.meter.refill(scope.limits, now_ms)
        is_active = bool(tenant and tenant.active)
        return meters, LimitStatus(scopes, is_active, bool(tenant and tenant.prepaid), directory.credited(tenant_id))

    def release(self, opened: OpenLease, used: Amounts) -> None:
        del self.leases[opened.lease.request_id]
        for meter in opened.meters:
            meter.release(opened.lease.labels, opened.reserved, used)

    async def _status_for(self, lease: Lease) -> LimitStatus:
        _, status = await self.current(lease.tenant, lease.labels.key_id)
        return status.for_request(lease.labels)

    def _forget(self, tenant: str) -> None:
        self._meters.pop(tenant, None)


def _snapshot(status: LimitStatus) -> LimitStatus:
    return status._replace(scopes=[Scope(key_id, limits, replace(meter)) for key_id, limits, meter in status.scopes])
