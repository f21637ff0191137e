"""Several scripted models in one server: loading, draining, access and prices."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fairlane.tenancy.catalogue import StoredCatalogue
from fairlane.tenancy.store_api import StoreUnavailable
from tests.support import wait_until
from tests.support.batches import assert_billed_once, ended, line, once, read, slow_down, submit
from tests.support.catalogue import load, names, statuses, text_of
from tests.support.contract import error_of
from tests.support.live import CHAT, TEXT, ScriptedLoader, serving

MESSAGES = {"max_tokens": 20, "messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture
def two(tmp_path, smollm_encoder):
    with serving(tmp_path, smollm_encoder, more_models=["org/other"]) as live:
        live.say("From the other", "org/other")
        yield live


def test_each_api_reaches_the_model_that_it_names_and_is_billed_its_price(two):
    prices = {
        "*": {"default": {"input": "1", "output": "2"}},
        "org/other": {"default": {"input": "10", "output": "20"}},
    }
    assert two.admin("PUT", "/prices", {"prices": prices}).status == 200
    assert text_of(two.post(CHAT)) == "Hello there, world!"
    assert text_of(two.post(CHAT, model="org/other")) == "From the other"
    assert (
        two.call("POST", "/v1/messages", MESSAGES | {"model": "org/other"}).json["content"][0]["text"]
        == "From the other"
    )
    with two.sdk() as sdk:
        assert sdk.responses.create(model="org/other", input="Hi").output_text == "From the other"
    records = two.records()
    assert [record["model"] for record in records] == ["test-model", *["org/other"] * 3]
    for record, price in zip(records, [1, 10, 10, 10], strict=True):
        tokens = record["prompt_tokens"] + 2 * record["completion_tokens"]
        assert float(record["cost"]) == pytest.approx(price * tokens / 10**6)


def test_a_model_that_may_not_be_used_looks_like_one_that_does_not_exist(two):
    key = two.new_tenant("narrow", models=["org/other"])
    assert names(two) == ["test-model", "org/other"]
    assert names(two, key) == ["org/other"]
    for path, body in [
        (CHAT, MESSAGES),
        ("/v1/messages/count_tokens", {"messages": MESSAGES["messages"]}),
        ("/v1/responses", {"input": "Hi"}),
        ("/tokenize", {"prompt": "Hi"}),
        ("/detokenize", {"tokens": [5]}),
    ]:
        hidden, absent = (two.call("POST", path, body | {"model": name}, key=key) for name in ("test-model", "nothing"))
        assert (hidden.status, absent.status) == (404, 404)
        assert hidden.json["error"]["message"].replace("test-model", "nothing") == absent.json["error"]["message"]
    assert two.call("GET", "/v1/models/test-model", key=key).status == 404
    assert two.call("POST", "/tokenize", {"prompt": "Hi"}, key=key).status == 200
    assert "test-model" not in two.call("GET", "/v1/account", key=key).text


def test_a_model_is_refused_with_503_until_it_has_loaded_and_others_serve_meanwhile(live):
    live.loader.gate.clear()
    reply = live.admin("POST", "/models", {"model": "org/new", "name": "new", "max_model_len": 300})
    assert (reply.status, reply.json["name"], reply.json["status"]) == (202, "new", "loading")
    assert error_of(live.post(CHAT, model="new"), 503)["code"] == "model_loading"
    assert error_of(live.admin("POST", "/models", {"model": "new"}), 409)["code"] == "model_exists"
    assert live.post(CHAT).status == 200
    live.loader.gate.set()
    wait_until(lambda: statuses(live)["new"] == "ready")
    assert live.post(CHAT, model="new").json["model"] == "new"
    assert live.call("GET", "/v1/models/new").json["max_model_len"] == 300


def test_a_failed_load_says_why_and_can_be_tried_again_or_cleared(live):
    entry = load(live, "missing", name="new")
    assert (entry["status"], entry["error"]) == ("failed", "there is no such model")
    assert live.metric("model_status", model="new", status="failed") == 1
    assert live.post(CHAT, model="new").status == 404
    assert live.post(CHAT).status == 200
    assert load(live, "good", name="new")["status"] == "ready"
    load(live, "missing")
    assert live.admin("DELETE", "/models/missing").status == 202
    assert statuses(live) == {"test-model": "ready", "new": "ready"}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "needs `model`"),
        ({"model": "m", "port": 1}, "no setting 'port'"),
        ({"model": "m", "quantization": "int3"}, "fp8, int4, int8"),
        ({"model": "m", "chat_template": "/etc/passwd"}, "chat_template"),
        ({"model": "m", "name": "*"}, "every model"),
        ({"model": "m", "name": "a\nb"}, "printable"),
        ({"model": "m", "name": "a/../b"}, "dots"),
        ({"model": ["m"]}, "text"),
    ],
)
def test_a_bad_order_is_refused_and_not_stored(live, body, cause):
    assert cause in error_of(live.admin("POST", "/models", body), 400)["message"]
    assert list(statuses(live)) == ["test-model"]


def test_an_unload_lets_open_requests_finish_and_refuses_new_ones(two):
    runner = two.loader.runners["org/other"]
    script = runner.next_token
    runner.next_token = lambda *given: time.sleep(0.002) or script(*given)
    with ThreadPoolExecutor(6) as pool:
        replies = [pool.submit(two.post, TEXT, model="org/other", max_tokens=100, ignore_eos=True) for _ in range(6)]
        wait_until(lambda: two.admin("GET", "/models/org/other").json["open_requests"] == 6)
        assert two.admin("DELETE", "/models/org/other").json["status"] == "draining"
        assert two.post(TEXT, model="org/other").status == 404
        assert names(two) == ["test-model"]
        assert [reply.result().json["usage"]["completion_tokens"] for reply in replies] == [100] * 6
    steps = two.metric("steps_total")
    wait_until(lambda: list(statuses(two)) == ["test-model"])
    assert list(two.loader.runners) == ["test-model"]
    assert two.metric("steps_total") >= steps > 0


def test_a_model_that_is_unloaded_while_it_loads_goes(live):
    live.loader.gate.clear()
    live.admin("POST", "/models", {"model": "new"})
    reply = live.admin("DELETE", "/models/new")
    again = live.admin("POST", "/models", {"model": "new"})
    live.loader.gate.set()
    assert (reply.status, reply.json["status"]) == (202, "draining")
    assert "Wait until it has gone" in error_of(again, 409)["message"]
    wait_until(lambda: list(statuses(live)) == ["test-model"])
    assert list(live.loader.runners) == ["test-model"]


def test_a_batch_waits_for_a_model_that_is_reloaded_under_it(two):
    slow_down(two, 0.03)
    with two.sdk() as sdk:
        batch = submit(sdk, [line(n, "org/other" if n % 2 == 0 else "test-model") for n in range(80)])
        assert batch.model == "org/other"
        wait_until(two.records)
        two.admin("DELETE", "/models/test-model")
        wait_until(lambda: "test-model" not in statuses(two))
        assert once(sdk, batch, lambda now: now.request_counts.completed).status == "in_progress"
        load(two, "test-model")
        done = ended(sdk, batch)
        assert (done.request_counts.completed, done.request_counts.failed) == (80, 0)
        assert_billed_once(read(sdk, done.output_file_id), two.records())


def test_orders_hold_after_a_restart_but_the_settings_models_come_back(tmp_path, smollm_encoder):
    with serving(tmp_path, smollm_encoder) as live:
        key = live.key
        for name in ("kept", "gone"):
            load(live, name)
        live.admin("PUT", "/aliases/chat", {"targets": [{"model": "kept"}]})
        for name in ("gone", "test-model"):
            live.admin("DELETE", f"/models/{name}")
        wait_until(lambda: list(statuses(live)) == ["kept"])
        assert live.call("GET", "/ready").status == 200
    with serving(tmp_path, smollm_encoder) as live:
        wait_until(lambda: statuses(live) == {"test-model": "ready", "kept": "ready"})
        assert live.post(CHAT, model="chat", key=key).json["model"] == "kept"


def test_a_restarted_server_is_ready_only_once_its_stored_loads_have_ended(tmp_path, smollm_encoder, monkeypatch):
    def readiness():
        return live.call("GET", "/ready").status, live.admin("GET", "/status").json["ready"], live.metric("ready")

    with serving(tmp_path, smollm_encoder) as live:
        for name in ("kept", "missing"):
            load(live, name)
    turns = threading.Semaphore(1)  # the first is for the model in the settings
    load_now = ScriptedLoader.load
    monkeypatch.setattr(ScriptedLoader, "load", lambda *given: turns.acquire(timeout=30) and load_now(*given))
    with serving(tmp_path, smollm_encoder) as live:
        assert error_of(live.call("GET", "/ready"), 503)["code"] == "model_loading"
        assert live.call("GET", "/health").status == 200
        turns.release()
        wait_until(lambda: list(statuses(live).values()).count("loading") == 1)
        assert readiness() == (503, False, 0)
        live.admin("POST", "/models", {"model": "later"})
        turns.release()
        expected = {"test-model": "ready", "kept": "ready", "missing": "failed", "later": "loading"}
        wait_until(lambda: statuses(live) == expected)
        assert readiness() == (200, True, 1)
        turns.release()
        wait_until(lambda: statuses(live)["later"] == "ready")


def test_a_server_is_not_ready_until_it_has_read_its_stored_orders(tmp_path, smollm_encoder, monkeypatch):
    async def fail(self):
        raise StoreUnavailable("down")

    monkeypatch.setattr(StoredCatalogue, "orders", fail)
    with serving(tmp_path, smollm_encoder) as live:
        assert live.call("GET", "/ready").status == 503
        monkeypatch.undo()
        wait_until(lambda: live.call("GET", "/ready").status == 200)


def test_every_replica_follows(tmp_path, smollm_encoder, redis_server):
    shared = {"redis_url": redis_server.url, "files_dir": str(tmp_path / "files")}
    with (
        serving(tmp_path / "1", smollm_encoder, **shared) as first,
        serving(tmp_path / "2", smollm_encoder, **shared) as second,
    ):
        second.key = first.key
        load(first, "new")
        first.admin("PUT", "/aliases/chat", {"targets": [{"model": "new"}, {"model": "test-model"}]})
        wait_until(lambda: names(second) == ["test-model", "new", "chat"])
        chosen = [
            [each.post(TEXT, model="chat", user=str(n)).json["model"] for n in range(20)] for each in (first, second)
        ]
        assert chosen[0] == chosen[1]
        assert len(set(chosen[0])) == 2
        second.admin("DELETE", "/models/new")
        wait_until(lambda: list(statuses(first)) == ["test-model"])


def test_a_viewer_sees_the_catalogue_and_changes_nothing(live):
    live.admin_key = live.admin("POST", "/keys", {"name": "v", "role": "viewer"}).json["key"]
    assert [live.admin("GET", path).status for path in ("/models", "/aliases")] == [200, 200]
    changes = [("POST", "/models"), ("DELETE", "/models/test-model"), ("PUT", "/aliases/a"), ("DELETE", "/aliases/a")]
    assert [live.admin(*change, {}).status for change in changes] == [403] * 4
