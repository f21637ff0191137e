"""The response headers that report rate limits, when to retry, and the schema keywords that were not enforced."""

import math
from collections.abc import Sequence

from fairlane.gateway.errors import GatewayError
from fairlane.grammar.spec import Problem
from fairlane.tenancy.meter import Allowance, LimitStatus

_MAX_HEADER_CHARS = 2048


def error_headers(error: GatewayError) -> dict[str, str]:
    """With those by which OpenAI's and Anthropic's SDKs decide on a retry."""
    headers = dict(error.headers)
    if error.limit_status:
        headers |= rate_limit_headers(error.limit_status)
    if error.retry_after_ms is not None:
        headers["retry-after"] = str(max(1, math.ceil(error.retry_after_ms / 1000)))
        headers["retry-after-ms"] = str(max(1, error.retry_after_ms))
    if not error.retryable:
        headers["x-should-retry"] = "false"  # the SDKs otherwise retry 408, 409, 429 and 5xx
    return headers


def buckets_of(status: LimitStatus) -> list[Allowance]:
    """For requests and for tokens, the tenant's or the key's, whichever has less left."""
    return [each for each in status.tightest().values() if each.kind.window == "minute"]


def rate_limit_headers(status: LimitStatus) -> dict[str, str]:
    headers = {}
    for bucket in buckets_of(status):
        unit = bucket.kind.unit
        headers[f"x-ratelimit-limit-{unit}"] = str(bucket.limit)
        headers[f"x-ratelimit-remaining-{unit}"] = str(bucket.remaining)
        headers[f"x-ratelimit-reset-{unit}"] = _duration(math.ceil(60_000 * bucket.used / bucket.limit))
    return headers


def _duration(ms: int) -> str:
    """In Go's notation, which OpenAI's headers use: 12ms, 1.5s, 6m0s."""
    if ms < 1000:
        return f"{ms}ms" if ms else "0s"
    hours, minutes = divmod(ms // 60_000, 60)
    seconds = f"{ms % 60_000 / 1000:g}s"
    if hours:
        return f"{hours}h{minutes}m{seconds}"
    return f"{minutes}m{seconds}" if minutes else seconds


def unenforced_header(unenforced: Sequence[tuple[str, Problem]]) -> dict[str, str]:
    """Each location is a URI fragment, after `tools[N]` if it is in a tool's schema."""
    locations = ", ".join(
        (param.partition(".")[0] if param.startswith("tools") else "") + problem.fragment()
        for param, problem in unenforced[: _MAX_HEADER_CHARS // 2]  # no more than these can fit
    )
    if len(locations) > _MAX_HEADER_CHARS:
        locations = locations[:_MAX_HEADER_CHARS].rpartition(", ")[0] + ", ..."
    return {"x-fairlane-unenforced": locations} if locations else {}
