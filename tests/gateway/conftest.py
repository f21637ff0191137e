from contextlib import ExitStack

import pytest

from tests.support.live import serving


@pytest.fixture
def start(tmp_path, smollm_encoder):
    with ExitStack() as servers:
        yield lambda **settings: servers.enter_context(serving(tmp_path, smollm_encoder, **settings))


@pytest.fixture
def live(start):
    return start()
