"""The meter for a line that has been billed already, and runs again because its answer was lost."""

from fairlane.engine_api import Usage
from fairlane.tenancy.meter import Grant, LimitStatus
from fairlane.tenancy.records import Lease
from fairlane.tenancy.store_api import MeterStore


class BilledMeter:
    """Grants whatever is wanted, and reserves nothing: the line's tokens are in the quotas already."""

    def __init__(self, meter: MeterStore) -> None:
        self._meter = meter

    async def limit_status(self, tenant: str, key_id: str = "") -> LimitStatus:
        return await self._meter.limit_status(tenant, key_id)

    def recent_status(self, tenant: str, key_id: str) -> None:
        return None

    async def admit(self, lease: Lease, prompt_tokens: int, wanted_tokens: int) -> Grant:
        return Grant(wanted_tokens, await self.limit_status(lease.tenant))

    async def renew(self, lease: Lease, used: Usage, wanted_tokens: int) -> Grant | None:
        return Grant(wanted_tokens, await self.limit_status(lease.tenant))
