"""The response headers that Anthropic's clients read."""

import math
from datetime import UTC, datetime

from fairlane.gateway.inference.headers import buckets_of
from fairlane.tenancy.meter import LimitStatus


def anthropic_headers(request_id: str, status: LimitStatus | None = None) -> dict[str, str]:
    return {"request-id": request_id} | (_rate_limit_headers(status) if status else {})


def rfc3339(unix_s: int) -> str:
    return f"{datetime.fromtimestamp(unix_s, UTC):%Y-%m-%dT%H:%M:%SZ}"


def _rate_limit_headers(status: LimitStatus) -> dict[str, str]:
    """A reset is the time at which the bucket is full again."""
    headers = {}
    for bucket in buckets_of(status):
        prefix = f"anthropic-ratelimit-{bucket.kind.unit}"
        headers[f"{prefix}-limit"] = str(bucket.limit)
        headers[f"{prefix}-remaining"] = str(bucket.remaining)
        headers[f"{prefix}-reset"] = rfc3339(math.ceil(bucket.meter.at_ms / 1000 + 60 * bucket.used / bucket.limit))
    return headers
