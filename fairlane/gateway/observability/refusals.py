"""Which tenants' latest requests have been refused. A refusal leaves no ledger record, so nothing else shows them."""

import itertools
import time
from collections.abc import Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from fairlane.gateway.observability.request_stats import RequestStats

_KEPT_S = 600
_KEPT_TENANTS = 10_000


class Refused(Struct, frozen=True):
    count: int  # since the tenant's last request that was served
    last_at: int
    code: str  # of the latest
    limit: str | None


class Refusals:
    def __init__(self) -> None:
        self._by_tenant: dict[str, Refused] = {}  # the latest last

    def add(self, stats: RequestStats) -> None:
        if not (stats.is_inference and stats.tenant):
            return
        earlier = self._by_tenant.pop(stats.tenant, None)
        if stats.code and not stats.outcome:
            count = earlier.count + 1 if earlier else 1
            self._by_tenant[stats.tenant] = Refused(count, int(time.time()), stats.code, stats.limit)
            if len(self._by_tenant) > _KEPT_TENANTS:
                del self._by_tenant[next(iter(self._by_tenant))]

    def recent(self, limit: int | None = None) -> dict[str, Refused]:
        since = time.time() - _KEPT_S
        latest = itertools.islice(reversed(self._by_tenant.items()), limit)
        return dict(itertools.takewhile(lambda each: each[1].last_at > since, latest))


def combined(replicas: Iterable[Mapping[str, Refused]]) -> dict[str, Refused]:
    found: dict[str, Refused] = {}
    for tenant, refused in itertools.chain.from_iterable(each.items() for each in replicas):
        if earlier := found.get(tenant):
            refused = replace(max(earlier, refused, key=lambda each: each.last_at), count=earlier.count + refused.count)
        found[tenant] = refused
    return found
