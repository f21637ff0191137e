import pytest

from fairlane.model_folder import find_model
from fairlane.tokenize.encoder import load_encoder
from tests.support import SMOLLM


@pytest.fixture(scope="session")
def smollm_folder():
    return find_model(SMOLLM, weights=True)


@pytest.fixture(scope="session")
def smollm_encoder(smollm_folder):
    encoder = load_encoder(smollm_folder, threads=2)
    yield encoder
    encoder.close()
