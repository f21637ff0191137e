"""Prices per million tokens, and the terms on which one request is billed."""

from collections.abc import Iterable
from decimal import Decimal
from functools import lru_cache
from typing import Any, Final, NamedTuple

import msgspec

from fairlane.engine_api import Tier
from fairlane.money import UNIT, Money, format_decimal, to_money

EVERY_MODEL: Final = "*"
DISCOUNT_DECIMALS: Final = 4
TOKEN_KINDS: Final = ("input", "cached", "output")  # in the order of a label's prices

_MAX_PRICE = Decimal(10**9)
_MAX_DECIMALS = 12
PRICE_RANGE = f"from 0 to {_MAX_PRICE}, with at most {_MAX_DECIMALS} decimal places"


class Price(msgspec.Struct, forbid_unknown_fields=True):
    input: Decimal
    output: Decimal
    cached: Decimal | None = None  # for prompt tokens that hit the prefix cache; None is the same as `input`

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            value = getattr(self, name)
            if value is None:
                continue
            if not (value.is_finite() and 0 <= value <= _MAX_PRICE and round(value, _MAX_DECIMALS) == value):
                raise ValueError(f"{name} must be {PRICE_RANGE}")

    def as_label(self) -> str:
        prices = (self.input, self.input if self.cached is None else self.cached, self.output)
        return "/".join(map(format_decimal, prices))


TierPrices = dict[Tier, Price]
PriceTable = dict[str, TierPrices]  # by model, or EVERY_MODEL


class FoundPrice(NamedTuple):
    price: Price
    tier: Tier  # whose price it is
    table: int  # the position of the table that has it


def find_price(tables: Iterable[PriceTable], model: str, tier: Tier) -> FoundPrice | None:
    """From the first table that has one. There the model's own prices come first, and then the tier's own."""
    tiers: tuple[Tier, ...] = (tier, "default")
    for position, table in enumerate(tables):
        for prices in filter(None, (table.get(model), table.get(EVERY_MODEL))):
            for each in tiers:
                if each in prices:
                    return FoundPrice(prices[each], each, position)
    return None


def plain_prices(prices: Any) -> Any:
    """A price, or tables of them, as JSON with no exponents."""
    if isinstance(prices, Price):
        return plain_prices(msgspec.structs.asdict(prices))
    if isinstance(prices, dict):
        return {name: plain_prices(value) for name, value in prices.items()}
    return None if prices is None else format_decimal(prices)


class Rates(NamedTuple):
    """For one token of each kind, after the discount."""

    input: Money = 0
    cached: Money = 0
    output: Money = 0


class Terms(NamedTuple):
    """What a ledger record's label `prices` says. stores/redis/money.lua reads it too.

    The label is INPUT/CACHED/OUTPUT, then any of ;discount=PERCENT, ;prepaid, and ;fee=AMOUNT;ref=ID for a correction.
    It is empty for a request that had no price.
    """

    prices: tuple[str, ...] = ()
    discount_percent: str = "0"
    prepaid: bool = False  # the cost is taken from the tenant's balance
    fee: Money = 0
    reference: str = ""
    rates: Rates = Rates()

    def cost(self, records: int, prompt_tokens: int, cached_tokens: int, completion_tokens: int) -> Money:
        rates = self.rates
        prompt = (prompt_tokens - cached_tokens) * rates.input + cached_tokens * rates.cached
        return prompt + completion_tokens * rates.output + records * self.fee

    def max_cost(self, prompt_tokens: int, output_tokens: int) -> Money:
        """Before it is known how much of the prompt is cached."""
        return prompt_tokens * max(self.rates.input, self.rates.cached) + output_tokens * self.rates.output


def terms_label(price: Price, discount_percent: str, *, prepaid: bool) -> str:
    discount = f";discount={discount_percent}" if discount_percent != "0" else ""
    return price.as_label() + discount + (";prepaid" if prepaid else "")


def correction_label(amount: str, reference: str, *, prepaid: bool) -> str:
    return f"0/0/0{';prepaid' if prepaid else ''};fee={amount};ref={reference}"


@lru_cache(4096)
def parse_terms(label: str) -> Terms:
    if not label:
        return Terms()
    listed, *parts = label.split(";")
    options = {name: value for name, _, value in (part.partition("=") for part in parts)}
    prices = tuple(listed.split("/"))
    discount = options.get("discount", "0")
    share = 100 * UNIT - to_money(discount)
    rates = Rates(*(to_money(price) * share // (100 * UNIT * 10**6) for price in prices))
    return Terms(
        prices, discount, "prepaid" in options, to_money(options.get("fee", "0")), options.get("ref", ""), rates
    )
