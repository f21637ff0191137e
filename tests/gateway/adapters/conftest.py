from contextlib import ExitStack

import pytest
import safetensors.torch

from fairlane.engine.core import Engine
from tests.support.live import TEXT, serving
from tests.support.peft_files import SMALL_TARGETS, adapters_key


@pytest.fixture
def start(request, tmp_path, smollm_encoder):
    """Its servers send a key of the tenant acme, which may manage adapters."""
    url = request.getfixturevalue("redis_url") if "redis_url" in request.fixturenames else None
    keys = []
    with ExitStack() as servers:

        def start(folder=tmp_path, **given):
            given = {"redis_url": url, "adapter_targets": SMALL_TARGETS} | given
            live = servers.enter_context(serving(folder, smollm_encoder, **given))
            keys.append(keys[0] if keys else adapters_key(live, "acme"))
            live.key = keys[0]
            return live

        yield start


@pytest.fixture
def given_adapters(monkeypatch):
    """The adapter of each request that reaches an engine."""
    given = []
    submit = Engine.submit

    def note(engine, requests):
        given.append(requests[0].adapter)
        return submit(engine, requests)

    monkeypatch.setattr(Engine, "submit", note)
    return given


@pytest.fixture
def mark_of(given_adapters):
    """Sends a request, and reads from the engine's file which adapter it ran with."""

    def mark_of(live, model, **fields):
        reply = live.post(TEXT, model=model, **fields)
        assert reply.status == 200, reply.text
        if not (adapter := given_adapters[-1]):
            return None
        return safetensors.torch.load_file(adapter.path)["model.layers.0.self_attn.q_proj.lora_A"][0, 0].item()

    return mark_of
