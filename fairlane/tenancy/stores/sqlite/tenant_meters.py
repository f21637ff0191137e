"""The meters of one tenant and its keys. What they have been billed is read from the rollups, once a day."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from fairlane.prices import parse_terms
from fairlane.tenancy.meter import Meter
from fairlane.tenancy.periods import DAY_MS, MINUTE_MS, billing_month, utc_day
from fairlane.tenancy.records import BATCH_TIER, CORRECTION, Counts
from fairlane.tenancy.reports import in_slices
from fairlane.tenancy.stores.sqlite.database import Database

# By key and prices, the sums of today, of the month's other days, and of other months' prepaid records.
_BILLED = f"""
    SELECT CASE WHEN start_ms >= ?3 AND start_ms < ?4 THEN key_id ELSE '' END, prices, min(start_ms),
        sum(requests), sum(prompt_tokens), sum(cached_tokens), sum(completion_tokens)
    FROM tallies
    WHERE tenant = ?1 AND period_ms = {DAY_MS} AND (start_ms >= ?3 AND start_ms < ?4 OR prices GLOB '*;prepaid*')
    GROUP BY 1, 2, start_ms = ?2, start_ms >= ?3 AND start_ms < ?4
"""
_LAST_MINUTE = f"""
    SELECT key_id, count(*), sum(prompt_tokens + completion_tokens) FROM ledger INDEXED BY ledger_by_time
    WHERE tenant = ?1 AND finished_ms BETWEEN ?2 - {MINUTE_MS} AND ?2
        AND tier != '{BATCH_TIER}' AND outcome != '{CORRECTION}'
    GROUP BY key_id
"""


class TenantMeters:
    def __init__(self, tenant_id: str, database: Database, budgets_of: Callable[[str], Iterable[str]]) -> None:
        self._tenant_id = tenant_id
        self._database = database
        self._budgets_of = budgets_of
        self._meters: dict[str, Meter] = {}  # by key id; the tenant's own has none
        self._is_counted = False
        self._billing_day = 0
        self._day_ms = range(0)
        self._month_ms = range(0)
        self._counting = asyncio.Lock()
        self._bills_under_way = 0
        self._all_billed = asyncio.Event()

    def of(self, key_id: str) -> Meter:
        if key_id not in self._meters:
            self._meters[key_id] = Meter(billing_day=self._billing_day)
        return self._meters[key_id]

    def are_counted_for(self, now_ms: int, billing_day: int) -> bool:
        return self._is_counted and now_ms in self._day_ms and billing_day == self._billing_day

    @contextmanager
    def billing(self) -> Iterator[None]:
        """Encloses a commit of records and its `add_billed`, so that `count` never comes between the two."""
        self._bills_under_way += 1
        self._all_billed.clear()
        try:
            yield
        finally:
            self._bills_under_way -= 1
            if not self._bills_under_way:
                self._all_billed.set()

    def add_billed(self, key_id: str, prices: str, finished_ms: int, counts: Counts, sign: int = 1) -> None:
        terms = parse_terms(prices)
        spend = sign * terms.cost(*counts)
        today = finished_ms in self._day_ms
        this_month = finished_ms in self._month_ms
        for meter in self._meters_of(key_id):
            meter.add_billed(
                sign * counts.total_tokens, spend, today=today, this_month=this_month, prepaid=terms.prepaid
            )

    async def count(self, now_ms: int, billing_day: int) -> None:
        """The first time, the buckets are also filled from the last minute's records."""
        async with self._counting:
            if self.are_counted_for(now_ms, billing_day):
                return
            self._is_counted = False
            while self._bills_under_way:
                await self._all_billed.wait()
            self._billing_day = billing_day
            self._day_ms = utc_day(now_ms)
            self._month_ms = billing_month(now_ms, billing_day)
            billed = await self._read(_BILLED, self._day_ms.start, self._month_ms.start, self._month_ms.stop)
            recent = [] if self._meters else await self._read(_LAST_MINUTE, now_ms)
            for meter in self._meters.values():
                meter.billing_day = billing_day
                meter.clear_billed()
            for key_id, requests, tokens in recent:
                for meter in self._meters_of(key_id):
                    meter.at_ms = now_ms
                    meter.request_debt += requests
                    meter.token_debt += tokens
            async for rows in in_slices(billed):
                for key_id, prices, start_ms, *counts in rows:
                    self.add_billed(key_id, prices, start_ms, Counts(*counts))
            self._is_counted = True

    def _meters_of(self, key_id: str) -> list[Meter]:
        return [self.of(name) for name in ("", *self._budgets_of(key_id))]

    async def _read(self, query: str, *values: int) -> list[Any]:
        """It does not wait behind the tenant's own reports."""
        return await self._database.read_for(f"{self._tenant_id}/meters", tuple, query, self._tenant_id, *values)
