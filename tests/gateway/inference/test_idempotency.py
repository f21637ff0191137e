"""A request with an Idempotency-Key is run and billed once, and each retry gets its reply."""

import itertools
import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest

from fairlane.gateway import replica_registry
from fairlane.gateway.inference.idempotency import attempts, recording
from fairlane.gateway.stored_objects import StoredObjects
from fairlane.tenancy.store_api import StoreUnavailable
from tests.support import wait_until
from tests.support.data_folders import flip
from tests.support.live import CHAT, HELLO, TEXT, read_until, serving

REPLAYED = "idempotent-replayed"
BODIES = {
    CHAT: {"messages": HELLO},
    TEXT: {"prompt": "Hello"},
}
LONG = {"ignore_eos": True, "max_tokens": 300, "stream": True}

_numbers = itertools.count()


class Client:
    """A new tenant of a server."""

    def __init__(self, server, **fields):
        self.server = server
        self.tenant = f"tenant-{next(_numbers)}"
        self.key = server.new_tenant(self.tenant, **fields)

    def post(self, path=TEXT, *, key="k", via=None, headers=None, **fields):
        body = {"model": "test-model"} | BODIES[path] | fields
        headers = {"Idempotency-Key": key} | (headers or {})
        return (via or self.server).call("POST", path, body, key=self.key, headers=headers)

    def connect(self, **fields):
        """Sends what `post` would, and reads nothing."""
        body = json.dumps({"model": "test-model"} | BODIES[TEXT] | fields)
        head = f"POST {TEXT} HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {self.key}\r\nidempotency-key: k\r\n"
        return self.server.connect(f"{head}content-length: {len(body)}\r\n\r\n{body}".encode())

    def bills(self):
        own = [record for record in self.server.records() if record["tenant"] == self.tenant]
        return [(record["outcome"], record["completion_tokens"]) for record in own]

    def stored(self, server=None):
        folder = (server or self.server).gateway.settings.files_folder
        return list(folder.glob(f"tenants/{self.tenant.encode().hex()}/objects/*/*"))

    def set_limits(self, **limits):
        assert self.server.admin("PATCH", f"/tenants/{self.tenant}", {"limits": limits}).status == 200

    def revoke_key(self):
        """Goes on with a new one."""
        keys = f"/tenants/{self.tenant}/keys"
        self.server.admin("DELETE", f"{keys}/{self.server.admin('GET', keys).json['data'][0]['id']}")
        self.key = self.server.admin("POST", keys, {}).json["key"]


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory, smollm_encoder):
    with serving(tmp_path_factory.mktemp("data"), smollm_encoder, max_tenant_file_space=1 << 20) as server:
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.say("Hello there, world!")
    yield shared_server
    shared_server.runner.let_go()
    wait_until(lambda: not shared_server.state.open_requests)


@pytest.fixture
def client(server):
    return Client(server)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as threads:
        yield threads


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(recording, "PART_BYTES", 256)


def await_running(server, requests=1):
    wait_until(lambda: server.engine._open_ids and server.state.open_requests == requests)


def leave_after_a_token(client):
    """The request is then held in the engine, with no connection."""
    runner = client.server.runner
    runner.hold()
    steps = runner.steps_begun
    with client.connect():
        runner.gate.release()
        wait_until(lambda: runner.steps_begun == steps + 2)


def error_code(reply):
    return reply.status, reply.json["error"]["code"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_a_retry_gets_the_same_bytes_and_is_neither_run_nor_billed(server, client, path, stream):
    first = client.post(path, stream=stream)
    steps = server.runner.steps_begun
    retry = client.post(path, stream=stream)
    assert (first.status, retry.status, retry.text) == (200, 200, first.text)
    assert (first.headers.get(REPLAYED), retry.headers[REPLAYED]) == (None, "true")
    for name in ("x-request-id", "content-type"):
        assert retry.headers[name] == first.headers[name]
    assert server.runner.steps_begun == steps
    assert client.bills() == [("completed", 6)]


def test_a_key_belongs_to_one_request_of_one_tenant(server, client):
    first = client.post()
    assert error_code(client.post(max_tokens=3)) == (422, "idempotency_key_reused")
    assert error_code(client.post(CHAT)) == (422, "idempotency_key_reused")
    assert client.post(key="K").json["id"] != first.json["id"]
    assert Client(server).post().json["id"] != first.json["id"]
    assert client.post().text == first.text


def test_a_key_is_any_text_of_1_to_255_characters(client):
    for key in ("../../usage", "é" * 255, '"a, b"'):
        assert client.post(key=key).text == client.post(key=key).text
    for reply in (client.post(key=""), client.post(key="x" * 256), client.post(headers={"idempotency-key": "other"})):
        assert (reply.status, reply.json["error"]["param"]) == (400, "Idempotency-Key")


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_outlives_its_client_and_keeps_its_slot_and_retries_wait_for_it(server, pool, small_parts, stream):
    client = Client(server, limits={"max_concurrent": 1})
    server.runner.hold()
    with client.connect(stream=stream):
        await_running(server)
    wait_until(lambda: not server.server.server_state.connections)
    assert client.post(key="another").status == 429
    assert client.post(stream=stream, max_tokens=3).status == 422
    retries = [pool.submit(client.post, stream=stream) for _ in range(4)]
    await_running(server, requests=5)
    server.runner.let_go()
    assert {retry.result().text for retry in retries} == {client.post(stream=stream).text}
    assert client.bills() == [("completed", 6)]


def test_an_sdk_that_times_out_and_retries_gets_the_reply_for_one_bill(server, client, pool):
    def time_out_the_first_try(request):
        if request.headers["x-stainless-retry-count"] == "0":
            request.extensions["timeout"]["read"] = 0.01

    server.runner.hold()
    http = openai.DefaultHttpxClient(event_hooks={"request": [time_out_the_first_try]})
    with openai.OpenAI(base_url=server.url, api_key=client.key, http_client=http) as sdk:
        headers = {"Idempotency-Key": "k"}
        call = sdk.chat.completions.with_raw_response.create
        answer = pool.submit(call, model="test-model", messages=HELLO, extra_headers=headers)
        await_running(server, requests=2)
        server.runner.let_go()
        assert answer.result().parse().choices[0].message.content == "Hello there, world!"
    assert answer.result().retries_taken == 1
    assert client.bills() == [("completed", 6)]


def test_a_retry_follows_a_stream_while_it_is_generated(server, client):
    server.runner.hold()
    with client.connect(stream=True), client.connect(stream=True) as either:
        await_running(server, requests=2)
        server.runner.gate.release()
        assert b"[DONE]" not in read_until(either, b"Hello")
        server.runner.let_go()
        assert b"[DONE]" in read_until(either, b"[DONE]")
    assert client.bills() == [("completed", 6)]


def test_a_client_that_has_stopped_reading_does_not_hold_up_its_retry(server, client):
    fields = LONG | {"logprobs": 5, "max_tokens": 1000}
    with client.connect(**fields):
        wait_until(client.bills)
        assert client.post(**fields).events[-1] == "[DONE]"
    assert client.bills() == [("completed", 1000)]


def test_a_replay_passes_the_limits_and_a_refusal_is_not_remembered(client):
    client.set_limits(requests_per_minute=1)
    first = client.post()
    assert client.post(key="second").status == 429
    client.set_limits(tokens_per_day=0)
    retry = client.post()
    assert retry.text == first.text
    assert [name for name in retry.headers if "ratelimit" in name] == []
    client.set_limits(requests_per_minute=None, tokens_per_day=None)
    assert client.post(key="second", max_tokens=10**6).status == 400
    assert client.post(key="second").status == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_free_failure_is_not_remembered(server, client, stream):
    server.runner.next_token = lambda output, sampling: 1 // (2 - len(output)) + 100
    assert "engine_error" in client.post(stream=stream).text
    server.say("Hello there, world!")
    assert client.post(stream=stream).text == client.post(stream=stream).text
    assert client.bills() == [("failed", 0), ("completed", 6)]


def test_a_key_that_keeps_failing_is_refused_in_the_end(server, client, monkeypatch):
    monkeypatch.setattr(attempts, "MAX_ATTEMPTS", 1)
    server.runner.next_token = lambda output, sampling: 1 // 0
    assert client.post().status == 500
    assert error_code(client.post()) == (409, "idempotency_key_exhausted")


def test_revocation_ends_a_detached_request_and_its_replays_and_the_billed_error_is_kept(server, client, pool):
    leave_after_a_token(client)
    waiting = pool.submit(client.post)
    await_running(server, requests=2)
    old_key = client.key
    client.revoke_key()
    assert waiting.result().status == 401
    server.runner.let_go()
    bills = wait_until(client.bills)
    assert [outcome for outcome, _ in bills] == ["cancelled"]
    retry = client.post()
    assert (retry.status, retry.headers[REPLAYED]) == (401, "true")
    client.key = old_key
    assert REPLAYED not in client.post().headers
    assert client.bills() == bills


def test_a_deleted_tenants_request_ends_and_leaves_nothing(server, client):
    leave_after_a_token(client)
    server.admin("DELETE", f"/tenants/{client.tenant}")
    server.runner.let_go()
    wait_until(lambda: not server.state.open_requests)
    assert client.stored() == []


@pytest.mark.parametrize("fault", ["lost", "damaged", "damaged part", "not saved"])
def test_a_bill_whose_reply_is_lost_is_refunded_and_the_retry_is_answered(client, small_parts, monkeypatch, fault):
    async def fail(*arguments):
        raise StoreUnavailable

    with monkeypatch.context() as patch:
        if fault == "not saved":
            patch.setattr(recording.Recording, "save", fail)
        assert client.post(stream=True).events[-1] == "[DONE]"
    for path in client.stored():
        if fault == "lost":
            path.unlink()
        elif fault == ("damaged" if b"fingerprint" in path.read_bytes() else "damaged part"):
            flip(path, 20)
    retry = client.post(stream=True)
    assert retry.events[-1] == "[DONE]"
    assert client.post(stream=True).text == retry.text
    assert client.bills() == [("failed", 0), ("completed", 6)]


def test_a_stream_that_the_disk_fails_under_is_free(client, small_parts, monkeypatch):
    async def fail(*arguments):
        raise StoreUnavailable

    with monkeypatch.context() as patch:
        patch.setattr(StoredObjects, "put", fail)
        assert client.post(**LONG).events[-1]["error"]["code"] == "store_unavailable"
    assert client.bills() == [("failed", 0)]


def test_a_stream_ends_when_it_has_filled_its_tenants_space_and_is_still_replayed(server, client, small_parts):
    with server.sdk(client.key) as sdk:
        sdk.files.create(file=bytes((1 << 20) - 6000), purpose="batch")
    first = client.post(**LONG)
    assert first.events[-1]["error"]["code"] == "file_space_exceeded"
    assert client.post(**LONG).text == first.text
    assert error_code(client.post(key="new")) == (400, "file_space_exceeded")
    assert [outcome for outcome, _ in client.bills()] == ["cancelled"]


def test_a_key_lasts_a_day_and_is_then_new(server, client, monkeypatch):
    first = client.post()
    real_time = time.time
    monkeypatch.setattr(time, "time", lambda: real_time() + attempts.KEY_LIFETIME_S - 600)
    assert client.post().text == first.text
    monkeypatch.setattr(time, "time", lambda: real_time() + attempts.KEY_LIFETIME_S)
    assert client.post(max_tokens=3).status == 200
    assert client.bills() == [("completed", 6), ("completed", 3)]


def test_a_shutdown_waits_for_a_detached_request_and_a_restart_replays_it(start):
    client = Client(first := start(shutdown_timeout=60))
    leave_after_a_token(client)
    first.state.stopping = True
    wait_until(lambda: not first.state.accepting)
    first.stop()
    client.server = start()
    assert client.post().headers[REPLAYED] == "true"
    assert client.bills() == [("completed", 6)]


@pytest.fixture
def add_replica(redis_server, tmp_path, smollm_encoder):
    with ExitStack() as servers:

        def add(files):
            settings = {"redis_url": redis_server.url, "files_dir": str(tmp_path / files)}
            return servers.enter_context(serving(tmp_path / str(next(_numbers)), smollm_encoder, **settings))

        yield add


def test_replicas_run_a_key_once_between_them(add_replica, pool):
    replicas = [add_replica("shared"), add_replica("shared")]
    client = Client(replicas[0])
    for replica in replicas:
        replica.runner.hold()
    replies = [pool.submit(client.post, via=replica, stream=True) for replica in replicas * 3]
    wait_until(lambda: sum(replica.state.open_requests for replica in replicas) == 6)
    wait_until(lambda: any(replica.runner.steps_begun for replica in replicas))
    for replica in replicas:
        replica.runner.let_go()
    assert len({reply.result().text for reply in replies}) == 1
    assert sum(REPLAYED in reply.result().headers for reply in replies) == 5
    assert min(replica.runner.steps_begun for replica in replicas) == 0
    assert [client.post(via=replica).status for replica in replicas] == [422, 422]
    assert client.bills() == [("completed", 6)]


def test_a_lost_reply_is_refunded_beside_a_replica_whose_only_heartbeat_came_before_any_upload(
    add_replica, monkeypatch
):
    monkeypatch.setattr(replica_registry, "_HEARTBEAT_EVERY_S", 600)
    monkeypatch.setattr(replica_registry, "_ENTRY_TTL_S", 600)
    first, second = add_replica("shared"), add_replica("shared")
    wait_until(lambda: len(second.admin("GET", "/status").json["replicas"]) == 2)
    client = Client(second)
    assert client.post(via=first).status == 200
    shutil.rmtree(first.gateway.settings.files_folder / "tenants")
    assert client.post().status == 200
    assert client.bills() == [("failed", 0), ("completed", 6)]


def test_a_replica_with_other_files_neither_runs_nor_refunds_a_reply_that_is_elsewhere(add_replica):
    first, second = add_replica("first"), add_replica("second")
    wait_until(lambda: len(second.admin("GET", "/status").json["replicas"]) == 2)
    client = Client(second)
    reply = client.post(via=first)
    assert error_code(client.post()) == (409, "idempotent_reply_unavailable")
    assert client.post(via=first).text == reply.text
    assert client.bills() == [("completed", 6)]
    first.stop()
    shutil.rmtree(first.gateway.settings.files_folder)
    assert client.post().status == 200
    assert client.bills() == [("failed", 0), ("completed", 6)]
