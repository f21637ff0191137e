"""Real models that are loaded and unloaded in a real process, while it serves."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from tests.support import SMOLLM, wait_until
from tests.support.catalogue import load, statuses, text_of
from tests.support.live import TEXT
from tests.support.process import server_process

pytestmark = pytest.mark.long

MIB = 1 << 20
STORY = {"prompt": "Once upon a time, " * 10, "temperature": 0, "max_tokens": 12}


@pytest.fixture(scope="module")
def server(tmp_path_factory, smollm_folder):
    flags = ("--kv-cache-memory", "24MiB", "--max-num-seqs", "8", "--served-model-name", "first")
    with server_process(tmp_path_factory.mktemp("server"), *flags) as server:
        yield server


@contextmanager
def steady_load(server):
    """Every reply of the first model must be the one that it gives alone."""
    expected, stop = text_of(server.post(TEXT, **STORY)), threading.Event()

    def send():
        count = 0
        while not stop.is_set():
            count += 1
            assert text_of(server.post(TEXT, **STORY, cache_salt=str(count))) == expected
        return count

    with ThreadPoolExecutor(2) as pool:
        senders = [pool.submit(send) for _ in range(2)]
        try:
            yield expected
        finally:
            stop.set()
        assert all(sender.result() for sender in senders)


def own_bytes(server):
    memory = psutil.Process(server.process.pid).memory_info()
    return memory.rss - memory.shared


def unload(server, name):
    assert server.admin("DELETE", f"/models/{name}").status == 202
    wait_until(lambda: name not in statuses(server), 120)


@pytest.mark.timeout(600)
def test_loading_and_unloading_under_load_fails_no_request_and_gives_the_memory_back(server):
    with steady_load(server) as expected, ThreadPoolExecutor(6) as pool:
        before = own_bytes(server)
        entry = load(server, SMOLLM, 300, name="second", kv_cache_dtype="float32")
        assert entry["status"] == "ready"
        assert own_bytes(server) > before + entry["weight_bytes"]
        replies = [pool.submit(server.post, TEXT, **STORY, model="second", cache_salt=str(n)) for n in range(6)]
        wait_until(lambda: server.admin("GET", "/models/second").json["open_requests"] == 6)
        assert server.admin("GET", "/pages").json["balanced"]
        unload(server, "second")
        assert [text_of(reply.result()) for reply in replies] == [expected] * 6
        assert own_bytes(server) < before + 24 * MIB + entry["weight_bytes"] / 5


def test_a_model_that_does_not_fit_or_is_damaged_harms_nothing(server, smollm_folder, tmp_path):
    huge, cut = (
        shutil.copytree(smollm_folder, tmp_path / name, ignore=lambda *_: ["model.safetensors"]) for name in "ab"
    )
    config = json.loads((huge / "config.json").read_text())
    (huge / "config.json").write_text(json.dumps(config | {"intermediate_size": 1 << 26}))
    with (smollm_folder / "model.safetensors").open("rb") as weights:
        (cut / "model.safetensors").write_bytes(weights.read(MIB))
    with steady_load(server):
        assert "does not fit" in load(server, str(huge), name="huge", load_format="dummy")["error"]
        assert "model.safetensors" in load(server, str(cut), name="cut")["error"]
        assert str(tmp_path / "none") in load(server, str(tmp_path / "none"), name="none")["error"]
    assert server.call("GET", "/ready").status == 200


def test_the_first_model_too_gives_its_memory_back(server):
    before = own_bytes(server)
    weight_bytes = server.admin("GET", "/models/first").json["weight_bytes"]
    expected = text_of(server.post(TEXT, **STORY))
    unload(server, "first")
    assert own_bytes(server) < before - 0.9 * weight_bytes
    assert load(server, SMOLLM, 300, name="first")["status"] == "ready"
    assert text_of(server.post(TEXT, **STORY)) == expected


def test_a_stop_does_not_wait_for_a_load(server):
    loads = server.log.read_text().count("Loading the CPU kernels")
    server.admin("POST", "/models", {"model": SMOLLM, "name": "late"})
    wait_until(
        lambda: "Loading weights" in "".join(server.log.read_text().split("Loading the CPU kernels")[loads + 1 :])
    )
    server.process.terminate()
    assert server.process.wait(30) == 0
    assert "'late' is ready" not in server.log.read_text()
