"""UTC days, and the months that begin on a tenant's billing day. Times are Unix milliseconds."""

from calendar import monthrange
from datetime import UTC, datetime
from typing import Final

MINUTE_MS: Final = 60_000
HOUR_MS: Final = 60 * MINUTE_MS
DAY_MS: Final = 24 * HOUR_MS
END_OF_TIME_MS: Final = 2_932_896 * DAY_MS  # the last day of the year 9999


def utc_day(at_ms: int) -> range:
    start_ms = at_ms // DAY_MS * DAY_MS
    return range(start_ms, start_ms + DAY_MS)


def billing_month(at_ms: int, billing_day: int) -> range:
    """The one that holds this time."""
    moment = datetime.fromtimestamp(at_ms // 1000, UTC)
    beginning_now = billing_month_from(moment.year, moment.month, billing_day)
    return beginning_now if at_ms in beginning_now else billing_month_from(moment.year, moment.month - 1, billing_day)


def billing_month_from(year: int, month: int, billing_day: int) -> range:
    """The one that begins in this calendar month: on its last day, if it is too short for the billing day."""

    def start_ms(months: int) -> int:
        year, month = divmod(months, 12)
        day = min(billing_day, monthrange(year, month + 1)[1])
        return int(datetime(year, month + 1, day, tzinfo=UTC).timestamp()) * 1000

    return range(start_ms(12 * year + month - 1), start_ms(12 * year + month))
