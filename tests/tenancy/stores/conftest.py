import asyncio

import pytest

from tests.support.stores import Harness


@pytest.fixture
def harness(tmp_path, redis_url):
    with asyncio.Runner() as runner:
        harness = Harness(runner, tmp_path, redis_url)
        yield harness
        runner.run(harness.store.aclose())
