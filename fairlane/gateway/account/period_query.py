"""Reads a report's period from its query, as people write dates."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import cache
from importlib import resources
from typing import NamedTuple
from zoneinfo import ZoneInfo

from starlette.requests import Request

from fairlane.gateway.errors import invalid
from fairlane.tenancy.periods import END_OF_TIME_MS
from fairlane.tenancy.reports import iso_time

PERIOD_PARAMETERS = ("from", "to", "time_zone")

_OFFSET = r"(?P<sign>[+ -])(?P<hours>[01]?[0-9])(?::?(?P<minutes>00|15|30|45))?"  # a + in a query reads as a space
_ZONE = re.compile(rf"(?:UTC|GMT)?{_OFFSET}", re.IGNORECASE)
_DATE = re.compile(r"([0-9]{4})[-/.]([0-9]{1,2})(?:[-/.]([0-9]{1,2}))?(.*)", re.DOTALL)
_DATE_OFFSET = re.compile(r"Z|[+-][0-9]{2}(:?[0-9]{2})?")
_SPACE_FOR_PLUS = re.compile(r"(?<=:[0-9]{2})(\.[0-9]+)? (?=[0-9]{2}(:?[0-9]{2})?$)")


class Period(NamedTuple):
    start_ms: int = 0
    end_ms: int = END_OF_TIME_MS  # it is left out
    zone: tzinfo = UTC

    def local_midnight_ms(self, utc_midnight_ms: int) -> int:
        """When the same date begins in the period's time zone."""
        return 1000 * int(datetime.fromtimestamp(utc_midnight_ms // 1000, UTC).replace(tzinfo=self.zone).timestamp())

    def document(self) -> dict[str, str | None]:
        return {
            "from_inclusive": iso_time(self.start_ms, self.zone) if self.start_ms else None,
            "to_exclusive": iso_time(self.end_ms, self.zone) if self.end_ms < END_OF_TIME_MS else None,
            "time_zone": str(self.zone),
        }


def query_period(request: Request) -> Period:
    zone = _query_zone(request)
    period = Period(_query_time_ms(request, "from", 0, zone), _query_time_ms(request, "to", END_OF_TIME_MS, zone), zone)
    if period.start_ms > period.end_ms:
        raise invalid("from", "The time in 'from' must not be later than the time in 'to'.")
    return period


def query_month(request: Request, name: str) -> tuple[int, int]:
    date = _DATE.fullmatch(request.query_params[name].strip())
    if not date or date[3] or date[4] or not (1970 < int(date[1]) < 9999 and 1 <= int(date[2]) <= 12):
        raise invalid(name, f"{name} must be a year and a month, such as 2026-01.")
    return int(date[1]), int(date[2])


@cache
def _zone_names() -> dict[str, str]:
    """By their lower case."""
    return {name.lower(): name for name in resources.files("tzdata").joinpath("zones").read_text().split()}


def _query_zone(request: Request) -> tzinfo:
    text = request.query_params.get("time_zone", "").rstrip()
    if text.upper() in ("", "UTC", "Z"):
        return UTC
    if offset := _ZONE.fullmatch(text):
        span = timedelta(hours=int(offset["hours"]), minutes=int(offset["minutes"] or 0))
        return timezone(-span if offset["sign"] == "-" else span)
    if name := _zone_names().get(text.strip().replace(" ", "_").lower()):
        return ZoneInfo(name)
    raise invalid("time_zone", "time_zone must be a name such as Asia/Tokyo, or an offset such as +09:00.")


def _query_time_ms(request: Request, name: str, default_ms: int, zone: tzinfo) -> int:
    if (text := request.query_params.get(name)) is None:
        return default_ms
    if re.search(rf"(^|&){name}=[^&+T]+\+[0-9]{{2}}((:|%3A)?[0-9]{{2}})?(&|$)", request.url.query, re.IGNORECASE):
        message = f"In '{name}', the + may begin an offset or a time. Write %2B for an offset, or T for a time."
        raise invalid(name, message)
    with suppress(ValueError, OverflowError):
        text = text.strip()
        if text.isdigit() and len(text) not in (4, 6, 8):  # those would more likely be a year, a month or a day
            at_ms = int(text) * 1000
        else:
            moment = datetime.fromisoformat(_as_iso(text.upper()))
            at_ms = round(moment.replace(tzinfo=moment.tzinfo or zone).timestamp() * 1000)
        if 0 <= at_ms <= END_OF_TIME_MS:
            return at_ms
    message = f"'{name}' must be Unix seconds, or a date such as 2026-01, 2026-01-31 or 2026-01-31T12:00+01:00."
    raise invalid(name, message)


def _as_iso(text: str) -> str:
    if not (date := _DATE.fullmatch(text)):
        return text
    year, month, day, rest = date.groups()
    rest = _SPACE_FOR_PLUS.sub(r"\1+", re.sub(" ?UTC$", "Z", rest))
    if _DATE_OFFSET.fullmatch(rest):
        rest = "T00:00" + rest
    elif rest[:1] not in ("", "T", " "):  # the standard library would take any character for the T
        raise ValueError(text)
    return f"{year}-{month:0>2}-{day or 1:0>2}{rest}"
