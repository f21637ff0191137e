import asyncio

import pytest

from tests.support.postgres import LedgerHarness


@pytest.fixture
def open_replica(tmp_path, redis_server, database):
    """Opens stores on one Redis, by default with the test's database."""
    replicas = []

    def open_replica(ledger_url=database.url, **options):
        replicas.append(LedgerHarness(runner, tmp_path, redis_server.url, ledger_url, **options))
        return replicas[-1]

    with asyncio.Runner() as runner:
        yield open_replica
        for each in replicas:
            runner.run(each.store.aclose())


@pytest.fixture
def replica(open_replica):
    (replica := open_replica()).tenant()
    return replica
