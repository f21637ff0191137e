import asyncio
from contextlib import closing

import pytest

from loadtest.inside.postgres_server import PostgresServer
from tests.support.postgres import LedgerDatabase, MovingHarness, postgres_programs
from tests.support.stores import Harness


@pytest.fixture(scope="session")
def postgres_server():
    with closing(PostgresServer(postgres_programs())) as server:
        yield server


@pytest.fixture(scope="session")
def shared_database(postgres_server):
    return LedgerDatabase(postgres_server)


@pytest.fixture
def database(shared_database):
    """An empty one. Emptying is quicker than creating."""
    shared_database.disconnect_all()
    shared_database.query("DROP SCHEMA public CASCADE")
    shared_database.query("CREATE SCHEMA public")
    return shared_database


@pytest.fixture(params=["sqlite", "redis", "postgres"])
def redis_url(request):
    """None stands for SQLite. With `postgres`, a harness's records move from Redis as the test goes."""
    return None if request.param == "sqlite" else request.getfixturevalue("redis_server").url


@pytest.fixture
def harness(request, tmp_path, redis_url):
    with asyncio.Runner() as runner:
        if request.node.callspec.params["redis_url"] == "postgres":
            harness = MovingHarness(runner, tmp_path, redis_url, request.getfixturevalue("database").url)
        else:
            harness = Harness(runner, tmp_path, redis_url)
        yield harness
        runner.run(harness.store.aclose())
