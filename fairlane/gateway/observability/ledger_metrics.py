"""Prometheus metrics of how much of Redis the ledger takes, and of its move to PostgreSQL."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fairlane.tenancy.store_api import LedgerKeeper


class LedgerMetrics(Collector):
    """A metric that does not apply, or that Redis does not show to its user, is left out."""

    def __init__(self, keeper: LedgerKeeper | None) -> None:
        self._keeper = keeper

    def collect(self) -> Iterator[Metric]:
        if not self._keeper:
            return
        status = self._keeper.status
        is_usable = not status.fault if status.max_backlog else None
        for name, description, value in (
            ("redis_memory_used_bytes", "Memory that Redis uses.", status.redis_used_bytes),
            ("redis_memory_max_bytes", "Redis's maxmemory, or else its machine's memory.", status.redis_max_bytes),
            ("ledger_redis_records", "Usage records in Redis's memory.", status.records_in_redis),
            ("ledger_backlog_records", "Usage records that wait for PostgreSQL.", status.backlog),
            ("ledger_max_backlog_records", "The backlog at which new requests are refused.", status.max_backlog),
            ("ledger_database_up", "1 while this replica can use the database at --ledger-url.", is_usable),
        ):
            if value is not None:
                yield GaugeMetricFamily(f"fairlane:{name}", description, value)
