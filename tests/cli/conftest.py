import pytest

from tests.support.command import Fairlane


@pytest.fixture
def fairlane(live):
    return Fairlane(live)
