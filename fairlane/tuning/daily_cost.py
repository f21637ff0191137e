"""What a million tokens cost over a whole day, in which machines are paid for whether they are busy or not."""

import math
import statistics
from dataclasses import dataclass
from typing import Final

from fairlane.tuning.traffic import Traffic

_HOURS: Final = 24
_HOUR_S: Final = 3600


@dataclass(frozen=True)
class Cost:
    """The amounts are None without a price."""

    fleet: str
    machine_hours: float  # a day
    requests: float  # a day
    machine_hours_per_million_tokens: float  # prompt and output
    per_million_tokens: float | None
    per_million_output_tokens: float | None


@dataclass(frozen=True)
class Day:
    is_own_profile: bool  # or else it is assumed
    requests_by_hour: list[float]  # in UTC, on the average day
    replicas: int  # that the busiest hour needs
    utilization: float  # of those, over the day
    price_per_hour: float | None
    currency: str
    costs: list[Cost]  # the first is of those replicas, kept all day


def day_of(traffic: Traffic, rate: float, busy_hours: int, price_per_hour: float | None, currency: str) -> Day:
    """A replica holds `rate`. Traffic that covers less than a day fills one for `busy_hours`, and is then idle."""
    capacity = _HOUR_S * rate
    output_tokens = statistics.fmean(request.output_tokens for request in traffic.requests)
    tokens = output_tokens + statistics.fmean(request.prompt_tokens for request in traffic.requests)

    def cost(fleet: str, machine_hours: float, requests: float) -> Cost:
        per_million_requests = 1e6 * machine_hours / requests
        amounts = (
            None if price_per_hour is None else price_per_hour * per_million_requests / each
            for each in (tokens, output_tokens)
        )
        return Cost(fleet, machine_hours, requests, per_million_requests / tokens, *amounts)

    hourly = traffic.hourly_requests()
    full = cost("One replica that is never idle", _HOURS, _HOURS * capacity)
    if len(hourly) < _HOURS:
        profile = [capacity if hour < busy_hours else 0.0 for hour in range(_HOURS)]
        kept = cost(f"One replica that is full for {busy_hours} hours and idle for the rest", _HOURS, sum(profile))
        return Day(False, profile, 1, busy_hours / _HOURS, price_per_hour, currency, [kept, full])
    first_hour = int(traffic.requests[0].at_s // _HOUR_S)
    by_hour = [hourly[(hour - first_hour) % _HOURS :: _HOURS] for hour in range(_HOURS)]
    profile = list(map(statistics.fmean, by_hour))
    requests = sum(profile)
    replicas = math.ceil(max(hourly) / capacity)
    scaled_hours = sum(statistics.fmean(max(1, math.ceil(count / capacity)) for count in days) for days in by_hour)
    costs = [
        cost("The replicas that the busiest hour needs, kept all day", _HOURS * replicas, requests),
        cost("Replicas scaled each hour, down to one", scaled_hours, requests),
        cost(
            "Traffic that has grown until its busiest hour fills one replica", _HOURS, requests * capacity / max(hourly)
        ),
        full,
    ]
    return Day(True, profile, replicas, requests / (_HOURS * replicas * capacity), price_per_hour, currency, costs)
