"""The 429s of a tenant's and a key's limits: which limit was reached, and when to try again."""

import math
from datetime import UTC, datetime

from fairlane.gateway.errors import GatewayError, tenant_suspended
from fairlane.money import format_money
from fairlane.tenancy.meter import BALANCE, Allowance, Amounts, LimitStatus
from fairlane.tenancy.periods import MINUTE_MS

BUSY_RETRY_MS = 1000  # when room depends on other requests ending

_TITLES = {
    BALANCE: "prepaid balance",
    "spend_per_day": "daily spend limit",
    "spend_per_month": "monthly spend limit",
    "tokens_per_minute": "per-minute token limit",
    "tokens_per_day": "daily token quota",
    "tokens_per_month": "monthly token quota",
}


def tenant_queue_full(max_depth: int) -> GatewayError:
    message = (
        f"Too many requests in progress: the limit is {max_depth:,}, and each choice of a request counts as one. "
        "Try again when some have finished."
    )
    return GatewayError(429, message, code="rate_limit_exceeded", retry_after_ms=BUSY_RETRY_MS)


def not_priced() -> GatewayError:
    message = "This account is prepaid, and the model has no price yet. Ask the operator of this service to set one."
    return GatewayError(429, message, code="insufficient_quota", retryable=False)


def limit_exceeded(status: LimitStatus, prompt_tokens: int | None) -> GatewayError:
    """Names the limit that will take longest to clear. `prompt_tokens` is None before the prompt is tokenized."""
    if not status.active:
        return tenant_suspended()
    needed = Amounts.to_reserve(status.terms, prompt_tokens or 1, 1, requests=1)
    exceeded = status.exceeded(prompt_tokens or 1)
    for limit in exceeded:
        if limit.name == BALANCE and _lacking(limit, needed) > 0:
            return _error(status, limit, _balance_message(limit, needed), retryable=False)
        if limit.share_of(needed) > limit.limit:
            return _error(status, limit, _too_large_message(limit, prompt_tokens), retryable=False)
    limit = max(exceeded, key=lambda each: _wait_ms(each, needed) or BUSY_RETRY_MS)
    wait_ms = _wait_ms(limit, needed)
    retryable = not limit.kind.is_quota or (wait_ms or 0) <= BUSY_RETRY_MS
    return _error(status, limit, _message(limit, needed, wait_ms), retryable, wait_ms or BUSY_RETRY_MS)


def token_bucket_empty(status: LimitStatus, limit: Allowance, guessed_tokens: int) -> GatewayError:
    """For a request whose prompt has not been counted."""
    wait_ms = _wait_ms(limit, Amounts(tokens=guessed_tokens + 1)) or BUSY_RETRY_MS
    message = (
        f"Rate limit reached{_whose(limit)}: {_count(limit.limit, 'token')} per minute, with none left. "
        f"Try again in about {_count(math.ceil(wait_ms / 1000), 'second')}."
    )
    return _error(status, limit, message, True, wait_ms)


def _error(
    status: LimitStatus, limit: Allowance, message: str, retryable: bool, wait_ms: int | None = None
) -> GatewayError:
    code = "insufficient_quota" if limit.kind.is_quota else "rate_limit_exceeded"
    return GatewayError(
        429, message, code=code, retryable=retryable, retry_after_ms=wait_ms, limit_status=status, limit=limit.title
    )


def _lacking(limit: Allowance, needed: Amounts) -> float:
    """If no other request had anything reserved."""
    return limit.used + limit.share_of(needed) - limit.limit


def _wait_ms(limit: Allowance, needed: Amounts) -> int | None:
    """None if the wait is for other requests to end."""
    if limit.kind.window == "minute":
        return math.ceil(MINUTE_MS * _lacking(limit, needed) / limit.limit) + 1
    period_ms = limit.period_ms
    return period_ms.stop - limit.meter.at_ms if period_ms and _lacking(limit, needed) > 0 else None


def _balance_message(limit: Allowance, needed: Amounts) -> str:
    balance = format_money(limit.limit - int(limit.used))
    return (
        f"The prepaid balance is {balance}, and this request needs at least {format_money(needed.spend)}. "
        "Add credit to go on."
    )


def _too_large_message(limit: Allowance, prompt_tokens: int | None) -> str:
    size = _amount(limit, limit.limit).removesuffix(" tokens").removesuffix(" token")
    if prompt_tokens is None:
        return f"The {_title(limit)} is {size}, which is too small for any request. Ask for a higher limit."
    return (
        f"Request too large: the prompt has {_count(prompt_tokens, 'token')}, and the {_title(limit)} of {size} must "
        "cover both prompt and reply. Shorten the prompt, or ask for a higher limit."
    )


def _message(limit: Allowance, needed: Amounts, wait_ms: int | None) -> str:
    whose = _whose(limit)
    if limit.name == "max_concurrent":
        return f"Too many requests at once{whose}: the limit is {limit.limit:,}. Try again when one has finished."
    if wait_ms is None:
        return f"The rest of the {_title(limit)} is reserved by requests in progress. Try again shortly."
    retry = f"Try again in {_count(math.ceil(wait_ms / 1000), 'second')}"
    if limit.name == "requests_per_minute":
        return f"Rate limit reached{whose}: {_count(limit.limit, 'request')} per minute. {retry}."
    least = format_money(needed.spend) if limit.kind.unit == "spend" else f"{needed.tokens:,}"
    shortfall = f"{_amount(limit, limit.remaining)} left, and this request needs at least {least}"
    if limit.name == "tokens_per_minute":
        caveat = ", or later if replies in progress use the tokens first" if limit.meter.open_requests else ""
        return (
            f"Rate limit reached{whose}: {_count(limit.limit, 'token')} per minute, with {shortfall}. {retry}{caveat}."
        )
    title = _TITLES[limit.name].capitalize() + whose
    resets_at = datetime.fromtimestamp((limit.meter.at_ms + wait_ms) // 1000, UTC)
    problem = f"{title} has {shortfall}" if limit.remaining else f"{title} used up"
    return f"{problem}. It resets on {resets_at:%Y-%m-%d %H:%M} UTC."


def _title(limit: Allowance) -> str:
    return ("API key's " if limit.key_id else "") + _TITLES[limit.name]


def _whose(limit: Allowance) -> str:
    return " for this API key" if limit.key_id else ""


def _amount(limit: Allowance, number: int) -> str:
    return format_money(number) if limit.kind.unit == "spend" else _count(number, "token")


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
