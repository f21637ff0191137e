from datetime import UTC, datetime

import pytest

from fairlane.gateway.pipeline.limit_errors import limit_exceeded
from fairlane.tenancy.meter import LimitStatus, Meter, Scope
from fairlane.tenancy.records import Limits

NOW_MS = int(datetime(2026, 12, 26, 8, 45, tzinfo=UTC).timestamp()) * 1000


@pytest.mark.parametrize(
    ("limits", "used", "message"),
    [
        (
            {"tokens_per_month": 100},
            {"month_tokens": 100},
            "Monthly token quota used up. It resets on 2027-01-01 00:00 UTC.",
        ),
        (
            {"tokens_per_day": 100},
            {"day_tokens": 95},
            "Daily token quota has 5 tokens left, and this request needs at least 11. "
            "It resets on 2026-12-27 00:00 UTC.",
        ),
        (
            {"tokens_per_day": 100},
            {"reserved_tokens": 95},
            "The rest of the daily token quota is reserved by requests in progress. Try again shortly.",
        ),
        (
            {"requests_per_minute": 1},
            {"request_debt": 0.49},
            "Rate limit reached: 1 request per minute. Try again in 30 seconds.",
        ),
        (
            {"tokens_per_minute": 1200},
            {"token_debt": 1199},
            "Rate limit reached: 1,200 tokens per minute, with 1 token left, and this request needs at least 11. "
            "Try again in 1 second.",
        ),
        (
            {"max_concurrent": 2},
            {"open_requests": 2},
            "Too many requests at once: the limit is 2. Try again when one has finished.",
        ),
    ],
)
def test_a_limit_error_says_which_limit_was_reached_and_when_to_try_again(limits, used, message):
    status = LimitStatus([Scope("", Limits(**limits), Meter(at_ms=NOW_MS, **used))])
    assert limit_exceeded(status, prompt_tokens=10).message == message
