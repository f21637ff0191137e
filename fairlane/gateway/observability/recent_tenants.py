"""What each tenant's live requests have met on this server in the last ten minutes."""

import heapq
import operator
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from fairlane.gateway.observability.request_stats import RequestStats

_KEPT_MINUTES = 10


class _Sums(NamedTuple):
    requests: int = 0
    preemptions: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    queue_ms: float = 0

    def plus(self, other: "_Sums") -> "_Sums":
        return _Sums(*map(operator.add, self, other))


_NOTHING = _Sums()


class RecentTenants:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._by_minute: dict[int, dict[str, _Sums]] = {}

    def add(self, stats: RequestStats) -> None:
        if not (stats.tenant and stats.outcome and (usage := stats.usage)) or stats.is_batch:
            return
        if (minute := int(self._clock() // 60)) not in self._by_minute:
            self._by_minute = self._kept() | {minute: {}}
        tokens = usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens
        own = _Sums(1, stats.preemptions or 0, *tokens, 1000 * (stats.queue_s or 0))
        tenants = self._by_minute[minute]
        tenants[stats.tenant] = tenants.get(stats.tenant, _NOTHING).plus(own)

    def top(self, limit: int) -> list[dict[str, Any]]:
        """The most preempted first, and then those for whom the most tokens were computed."""
        totals: dict[str, _Sums] = {}
        for tenants in self._kept().values():
            for tenant, sums in tenants.items():
                totals[tenant] = totals[tenant].plus(sums) if tenant in totals else sums

        def rank(tenant: str) -> tuple[int, int]:
            sums = totals[tenant]
            return sums.preemptions, sums.prompt_tokens - sums.cached_tokens + sums.completion_tokens

        return [{"tenant": tenant} | totals[tenant]._asdict() for tenant in heapq.nlargest(limit, totals, rank)]

    def _kept(self) -> dict[int, dict[str, _Sums]]:
        first = self._clock() // 60 - _KEPT_MINUTES
        return {minute: tenants for minute, tenants in self._by_minute.items() if minute >= first}
