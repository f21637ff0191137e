"""Settings with which replicas could not exchange KV pages are refused at start, by name."""

import os
import socket
import sys
from contextlib import ExitStack, closing

import pytest

from fairlane.config import Settings, load_settings
from fairlane.engine.core import Engine
from fairlane.errors import StartupError
from fairlane.gateway.peers.link import open_peer_link
from fairlane.model_loading import ModelLoader
from tests.support.pooling import save_embedder

KEY = "the-peer-key-of-the-suite"
REDIS = {"redis_url": "redis://127.0.0.1:1"}


def refusal(key=KEY, **settings):
    with ExitStack() as resources, pytest.raises(StartupError) as raised:
        open_peer_link(Settings(**settings), key, resources)
    return str(raised.value)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"role": "decode"}, "--role decode needs --redis-url"),
        ({"peer_port": "0"}, "--peer-port needs --redis-url"),
        (REDIS | {"peer_port": "8000"}, "--peer-port must differ from --port"),
        (REDIS | {"role": "prefill", "tensor_parallel_size": "2"}, "--role prefill does not work with tensor"),
    ],
)
def test_settings_that_cannot_work_together(flags, message):
    with pytest.raises(StartupError, match=message):
        load_settings(flags, {}, None)


def test_by_default_nothing_is_opened():
    assert open_peer_link(Settings(**REDIS), KEY, ExitStack()) is None


def test_a_missing_key():
    assert "--role prefill needs FAIRLANE_PEER_KEY" in refusal(None, role="prefill")


def test_a_port_that_is_taken():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "choose another --peer-host or --peer-port" in refusal(peer_port=taken.getsockname()[1])


def test_nixl_that_is_not_installed_and_its_telemetry_is_off_whatever_the_environment_says(monkeypatch):
    monkeypatch.setitem(sys.modules, "nixl", None)
    monkeypatch.setattr(os, "environ", {"NIXL_TELEMETRY_ENABLE": "y", "UCX_TLS": "rc"})
    assert "pip install 'fairlane[nixl]'" in refusal(role="decode")
    assert [os.environ[name] for name in ("NIXL_TELEMETRY_ENABLE", "UCX_TLS", "UCX_NET_DEVICES")] == ["n", "rc", "lo"]


def test_a_server_whose_only_model_embeds(tmp_path):
    settings = Settings(model=str(save_embedder(tmp_path)), device="cpu", role="prefill")
    with closing(ModelLoader(settings, Engine())) as loader, pytest.raises(StartupError, match="generate text"):
        loader.load_first()
