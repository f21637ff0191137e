"""The arithmetic of limits. stores/redis/meter.lua repeats it, and one contract test suite holds both.

A limit counts one unit over one window, in one scope: a tenant, or one of its keys. What a lease has reserved counts
against the current day and month until it is settled, even if it was reserved the day before. So the ledger's sum for a
day or a month never exceeds its quota, and a balance never falls below zero.
"""

import math
from collections.abc import Sequence
from typing import Final, Literal, NamedTuple

from msgspec import Struct

from fairlane.money import Money, format_money, to_money
from fairlane.prices import Terms
from fairlane.tenancy.periods import MINUTE_MS, billing_month, utc_day
from fairlane.tenancy.records import NO_LIMITS, Credited, Labels, Limits

# One grant takes at most this fraction of what remains of a limit, so that tokens which one request reserves and never
# uses do not lock out the tenant's other requests.
GRANT_DIVISOR: Final = 32
MIN_GRANT_TOKENS: Final = 4

BALANCE: Final = "balance"  # a prepaid tenant's credits, as a limit on all that it ever spends from them
MAX_PROMPT_TOKENS: Final = "max_prompt_tokens"  # the one limit that counts nothing, and so is not in LIMITS


class LimitKind(NamedTuple):
    unit: Literal["requests", "tokens", "spend"]
    window: Literal["open", "minute", "day", "month", "ever"]
    counter: str  # the field of Meter that counts its use

    @property
    def is_quota(self) -> bool:
        """A quota counts what is billed, and does not refill. The others are rate limits."""
        return self.window not in ("open", "minute")


LIMITS: Final = {  # slowest to reset first
    BALANCE: LimitKind("spend", "ever", "prepaid_spend"),
    "spend_per_month": LimitKind("spend", "month", "month_spend"),
    "tokens_per_month": LimitKind("tokens", "month", "month_tokens"),
    "spend_per_day": LimitKind("spend", "day", "day_spend"),
    "tokens_per_day": LimitKind("tokens", "day", "day_tokens"),
    "max_concurrent": LimitKind("requests", "open", "open_requests"),
    "requests_per_minute": LimitKind("requests", "minute", "request_debt"),
    "tokens_per_minute": LimitKind("tokens", "minute", "token_debt"),
}
SPEND_LIMITS: Final = frozenset(name for name, kind in LIMITS.items() if kind.unit == "spend")


class Amounts(NamedTuple):
    """So much of each unit."""

    requests: int = 0
    tokens: int = 0
    spend: Money = 0

    @classmethod
    def to_reserve(cls, terms: Terms, prompt_tokens: int, output_tokens: int, requests: int = 0) -> "Amounts":
        return cls(requests, prompt_tokens + output_tokens, terms.max_cost(prompt_tokens, output_tokens))


class Meter(Struct):
    """One scope's use. A per-minute limit is a token bucket, whose debt is what it lacks of being full."""

    at_ms: int = 0
    billing_day: int = 1  # on which its months begin
    request_debt: float = 0
    token_debt: float = 0
    open_requests: int = 0
    reserved_tokens: int = 0  # by open leases
    day_tokens: int = 0  # billed today
    month_tokens: int = 0
    reserved_spend: Money = 0
    day_spend: Money = 0
    month_spend: Money = 0
    prepaid_spend: Money = 0  # ever

    def refill(self, limits: Limits, now_ms: int) -> None:
        """The clock may have been set back."""
        minutes = max(0, now_ms - self.at_ms) / MINUTE_MS
        self.request_debt = _refill(self.request_debt, limits.requests_per_minute, minutes)
        self.token_debt = _refill(self.token_debt, limits.tokens_per_minute, minutes)
        self.at_ms = now_ms

    def reserve(self, labels: Labels, amounts: Amounts) -> None:
        self.reserved_tokens += amounts.tokens
        self.reserved_spend += amounts.spend
        if labels.is_rate_limited:
            self.open_requests += amounts.requests
            self.request_debt += amounts.requests
            self.token_debt += amounts.tokens

    def release(self, labels: Labels, reserved: Amounts, used: Amounts) -> None:
        """Ends a lease, and returns to the buckets what its request did not use."""
        self.reserved_tokens -= reserved.tokens
        self.reserved_spend -= reserved.spend
        if labels.is_rate_limited:
            self.open_requests -= reserved.requests
            self.request_debt = max(0, self.request_debt - (reserved.requests - used.requests))
            self.token_debt = max(0, self.token_debt - (reserved.tokens - used.tokens))

    def add_billed(self, tokens: int, spend: Money, *, today: bool, this_month: bool, prepaid: bool) -> None:
        """Counts ledger records against the quotas. Negative numbers are a refund."""
        if today:
            self.day_tokens += tokens
            self.day_spend += spend
        if this_month:
            self.month_tokens += tokens
            self.month_spend += spend
        if prepaid:
            self.prepaid_spend += spend

    def clear_billed(self) -> None:
        self.day_tokens = self.month_tokens = 0
        self.day_spend = self.month_spend = self.prepaid_spend = 0


def _refill(debt: float, per_minute: int | None, minutes: float) -> float:
    return max(0, min(debt, per_minute) - per_minute * minutes) if per_minute else 0


class Scope(NamedTuple):
    key_id: str  # empty for the tenant itself
    limits: Limits
    meter: Meter


class Allowance(NamedTuple):
    """One limit of one scope. Numbers are in the limit's unit."""

    name: str
    key_id: str
    limit: int
    used: float  # a quota's is a whole number
    reserved: int
    meter: Meter

    @property
    def kind(self) -> LimitKind:
        return LIMITS[self.name]

    @property
    def title(self) -> str:
        """How records and logs name it."""
        return f"key.{self.name}" if self.key_id else self.name

    @property
    def remaining(self) -> int:
        return max(0, math.floor(self.limit - self.used - self.reserved))

    @property
    def period_ms(self) -> range | None:
        """The day or month that it counts."""
        at_ms = self.meter.at_ms
        if self.kind.window == "day":
            return utc_day(at_ms)
        return billing_month(at_ms, self.meter.billing_day) if self.kind.window == "month" else None

    def share_of(self, amounts: Amounts) -> int:
        share: int = getattr(amounts, self.kind.unit)
        return share

    def shown(self, number: float) -> int | str:
        """As the API gives it."""
        return format_money(int(number)) if self.kind.unit == "spend" else int(number)


class LimitStatus(NamedTuple):
    """Meters at one moment, with the limits that applied then."""

    scopes: Sequence[Scope]  # the tenant's first
    active: bool = True  # the tenant is neither suspended nor deleted
    prepaid: bool = False
    credited: Credited = Credited()
    terms: Terms = Terms()
    is_rate_limited: bool = True

    @property
    def meter(self) -> Meter:
        return self.scopes[0].meter

    @property
    def balance(self) -> Money:
        return to_money(self.credited.total) - self.meter.prepaid_spend

    @property
    def max_prompt_tokens(self) -> int | None:
        """The lowest of any scope."""
        return min(filter(None, (scope.limits.max_prompt_tokens for scope in self.scopes)), default=None)

    def for_request(self, labels: Labels) -> "LimitStatus":
        """With the request's prices, and only the limits that apply to it."""
        terms = labels.terms
        return LimitStatus(self.scopes, self.active, terms.prepaid, self.credited, terms, labels.is_rate_limited)

    def allowances(self) -> list[Allowance]:
        found = [self._allowance(BALANCE, self.scopes[0], self.credited.total)] if self.prepaid else []
        for scope in self.scopes:
            if scope.limits != NO_LIMITS:
                found += (
                    self._allowance(name, scope, limit)
                    for name, kind in LIMITS.items()
                    if (limit := getattr(scope.limits, name, None)) is not None
                    and (kind.is_quota or self.is_rate_limited)
                )
        return found

    def tightest(self) -> dict[str, Allowance]:
        """By name, the limit of whichever scope has the least left."""
        found: dict[str, Allowance] = {}
        for each in self.allowances():
            if each.remaining < found.setdefault(each.name, each).remaining:
                found[each.name] = each
        return found

    def exceeded(self, prompt_tokens: int, requests: int = 1) -> list[Allowance]:
        """The limits that have no room for this prompt and one output token."""
        needed = Amounts.to_reserve(self.terms, prompt_tokens, 1, requests)
        return [each for each in self.allowances() if each.remaining < each.share_of(needed)]

    def grant_size(self, wanted_tokens: int) -> int:
        token = Amounts.to_reserve(self.terms, 0, 1)
        rooms = [each.remaining // share for each in self.allowances() if (share := each.share_of(token))]
        if not rooms:
            return wanted_tokens
        return min(wanted_tokens, *rooms, max(MIN_GRANT_TOKENS, min(rooms) // GRANT_DIVISOR))

    @staticmethod
    def _allowance(name: str, scope: Scope, limit: int | str) -> Allowance:
        kind = LIMITS[name]
        reserved = getattr(scope.meter, f"reserved_{kind.unit}") if kind.is_quota else 0
        number = to_money(limit) if isinstance(limit, str) else limit
        return Allowance(name, scope.key_id, number, getattr(scope.meter, kind.counter), reserved, scope.meter)


class Grant(NamedTuple):
    """Output tokens that a lease has reserved. The gateway passes them to the engine as credit."""

    tokens: int  # from `admit`, 0 means that the request is refused
    limit_status: LimitStatus
