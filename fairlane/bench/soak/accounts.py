"""The soak's tenants: their prices, and the balances and spend limits that they run out of."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple

import aiohttp

Admin = Callable[..., Awaitable[Any]]  # takes a method, a path and perhaps a body

BALANCE = "balance"
SPEND_PER_DAY = "spend_per_day"  # the tenant's
SPEND_PER_MONTH = "spend_per_month"  # its key's
LIMITS = (None, BALANCE, SPEND_PER_DAY, SPEND_PER_MONTH)

# They are the tenants' own, so the server's price list is neither used nor changed. No cost is a round number.
PRICES = {
    "default": {"input": "1.37", "cached": "0.1103", "output": "4.19"},
    "flex": {"input": "0.71", "cached": "0.0709", "output": "2.03"},
    "batch": {"input": "0.59", "cached": "0.0601", "output": "1.79"},
}
DISCOUNT_PERCENT = "12.5"

_FIRST_STEP = Decimal("0.001")  # a few requests' worth
_MAX_STEP = Decimal(1000)
_MAX_REFUSALS = 30  # in a row, while open requests hold the rest. A waiting batch may hold it for minutes
_REFUND = Decimal("-0.000013")


async def delete_if_up(admin: Admin, path: str) -> None:
    with suppress(aiohttp.ClientConnectionError):
        await admin("DELETE", path)


class TopUp(NamedTuple):
    allowed: Decimal  # before it
    last_finished_at: str  # of the account's newest record before it, by the server's clock
    had_run_out: bool  # and was not only reserved by open requests


@dataclass
class Account:
    id: str
    limit: str | None  # one of LIMITS
    key: str = ""
    key_id: str = ""
    allowed: Decimal = Decimal(0)  # all its credits, or its spend limit
    corrections: Decimal = Decimal(0)
    top_ups: list[TopUp] = field(default_factory=list)
    needs_top_up: asyncio.Event = field(default_factory=asyncio.Event)
    _has_run_out: bool = False
    _refusals_in_a_row: int = 0
    _step: Decimal = _FIRST_STEP

    @property
    def path(self) -> str:
        return f"/admin/tenants/{self.id}"

    @property
    def headers(self) -> dict[str, str]:
        return {"authorization": f"Bearer {self.key}"}

    @property
    def times_run_out(self) -> int:
        return len([top_up for top_up in self.top_ups if top_up.had_run_out])

    def note_reply(self) -> None:
        self._refusals_in_a_row = 0

    def note_refusal(self, *, is_final: bool) -> None:
        self._refusals_in_a_row += 1
        self._has_run_out = self._has_run_out or is_final
        if is_final or self._refusals_in_a_row >= _MAX_REFUSALS:
            self.needs_top_up.set()

    async def open(self, admin: Admin) -> None:
        """The tenant exists already. It loses any limit that the server gives new tenants."""
        names = (await admin("GET", self.path))["limits"]
        terms = {"prices": PRICES, "discount_percent": DISCOUNT_PERCENT, "prepaid": self.limit == BALANCE}
        await admin("PATCH", self.path, terms | {"limits": dict.fromkeys(names, "unlimited")})
        made = await admin("POST", f"{self.path}/keys", {"scopes": ["inference", "usage", "adapters", "keys"]})
        self.key = made["key"]
        self.key_id = made["id"]
        if self.limit:
            await self._allow_more(admin)

    async def top_up(self, admin: Admin, *, is_early: bool) -> None:
        """`admin` repeats a call that a kill cuts off. If the money ran out early, it gets twice as much from now."""
        newest = (await admin("GET", f"/admin/ledger?tenant={self.id}&order=desc&limit=1"))["data"]
        before = TopUp(self.allowed, newest[0]["finished_at"] if newest else "", self._has_run_out)
        if is_early and self._has_run_out:
            self._step = min(2 * self._step, _MAX_STEP)
        await self._allow_more(admin)
        self.top_ups.append(before)
        self._has_run_out = False
        self._refusals_in_a_row = 0
        self.needs_top_up.clear()
        refund = {"id": f"refund-{len(self.top_ups)}", "amount": f"{_REFUND:f}", "reason": "soak"}
        await admin("POST", f"{self.path}/corrections", refund)
        self.corrections += _REFUND

    async def _allow_more(self, admin: Admin) -> None:
        allowed = self.allowed + self._step
        if self.limit == BALANCE:
            credit = {"id": f"payment-to-{allowed:f}", "amount": f"{self._step:f}"}
            for _ in range(2):  # as a payment provider may
                await admin("POST", f"{self.path}/credits", credit)
        else:
            path = self.path if self.limit == SPEND_PER_DAY else f"{self.path}/keys/{self.key_id}"
            await admin("PATCH", path, {"limits": {self.limit: f"{allowed:f}"}})
        self.allowed = allowed
