import threading
from contextlib import ExitStack

import pytest
from sentence_transformers.sentence_transformer.modules import Normalize

from tests.support.pooling import save_embedder, save_reranker, serving


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    prompts = {"query": "the question is: "}
    return {
        "embedder": save_embedder(tmp_path_factory.mktemp("embedder"), later=[Normalize()], prompts=prompts),
        "reranker": save_reranker(tmp_path_factory.mktemp("reranker")),
    }


@pytest.fixture
def start(request, tmp_path, folders):
    """Starts a server with both models, on each store if the test also asks for `redis_url`."""
    given = {
        "model": str(folders["embedder"]),
        "served_model_name": "embedder",
        "extra_models": ({"model": str(folders["reranker"]), "name": "reranker", "dtype": "float32"},),
        "dtype": "float32",
        "redis_url": request.getfixturevalue("redis_url") if "redis_url" in request.fixturenames else None,
    }
    with ExitStack() as servers:
        yield lambda **more: servers.enter_context(serving(tmp_path / "data", **given | more))


class Gate:
    """Stands before a runner, which takes one step for each `steps.release`, or any number after `open`."""

    def __init__(self, runner):
        self.steps = threading.Semaphore(0)
        self.entered = 0
        self._runner = runner

    def open(self):
        self.steps.release(100_000)

    def run(self, pieces):
        self.entered += 1
        self.steps.acquire()
        return self._runner.run(pieces)


@pytest.fixture
def gated(start):
    """A server whose embedder takes 20 tokens a step, when its `gate` lets it."""
    live = start(max_num_batched_tokens=20)
    loop = live.gateway.engine_client.engine._models["embedder"]
    live.gate = loop._runner = Gate(loop._runner)
    yield live
    live.gate.open()
