"""The server's price list and currency, and the price that is in force for one tenant."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from fairlane.engine_api import Tier
from fairlane.prices import EVERY_MODEL, PriceTable, TierPrices, find_price, plain_prices, terms_label
from fairlane.tenancy.documents import Documents, differences, encode
from fairlane.tenancy.plans import Plan
from fairlane.tenancy.records import Actor, Tenant
from fairlane.tenancy.store_api import PRICING, Change

PRICE_SOURCES = ("tenant", "plan", "server")  # of `Account.price_tables`

_SETTINGS = Actor("settings")


class Pricing(Struct, frozen=True):
    prices: PriceTable = field(default_factory=dict)
    currency: str = "USD"
    from_settings: TierPrices = field(default_factory=dict)  # what --prices said when it was last given
    updated_at: float = 0


class Account(NamedTuple):
    """A tenant with all that decides how it is served and billed."""

    tenant: Tenant  # with its plan's settings
    plan: Plan | None
    pricing: Pricing

    @property
    def price_tables(self) -> list[PriceTable]:
        return [_table_of(self.tenant), _table_of(self.plan) if self.plan else {}, self.pricing.prices]


def _table_of(owner: Tenant | Plan) -> PriceTable:
    return owner.model_prices | {EVERY_MODEL: owner.prices | owner.model_prices.get(EVERY_MODEL, {})}


def label_for(tenant: Tenant, price_tables: Sequence[PriceTable], model: str, tier: Tier) -> str:
    """The terms of a request that begins now, as a record stores them."""
    found = find_price(price_tables, model, tier)
    return terms_label(found.price, tenant.discount_percent, prepaid=tenant.prepaid) if found else ""


class PriceList(Documents):
    async def get(self) -> Pricing:
        return (await self._read(PRICING, "", Pricing))[1] or Pricing()

    async def change(self, change: Callable[[Pricing], Pricing], by: Actor) -> Pricing:
        """`change` is called again if another writer got there first."""
        while True:
            body, stored = await self._read(PRICING, "", Pricing)
            old = stored or Pricing()
            new = change(old)
            details = differences(*({"currency": each.currency} | plain_prices(each.prices) for each in (old, new)))
            swap = Change(PRICING, "", body, encode(replace(new, updated_at=time.time())))
            if new == old or await self._write("prices.update", None, details, by, swap):
                return new

    async def apply_settings(self, prices: TierPrices | None, currency: str | None) -> None:
        """Stores only what has changed in the settings since the last start, so that a restart undoes no later edit."""

        def apply(old: Pricing) -> Pricing:
            given = old.from_settings if prices is None else prices
            changed = {tier for tier in given | old.from_settings if given.get(tier) != old.from_settings.get(tier)}
            tiers = {tier: price for tier, price in old.prices.get(EVERY_MODEL, {}).items() if tier not in changed}
            tiers |= {tier: price for tier, price in given.items() if tier in changed}
            table = {model: each for model, each in (old.prices | {EVERY_MODEL: tiers}).items() if each}
            return replace(old, prices=table, currency=currency or old.currency, from_settings=given)

        if prices is not None or currency:
            await self.change(apply, _SETTINGS)
